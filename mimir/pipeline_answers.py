"""From one record's network outputs to its answer, with or without a calibration."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from .modeling_mimir import SCORES, log_probs
from .pipeline_tasks import Calibration
from .processing_mimir import Record
from .processing_requests import NULLABLE_TYPES, Decision

READOUTS = (*SCORES, "evidence")
MANY_OPTIONS = 4096  # more are never learned, and a result has the probabilities of only the likeliest
LISTED_OF_MANY = 100

Answer = str | bool | float | list[str] | None  # which of these depends on the request's type


class Evidence(TypedDict):
    source: str  # where in the context the segment lies, such as tables[0].rows[3]
    text: str
    relevance: float  # the share of the head's attention that it got, or of the similarity to the question


class Result(TypedDict):
    answer: Answer
    probabilities: dict[str, float]  # by option id
    confidence: float | None
    status: Literal["decided", "deferred", "uncalibrated"]
    # Only with the match path: whether the context is unlike the task's rows. None if there are none to compare with.
    out_of_scope: NotRequired[bool | None]
    none_probability: NotRequired[float]  # for the types that may answer None
    histogram: NotRequired[list[float]]  # for an estimate
    prediction_set: NotRequired[list[str | bool | None]]  # when calibrated
    interval: NotRequired[list[float] | list[str]]  # in its place, for a rating or an estimate
    question_tokens_cut: NotRequired[int]
    evidence: list[Evidence]


class Failure(TypedDict):
    """Stands in for the result of a request that has no answer."""

    error: str


class Scores(NamedTuple):
    """One record's outputs at the serving step, without padding."""

    utilities: Tensor
    thresholds: Tensor
    abstain: Tensor
    ordinal_score: Tensor
    histogram_logits: Tensor
    evidence: Tensor
    vector: Tensor | None = None  # the context's unit vector, if the model has the match path
    out_of_scope: bool | None = None
    is_unlearned: bool = False  # the match path knows neither this request's task nor its options
    refusal: str | None = None  # why the reader gives no answer, such as a script that it cannot read

    def are_finite(self) -> bool:
        return bool(torch.cat([getattr(self, name).flatten() for name in READOUTS]).isfinite().all())


def tempered(output: Mapping[str, Tensor], temperature: float, bias: float) -> dict[str, Tensor]:
    """A `temperature` above 1 flattens any type's distribution. `bias` is added to each logit of a multi_choice."""
    scaled = {name: output[name].double() / temperature for name in SCORES}
    return scaled | {"abstain": scaled["abstain"] - bias}


def distribution(decision: Decision, scores: Scores, temperature: float = 1.0, bias: float = 0.0) -> np.ndarray:
    """The probability of each option, followed by "none applies" if the type has it. For an estimate, of each bin."""
    present = torch.ones_like(scores.utilities, dtype=torch.bool)
    return log_probs(decision.network_type, tempered(scores._asdict(), temperature, bias), present).exp().numpy()


def cumulative(decision: Decision, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An estimate's bin edges, and the probability below each."""
    edges = np.linspace(decision.low, decision.high, len(probabilities) + 1)
    return edges, np.concatenate([[0.0], probabilities.cumsum()])


def _mean(decision: Decision, probabilities: np.ndarray) -> float:
    edges, _ = cumulative(decision, probabilities)
    return float(probabilities @ (edges[:-1] + edges[1:]) / 2)


def best_answer(decision: Decision, probabilities: np.ndarray) -> Answer:
    if decision.type == "estimate":
        return _mean(decision, probabilities)
    if decision.type == "multi_choice":
        return [name for name, probability in zip(decision.ids, probabilities) if probability > 0.5]
    if decision.type == "rank":
        return [decision.ids[index] for index in np.argsort(-probabilities, kind="stable")]
    return decision.spell(int(probabilities.argmax()))


def confidence(decision: Decision, probabilities: np.ndarray, tolerance: float | None = None) -> float | None:
    """The model's own chance that its answer is right. An estimate has none without a `tolerance` to be right in."""
    if decision.type == "multi_choice":
        return float(np.maximum(probabilities, 1 - probabilities).prod())
    if decision.type != "estimate":
        return float(probabilities.max())
    if tolerance is None:
        return None
    answer = _mean(decision, probabilities)
    below, above = np.interp([answer - tolerance, answer + tolerance], *cumulative(decision, probabilities))
    return float(above - below)


def is_doubted(decision: Decision, probabilities: np.ndarray, class_cutoffs: Sequence[float]) -> bool:
    """Whether a class that the answer lacks is still too likely for the row to be decided."""
    is_answered = probabilities > 0.5
    is_answered[probabilities.argmax()] |= decision.type != "multi_choice"
    return bool(class_cutoffs) and bool((probabilities >= class_cutoffs)[~is_answered].any())


def _plausible(decision: Decision, probabilities: np.ndarray, cutoff: float) -> list[int]:
    """The indices whose probability reaches the cutoff, likeliest first. Those of the answer are always among them."""
    answered = 0.5 if decision.type == "multi_choice" else probabilities.max()
    order = np.argsort(-probabilities, kind="stable")
    return order[probabilities[order] >= min(cutoff, answered)].tolist()


def _interval(decision: Decision, probabilities: np.ndarray, cutoff: float, to_bounds: bool) -> list[float] | list[str]:
    """A rating's lowest and highest plausible level, or an estimate's range without `cutoff` of each tail.

    Cutting off a tail leaves out the bound itself, where many labels may lie. With `to_bounds`, an interval that
    reaches into the first or last bin takes all of it.
    """
    if decision.type == "rate":
        levels = _plausible(decision, probabilities, cutoff)
        return [decision.ids[min(levels)], decision.ids[max(levels)]]
    edges, below = cumulative(decision, probabilities)
    low, high = np.interp([cutoff, 1 - cutoff], below, edges) if cutoff > 0 else edges[[0, -1]]
    if to_bounds:
        low, high = edges[0] if low <= edges[1] else low, edges[-1] if high >= edges[-2] else high
    mean = _mean(decision, probabilities)  # a long tail can draw it outside
    return [min(float(low), mean), max(float(high), mean)]


def _evidence(record: Record, weights: Tensor, most: int | None) -> list[Evidence]:
    # Sums the keys' weights by segment. The last sum is that of [CLS] and the separators, and is dropped.
    relevance = np.bincount(record.key_segments, weights.numpy(), len(record.segments) + 1)[:-1]
    return [
        {
            "source": record.segments[index].source,
            "text": record.segments[index].text,
            "relevance": float(relevance[index]),
        }
        for index in np.argsort(-relevance, kind="stable")[:most]
    ]


def _by_option(decision: Decision, probabilities: np.ndarray) -> dict[str, float]:
    if len(decision.ids) <= MANY_OPTIONS:
        return dict(zip(decision.ids, probabilities.tolist()))
    likeliest = np.argsort(-probabilities[: len(decision.ids)], kind="stable")[:LISTED_OF_MANY]
    return {decision.ids[index]: float(probabilities[index]) for index in likeliest}


def answer(record: Record, scores: Scores, calibration: Calibration | None, max_evidence: int | None = None) -> Result:
    decision = record.decision
    temperature, bias = (calibration["temperature"], calibration["bias"]) if calibration else (1.0, 0.0)
    probabilities = distribution(decision, scores, temperature, bias)
    sure = confidence(decision, probabilities, calibration["tolerance"] if calibration else None)
    result: Result = {
        "answer": best_answer(decision, probabilities),
        "probabilities": _by_option(decision, probabilities),
        "confidence": sure,
        "status": "uncalibrated",
        "evidence": _evidence(record, scores.evidence, max_evidence),
    }
    if scores.vector is not None:
        result["out_of_scope"] = scores.out_of_scope
    if decision.type in NULLABLE_TYPES:
        result["none_probability"] = float(probabilities[-1])
    if decision.type == "estimate":
        result["histogram"] = probabilities.tolist()
    if calibration:
        threshold, cutoff = calibration["threshold"], calibration["cutoff"]
        is_sure = threshold is not None and sure is not None and sure >= threshold
        is_sure = is_sure and not is_doubted(decision, probabilities, calibration.get("class_cutoffs", ()))
        result["status"] = "decided" if is_sure and not scores.out_of_scope else "deferred"
        if decision.type in ("rate", "estimate"):
            result["interval"] = _interval(decision, probabilities, cutoff, to_bounds=scores.vector is not None)
        else:
            result["prediction_set"] = [decision.spell(index) for index in _plausible(decision, probabilities, cutoff)]
    if record.question_tokens_cut:
        result["question_tokens_cut"] = record.question_tokens_cut
    return result
