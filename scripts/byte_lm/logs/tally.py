"""Counts a log's lines by kind, in memory that grows with the kinds and not with the lines."""

import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial

from triptych.byte_lm.line_reading import Line
from triptych.byte_lm.logs.alarms import is_alarming
from triptych.byte_lm.logs.folding import KIND_CHARACTERS, split_values, tidied, without_colour
from triptych.byte_lm.logs.records import Joiner, Record
from triptych.byte_lm.logs.slots import Slots, one_word_off
from triptych.byte_lm.sources import as_text
from triptych.errors import UserError

MOST_KINDS = 50_000
FIRST_JOIN = 2000  # slots are looked for at so many kinds, at each doubling, and at the end
MOST_VALUES = 12  # a field with more different values than this is not steady, and is no longer counted
MOST_FIELDS = 32
EXAMPLE_CHARACTERS = 2 * KIND_CHARACTERS  # of a record
PLACE_STEP = 1 / 100  # a place is noted if it lies this share of its number past the last

_INTEGER = re.compile(r"-?\d{1,18}")


@dataclass(slots=True)
class Seen:
    """How often, and where, something occurs."""

    text: str  # its first occurrence
    first: int
    last: int = 0
    count: int = 0
    places: "array[int]" = field(default_factory=partial(array, "q"))  # some of its line numbers, in order

    def add(self, number: int) -> None:
        self.count, self.last = self.count + 1, number
        if not self.places or number > self.places[-1] * (1 + PLACE_STEP):
            self.places.append(number)

    def absorb(self, other: "Seen") -> None:
        count, last, places = self.count + other.count, max(self.last, other.last), sorted(self.places + other.places)
        self.first, self.text = min((self.first, self.text), (other.first, other.text))
        del self.places[:]
        for number in places:
            self.add(number)
        self.count, self.last = count, last


@dataclass(slots=True)
class Kind:
    seen: Seen
    continuing: int = 0  # how many of its lines continue a record
    in_records: int = 0  # how many are reported as part of a record
    # By the place among the line's values. None is a field that varies, or does not hold whole numbers.
    fields: list[dict[str, Seen] | None] = field(default_factory=list)

    def add_values(self, values: list[str], number: int, text: str) -> None:
        if len(self.fields) < min(len(values), MOST_FIELDS):
            self.fields += [{} for _ in values[len(self.fields) : MOST_FIELDS]]
        for place, (value, known) in enumerate(zip(values, self.fields)):
            if known is None:
                continue
            if value not in known:
                if len(known) == MOST_VALUES or not _INTEGER.fullmatch(value):
                    self.fields[place] = None
                    continue
                known[value] = Seen(text, number)
            known[value].add(number)

    def absorb(self, other: "Kind") -> None:
        self.seen.absorb(other.seen)
        self.continuing += other.continuing
        self.in_records += other.in_records
        for place, (own, theirs) in enumerate(zip(self.fields, other.fields)):
            if own is None or theirs is None or len(own | theirs) > MOST_VALUES:
                self.fields[place] = None
                continue
            for value, seen in theirs.items():
                if own.setdefault(value, seen) is not seen:
                    own[value].absorb(seen)


class Tally:
    """The lines of one log. With `normal`, a line gets the kind that it has there, if any."""

    def __init__(self, normal: "Tally | None" = None) -> None:
        self.normal = normal
        self.lines = 0
        self.kinds: dict[str, Kind] = {}
        # The records of several lines that have new kinds in them. Records with the same new kinds are counted as one.
        self.records: dict[tuple[str, ...], Seen] = {}
        self.slots = Slots()
        self._joiner = Joiner()
        self._names: dict[str, str] = {}  # of the lines met lately, by what is left of them without their values
        self._join_at = FIRST_JOIN

    @cached_property
    def variants(self) -> set[int]:
        """Only for a log that has been counted to its end."""
        return one_word_off(self.kinds)

    def is_new(self, name: str) -> bool:
        return self.normal is None or name not in self.normal.kinds

    def name_of(self, folded: str) -> str:
        if not self.is_new(folded):
            return folded
        return (self.normal and self.normal.slots.kind_of(folded)) or self.slots.kind_of(folded) or folded

    def _count_line(self, number: int, line: str) -> str:
        rest, values = split_values(line)
        if (name := self._names.get(rest)) is None:
            if len(self._names) >= MOST_KINDS:
                self._names.clear()
            name = self._names[rest] = self.name_of(tidied(rest))
        text = line[:KIND_CHARACTERS]
        if (kind := self.kinds.get(name)) is None:
            kind = self.kinds[name] = Kind(Seen(text, number))
        kind.seen.add(number)
        kind.add_values(values, number, text)
        return name

    def _count_record(self, record: Record, names: list[str]) -> None:
        for name in names[1:]:
            self.kinds[name].continuing += 1
        if not (new := [place for place, name in enumerate(names) if self.is_new(name)]):
            return
        # An ordinary first line is no part of the news that happens to follow it.
        lines = record if is_alarming(record[0][1]) else record[new[0] :]
        if len(lines) == 1:
            return
        for place in new:
            self.kinds[names[place]].in_records += 1
        key = tuple(dict.fromkeys(names[place] for place in new))
        if key not in self.records:
            text, half = "\n".join(line for _, line in lines), EXAMPLE_CHARACTERS // 2
            self.records[key] = Seen(text if len(text) <= 2 * half else f"{text[:half]}…{text[-half:]}", lines[0][0])
        self.records[key].add(lines[0][0])
        self.records[key].last = lines[-1][0]

    def _count(self, record: Record) -> None:
        names = [self._count_line(number, line) for number, line in record]
        if len(record) > 1:
            self._count_record(record, names)
        if len(self.kinds) + len(self.records) > self._join_at:
            self.join_variants()

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self.lines += 1
            if text := without_colour(as_text(line.data)).rstrip():
                self._count(self._joiner.add(self.lines, text))

    def end_record(self) -> None:
        """Counts the last record, which might otherwise still go on."""
        self._count(self._joiner.close())

    def join_variants(self) -> dict[str, str]:
        """Joins the new kinds that differ only in a slot. Returns the new name of each."""
        renamed = self.slots.learn(filter(self.is_new, self.kinds), self.normal.variants if self.normal else None)
        for old, name in renamed.items():
            kind = self.kinds.pop(old)
            if self.kinds.setdefault(name, kind) is not kind:
                self.kinds[name].absorb(kind)
        records, self.records, self._names = self.records, {}, {}
        for names, seen in records.items():
            key = tuple(dict.fromkeys(renamed.get(name, name) for name in names))
            if self.records.setdefault(key, seen) is not seen:
                self.records[key].absorb(seen)
        if (size := len(self.kinds) + len(self.records)) > MOST_KINDS:
            raise UserError(
                f"there are more than {MOST_KINDS:,} kinds of line; split the log, as by service or by hour"
            )
        self._join_at = min(max(FIRST_JOIN, 2 * size), MOST_KINDS + FIRST_JOIN)
        return renamed
