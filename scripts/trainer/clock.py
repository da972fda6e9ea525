"""How far along a run is. A run is limited by its steps, by its minutes, or by both."""

from dataclasses import dataclass


@dataclass
class Clock:
    steps: int  # the limits
    seconds: float
    step: int = 0  # what has been spent of each, over all resumptions
    elapsed: float = 0.0

    @property
    def progress(self) -> float:
        """From 0 to 1: the share that is spent of the steps or of the time, whichever is larger."""
        return min(1.0, max(self.step / self.steps, self.elapsed / self.seconds))

    @property
    def is_done(self) -> bool:
        """True once the steps are taken, or one more step of the mean length would overrun the time."""
        return self.step >= self.steps or self.elapsed * (1 + 1 / self.step) > self.seconds

    @property
    def seconds_left(self) -> float:
        by_steps = self.elapsed / self.step * (self.steps - self.step)
        return max(0.0, min(self.seconds - self.elapsed, by_steps))

    def rate_factor(self, warmup: float) -> float:
        """The share of the peak rate: it rises over the first `warmup` of the run, then falls in a line to zero."""
        rising = (self.progress + 1 / self.steps) / warmup
        falling = (1 - self.progress) / (1 - warmup)
        return min(rising, falling, 1.0)
