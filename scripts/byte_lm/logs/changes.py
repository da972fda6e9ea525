"""What can be news about a known kind of line: it has become frequent, it has stopped, or it has a rare value.

Each function gives an oddness, where 1 is just enough for a finding.
"""

import math
from collections.abc import Iterator
from statistics import median

from triptych.byte_lm.logs.tally import Kind, Seen, Tally

SURGE, BURSTY_SURGE = 4, 20  # times its usual count. A kind that comes in bursts has no steady rate to go by
COUNT_MARGIN = 3  # added to a usual count, since a small one is mostly chance
LEAST_MISSED = 20  # a kind has stopped when so many of its lines are overdue
SILENT_SHARE = 0.25  # and it has been silent for this share of the log
SPANS = 8  # a regular kind occurs in each of so many equal parts of the normal log
STEADY_LINES, STEADY_VALUES, LARGEST_CODE = 20, 6, 999
RARE_VALUE_SHARE = 0.02
FAILURE_WEIGHT = 3


def growth(log: Tally, normal: Tally) -> float:
    """How much longer the log is. The median over kinds is not moved by a flood of one of them."""
    frequent = [name for name, kind in normal.kinds.items() if kind.seen.count >= STEADY_LINES and name in log.kinds]
    ratios = [log.kinds[name].seen.count / normal.kinds[name].seen.count for name in frequent]
    whole = log.lines / normal.lines
    return min(median(ratios), whole * 2) if len(ratios) >= 3 else whole


def is_regular(usual: Seen, normal: Tally) -> bool:
    return len({(number - 1) * SPANS // normal.lines for number in usual.places}) == SPANS


def surge(count: int, expected: float, regular: bool) -> float:
    ratio = count / (expected + COUNT_MARGIN)
    return max(0.0, math.log(ratio, SURGE if regular else BURSTY_SURGE))


def silence(seen: Seen | None, expected: float, lines: int) -> float:
    """For a regular kind, of which the whole log should have `expected` lines."""
    share = 1 - (seen.last if seen else 0) / max(lines, 1)
    return math.log(share * expected + 1, LEAST_MISSED + 1) if share >= SILENT_SHARE else 0.0


def _reports_failure(value: int, usual: list[int]) -> bool:
    """An HTTP status of a worse class than any before, or an exit status that had always been 0."""
    is_http = all(100 <= code < 600 for code in (value, *usual)) and any(code in (200, 201, 204) for code in usual)
    return (is_http and value // 100 > max(3, max(usual) // 100)) or usual == [0]


def _value_oddness(value: str, here: dict[str, Seen], usual: dict[str, Seen]) -> float:
    lines, codes = sum(seen.count for seen in usual.values()), [int(code) for code in usual]
    if lines < STEADY_LINES or len(usual) > STEADY_VALUES or max(map(abs, codes)) > LARGEST_CODE:
        return 0.0
    if value in usual:
        expected = usual[value].count / lines * sum(seen.count for seen in here.values())
        return surge(here[value].count, expected, regular=True)
    # Where some values came only once, more are to be expected.
    evidence = math.log(lines / (1 + STEADY_LINES * sum(seen.count == 1 for seen in usual.values())), STEADY_LINES)
    if _reports_failure(int(value), codes):
        return FAILURE_WEIGHT * max(1.0, evidence)
    is_replaced = usual.keys().isdisjoint(here)  # as a process's number is, after a restart
    is_near = any(abs(int(value) - code) <= max(3, abs(code) / 10) for code in codes)  # as a count or a duration is
    return 0.0 if is_replaced or is_near else max(0.0, evidence)


def odd_values(kind: Kind, normal: Kind | None) -> Iterator[tuple[int, str, float]]:
    """The field, the value and its oddness. With no `normal`, the kind's own frequent values are the usual ones."""
    for place, here in enumerate(kind.fields):
        if not here:
            continue
        if normal is None:
            least = max(1, RARE_VALUE_SHARE * kind.seen.count)
            usual = {value: seen for value, seen in here.items() if seen.count > least}
        else:
            usual = (normal.fields[place] if place < len(normal.fields) else None) or {}
        for value in here if usual else ():
            if (oddness := _value_oddness(value, here, usual)) >= 1:
                yield place, value, oddness
