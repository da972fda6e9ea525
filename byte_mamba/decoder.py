"""The decoder: it joins five vectors for each byte, and turns them into the vector that predicts the next byte.

The five are the byte's local context, the latest fine readout, the fine readout that the byte before read, and the
latest readouts of the second and third level. The first layer is `Linear(LayerNorm(the five, joined))`.

Four of the five change only when a pool closes, so running that layer at every byte would repeat most of its work.
Instead its weight is cut into five blocks of columns. A vector times its block is that vector's *share* of the output.
A readout's share is computed once, for all the bytes that read it, and the norm is applied to the sum of the shares.
That reads the two layers' weights directly, so if either has an adapter or a hook, they are called at every byte.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_byte_mamba import ByteMambaConfig
from .layers import is_plain
from .precision import product_of
from .rows import marks_before, prepend, take, take_one, wide

SHARES = 5
CONTEXT, FINE, PREVIOUS_FINE, SECOND, THIRD = range(SHARES)


class Readouts(NamedTuple):
    """What the levels offer the decoder for a piece of T bytes. Each sequence has one entry a level."""

    used_fine: Tensor  # B x D: the fine readout that the byte before the piece read
    latest: Sequence[Tensor]  # B x D: the level's latest readout before the piece
    new: Sequence[Tensor]  # B x pools x D: the readouts of the pools that close in the piece
    closes: Sequence[Tensor]  # B x items: true after each of the level's items that closes a pool
    are_read_at_close: bool  # whether a pool can be read from the byte that closes it, or only from the next

    def indices(self) -> list[Tensor]:
        """For each level, B x T: which readout each byte reads, where 0 is `latest`, and 1 the first of `new`."""
        fine = marks_before(self.closes[0])
        indices = [fine[:, 1:] if self.are_read_at_close else fine[:, :-1]]
        for closes in self.closes[1:]:
            # The pools that the level below has closed by a byte are the items that this level has seen by then.
            indices.append(marks_before(closes).gather(1, indices[-1]))
        return indices

    def by_byte(self) -> list[Tensor]:
        """For each level, B x T x D: the readout that each byte reads."""
        tables = (torch.cat([latest[:, None], new], dim=1) for latest, new in zip(self.latest, self.new))
        return list(map(take, tables, self.indices()))


class Share(NamedTuple):
    """What each of N vectors adds to the first layer."""

    output: Tensor  # B x N x 4D: to the layer's output, before the norm has centred and scaled it
    moments: Tensor  # B x N x 2: to the sum and the sum of squares, from which the norm gets its mean and variance

    def at(self, index: Tensor) -> "Share":
        return Share(take(self.output, index), take(self.moments, index))

    def between(self, start: int, end: int | None) -> "Share":
        return Share(self.output[:, start:end], self.moments[:, start:end])

    def plus(self, other: "Share") -> "Share":
        return Share(self.output + other.output, self.moments + other.moments)

    def then(self, other: "Share") -> "Share":
        return Share(torch.cat([self.output, other.output], dim=1), torch.cat([self.moments, other.moments], dim=1))


class Memo(NamedTuple):
    """The shares that the next byte will need. They are kept only to save time, and can be computed again."""

    fine: Share  # of the latest fine readout
    previous_fine: Share  # of two vectors: the fine readout that the last byte read, and the latest one
    second: Share
    third: Share
    constants: Tensor  # B x 2 x 4D: the first layer applied to the norm's weight, and to the norm's bias


class Decoded(NamedTuple):
    hidden: Tensor  # B x T x D
    used_fine: Tensor  # B x D: the fine readout that each row's last real byte read
    memo: Memo | None


class Decoder(nn.Module):
    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        self.width = config.hidden_size
        self.norm = nn.LayerNorm(SHARES * self.width, config.norm_eps)
        self.up = nn.Linear(SHARES * self.width, config.decoder_expand * self.width)
        self.down = nn.Linear(config.decoder_expand * self.width, self.width)

    @property
    def uses_shares(self) -> bool:
        return is_plain(self.up, nn.Linear) and is_plain(self.norm, nn.LayerNorm)

    def share(self, slot: int, vectors: Tensor) -> Share:
        """`slot` says which of the five the vectors are."""
        columns = slice(slot * self.width, (slot + 1) * self.width)
        exact = wide(vectors)
        moments = torch.stack([exact.sum(-1), exact.square().sum(-1)], dim=-1)
        return Share(product_of(self.up, columns, with_bias=False)(vectors * self.norm.weight[columns]), moments)

    def memo(self, used_fine: Tensor, fine: Tensor, second: Tensor, third: Tensor) -> Memo:
        scale, bias = product_of(self.up, with_bias=False)(torch.stack([self.norm.weight, self.norm.bias]))
        return Memo(
            self.share(FINE, fine[:, None]),
            self.share(PREVIOUS_FINE, torch.stack([used_fine, fine], dim=1)),
            self.share(SECOND, second[:, None]),
            self.share(THIRD, third[:, None]),
            torch.stack([scale, bias + self.up.bias.to(bias.dtype)]).expand(len(fine), -1, -1),
        )

    def normalised(self, total: Share, constants: Tensor) -> Tensor:
        """The first layer's output, from the sum of the five shares."""
        mean, mean_square = (total.moments / (SHARES * self.width)).split(1, dim=-1)
        scale = ((mean_square - mean.square()).clamp(min=0) + self.norm.eps).rsqrt().to(total.output.dtype)
        centred = torch.addcmul(total.output, mean.to(scale.dtype), constants[:, :1], value=-1)
        return torch.addcmul(constants[:, 1:], centred, scale)

    def second_layer(self, first_layer: Tensor) -> Tensor:
        return F.gelu(self.down(F.gelu(first_layer)))

    def _first_layer_by_shares(
        self, context: Share, readouts: Readouts, memo: Memo, fine_at: Tensor, last_used: Tensor
    ) -> tuple[Tensor, Memo]:
        def extended(known: Share, slot: int, new: Tensor) -> Share:
            return known.then(self.share(slot, new)) if new.shape[1] else known

        new_fine, new_second, new_third = readouts.new
        fine, previous = extended(memo.fine, FINE, new_fine), extended(memo.previous_fine, PREVIOUS_FINE, new_fine)
        second, third = extended(memo.second, SECOND, new_second), extended(memo.third, THIRD, new_third)

        # A stretch is the run of bytes between two fine closes, and all its bytes read the same three latest readouts.
        # Their sum is built from the top down, so that no addition is done more often than its terms change.
        second_at, third_at = marks_before(readouts.closes[1]), marks_before(readouts.closes[2])
        stretches = fine.plus(second.plus(third.at(third_at)).at(second_at))
        # The byte before a stretch's first byte read the fine readout before; for the later bytes it read their own.
        for_first_bytes = stretches.plus(previous.between(0, -1))
        for_later_bytes = stretches.plus(previous.between(1, None))
        is_later_byte = ~prepend(True, readouts.closes[0])[:, :-1]
        entry = fine_at[:, :-1] + is_later_byte * stretches.output.shape[1]
        total = context.plus(for_first_bytes.then(for_later_bytes).at(entry))

        latest_fine = fine_at[:, -1:]
        after = Memo(
            fine.at(latest_fine),
            previous.at(torch.cat([last_used, latest_fine + 1], dim=1)),
            second.at(second_at[:, -1:]),
            third.at(third_at[:, -1:]),
            memo.constants,
        )
        return self.normalised(total, memo.constants), after

    def _first_layer_by_byte(self, context: Tensor, readouts: Readouts) -> Tensor:
        fine, second, third = readouts.by_byte()
        previous_fine = torch.cat([readouts.used_fine[:, None], fine[:, :-1]], dim=1)
        return self.up(self.norm(torch.cat([context, fine, previous_fine, second, third], dim=-1)))

    def forward(self, context: Share | Tensor, readouts: Readouts, counts: Tensor, memo: Memo | None) -> Decoded:
        """If `uses_shares`, pass the local contexts' share and a memo. Otherwise pass the contexts themselves."""
        # A byte reads the readout of the last pool that closed before it: 0 is the one from before the piece.
        fine_at = marks_before(readouts.closes[0])
        # In this table a byte's readout is one place further on. A row without real bytes keeps its `used_fine`.
        fine_table = torch.cat([readouts.used_fine[:, None], readouts.latest[0][:, None], readouts.new[0]], dim=1)
        used_after_so_many_bytes = prepend(0, fine_at + 1)
        last_used = used_after_so_many_bytes.gather(1, counts[:, None])

        if isinstance(context, Share):
            first_layer, memo = self._first_layer_by_shares(context, readouts, cast(Memo, memo), fine_at, last_used)
        else:
            first_layer, memo = self._first_layer_by_byte(context, readouts), None
        return Decoded(self.second_layer(first_layer), take_one(fine_table, last_used[:, 0]), memo)
