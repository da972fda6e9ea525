"""Finds the known kinds of line that have surged or stopped, and a log that lacks its usual end."""

import math
from collections.abc import Iterator
from itertools import accumulate
from statistics import median

from triptych.logs.alarms import alarm
from triptych.logs.counts import Seen
from triptych.logs.folding import WORD
from triptych.logs.incidents import Finding, finding_of
from triptych.logs.tally import CONTEXT_LINES, Tally

SURGE, BURSTY_SURGE = 4, 20  # times its usual count. A kind that comes in bursts has no steady rate to go by
COUNT_MARGIN = 3.0  # added to a usual count, since a small one is mostly chance
STEADY_LINES = 20  # and a kind has stopped when so many of its lines are overdue
SILENT_SHARE = 0.25  # if it has been silent for this share of the log
SPANS = 8  # a regular kind occurs in each of so many equal parts of the normal log
UNFINISHED = 1.5  # its oddness. An error that explains the early end should come first
END_LINES = 5
CHANCE_OF_FALSE_END = 0.02


def surge(count: int, expected: float, factor: int = SURGE, margin: float = COUNT_MARGIN) -> float:
    """An oddness, which is 1 at `factor` times what was expected."""
    ratio = count / (expected + margin)
    return math.log(ratio, factor) if ratio > factor else ratio / factor


def _growth(log: Tally, normal: Tally) -> float:
    """How much longer the log is. The median over kinds is not moved by a flood of one of them."""
    frequent = [name for name, kind in normal.kinds.items() if kind.seen.count >= STEADY_LINES and name in log.kinds]
    ratios = [log.kinds[name].seen.count / normal.kinds[name].seen.count for name in frequent]
    whole = log.lines / normal.lines
    return min(median(ratios), whole * 2) if len(ratios) >= 3 else whole


def _start_of_surge(seen: Seen, share: float) -> int:
    """The stretch before which the kind had fallen furthest behind a rate somewhat above its usual `share`."""
    starts, rate = sorted(seen.stretches), min(2 * share, (1 + share) / 2)
    earlier = accumulate((seen.stretches[start] for start in starts), initial=0)
    return max(seen.first, min((count - rate * start, start) for count, start in zip(earlier, starts))[1])


def _missing_end(log: Tally, normal: Tally) -> Seen | None:
    """The line with which a normal run closes, if this log ends with nothing like it."""
    rare = {name: kind.seen for name, kind in normal.kinds.items() if 1 <= kind.seen.count / normal.files <= 2}
    closing = max(rare, key=lambda name: rare[name].last, default="")
    if not closing or closing in log.kinds or rare[closing].last <= normal.lines - END_LINES:
        return None
    words = set(WORD.findall(closing))
    ends = (name for name, kind in log.kinds.items() if kind.seen.last > log.lines - END_LINES and log.is_new(name))
    if any(2 * len(words & own) >= len(words | own) for own in map(set, map(WORD.findall, ends))):
        return None
    # A service's log ends anywhere, and so with a rare line by chance. A run's log also begins as the normal one does.
    is_run = any(max(rare[name].first, log.kinds[name].seen.first) <= END_LINES for name in rare.keys() & log.kinds)
    absent = [name for name in rare.keys() - log.kinds if rare[name].last <= normal.lines - END_LINES]
    return rare[closing] if is_run or len(absent) * END_LINES <= CHANCE_OF_FALSE_END * normal.lines else None


def count_findings(log: Tally) -> Iterator[Finding]:
    """One for each known kind that the log has, or should have had."""
    if not log.kinds:
        yield finding_of(log, Seen("", 0), UNFINISHED, "unfinished")
    if not (log.kinds and (normal := log.normal)):
        return
    if usual := _missing_end(log, normal):
        last = (*log.excerpts[-CONTEXT_LINES:], *log.skipped)[-CONTEXT_LINES:]
        yield finding_of(log, Seen(usual.text, 0), UNFINISHED, "unfinished", usual.count, log.lines, context=last)
    longer = _growth(log, normal)
    for name, kind in normal.kinds.items():
        seen, usual = log.kinds[name].seen if name in log.kinds else Seen(kind.seen.text, 0), kind.seen
        expected, silent_share = usual.count * longer, 1 - seen.last / log.lines
        is_regular = len({(number - 1) * SPANS // normal.lines for number in usual.stretches}) == SPANS
        overdue = silent_share * expected if is_regular and silent_share >= SILENT_SHARE else 0
        if (surged := surge(seen.count, expected, SURGE if is_regular else BURSTY_SURGE)) >= 1:
            begins = _start_of_surge(seen, usual.count / normal.lines)
            yield finding_of(log, seen, surged * alarm(seen.text), "surge", usual.count, begins, subject=(name,))
        elif (stopped := math.log(overdue + 1, STEADY_LINES + 1)) >= 1:
            yield finding_of(log, seen, stopped, "stopped", usual.count, seen.last or 1, subject=(name,))
        elif seen.count:
            yield finding_of(log, seen, 0.0, "usual", usual.count, seen.first, subject=(name,))
