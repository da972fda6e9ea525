"""Puts the reader's logits into a record's scores: alone with similarity, or blended with what a task has learned."""

from collections.abc import Mapping
from typing import TypedDict

import torch
from torch import Tensor

from .answers import Scores
from .decisions import Decision
from .distributions import ordinal_log_probs
from .match import NONE_APPLIES, level_thresholds
from .open_questions import Reading


class Blend(TypedDict):
    """An option's logit is `own` x the task's own + `reader` x the reader's + its bias."""

    own: float
    reader: float
    biases: dict[str, float]  # by the option's text; empty if there are many options, or if they vary


def option_logits(network_type: str, output: Mapping[str, Tensor], present: Tensor) -> Tensor:
    """... x K: one number for each option, whose softmax is the answer's distribution. For multilabel, its sigmoid."""
    if network_type == "ordinal":
        return ordinal_log_probs(output["thresholds"], output["ordinal_score"], present)
    return output["utilities"] - (output["abstain"][..., None] if network_type == "multilabel" else 0)


def _as_scores(decision: Decision, logits: Tensor, none_odds: Tensor, reading: Reading) -> Scores:
    """`none_odds` is the logit of "none applies" against all options together."""
    zero = torch.tensor(0.0)
    abstain = zero if decision.type == "multi_choice" else logits.logsumexp(0) + none_odds
    thresholds = level_thresholds(logits, torch.ones_like(logits, dtype=torch.bool))
    return Scores(logits, thresholds, abstain, zero, zero[None], reading.evidence, reading.vector)


def unlearned_scores(decision: Decision, reading: Reading) -> Scores:
    return _as_scores(decision, reading.similarity + reading.read, torch.tensor(NONE_APPLIES), reading)


def blended_scores(decision: Decision, own: Scores, reading: Reading, blend: Blend) -> Scores:
    biases = torch.tensor([blend["biases"].get(text, 0.0) for text in decision.texts])
    learned = option_logits(decision.network_type, own._asdict(), torch.ones_like(biases, dtype=torch.bool))
    logits = blend["own"] * learned + blend["reader"] * reading.read + biases
    scores = _as_scores(decision, logits, own.abstain - own.utilities.logsumexp(0), reading)
    return scores._replace(vector=own.vector, out_of_scope=own.out_of_scope)
