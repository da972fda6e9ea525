"""The answer distribution of each decision type, for the loss, the pipeline and calibration alike.

Options are the last axis; any axes may come before it. `present` marks a record's options, which come first.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .configuration_mimir import DECISION_TYPES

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
    return (utilities - abstain[..., None]) / temperature + bias


def ordinal_log_probs(thresholds: Tensor, score: Tensor, present: Tensor, temperature: float = 1.0) -> Tensor:
    cuts = ((thresholds - score[..., None]) / temperature).masked_fill(~present[..., 1:], -IMPOSSIBLE)
    upper, lower = F.pad(cuts, (0, 1), value=-IMPOSSIBLE), F.pad(cuts, (1, 0), value=IMPOSSIBLE)
    # log(sigmoid(upper) - sigmoid(lower)), in a form that keeps its precision in both tails.
    gap = torch.log(-torch.expm1((lower - upper).clamp(max=-1e-12)))
    return (F.logsigmoid(upper) + F.logsigmoid(-lower) + gap).masked_fill(~present, IMPOSSIBLE)


def _histogram_target(positions: Tensor, bins: int, smoothing: float) -> Tensor:
    if not smoothing:
        return F.one_hot((positions * bins).long().clamp(0, bins - 1), bins).float()
    centres = (torch.arange(bins, device=positions.device) + 0.5) / bins
    return (-0.5 * ((centres - positions[:, None]) / smoothing) ** 2).softmax(-1)


def negative_log_likelihood(
    output: Any,
    decision_type: Tensor,
    present: Tensor,
    option_labels: Tensor,
    value_labels: Tensor,
    value_smoothing: float = 0.0,
) -> Tensor:
    """I x R: the loss of every record at every step. The labels are as in `MimirModel.forward`."""
    utilities, abstain, chosen = output.utilities, output.abstain, option_labels & present

    def of_any(log_probs: Tensor, right: Tensor) -> Tensor:
        return -log_probs.masked_fill(~right, IMPOSSIBLE).logsumexp(-1)

    choice = of_any(choice_log_probs(utilities, abstain, present), torch.cat([chosen, ~chosen.any(-1, True)], -1))
    signed_logits = multilabel_logits(utilities, abstain) * torch.where(chosen, 1.0, -1.0)
    target = _histogram_target(value_labels.nan_to_num(), output.histogram_logits.shape[-1], value_smoothing)
    losses = {
        "binary": choice,
        "categorical": choice,
        "multilabel": -(F.logsigmoid(signed_logits) * present).sum(-1),
        "ranking": of_any(ranking_log_probs(utilities, present), chosen),
        "ordinal": of_any(ordinal_log_probs(output.thresholds, output.ordinal_score, present), chosen),
        "continuous": -(output.histogram_logits.log_softmax(-1) * target).sum(-1),
    }
    by_type = torch.stack([losses[name] for name in DECISION_TYPES], dim=-1)
    return by_type.take_along_dim(decision_type[None, :, None], dim=-1)[..., 0]


def checked_labels(
    decision_type: Tensor, present: Tensor, option_labels: Tensor | None, value_labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Fills in a label tensor that no record needs, and refuses labels that give a record no right answer."""

    def of_type(*names: str) -> Tensor:
        return torch.isin(decision_type, decision_type.new_tensor([DECISION_TYPES.index(name) for name in names]))

    if option_labels is None and not of_type("continuous").all():
        raise ValueError("option_labels is needed for every record that is not continuous")
    option_labels = torch.zeros_like(present) if option_labels is None else option_labels.bool()
    if value_labels is None:
        value_labels = torch.full_like(decision_type, torch.nan, dtype=torch.float32)
    if option_labels.shape != present.shape or (option_labels & ~present).any():
        raise ValueError("option_labels must be R x K, and mark only options that are present")
    if (of_type("ranking", "ordinal") & ~option_labels.any(-1)).any():
        raise ValueError("option_labels must mark an option for every ranking and ordinal record")
    if value_labels.shape != decision_type.shape:
        raise ValueError("value_labels must have one entry a record")
    if (of_type("continuous") & ~((value_labels >= 0) & (value_labels <= 1))).any():
        raise ValueError("value_labels must be from 0 (low) to 1 (high) for every continuous record")
    return option_labels, value_labels.float()
