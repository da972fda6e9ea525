"""Finds the kinds of line that are unlike the normal log's, or with no normal log, unlike the log's own others."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, pairwise

from triptych.logs.alarms import alarm, is_telling, serious_words
from triptych.logs.counts import Seen
from triptych.logs.folding import WORD, place_of_words
from triptych.logs.incidents import Finding, Reason, finding_of, most_telling
from triptych.logs.records import TRACEBACK, records_of
from triptych.logs.slots import SLOT
from triptych.logs.tally import Tally

NEW_PAIR = 0.35  # the surprise of a known token after one that it never followed. A new word of six letters has 1
WINDOW = 24  # a line is as surprising as its most surprising run of so many tokens
LONG = 100  # tokens
LEAST_BAR, RUN_BAR = 0.7, 2.6  # for a log that only repeats itself, and one in which a quarter of the lines are unique
QUANTILE, BAR_MARGIN = 0.95, 1.2
RARE_SHARE = 0.01  # with no normal log, a more frequent kind is taken as normal, unless it is alarming
REPEAT_WEIGHT = 0.1  # each doubling of a new kind's count adds this share to its oddness
NEAR_LINES, PULL = 3, 1 / 3  # a record so near to a finding goes this share of the way to that one's oddness

_TOKEN = re.compile(rf"{WORD.pattern}|{SLOT}|[^\w\s{SLOT}]+|\d|$")


def _window_sums(surprises: list[float]) -> list[float]:
    totals = [0.0, *accumulate(surprises)]
    return [end - start for start, end in zip(totals, totals[min(WINDOW, len(surprises)) :])]


def _score(name: str, surprises: list[float]) -> float:
    """The same surprise counts for more in a terse line than in a dump of settings."""
    return math.sqrt(max(_window_sums(surprises))) * (76 / (16 + min(len(name), 400))) ** 0.3


class Judge:
    """Scores a kind by its words, and pairs of tokens, that no other kind of the `known` log has."""

    def __init__(self, known: Tally) -> None:
        self.known = known

    @cached_property
    def _kinds_with(self) -> Counter[str | tuple[str, str]]:
        tokens = map(_TOKEN.findall, self.known.kinds)
        return Counter(chain.from_iterable({*own, *pairwise(["", *own])} for own in tokens))

    @cached_property
    def _singles(self) -> dict[str, float]:
        singles = (name for name, kind in self.known.kinds.items() if kind.seen.count == 1)
        return {name: _score(name, self._surprises(name)) for name in singles}

    def bar(self, log: Tally) -> float:
        """The kinds that came only once are like the harmless ones that this log brings.

        In a log that mostly repeats itself, those that have come again are only its start-up lines, and do not count.
        """
        variety = min(1, 4 * len(self._singles) / self.known.lines)
        repeated = log.kinds if variety < 0.5 and log is not self.known else ()
        scores = sorted(own for name, own in self._singles.items() if name not in repeated)
        least = LEAST_BAR + (RUN_BAR - LEAST_BAR) * variety
        return max(least, BAR_MARGIN * scores[int(QUANTILE * len(scores))] if len(scores) > 2 else 0)

    def _surprises(self, name: str) -> list[float]:
        own, surprises = name in self.known.kinds, []
        for before, token in pairwise(["", *_TOKEN.findall(name)]):
            if token.isalpha() and self._kinds_with[token] == own:
                surprises.append(min(len(token), 16) / 6)
            else:
                surprises.append(NEW_PAIR * (self._kinds_with[before, token] == own and SLOT not in (before, token)))
        return surprises

    def __call__(self, name: str, seen: Seen, bar: float) -> tuple[float, list[str]]:
        """The oddness, and the most surprising words. Those of a long line start at its last new alarm."""
        tokens, surprises = _TOKEN.findall(name), self._surprises(name)
        marks = [own and (WINDOW if is_telling(word) else own * word.isalpha()) for word, own in zip(tokens, surprises)]
        sums, least = _window_sums(marks), min(2 * NEW_PAIR, max(marks))
        start = max(range(len(marks)), key=lambda at: (marks[at], at)) if len(sums) > LONG else sums.index(max(sums))
        odd = [at for at, mark in enumerate(marks[start : start + WINDOW], start) if mark >= least]
        words = [token for token in tokens[odd[0] : odd[-1] + 1] if token.isalpha()]
        oddness = _score(name, surprises) * alarm(seen.text) * (1 + REPEAT_WEIGHT * math.log2(seen.count)) / bar
        # A new state, or an alarm that the known log never raises, is a finding however noisy that log is.
        alarms, own = WORD.findall(" ".join(serious_words(seen.text))), name in self.known.kinds
        is_new_state = self.known.slots.kind_of(name, any_state=True) not in (None, name)
        return max(oddness, float(is_new_state or any(self._kinds_with[word] == own for word in alarms))), words


def _among_neighbours(records: list[Finding]) -> Iterator[Finding]:
    """A calm line in the midst of errors, such as `Expected: 3`, is mostly part of the trouble."""
    spans = [(own.first_line or 0, (own.first_line or 0) + own.text.count("\n")) for own in records]
    for at, (own, (first, last)) in enumerate(zip(records, spans)):
        around = range(max(0, at - NEAR_LINES), min(len(records), at + NEAR_LINES + 1))
        near = (records[one] for one in around if max(spans[one][0] - last, first - spans[one][1]) <= NEAR_LINES)
        pulled = own.oddness ** (1 - PULL) * (oddest := max(other.oddness for other in near)) ** PULL
        most = math.inf if own.is_odd else (1 + own.oddness) / 2  # it ranks higher, but does not become a finding
        yield replace(own, oddness=min(pulled, most)) if oddest > max(1, own.oddness) else own


def new_findings(log: Tally, judge: Judge) -> Iterator[Finding]:
    """One for each record in which new kinds first occur. It is as odd as the oddest of them."""
    firsts, bar, most = {}, 0.0, max(1, log.lines * RARE_SHARE)
    reason: Reason = "new" if log.normal else "rare"
    for name in filter(log.is_new, log.kinds):
        if (seen := log.kinds[name].seen).count <= most or log.normal or serious_words(seen.text):
            firsts[seen.first, seen.text] = *judge(name, seen, bar := bar or judge.bar(log)), name
        else:
            yield finding_of(log, seen, 0.0, "usual", subject=(name,))
    found = []
    for record in records_of(log.excerpts):
        if new := [line for line in record if line in firsts]:
            # An ordinary first line is no part of the news that happens to follow it.
            record = record if serious_words(record[0][1]) else record[record.index(new[0]) :]
            oddness = max(firsts[line][0] for line in new)
            telling = most_telling((firsts[line][0] * (TRACEBACK not in line[1]), line[1]) for line in new)
            _, words, name = firsts[oddest := new[telling]]
            offset = sum(len(text) + 1 for _, text in record[: record.index(oddest)])
            start, end = place_of_words(oddest[1], words)
            seen, text = log.kinds[name].seen, "\n".join(text for _, text in record)
            seen = replace(seen, text=text, first=record[0][0], last=max(seen.last, record[-1][0]))
            subject = tuple(firsts[line][2] for line in new)
            found.append(finding_of(log, seen, oddness, reason, span=(offset + start, offset + end), subject=subject))
    yield from _among_neighbours(found)
