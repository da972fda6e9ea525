"""Counts a log's lines by kind, in memory that grows with the kinds and not with the lines."""

from collections import deque
from itertools import islice

from triptych.errors import UserError
from triptych.logs.counts import EXACT_NUMBERS, Field, Kind, Seen, number_in, rounded_up
from triptych.logs.folding import PLACEHOLDER, QUICK_VALUE, WORD, fold, labelled_values
from triptych.logs.records import RECORD_LINES, Line
from triptych.logs.slots import Slots, kind_with_id, under_other_sources

MOST_KINDS = 50_000
KIND_CHARACTERS = 2000  # against that limit, a long line counts once for each so many characters
FIRST_JOIN = 2000  # slots are looked for after so many different lines, at each doubling, and at the end
MOST_FIELDS = 200
STRETCH = 1 / 100  # each stretch of the log is this share of all that came before it
CONTEXT_LINES = 2  # on either side

Reading = tuple[str, list[str]]  # the name of a line's kind, and the label of each of its values
Layout = tuple[Seen, list[tuple[int, Field]]]  # where a line is counted, and each of its numbers, by its place


class Tally:
    """The lines of one log. With `normal`, a line gets the kind that it has there, if any."""

    def __init__(self, name: str = "", normal: "Tally | None" = None) -> None:
        self.name, self.normal = name, normal
        self.lines = self.files = 0
        self.kinds: dict[str, Kind] = {}
        self.slots = Slots()
        self.excerpts: list[Line] = []  # the first occurrence of each kind and number, and the lines around it
        self.skipped = deque[Line](maxlen=CONTEXT_LINES)  # the latest lines since those
        self._layouts: dict[str, Layout] = {}  # by what is left of a line without its values
        self._readings: dict[str, Reading] = {}  # by the same
        self._renamed: dict[str, str] = {}
        self._earlier_lines = self._stretch = self._latest_first = self._unjoined = 0
        self._join_at = FIRST_JOIN

    def is_new(self, name: str) -> bool:
        return self.normal is None or name not in self.normal.kinds

    def name_of(self, line: str) -> str:
        if not self.is_new(folded := fold(line)):
            return folded
        known = self.normal and (self.normal.slots.kind_of(folded) or kind_with_id(folded, self.normal.kinds))
        return known or self._renamed.get(folded) or self.slots.kind_of(folded) or folded

    def _first_seen(self, line: str) -> Seen:
        self.excerpts += self.skipped
        self.skipped.clear()
        self._latest_first = self.lines
        return Seen(line, self.lines)

    def _read(self, line: str, key: str, values: int) -> Reading:
        """This is the slow part of counting, so the normal log's readings are used again."""
        if self.normal and (known := self.normal._readings.get(key)) and not self.is_new(known[0]):
            return known
        # Lines that differ only in a slot have their numbers in the same places, unless they are JSON in any order.
        alike = f"{(name := self.name_of(line))}\n{values}"
        if alike not in self._readings or line.startswith("{"):
            self._readings[alike] = name, [label for label, _ in islice(labelled_values(line, name), MOST_FIELDS)]
        if not self.normal:
            self._readings[key] = self._readings[alike]
        return self._readings[alike]

    def _layout(self, line: str, key: str, values: list[str]) -> Layout:
        name, labels = self._read(line, key, len(values))
        if (kind := self.kinds.get(name)) is None:
            kind = self.kinds[name] = Kind(self._first_seen(line))
        self._unjoined += 1 + len(line) // KIND_CHARACTERS
        numeric = (at for at, label in enumerate(labels) if label and number_in(values[at]) is not None)
        return kind.seen, [(at, kind.fields[labels[at]]) for at in numeric]

    def _count(self, line: str) -> None:
        """This runs for every line, so all that is slow is done once for each layout."""
        parts = QUICK_VALUE.split(line)
        key = PLACEHOLDER.join(parts[::2]) + (fold(line) if "\\u" in line else "")  # JSON spells letters with digits
        seen, fields = self._layouts.get(key) or self._layouts.setdefault(key, self._layout(line, key, parts[1::2]))
        seen.add(self.lines, self._stretch)
        for at, field in fields:
            if (number := number_in(parts[2 * at + 1])) is not None:
                if number not in field and len(field) >= EXACT_NUMBERS:
                    number = rounded_up(number)
                (field.get(number) or field.setdefault(number, self._first_seen(line))).add(self.lines, self._stretch)
        since = self.lines - self._latest_first
        is_in_trace = not self.skipped and CONTEXT_LINES < since < RECORD_LINES and self.excerpts[-1][1][0].isspace()
        (self.excerpts if since <= CONTEXT_LINES or is_in_trace else self.skipped).append((self.lines, line))

    def add(self, first: int, lines: list[str]) -> None:
        """`first` is the number of the first of these lines in its file."""
        for number, line in enumerate(lines, self._earlier_lines + first):
            self.lines, self._stretch = number, number if number > self._stretch * (1 + STRETCH) else self._stretch
            if "\r" in (line := line.rstrip()):
                # A progress bar redraws itself after each CR. Its states count once, but a message may be among them.
                states = {QUICK_VALUE.sub(PLACEHOLDER, part): part.rstrip() for part in line.split("\r")}
                for state in filter(None, states.values()):
                    self._count(state)
            elif line:
                self._count(line)
            if self._unjoined > self._join_at:
                self._readings.clear()
                self.join_variants()

    def end_file(self) -> None:
        self._earlier_lines, self.files = self.lines, self.files + 1

    def _rename(self, renamed: dict[str, str]) -> dict[str, str]:
        for old, name in renamed.items():
            if self.kinds.setdefault(name, kind := self.kinds.pop(old)) is not kind:
                self.kinds[name].absorb(kind)
        return renamed

    def join_variants(self) -> dict[str, str]:
        """Joins the new kinds that differ only in a name. Returns the new name of each."""
        self._layouts, self._unjoined = {}, 0
        if self.normal and any(map(self.is_new, self.kinds)):
            self._renamed |= self._rename(under_other_sources(self.kinds, self.normal.kinds))
        for name in list(filter(self.is_new, self.kinds)):
            self._rename({name: other} if (other := kind_with_id(name, self.kinds)) else {})
        counts = {name: kind.seen.count for name, kind in self.kinds.items() if self.is_new(name)}
        usual_words = set(WORD.findall(" ".join(self.normal.kinds if self.normal else ())))
        renamed = self._rename(self.slots.learn(counts, usual_words))
        if (size := sum(1 + len(name) // KIND_CHARACTERS for name in self.kinds)) > MOST_KINDS:
            raise UserError(f"there are more than {MOST_KINDS:,} kinds of line; split the log, as by service or hour")
        self._join_at = min(2 * self._join_at, max(MOST_KINDS, 2 * size))
        return renamed
