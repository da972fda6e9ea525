"""How unlike the normal log a new kind of line is, and from where on that is worth a finding."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from triptych.byte_lm.logs.alarms import alarm, is_alarming
from triptych.byte_lm.logs.folding import WORD
from triptych.byte_lm.logs.slots import one_word_off
from triptych.byte_lm.logs.tally import Kind, Tally

Surprise = Callable[[Sequence[str]], list[np.ndarray]]  # for each kind's name, the bits of each character
Learn = Callable[[Sequence[str]], Surprise]

KNOWN_WORD_WEIGHT = 0.3  # a familiar word in a new place surprises the model more than it would a person
LENGTH_POWER = 0.75
LEAST_BAR = 2.0  # the bar of a log that had nothing to hold out
MOST_HELD_OUT = 200
FALSE_FINDINGS = 2  # the bar lets about so many ordinary new kinds pass, in a log as long as the normal one
HIGHEST_QUANTILE = 0.95
BAR_MARGIN = 1.1  # many lines of one form score almost the same, and would otherwise straddle the bar
CALM_FINDINGS_ALONE = 5  # the same, with no normal log, where the faults themselves are among the rare kinds
RARE_SHARE, RARE_ALARM_SHARE = 0.01, 0.1  # with no normal log, a more frequent kind is taken as normal
REPEAT_WEIGHT = 0.1  # each doubling of a new kind's count adds this share to its oddness


class Novelty(NamedTuple):
    oddness: float  # 1 is the bar
    start: int  # of the most surprising part of the kind's name
    end: int


def most_surprising_run(bits: np.ndarray) -> tuple[int, int]:
    """The run whose bits exceed the mean by the most in total. So it is as long as the odd part is."""
    excess = np.concatenate([[0.0], np.cumsum(bits - bits.mean())])  # the total before each item, and after the last
    # The best run that ends at an item starts where the total so far was lowest.
    end = 1 + int(np.argmax(excess[1:] - np.minimum.accumulate(excess[:-1])))
    return int(np.argmin(excess[:end])), end


def _in_fixed_random_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (zlib.crc32(name.encode("utf-8", "replace")), name))


def _bar(ordinary: Sequence[float], expected: int, tolerated: int) -> float:
    """The score that about `tolerated` of `expected` kinds like the `ordinary` ones would pass."""
    if expected <= tolerated or not ordinary:
        return LEAST_BAR
    return max(LEAST_BAR, BAR_MARGIN * float(np.quantile(ordinary, min(1 - tolerated / expected, HIGHEST_QUANTILE))))


class Judge:
    """Scores kinds against those that it is given. `surprise` must not have learned the kinds that it scores."""

    def __init__(self, known: Sequence[str], surprise: Surprise, bar: float = LEAST_BAR) -> None:
        self.known, self.surprise, self.bar = known, surprise, bar
        self.words = {word for name in known for word in WORD.findall(name.lower())}

    @cached_property
    def variants(self) -> set[int]:
        return one_word_off(self.known)

    def score(self, name: str, bits: np.ndarray) -> float:
        """Bits per character would miss one odd word in a long line, and all the bits would favour any long line."""
        weighed = bits.copy()
        for word in WORD.finditer(name):
            if word[0].lower() in self.words:
                weighed[word.start() : word.end() + 1] *= KNOWN_WORD_WEIGHT
        return math.sqrt(3 * float(weighed.sum()) / (len(bits) + 16) ** LENGTH_POWER)

    def scores(self, names: Sequence[str]) -> list[float]:
        return list(map(self.score, names, self.surprise(names)))

    def __call__(self, kinds: dict[str, Kind]) -> dict[str, Novelty]:
        novelties = {}
        for (name, kind), bits in zip(kinds.items(), self.surprise(list(kinds))):
            # An error that the normal log has too, but for one word, is less alarming than a new one.
            weight = alarm(kind.seen.text) ** (1 if self.variants.isdisjoint(one_word_off([name])) else 0.5)
            oddness = self.score(name, bits) * weight / self.bar
            novelties[name] = Novelty(oddness, *most_surprising_run(bits))
        return novelties


def learn_normal(normal: Tally, learn: Learn) -> Judge:
    """The kinds that a log has only once are like those that the next one will bring. Some are held out for the bar."""
    single = _in_fixed_random_order(name for name, kind in normal.kinds.items() if kind.seen.count == 1)
    held_out = single[: min(len(single) // 2, max(20, len(single) // 5), MOST_HELD_OUT)]
    learned = sorted(normal.kinds.keys() - set(held_out))
    surprise = learn(learned)
    bar = _bar(Judge(learned, surprise).scores(held_out), len(single), FALSE_FINDINGS)
    return Judge(list(normal.kinds), surprise, bar)


def with_repeats(novelties: dict[str, Novelty], log: Tally) -> dict[str, Novelty]:
    """A new message that keeps coming matters more than one that came once."""
    return {
        name: own._replace(oddness=own.oddness * (1 + REPEAT_WEIGHT * math.log2(log.kinds[name].seen.count)))
        for name, own in novelties.items()
    }


def rare_within(log: Tally, learn: Learn) -> dict[str, Novelty]:
    """With no normal log, each half of the rare kinds is judged by a model that has learned all the other kinds."""
    rare = _in_fixed_random_order(
        name
        for name, kind in log.kinds.items()
        if kind.seen.count <= max(1, log.lines * (RARE_ALARM_SHARE if is_alarming(kind.seen.text) else RARE_SHARE))
    )
    novelties: dict[str, Novelty] = {}
    for half in filter(None, (rare[::2], rare[1::2])):
        others = sorted(log.kinds.keys() - set(half))
        novelties |= Judge(others, learn(others), bar=1)({name: log.kinds[name] for name in half})
    for name, own in novelties.items():
        rarity = 1 - math.log(log.kinds[name].seen.count) / math.log(log.lines + 1)
        novelties[name] = own._replace(oddness=own.oddness * rarity)
    calm = [own.oddness for name, own in novelties.items() if not is_alarming(log.kinds[name].seen.text)]
    bar = _bar(calm, len(calm), CALM_FINDINGS_ALONE)
    return {name: own._replace(oddness=own.oddness / bar) for name, own in novelties.items()}
