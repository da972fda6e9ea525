"""The three losses: for the next byte, for the close heads, and for the controller.

The last two learn from the model's own uncertainty, with no rule about spaces. A pool that closes after byte t can be
read from byte t + 1. So it should close where the prediction made at t + 1 is hard, which in English is just before a
space. The light decoder reads a pool at byte t itself, so there it closes where the prediction at t turns hard, which
is at the space. The losses' inputs are detached, so they never change how bytes are predicted from given pools.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .controller import COMPRESS, HOLD, REFRESH
from .rows import valid_items

IGNORED_LABEL = -100
COMPRESS_SHARE = 0.25  # the controller is taught to compress at this share of the items, the easiest ones


class Decisions(NamedTuple):
    """What a level's close head made of its N items."""

    close_logits: Tensor  # B x N
    bytes: Tensor  # B x N: the byte at which the level decides about each item
    counts: Tensor  # B


def next_ids(labels: Tensor, mask: Tensor | None) -> Tensor:
    """Each position's target, which is the label after it. Padding is no target, and nor is a row's first real byte."""
    targets = labels[:, 1:]
    if mask is not None:
        follows_a_real_byte = mask.cumsum(1)[:, :-1] > 0
        targets = targets.masked_fill(~(mask[:, 1:] & follows_a_real_byte), IGNORED_LABEL)
    return F.pad(targets, (0, 1), value=IGNORED_LABEL)


def _quantile(values: Tensor, share: float) -> Tensor:
    return values.kthvalue(max(1, round(share * len(values)))).values


def _entropy(logits: Tensor) -> Tensor:
    log_probs = logits.detach().log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def _close_loss(close_logits: Tensor, should_close: Tensor, rate: float) -> Tensor:
    # Closes are the rarer class, so they weigh more. Otherwise a head that is unsure would never say more than one
    # half, and every pool would run to its greatest length.
    balance = close_logits.new_tensor((1 - rate) / rate).sqrt()
    return F.binary_cross_entropy_with_logits(close_logits, should_close.to(close_logits.dtype), pos_weight=balance)


def light_close_loss(logits: Tensor, levels: Sequence[Decisions], close_rates: Sequence[float]) -> Tensor:
    """The close loss of a model with the light decoder."""
    entropy = _entropy(logits)
    rise = entropy.diff(prepend=entropy[:, :1])
    loss = logits.new_zeros(())
    for number, (level, rate) in enumerate(zip(levels, close_rates)):
        valid = valid_items(level.counts, level.bytes.shape[1])
        # A word's second letter is as hard as its first. Only at the first has the entropy just risen.
        merit = (entropy if number else entropy + rise).gather(1, level.bytes)[valid]
        if len(merit):
            loss = loss + _close_loss(level.close_logits[valid], merit > _quantile(merit, 1 - rate), rate)
        else:
            loss = loss + level.close_logits[valid].sum()  # zero, but distributed training requires a gradient
    return loss / len(levels)


def pooling_losses(
    logits: Tensor, action_logits: Tensor, levels: Sequence[Decisions], close_rates: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The close loss and the controller loss. `action_logits` is the controller's B x T x levels x actions."""
    entropy = _entropy(logits)
    # Both start as an empty sum. That is zero, but gives the layer a gradient, which distributed training requires.
    close_loss = controller_loss = action_logits[:, :0].sum()
    for number, (level, rate) in enumerate(zip(levels, close_rates)):
        has_next_byte = level.bytes + 1 < levels[0].counts[:, None]
        valid = valid_items(level.counts, level.bytes.shape[1]) & has_next_byte
        rows, at = valid.nonzero()[:, 0], level.bytes[valid]
        if not len(at):
            close_loss = close_loss + level.close_logits[valid].sum()  # an empty sum again
            continue
        uncertainty = entropy[rows, at + 1]
        should_close = uncertainty > _quantile(uncertainty, 1 - rate)
        close_loss = close_loss + _close_loss(level.close_logits[valid], should_close, rate)
        action = torch.where(uncertainty < _quantile(uncertainty, COMPRESS_SHARE), COMPRESS, HOLD)
        action = torch.where(should_close, REFRESH, action)
        # The decision at a byte is nudged by the scores of the byte before, so a row's first byte teaches nothing.
        each_action_loss = F.cross_entropy(action_logits[rows, at - 1, number], action, reduction="none")
        controller_loss = controller_loss + (each_action_loss * (at > 0)).mean()
    return close_loss / len(levels), controller_loss / len(levels)
