"""Finds what is odd in a line's numbers: failed requests, a count of failures, a slowdown, or a new code."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain
from typing import Any

from triptych.logs.alarms import counts_failures
from triptych.logs.changes import BURSTY_SURGE, STEADY_LINES, SURGE, surge
from triptych.logs.counts import EXACT_NUMBERS, Field, Seen, rounded_up
from triptych.logs.folding import labelled_values
from triptych.logs.incidents import Finding, finding_of
from triptych.logs.tally import Tally

FAILURE = 4.0  # the oddness of an exit status, or a count of failures, that had been 0 or far smaller
FAILED_REQUESTS = {5: (2, 0.002), 4: (1, 0.05)}  # by class: the oddness's power, and the usual share if none is known
STRAY_SHARE, STRAYS = 1 / 400, 1.5  # the smaller is added to what is expected, so it takes 1% of the lines, or 6
LEAST_MEASURED = 10
STEADY_VALUES, LARGEST_CODE = 6, 999
RARE_VALUE_SHARE = 0.02
_MEASURE = re.compile(r"\d\.\d|\d ?(?:[nuµm]?s|sec\w*|[kKMG]i?B)\b|(?i:time|duration|latency|elapsed|took|ms)\W{1,4}\d")

Place = tuple[str, str]  # a kind's name, and a field's label


def _count(field: Mapping[Any, Seen]) -> int:
    return sum(seen.count for seen in field.values())


def _among(field: Mapping[Any, Seen], keys: Iterable[Any]) -> Seen:
    return Seen("", 2**63).absorb(*(field[key] for key in keys if key in field))


def _span(seen: Seen, name: str, label: str) -> tuple[int, int]:
    return next((value.span() for own, value in labelled_values(seen.text, name) if own == label), (0, 0))


def _statuses(fields: Iterable[tuple[Place, Field]]) -> set[Place]:
    """The fields that hold HTTP statuses. All kinds with a label are asked, since one of them may never succeed."""
    possible, lines, successes = set(), Counter[str](), Counter[str]()
    for (name, label), field in fields:
        lines[label] += _count(field)
        if all(100 <= number < 600 for number in field):
            possible.add((name, label))
            successes[label] += _among(field, (200, 201, 204)).count
    return {(name, label) for name, label in possible if successes[label] > lines[label] / 10}


def _failed_requests(log: Tally, today: dict[Place, Field], normal: dict[Place, Field]) -> Iterator[Finding]:
    """For each class of status, all kinds together. If their rate is as usual, each kind by itself."""
    requests, usual_requests = (sum(map(_count, own.values())) for own in (today, normal))
    margin = min(STRAYS, STRAY_SHARE * max(requests, 1))
    for hundred, (power, share) in FAILED_REQUESTS.items():
        codes = range(100 * hundred, 100 * hundred + 100)
        failed, before = ({at: _among(field, codes) for at, field in own.items()} for own in (today, normal))
        share = _count(before) / usual_requests if normal else share
        own_shares = {at: before[at].count / _count(normal[at]) for at in normal}
        expected = {at: _count(field) * max(share, own_shares.get(at, 0)) for at, field in today.items()}
        risen = sorted((at for at in today if failed[at].count > expected[at]), key=lambda at: failed[at].first)
        overall = surge(_count(failed), share * requests, margin=margin)
        for group in [risen] if overall >= 1 and risen else [[at] for at in risen]:
            seen, usual = _among(failed, group), _among(before, group).count
            oddness = max(overall, surge(failed[group[0]].count, expected[group[0]], margin=margin)) ** power
            yield finding_of(log, seen, oddness, "value", usual, span=_span(seen, *group[0]), subject=(hundred,))


def _fluctuates(field: Field) -> bool:
    """A counter never comes back to its low numbers."""
    numbers = sorted(number for number, seen in field.items() if seen.count > 1 or len(field) <= EXACT_NUMBERS)
    low, high = (_among(field, own[: (len(own) + 1) // 3]) for own in (numbers, numbers[::-1]))
    return len(field) == 1 or low.last > high.first


def _rise(here: Field, usual: Field, place: Place) -> tuple[list[float], float]:
    """The numbers that are far above nine tenths of the usual ones, and the oddness of how many they are."""
    ordered, lines = sorted(usual), _count(usual)
    totals = accumulate(usual[number].count for number in ordered)
    high = next(number for number, total in zip(ordered, totals) if total >= 0.9 * lines)
    limit = SURGE * rounded_up(max(high, 0.01))
    if not (far := [number for number in here if number > limit]) or not _fluctuates(usual):
        return [], 0.0
    start, end = _span(seen := _among(here, far), *place)
    is_measure = _MEASURE.search(seen.text, start - 12, end + 8) or (len(usual) > EXACT_NUMBERS and _fluctuates(here))
    if not is_measure or (seen.text[start:end].isdigit() and max(far) <= SURGE):  # an id, or 0 that has become 1
        return [], 0.0
    expected = sum(usual[number].count for number in usual if number > limit) / lines * _count(here)
    return far, surge(seen.count, expected, margin=max(STRAYS, _count(here) / 40)) ** 2


def _odd_codes(here: Field, usual: Field) -> Iterator[tuple[list[float], float]]:
    """For a field that has had only a few small whole numbers. All are replaced if it is a process's number."""
    if len(usual) > STEADY_VALUES or len(here) > EXACT_NUMBERS or (lines := _count(usual)) < STEADY_LINES:
        return
    if usual.keys().isdisjoint(here) or any(own % 1 or own > LARGEST_CODE for own in usual):
        return
    singles = sum(seen.count == 1 for seen in usual.values())  # where some came only once, more are to be expected
    for code, seen in here.items():
        if code in usual:
            yield [code], surge(seen.count, usual[code].count / lines * _count(here))
        elif all(abs(code - own) > max(3, own / 10) for own in usual):  # a count stays near its usual values
            yield [code], math.log(lines / (1 + STEADY_LINES * singles), STEADY_LINES)


def _odd_numbers(here: Field, usual: Field, place: Place, is_request: bool) -> list[tuple[list[float], float]]:
    factor = SURGE if 0 in usual else BURSTY_SURGE if _count(usual) < LEAST_MEASURED else math.inf
    far = [number for number in here if number > factor * max(usual)]
    if far and counts_failures(here[far[0]].text, *_span(here[far[0]], *place)):
        return [(far, FAILURE)]
    if _count(usual) >= LEAST_MEASURED and (rise := _rise(here, usual, place))[1] >= 1:
        return [rise]
    return [] if is_request else list(_odd_codes(here, usual))  # a reply's size follows from its status


def value_findings(log: Tally) -> Iterator[Finding]:
    """With no normal log, a field's frequent numbers are its usual ones."""
    today, normal = (
        {(name, label): field for name, kind in kinds.items() for label, field in kind.fields.items()}
        for kinds in (log.kinds, log.normal.kinds if log.normal else {})
    )
    statuses = _statuses(chain(today.items(), normal.items()))
    yield from _failed_requests(log, *({at: own[at] for at in own if at in statuses} for own in (today, normal)))
    requests = {name for name, _ in statuses}
    for place, here in today.items():
        least, before = max(1, RARE_VALUE_SHARE * _count(here)), normal.get(place, {})
        usual = before if log.normal else {n: seen for n, seen in here.items() if seen.count > least or n == 0}
        if usual and place not in statuses:
            for numbers, oddness in _odd_numbers(here, usual, place, place[0] in requests):
                if oddness >= 1:
                    span = _span(seen := _among(here, numbers), *place)
                    count = _among(before, numbers).count
                    yield finding_of(log, seen, oddness, "value", count, span=span, subject=((place, numbers[0]),))
