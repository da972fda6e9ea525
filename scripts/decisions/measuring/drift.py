"""Compares what a model makes of new rows with what it made of the rows that it was calibrated on.

The error bound holds only for rows like those. It takes labels to check the bound itself, but a change in how often
rows are deferred, are out of scope or get each answer shows without any.
"""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np

from triptych.mimir.pipeline_answers import Answer, Result
from triptych.mimir.pipeline_tasks import OPTION_FIELDS, Calibration, Task, Usual

DEFERRED, OUT_OF_SCOPE, ANSWER = "deferred", "out_of_scope", "answer"
NO_OPTION = "(none)"
FALSE_ALARMS = 0.01  # the chance that any of a task's shares differs, if its rows are as they were
LEAST_ROWS = 10
MOST_DESCRIBED = 5

Outcome = tuple[str, str]  # one of the three kinds above, and which answer


class Share(NamedTuple):
    kind: str
    answer: str  # empty unless the kind is ANSWER
    now: float
    usual: float | None  # at calibration, if that recorded it
    differs: bool


def outcomes(task: Task, answer: Answer, is_deferred: bool, out_of_scope: bool | None) -> list[Outcome]:
    """Answers count only if the task itself lists them, so no outcome holds a request's text."""
    kind, names = task["decision"]["type"], list[str]()
    if kind != "estimate" and not set(task["varying"]) & set(OPTION_FIELDS):
        if isinstance(answer, list):
            names = answer[:1] if kind == "rank" else answer
        elif answer is not None:
            names = [("no", "yes")[answer] if isinstance(answer, bool) else str(answer)]
        names = names or [NO_OPTION]
    flagged = [(flag, "") for flag, is_set in ((DEFERRED, is_deferred), (OUT_OF_SCOPE, out_of_scope)) if is_set]
    return [*flagged, *((ANSWER, name) for name in names)]


def as_usual(rows: list[list[Outcome]]) -> Usual:
    counts = Counter(outcome for row in rows for outcome in row)
    answers = {name: count for (kind, name), count in sorted(counts.items()) if kind == ANSWER}
    return Usual(rows=len(rows), deferred=counts[DEFERRED, ""], out_of_scope=counts[OUT_OF_SCOPE, ""], answers=answers)


def _at_calibration(calibration: Calibration | None, seen: Iterable[Outcome]) -> tuple[int, dict[Outcome, int]]:
    """The number of rows, and the count of each outcome that is on record."""
    if calibration is None:
        return 0, {}
    rows, counts = calibration["threshold_rows"], dict[Outcome, int]()
    deferred = rows - calibration["decided_rows"]
    if usual := calibration.get("usual"):
        rows, deferred = usual["rows"], usual["deferred"]
        counts = dict.fromkeys(seen, 0) | {(ANSWER, name): count for name, count in usual["answers"].items()}
        counts[OUT_OF_SCOPE, ""] = usual["out_of_scope"]
    return rows, counts | {(DEFERRED, ""): rows if calibration["threshold"] is None else deferred}


def _differing(now: Mapping[Outcome, int], rows: int, usual: Mapping[Outcome, int], usual_rows: int) -> set[Outcome]:
    """Fisher's exact test for each outcome, since both counts are samples, and may be small."""
    if rows < LEAST_ROWS or not usual:
        return set()
    from scipy.stats import hypergeom  # it takes a while to import

    counts = np.array([now.get(outcome, 0) for outcome in usual])
    urn = (rows + usual_rows, counts + np.array(list(usual.values())), rows)
    chances = 2 * np.minimum(hypergeom.cdf(counts, *urn), hypergeom.sf(counts - 1, *urn))
    return {outcome for outcome, chance in zip(usual, chances) if chance < FALSE_ALARMS / len(usual)}


class Drift:
    """Keeps the outcomes of one task's last `window` rows. Several threads may share one."""

    def __init__(self, task: Task, calibration: Calibration | None, window: int = 100_000) -> None:
        self.task, self.calibration = task, calibration
        self._recent: deque[list[Outcome]] = deque(maxlen=window)
        self._seen = {(DEFERRED, ""): 0, (OUT_OF_SCOPE, ""): 0}  # an outcome that has left the window keeps its share

    @property
    def rows(self) -> int:
        return len(self._recent)

    def add(self, result: Result) -> None:
        row = outcomes(self.task, result["answer"], result["status"] == "deferred", result.get("out_of_scope"))
        self._seen.update(dict.fromkeys(row, 0))
        self._recent.append(row)

    def shares(self) -> list[Share]:
        """Until a row has come, each share of `now` is NaN."""
        recent = self._recent.copy()
        rows, counts = len(recent), Counter(self._seen.copy() | Counter(chain(*recent)))
        usual_rows, usual = _at_calibration(self.calibration, counts)
        differing = _differing(counts, rows, usual, usual_rows)
        return [
            Share(
                *outcome,
                now=counts[outcome] / rows if rows else float("nan"),
                usual=usual[outcome] / usual_rows if outcome in usual else None,
                differs=outcome in differing,
            )
            for outcome in dict.fromkeys([*counts, *usual])
        ]

    def describe(self, name: str) -> str | None:
        """None if no share differs by more than chance."""
        changed = [share for share in self.shares() if share.differs]
        changed.sort(key=lambda share: (share.kind == ANSWER, -abs(share.now - (share.usual or 0))))
        parts = [
            f"{repr(share.answer) if share.kind == ANSWER else share.kind.replace('_', ' ')} {share.now:.0%}, "
            f"against {share.usual:.0%}"
            for share in changed[:MOST_DESCRIBED]
        ]
        if len(changed) > MOST_DESCRIBED:
            parts.append(f"and {len(changed) - MOST_DESCRIBED} more answers")
        if not parts:
            return None
        return (
            f"These {self.rows} rows are unlike those that {name!r} was calibrated on: {'; '.join(parts)}. "
            "Its error bound may not hold. To check it, label a sample from `triptych mimir suggest --random 100`."
        )
