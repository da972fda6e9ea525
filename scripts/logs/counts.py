"""What is kept of a kind of line: how often and where it occurs, and which numbers it holds."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

EXACT_NUMBERS = 12  # a field keeps so many as they are, and rounds further ones up to a power of two
_NUMBER = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)([nuµμm]?s|[kKMG]i?B)?")
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}


@dataclass(slots=True)
class Seen:
    text: str  # its first occurrence
    first: int
    last: int = 0
    count: int = 0
    stretches: dict[int, int] = field(default_factory=lambda: defaultdict(int))  # the count in each, by its first line

    def add(self, number: int, stretch: int) -> None:
        self.count, self.last = self.count + 1, number
        self.stretches[stretch] += 1

    def absorb(self, *others: "Seen") -> "Seen":
        for other in others:
            self.first, self.text = min((self.first, self.text), (other.first, other.text))
            self.count, self.last = self.count + other.count, max(self.last, other.last)
            for stretch, count in other.stretches.items():
                self.stretches[stretch] += count
        return self


Field = dict[float, Seen]  # the numbers at one place in a kind's lines


@lru_cache(2**12)
def number_in(value: str) -> float | None:
    found = _NUMBER.fullmatch(value)
    return float(found[1]) * _UNITS.get((found[2] or "").rstrip("iB"), 1) if found else None


@lru_cache(2**12)
def rounded_up(number: float) -> float:
    if 256 < number < 600:  # an HTTP status stays in its class
        return number // 100 * 100 + 99
    return number and 2.0 ** math.frexp(number)[1]


@dataclass(slots=True)
class Kind:
    seen: Seen
    fields: dict[str, Field] = field(default_factory=lambda: defaultdict(dict))  # by label

    def absorb(self, other: "Kind") -> None:
        self.seen.absorb(other.seen)
        for label, theirs in other.fields.items():
            own = self.fields[label]
            for number, seen in theirs.items():
                key = number if number in own or len(own) < EXACT_NUMBERS else rounded_up(number)
                own[key] = own[key].absorb(seen) if key in own else seen
