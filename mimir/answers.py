"""From one record's network outputs to its answer, with or without a calibration."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .decisions import NULLABLE_TYPES, Decision
from .distributions import choice_log_probs, multilabel_logits, ordinal_log_probs, ranking_log_probs
from .records import Record


class Scores(NamedTuple):
    """One record's outputs at the serving step, without padding."""

    utilities: Tensor
    thresholds: Tensor
    abstain: Tensor
    ordinal_score: Tensor
    histogram_logits: Tensor
    evidence: Tensor


def distribution(decision: Decision, scores: Scores, temperature: float = 1.0, bias: float = 0.0) -> np.ndarray:
    """By option (then "none applies", where the type has it), or by bin for an estimate."""
    utilities, present = scores.utilities.double(), torch.ones_like(scores.utilities, dtype=torch.bool)
    if decision.type == "multi_choice":
        return multilabel_logits(utilities, scores.abstain, temperature, bias).sigmoid().numpy()
    if decision.type == "estimate":
        log_probs = (scores.histogram_logits.double() / temperature).log_softmax(-1)
    elif decision.type == "rate":
        log_probs = ordinal_log_probs(scores.thresholds.double(), scores.ordinal_score, present, temperature)
    elif decision.type == "rank":
        log_probs = ranking_log_probs(utilities, present, temperature)
    else:
        log_probs = choice_log_probs(utilities, scores.abstain.double(), present, temperature)
    return log_probs.exp().numpy()


def cumulative(decision: Decision, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An estimate's bin edges, and the probability below each."""
    edges = np.linspace(decision.low, decision.high, len(probabilities) + 1)
    return edges, np.concatenate([[0.0], probabilities.cumsum()])


def best_answer(decision: Decision, probabilities: np.ndarray) -> Any:
    if decision.type == "estimate":
        edges, _ = cumulative(decision, probabilities)
        return float(probabilities @ (edges[:-1] + edges[1:]) / 2)
    if decision.type == "multi_choice":
        return [name for name, probability in zip(decision.ids, probabilities) if probability > 0.5]
    if decision.type == "rank":
        return [decision.ids[index] for index in np.argsort(-probabilities, kind="stable")]
    return decision.spell(int(probabilities.argmax()))


def confidence(decision: Decision, probabilities: np.ndarray, tolerance: float | None = None) -> float | None:
    """An estimate has one only once a calibration says how near counts as right."""
    if decision.type == "multi_choice":
        return float(np.maximum(probabilities, 1 - probabilities).prod())
    if decision.type != "estimate":
        return float(probabilities.max())
    if tolerance is None:
        return None
    answer = best_answer(decision, probabilities)
    below, above = np.interp([answer - tolerance, answer + tolerance], *cumulative(decision, probabilities))
    return float(above - below)


def conformal_fields(decision: Decision, probabilities: np.ndarray, cutoff: float) -> dict[str, Any]:
    """All that is at least `cutoff` plausible: by its probability, or for a number by the smaller of its two tails."""
    if decision.type == "estimate":
        edges, below = cumulative(decision, probabilities)
        low, high = np.interp([cutoff, 1 - cutoff], below, edges).tolist() if cutoff > 0 else edges[[0, -1]].tolist()
        return {"interval": [low, high]}
    plausible = [int(index) for index in np.argsort(-probabilities, kind="stable") if probabilities[index] >= cutoff]
    if decision.type == "rate":
        levels = plausible or [int(probabilities.argmax())]
        return {"interval": [decision.ids[min(levels)], decision.ids[max(levels)]]}
    return {"prediction_set": [decision.spell(index) for index in plausible]}


def _evidence(record: Record, weights: Tensor, most: int | None) -> list[dict[str, Any]]:
    relevance = np.bincount(record.key_segments, weights.numpy(), len(record.segments) + 1)[:-1]
    return [
        {
            "source": record.segments[index].source,
            "text": record.segments[index].text,
            "relevance": float(relevance[index]),
        }
        for index in np.argsort(-relevance, kind="stable")[:most]
    ]


def answer(
    record: Record, scores: Scores, calibration: Mapping[str, Any] | None, max_evidence: int | None = None
) -> dict[str, Any]:
    decision, fitted = record.decision, calibration or {}
    probabilities = distribution(decision, scores, fitted.get("temperature", 1.0), fitted.get("bias", 0.0))
    result = {
        "answer": best_answer(decision, probabilities),
        "probabilities": dict(zip(decision.ids, probabilities.tolist())),
        "confidence": confidence(decision, probabilities, fitted.get("tolerance")),
        "status": "uncalibrated",
    }
    if decision.type in NULLABLE_TYPES:
        result["none_probability"] = float(probabilities[-1])
    if decision.type == "estimate":
        result["histogram"] = probabilities.tolist()
    if calibration:
        threshold = calibration["threshold"]
        result["status"] = "decided" if threshold is not None and result["confidence"] >= threshold else "deferred"
        result |= conformal_fields(decision, probabilities, calibration["cutoff"])
    if record.question_tokens_cut:
        result["question_tokens_cut"] = record.question_tokens_cut
    return result | {"evidence": _evidence(record, scores.evidence, max_evidence)}
