"""A *finding* is one thing that is odd in a log. Those that begin together are an *incident*."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from triptych.logs.counts import Seen
from triptych.logs.folding import TIME
from triptych.logs.records import Line
from triptych.logs.tally import CONTEXT_LINES, Tally

GAP_LINES, GAP_SHARE = 15, 1 / 500  # findings that begin no further apart than the larger of these are one incident
LEAST_REPEATS = 5
TELLING_SHARE, DETAIL = 0.8, 0.4  # the first line with this share of the best merit leads
LONGEST_WAIT = 1 / 20  # as a share of the log, so that a seldom finding does not join all that came before it

Reason = Literal["new", "rare", "value", "surge", "stopped", "unfinished", "usual"]


@dataclass(frozen=True)
class Finding:
    text: str  # its first occurrence, without colour codes. A record's lines are joined by line feeds
    oddness: float  # from 1 up it is worth a look
    reason: Reason
    count: int
    normal_count: int
    first_line: int | None  # None for a line that only the normal log has
    last_line: int | None
    log: str = field(compare=False)  # the file's name
    span: tuple[int, int] = (0, 0)  # the surprising part of `text`, in characters; empty if its count is the news
    context: tuple[Line, ...] = field(default=(), repr=False)  # the lines before and after `text`
    places: tuple[float, ...] = field(default=(), repr=False)  # roughly where its lines are, as shares of the log
    onset: tuple[float, float] = field(default=(0, 0), repr=False)  # what begins between these lines goes with it
    subject: tuple[object, ...] = field(default=(), repr=False)  # a kind's name, or that of a field and its number

    @property
    def is_odd(self) -> bool:
        return self.oddness >= 1

    def as_json(self) -> dict[str, object]:
        start, end = self.span
        names = ("text", "oddness", "reason", "count", "normal_count", "first_line", "last_line")
        span = {"start": start, "end": end, "text": self.text[start:end]}
        return {name: getattr(self, name) for name in names} | {"span": span}


def finding_of(
    log: Tally, seen: Seen, oddness: float, reason: Reason, normal_count: int = 0, begins: int = 0, **rest: Any
) -> Finding:
    """`begins` is for trouble that starts later than the first occurrence. The lines around it were not kept."""
    end = (start := begins or seen.first) + seen.text.count("\n")
    before, after = (bisect_left(log.excerpts, (number,)) for number in (start, end + 1))
    around = (*log.excerpts[max(0, before - CONTEXT_LINES) : before], *log.excerpts[after : after + CONTEXT_LINES])
    rest.setdefault("context", tuple(line for line in around if not begins and line[0] <= end + 2 * CONTEXT_LINES))
    # Something that keeps coming may by chance first show itself a few of its usual gaps late.
    wait = 3 * (seen.last - seen.first) / seen.count if seen.count >= LEAST_REPEATS else 0
    wait, gap = min(wait, LONGEST_WAIT * log.lines), max(GAP_LINES, GAP_SHARE * log.lines) if oddness >= 1 else 1
    places = tuple((line - 1) / log.lines for line in (seen.first, *sorted(seen.stretches)[1:], seen.last) if line)
    facts = (seen.text, oddness, reason, seen.count, normal_count, seen.first or None, seen.last or None, log.name)
    return Finding(*facts, places=places, onset=(start - wait, end + gap + wait * bool(begins)), **rest)


def most_telling(lines: Iterable[tuple[float, str]]) -> int:
    """Takes each line's oddness and text. A cause has more detail than a verdict, and comes before the advice."""
    merits = [oddness * min(len(text), 400) ** DETAIL for oddness, text in lines]
    return next(at for at, merit in enumerate(merits) if merit >= TELLING_SHARE * max(merits))


class Incident(NamedTuple):
    lead: Finding  # the most telling, with the oddness of the oddest
    others: tuple[Finding, ...] = ()  # in the order in which they begin

    @property
    def time(self) -> str | None:
        """When the lead began, as the log writes it."""
        lead = self.lead
        before = [line for number, line in lead.context if not lead.first_line or number < lead.first_line]
        lines = [lead.text] * (lead.reason in ("new", "rare", "value")) + before[::-1]
        return next((found[0] for line in lines if (found := TIME.search(line))), None)

    def as_json(self) -> dict[str, object]:
        context = [{"line": number, "text": text} for number, text in self.lead.context]
        others = [finding.as_json() for finding in self.others]
        return self.lead.as_json() | {"log": self.lead.log, "time": self.time, "context": context, "findings": others}


def incidents_of(findings: Iterable[Finding]) -> list[Incident]:
    """The oddest first. New lines that are not odd themselves still keep a block of findings together."""
    groups, end = list[list[Finding]](), ("", 0.0)
    for finding in sorted(findings, key=lambda finding: (finding.log, finding.onset)):
        if finding.is_odd or finding.reason == "new":
            if not groups or (finding.log, finding.onset[0]) > end:
                groups.append([])
            groups[-1] += [finding] * finding.is_odd
            end = max(end, (finding.log, finding.onset[1]))
    incidents = []
    for group in filter(None, groups):
        oddness, lead = max(own.oddness for own in group), most_telling((own.oddness, own.text) for own in group)
        incidents.append(Incident(replace(group.pop(lead), oddness=oddness), tuple(group)))
    return sorted(incidents, key=lambda incident: -incident.lead.oddness)
