"""The answer distribution of each decision type. The loss, the pipeline and calibration all use these.

Options are the last axis, and any axes may come before it. `present` is true at a record's real options.
A `temperature` above 1 flattens a distribution; calibration fits it.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .configuration_mimir import DECISION_TYPES

PADDING = -100.0  # what Trainer pads with when it joins batches of unequal width
IMPOSSIBLE = -1e30  # finite, so that a masked entry gives a zero gradient and not NaN


def choice_log_probs(utilities: Tensor, abstain: Tensor, present: Tensor, temperature: float = 1.0) -> Tensor:
    """K + 1 entries; the last is "none applies"."""
    logits = torch.cat(
        [(utilities / temperature).masked_fill(~present, IMPOSSIBLE), abstain[..., None] / temperature], -1
    )
    return logits.log_softmax(-1)


def ranking_log_probs(utilities: Tensor, present: Tensor, temperature: float = 1.0) -> Tensor:
    return (utilities / temperature).masked_fill(~present, IMPOSSIBLE).log_softmax(-1)


def multilabel_logits(utilities: Tensor, abstain: Tensor, temperature: float = 1.0, bias: float = 0.0) -> Tensor:
    """Each option has a sigmoid of its own, and applies when its utility is above `abstain`."""
    return (utilities - abstain[..., None]) / temperature + bias


def ordinal_log_probs(thresholds: Tensor, score: Tensor, present: Tensor, temperature: float = 1.0) -> Tensor:
    """The chance of a level or a lower one is sigmoid(its threshold - score), so each level lies between two cuts."""
    cuts = ((thresholds - score[..., None]) / temperature).masked_fill(~present[..., 1:], -IMPOSSIBLE)
    upper = F.pad(cuts, (0, 1), value=-IMPOSSIBLE)  # the top level has no upper bound
    lower = F.pad(cuts, (1, 0), value=IMPOSSIBLE)  # and the bottom level no lower one
    # log(sigmoid(upper) - sigmoid(lower)), in a form that keeps its precision in both tails.
    gap = torch.log(-torch.expm1((lower - upper).clamp(max=-1e-12)))
    return (F.logsigmoid(upper) + F.logsigmoid(-lower) + gap).masked_fill(~present, IMPOSSIBLE)


def answer_log_probs(output: Mapping[str, Tensor], step: int, decision_type: Tensor, present: Tensor) -> Tensor:
    """R x N: each record's log-probabilities at one step, padded with PADDING.

    A row has the record's options, and right after them "none applies" if its type has that. An estimate has its bins.
    """
    utilities, abstain = output["utilities"][step], output["abstain"][step]
    with_none = choice_log_probs(utilities, abstain, present)
    choice = F.pad(with_none[:, :-1], (0, 1), value=IMPOSSIBLE).scatter(1, present.sum(1, True), with_none[:, -1:])
    by_type = {
        "binary": choice,
        "categorical": choice,
        "multilabel": F.logsigmoid(multilabel_logits(utilities, abstain)).masked_fill(~present, IMPOSSIBLE),
        "ranking": ranking_log_probs(utilities, present),
        "ordinal": ordinal_log_probs(output["thresholds"][step], output["ordinal_score"][step], present),
        "continuous": output["histogram_logits"][step].log_softmax(-1),
    }
    rows = [by_type[DECISION_TYPES[kind]][record] for record, kind in enumerate(decision_type.tolist())]
    return pad_sequence(rows, batch_first=True, padding_value=PADDING).clamp(min=PADDING)
