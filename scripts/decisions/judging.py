"""What a label says about an answer: whether it is wrong, and how plausible the model found the truth."""

import numpy as np

from triptych.mimir.answers import Answer, Result, cumulative
from triptych.mimir.decisions import Decision
from triptych.mimir.segments import finite_number

DEFAULT_TOLERANCE = 0.1  # of an estimate's range
WRONG_MEANS = {
    "choice": "any answer but the label",
    "yes_no": "any answer but the label",
    "verify": "any answer but the label",
    "multi_choice": "any option too many or too few",
    "rank": "a first candidate that is not among the best",
    "rate": "any level but the label",
    "estimate": "further from the label than the tolerance",
}


def default_tolerance(decision: Decision) -> float:
    return DEFAULT_TOLERANCE * (decision.high - decision.low)


def as_number(value: object) -> float:
    return finite_number(value, "an estimate")


def is_wrong(decision: Decision, answer: Answer, label: object, tolerance: float | None) -> bool:
    if decision.type == "estimate":
        return abs(as_number(answer) - as_number(label)) > (tolerance or default_tolerance(decision))
    right = decision.label_indices(label)
    if decision.type == "rank" and isinstance(answer, list):
        return decision.ids.index(answer[0]) not in right
    return decision.label_indices(answer) != right


def plausibility(decision: Decision, probabilities: np.ndarray, label: object) -> float:
    """The highest cutoff at which the prediction set still covers the label; negative if none does."""
    if decision.type == "estimate":
        number = as_number(label)
        below = float(np.interp(number, *cumulative(decision, probabilities)))
        return max(0.0, min(below, 1 - below)) if decision.low <= number <= decision.high else -1.0
    right = decision.label_indices(label)
    if decision.type == "multi_choice":
        return float(probabilities[right].min(initial=1.0))
    return float(probabilities[right or [-1]].max())  # the last entry is "none applies"


def is_covered(decision: Decision, result: Result, label: object) -> bool:
    """Whether the set holds the label: every label for multi_choice, one of the best for rank."""
    if decision.type == "estimate":
        return as_number(result["interval"][0]) <= as_number(label) <= as_number(result["interval"][1])
    right = decision.label_indices(label)
    if decision.type == "rate":
        low, high = map(decision.ids.index, result["interval"])
        return low <= right[0] <= high
    held = [decision.spell(index) in result["prediction_set"] for index in right]
    return all(held) if decision.type == "multi_choice" else any(held or [None in result["prediction_set"]])
