"""Joins a byte's local context with four readouts, and decodes the five.

The first layer is `Linear(LayerNorm(five vectors))`. Four of them change only when a pool closes, so the layer is
split into one share for each, with the norm folded in, and a readout's share is computed once for all its bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_byte_mamba import ByteMambaConfig
from .rows import take, wide

SHARES = 5
CONTEXT, FINE, PREVIOUS_FINE, SECOND, THIRD = range(SHARES)


class Share(NamedTuple):
    """What some vectors add to the first layer's output, and to the norm's sum and sum of squares."""

    output: Tensor  # B x N x 4D
    moments: Tensor  # B x N x 2

    def at(self, index: Tensor) -> "Share":
        return Share(take(self.output, index), take(self.moments, index))

    def plus(self, other: "Share") -> "Share":
        return Share(self.output + other.output, self.moments + other.moments)

    def then(self, other: "Share") -> "Share":
        return Share(torch.cat([self.output, other.output], dim=1), torch.cat([self.moments, other.moments], dim=1))


class Memo(NamedTuple):
    """The shares of the readouts that the next byte starts from. They follow from the state and the weights."""

    fine: Share  # the latest fine readout
    previous_fine: Share  # the one that the last byte used, then the latest
    second: Share
    third: Share
    constants: Tensor  # B x 2 x 4D: the layer's output for the norm's scale, and for the norm's bias


class Decoder(nn.Module):
    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        self.width = config.hidden_size
        self.norm = nn.LayerNorm(SHARES * self.width, config.norm_eps)
        self.up = nn.Linear(SHARES * self.width, config.decoder_expand * self.width)
        self.down = nn.Linear(config.decoder_expand * self.width, self.width)

    def share(self, slot: int, vectors: Tensor) -> Share:
        columns = slice(slot * self.width, (slot + 1) * self.width)
        exact = wide(vectors)
        moments = torch.stack([exact.sum(-1), exact.square().sum(-1)], dim=-1)
        return Share(F.linear(vectors * self.norm.weight[columns], self.up.weight[:, columns]), moments)

    def memo(self, used_fine: Tensor, fine: Tensor, second: Tensor, third: Tensor) -> Memo:
        scale, bias = F.linear(torch.stack([self.norm.weight, self.norm.bias]), self.up.weight)
        return Memo(
            self.share(FINE, fine[:, None]),
            self.share(PREVIOUS_FINE, torch.stack([used_fine, fine], dim=1)),
            self.share(SECOND, second[:, None]),
            self.share(THIRD, third[:, None]),
            torch.stack([scale, bias + self.up.bias.to(bias.dtype)]).expand(len(fine), -1, -1),
        )

    def forward(
        self, context: Share, readouts: Sequence[Tensor], closes: Sequence[Tensor], counts: Tensor, memo: Memo
    ) -> tuple[Tensor, Memo]:
        """B x T x D, and the memo after each row's `counts` bytes. `closes` marks each level's own items."""

        def extended(known: Share, slot: int, level: int) -> Share:
            return known.then(self.share(slot, readouts[level])) if readouts[level].shape[1] else known

        fine, previous = extended(memo.fine, FINE, 0), extended(memo.previous_fine, PREVIOUS_FINE, 0)
        second, third = extended(memo.second, SECOND, 1), extended(memo.third, THIRD, 2)
        # How many pools each level had closed before each of its items: the index of the readout to read there.
        fine_at, second_at, third_at = (F.pad(marks.cumsum(1), (1, 0)) for marks in closes)
        upper = second.plus(third.at(third_at))
        stretches = fine.plus(upper.at(second_at))  # one for the bytes between two fine closes
        first_bytes, later_bytes = (stretches.plus(Share(*(part[:, rows] for part in previous))) for rows in _SHIFTS)
        follows_close = F.pad(closes[0], (1, 0), value=True)[:, :-1]
        total = context.plus(first_bytes.then(later_bytes).at(fine_at[:, :-1] + ~follows_close * fine.output.shape[1]))

        mean, mean_square = (total.moments / (SHARES * self.width)).split(1, dim=-1)
        scale = ((mean_square - mean.square()).clamp(min=0) + self.norm.eps).rsqrt().to(total.output.dtype)
        centred = torch.addcmul(total.output, mean.to(scale.dtype), memo.constants[:, :1], value=-1)
        hidden = F.gelu(self.down(F.gelu(torch.addcmul(memo.constants[:, 1:], centred, scale))))

        latest = [index[:, -1:] for index in (fine_at, second_at, third_at)]
        used = F.pad(fine_at + 1, (1, 0)).gather(1, counts[:, None])
        previous = previous.at(torch.cat([used, latest[0] + 1], dim=1))
        return hidden, Memo(fine.at(latest[0]), previous, second.at(latest[1]), third.at(latest[2]), memo.constants)


_SHIFTS = (slice(None, -1), slice(1, None))  # a stretch's first byte reads the readout before; the rest, its own
