"""The answer distribution of each decision type. The loss, the pipeline and calibration all use these.

Options are the last axis, and any axes may come before it. `present` is true at a record's real options.
A `temperature` above 1 flattens a distribution; calibration fits it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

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
