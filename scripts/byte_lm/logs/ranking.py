"""Turns a counted log into findings, the oddest first."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Literal

from triptych.byte_lm.logs.alarms import alarm
from triptych.byte_lm.logs.changes import growth, is_regular, odd_values, silence, surge
from triptych.byte_lm.logs.folding import fold, place_of_value, place_of_words
from triptych.byte_lm.logs.novelty import Novelty
from triptych.byte_lm.logs.tally import Seen, Tally

Reason = Literal["new", "rare", "value", "surge", "stopped", "usual"]
Subject = tuple[str | int, ...]  # a kind's name; the same with a field and a value; or "" and a record's new kinds


@dataclass(frozen=True)
class Finding:
    text: str  # its first occurrence, without colour codes. A record's lines are joined by line feeds
    oddness: float  # from 1 up it is worth a look
    reason: Reason
    count: int
    normal_count: int
    first_line: int | None  # None for a kind that only the normal log has
    last_line: int | None
    span: tuple[int, int]  # the surprising part of `text`, in characters; empty if its count is the news
    places: tuple[int, ...] = field(repr=False)  # the numbers of some of its lines, spread over all of them
    subject: Subject = field(repr=False)

    @property
    def is_odd(self) -> bool:
        return self.oddness >= 1

    def as_json(self) -> dict[str, object]:
        start, end = self.span
        names = ("text", "oddness", "reason", "count", "normal_count", "first_line", "last_line")
        span = {"start": start, "end": end, "text": self.text[start:end]}
        return {name: getattr(self, name) for name in names} | {"span": span}


def _finding(
    subject: Subject, seen: Seen, oddness: float, reason: Reason, normal_count: int = 0, span: tuple[int, int] = (0, 0)
) -> Finding:
    places = (*seen.places, seen.last)
    return Finding(seen.text, oddness, reason, seen.count, normal_count, seen.first, seen.last, span, places, subject)


def _span_in_record(log: Tally, text: str, name: str, novelty: Novelty) -> tuple[int, int]:
    offset = 0
    for line in text.split("\n"):
        if log.name_of(fold(line)) == name:
            start, end = place_of_words(line, name, novelty.start, novelty.end)
            return offset + start, offset + end
        offset += len(line) + 1
    return 0, 0


def new_findings(log: Tally, novelties: dict[str, Novelty], reported: Container[Subject] = ()) -> Iterator[Finding]:
    """One for each record with some of these kinds, which is as odd as its oddest line, and one for each other kind."""
    reason: Reason = "new" if log.normal else "rare"
    for names, seen in log.records.items():
        if ("", *names) not in reported and (scored := [name for name in names if name in novelties]):
            oddest = max(scored, key=lambda name: novelties[name].oddness)
            span = _span_in_record(log, seen.text, oddest, novelties[oddest])
            yield _finding(("", *names), seen, novelties[oddest].oddness, reason, span=span)
    for name, (oddness, start, end) in novelties.items():
        if (name,) not in reported and (kind := log.kinds[name]).in_records < kind.seen.count:
            yield _finding((name,), kind.seen, oddness, reason, span=place_of_words(kind.seen.text, name, start, end))


def value_findings(log: Tally, reported: Container[Subject] = ()) -> Iterator[Finding]:
    for name, kind in log.kinds.items():
        if log.normal and log.is_new(name):
            continue
        normal = log.normal.kinds[name] if log.normal else None
        for place, value, oddness in odd_values(kind, normal):
            if (name, place, value) in reported:
                continue
            seen = (kind.fields[place] or {})[value]
            before = (normal.fields[place] or {}).get(value) if normal else None
            span = place_of_value(seen.text, value, place)
            yield _finding((name, place, value), seen, oddness, "value", before.count if before else 0, span)


def count_findings(log: Tally, normal: Tally) -> Iterator[Finding]:
    """One for each known kind that the log has, or should have had. A record's first line stands for the rest."""
    longer = growth(log, normal)
    for name, usual in normal.kinds.items():
        seen = log.kinds[name].seen if name in log.kinds else None
        expected, regular = usual.seen.count * longer, is_regular(usual.seen, normal)
        is_first_line = 2 * usual.continuing <= usual.seen.count
        stopped = silence(seen, expected, log.lines) if regular and is_first_line else 0.0
        if seen is None:
            if stopped >= 1:
                yield Finding(usual.seen.text, stopped, "stopped", 0, usual.seen.count, None, None, (0, 0), (), (name,))
            continue
        surged = surge(seen.count, expected, regular) if is_first_line else 0.0
        if surged >= 1:
            yield _finding((name,), seen, surged * alarm(seen.text), "surge", usual.seen.count)
        elif stopped >= 1:
            yield _finding((name,), seen, stopped, "stopped", usual.seen.count)
        else:
            yield _finding((name,), seen, 0.0, "usual", usual.seen.count)


def all_findings(log: Tally, novelties: dict[str, Novelty]) -> list[Finding]:
    """Every kind of the log, odd or not."""
    findings = [*new_findings(log, novelties), *value_findings(log)]
    if log.normal:
        findings += count_findings(log, log.normal)
    else:
        findings += (
            _finding((name,), kind.seen, 0.0, "usual") for name, kind in log.kinds.items() if name not in novelties
        )
    return sorted(findings, key=lambda finding: (-finding.oddness, finding.first_line or 0))
