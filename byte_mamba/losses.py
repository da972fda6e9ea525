"""What teaches the close heads and the controller: the model's own uncertainty, and no rule about spaces.

A pool that closes after byte t is readable from t + 1. So it should close where the prediction made at t + 1 is hard,
which in English is before a space. Both losses read detached inputs only.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import valid_items

HOLD, REFRESH, COMPRESS = range(3)
COMPRESS_SHARE = 0.25


class Decisions(NamedTuple):
    """One level's items."""

    close_logits: Tensor  # B x N
    bytes: Tensor  # B x N: the byte at which each is decided
    counts: Tensor  # B


def _quantile(values: Tensor, share: float) -> Tensor:
    return values.kthvalue(max(1, round(share * len(values)))).values


def pooling_losses(
    logits: Tensor, controller_logits: Tensor, levels: Sequence[Decisions], close_rates: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The close loss and the controller loss. `controller_logits` is B x T x levels x 3."""
    log_probs = logits.detach().log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    close_loss = controller_loss = controller_logits[:, :0].sum()  # zero, but with a gradient for every head
    for number, (level, rate) in enumerate(zip(levels, close_rates)):
        valid = valid_items(level.counts, level.bytes.shape[1]) & (level.bytes + 1 < levels[0].counts[:, None])
        rows, at = valid.nonzero()[:, 0], level.bytes[valid]
        if not len(at):
            close_loss = close_loss + level.close_logits[valid].sum()
            continue
        uncertainty = entropy[rows, at + 1]
        should_close = uncertainty > _quantile(uncertainty, 1 - rate)
        # Unweighted, a head that is unsure would never pass one half, and every pool would run to its limit.
        balance = logits.new_tensor((1 - rate) / rate).sqrt()
        close_loss = close_loss + F.binary_cross_entropy_with_logits(
            level.close_logits[valid], should_close.to(logits.dtype), pos_weight=balance
        )
        action = torch.where(uncertainty < _quantile(uncertainty, COMPRESS_SHARE), COMPRESS, HOLD)
        action = torch.where(should_close, REFRESH, action)
        emitted = F.cross_entropy(controller_logits[rows, at - 1, number], action, reduction="none")
        controller_loss = controller_loss + (emitted * (at > 0)).mean()
    return close_loss / len(levels), controller_loss / len(levels)
