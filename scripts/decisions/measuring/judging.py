"""What a label says about an answer: whether it is wrong, and how plausible the model found the truth."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from triptych.decisions.data.labels import as_list, unknown_names
from triptych.decisions.data.rows import Row
from triptych.errors import UserError
from triptych.mimir.pipeline_answers import Answer, Result, cumulative
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.mimir.processing_context import finite_number
from triptych.mimir.processing_requests import Decision

DEFAULT_TOLERANCE = 0.1  # of an estimate's range
WRONG_MEANS = {
    **dict.fromkeys(("choice", "yes_no", "verify"), "any answer but the label"),
    "multi_choice": "any option too many or too few",
    "rank": "a first candidate that is not among the best",
    "rate": "any level but the label",
    "estimate": "further from the label than the tolerance",
}

Option = str | bool | None  # an option as answers spell it; None is "none applies"


def tolerance_of(decision: Decision, given: float | None) -> float:
    return given or DEFAULT_TOLERANCE * (decision.high - decision.low)


def as_number(value: object) -> float:
    return finite_number(value, "an estimate")


def is_wrong(decision: Decision, answer: Answer, label: object, tolerance: float | None) -> bool:
    if decision.type == "estimate":
        return abs(as_number(answer) - as_number(label)) > tolerance_of(decision, tolerance)
    labels, answers = classes_of(decision, label, answer)
    return labels != answers


def plausibility(decision: Decision, probabilities: np.ndarray, label: object) -> float:
    """The highest cutoff at which the prediction set still covers the label; negative if none does."""
    if decision.type == "estimate":
        number = as_number(label)
        below = float(np.interp(number, *cumulative(decision, probabilities)))
        return max(0.0, min(below, 1 - below)) if decision.low <= number <= decision.high else -1.0
    if unknown_names(decision, label):
        return -1.0
    right = decision.label_indices(label)
    if decision.type == "multi_choice":
        return float(probabilities[right].min(initial=1.0))
    return float(probabilities[right or [-1]].max())  # the last entry is "none applies"


def is_covered(decision: Decision, result: Result, label: object) -> bool:
    """Whether the set holds the label: every label for multi_choice, one of the best for rank."""
    if decision.type == "estimate":
        return as_number(result["interval"][0]) <= as_number(label) <= as_number(result["interval"][1])
    if decision.type == "rate":
        low, high = map(decision.ids.index, result["interval"])
        return label in decision.ids[low : high + 1]
    held = [option in result["prediction_set"] for option in as_list(label)]
    return any(held) if decision.type == "rank" else all(held)


def classes_of(decision: Decision, label: object, answer: Answer) -> tuple[set[Option], set[Option]]:
    """The options that are right, and those that the model picked. An estimate has neither.

    A ranking picks its first candidate. If that is one of several equally good ones, it alone counts as right.
    """
    if decision.type == "estimate":
        return set(), set()
    labels, answers = (cast(list[Option], as_list(value)) for value in (label, answer))
    if decision.type == "rank":
        return {answers[0]} & set(labels) or set(labels), {answers[0]}
    return set(labels), set(answers)


class Judged(NamedTuple):
    """A labelled row together with the model's answer to it."""

    row: Row
    result: Result
    wrong: bool

    def labels_and_answers(self) -> tuple[set[Option], set[Option]]:
        return classes_of(self.row.record.decision, self.row.label, self.result["answer"])


def judge(pipeline: DecisionPipeline, rows: Sequence[Row]) -> list[Judged]:
    calibrations = {task: pipeline.calibration(task) for task in {row.task for row in rows}}
    judged = []
    for row, outcome in zip(rows, pipeline.answer([row.prepared for row in rows], max_evidence=0)):
        if error := outcome.get("error"):
            raise UserError(f"{row.where}: {error}")
        result, calibration = cast(Result, outcome), calibrations[row.task]
        tolerance = calibration["tolerance"] if calibration else None
        judged.append(Judged(row, result, is_wrong(row.record.decision, result["answer"], row.label, tolerance)))
    return judged
