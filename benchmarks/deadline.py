"""Gives a peer's training our schedule: up, and then down to zero at a deadline."""

import time

import torch
from transformers import TrainerCallback, TrainerControl

WARMUP = 0.06


class Deadline(TrainerCallback):
    def __init__(self, minutes: float, rate: float, warmup: float = WARMUP) -> None:
        self.seconds, self.rate, self.warmup, self.started, self.steps = 60 * minutes, rate, warmup, 0.0, 0

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.started = time.monotonic()

    def on_pre_optimizer_step(
        self, args: object, state: object, control: TrainerControl, *, optimizer: torch.optim.Optimizer, **_: object
    ) -> None:
        progress, self.steps = (time.monotonic() - self.started) / self.seconds, self.steps + 1
        for group in optimizer.param_groups:
            group["lr"] = self.rate * max(0.0, min(progress / self.warmup, (1 - progress) / (1 - self.warmup)))
        control.should_training_stop = progress >= 1
