"""The layers as stepping.py runs them: on one vector, with their state written in place.

At this size a call costs more than its arithmetic, and so does finding a tensor on a module or taking a view of one.
So each class here looks up its tensors, and makes its buffers and their views, once.
"""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.byte_mamba.extra_light import HASH_MODULUS, Ngrams
from triptych.byte_mamba.modeling_byte_mamba import (
    Block,
    FeedForward,
    LocalContext,
    Mamba2,
    MixerState,
    State,
    product_of,
    wide,
)

POSITIONS_AT_ONCE = 256  # the convolution's weight is read once for so many bytes
SHORT_VECTOR = 1024


def gelu(x: Tensor) -> Tensor:
    """On a CPU, torch hands float32 to oneDNN, whose set-up takes longer than a short vector does in float64."""
    return F.gelu(x.double()).to(x.dtype) if x.is_cpu and x.numel() <= SHORT_VECTOR else F.gelu(x)


class NormStep:
    def __init__(self, norm: nn.LayerNorm) -> None:
        self.arguments = (norm.normalized_shape, norm.weight, norm.bias, norm.eps)
        self.dtype = norm.weight.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return torch.layer_norm(x if x.dtype == self.dtype else x.to(self.dtype), *self.arguments)


class FeedForwardStep:
    def __init__(self, layer: FeedForward) -> None:
        self.norm, self.up, self.down = NormStep(layer.norm), product_of(layer.up), product_of(layer.down)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(gelu(self.up(self.norm(x))))


class Sums:
    """A causal convolution's next outputs, as far as the inputs so far make them: one row for each of its taps.

    A step writes `pending`, plus what its own input adds to each row, into `total`. Then `first` is the output.
    """

    def __init__(self, empty: Tensor) -> None:
        self.pending, self.total = empty.clone(), empty.clone()
        self.first, self._later, self._sooner = self.total[0], self.total[1:], self.pending[:-1]

    def move_on(self) -> None:
        self._sooner.copy_(self._later)


class MixerStep:
    """All of a mixer that lies between its two linear layers."""

    def __init__(self, mixer: Mamba2, state: MixerState) -> None:
        self.ssm = state.ssm[0].clone()  # H x P x N
        self.ssm_rows = self.ssm.flatten(0, 1)
        self.taps = wide(mixer.conv1d.weight[:, 0].T).flip(0).contiguous()
        self.sums = Sums(wide(cast(Tensor, mixer.conv1d.bias)).repeat(len(self.taps), 1))
        for earlier in wide(state.conv[0]):
            self._convolve(earlier)
        self.values, self.B, self.C = self.sums.first.split([mixer.inner, mixer.d_state, mixer.d_state])
        self.values_by_head = self.values.view(mixer.heads, -1, 1)

        self.bias = F.pad(wide(mixer.dt_bias), (mixer.inner + mixer.channels, 0))
        self.projected = torch.empty_like(self.bias)
        self.gate, self.mixed, dt = self.projected.split([mixer.inner, mixer.channels, mixer.heads])
        self.dt, self.A = dt.view(-1, 1, 1), -wide(mixer.A_log).exp().view(-1, 1, 1)
        self.D = wide(mixer.D).repeat_interleave(mixer.inner // mixer.heads)
        self.scale, self.eps = wide(mixer.norm.weight), mixer.norm.eps

    def _convolve(self, mixed: Tensor) -> None:
        torch.addcmul(self.sums.pending, self.taps, mixed, out=self.sums.total)
        self.sums.move_on()

    def __call__(self, projected: Tensor) -> Tensor:
        torch.add(projected, self.bias, out=self.projected)  # which fills gate, mixed and dt
        self._convolve(self.mixed)
        F.silu(self.sums.first, inplace=True)  # which fills values, B and C
        dt = F.softplus(self.dt)
        self.ssm.mul_((dt * self.A).exp_()).addcmul_(self.values_by_head * dt, self.B)
        y = (self.values * self.D).addmv_(self.ssm_rows, self.C).mul_(F.silu(self.gate))
        return torch.rms_norm(y, y.shape, self.scale, self.eps)


class BlockStep:
    def __init__(self, block: Block, state: MixerState) -> None:
        self.norm, self.mixer = NormStep(block.norm), MixerStep(block.mixer, state)
        self.in_proj, self.out_proj = product_of(block.mixer.in_proj), product_of(block.mixer.out_proj)
        self.feedforward = FeedForwardStep(block.feedforward)

    def __call__(self, x: Tensor) -> Tensor:
        y = self.mixer(self.in_proj(self.norm(x)))
        x = x + self.out_proj(y if y.dtype == x.dtype else y.to(x.dtype))
        return x.add_(self.feedforward(x))


class NgramStep:
    def __init__(self, ngrams: Ngrams, earlier_ids: Tensor) -> None:
        self.table, self.mix = ngrams.table.weight, product_of(ngrams.mix)
        self.multipliers, self.lengths, self.rows = ngrams.multipliers, ngrams.lengths, ngrams.rows
        self.ids = deque(earlier_ids.tolist(), ngrams.history + 1)

    def __call__(self, byte: int) -> Tensor:
        self.ids.append(byte)
        hashes, total = [], 0
        for earlier, multiplier in zip(reversed(self.ids), self.multipliers):
            hashes.append(total := total + earlier * multiplier)
        rows = [hashes[length - 1] % HASH_MODULUS % self.rows + self.rows * n for n, length in enumerate(self.lengths)]
        return self.mix(self.table.index_select(0, torch.tensor(rows, device=self.table.device)).view(-1))


class ContextStep:
    """The convolution is linear. So each byte adds a vector from a table to each output in its reach.

    What the positions add does not depend on the bytes, and is computed ahead.
    """

    def __init__(self, context: LocalContext, state: State) -> None:
        self.context, self.dtype = context, context.bytes.weight.dtype
        self.feedforward = None if context.feedforward is None else FeedForwardStep(context.feedforward)
        self.ngrams = None if context.ngrams is None else NgramStep(context.ngrams, cast(Tensor, state.ids)[0])
        self.by_position = None if context.positions is None else self._positions(int(state.position))
        reaches = self._reach(torch.cat([wide(context.bytes.weight), wide(state.embeddings[0])])).unbind()
        self.by_byte, self.sums = reaches[: len(context.bytes.weight)], Sums(torch.zeros_like(reaches[0]))
        for reach in reaches[len(self.by_byte) :]:
            self._convolve(reach)

    def _reach(self, embeddings: Tensor) -> Tensor:
        """N x D gives N x conv_width x D: what each adds to its own output, and then to the later ones."""
        with torch.autocast(embeddings.device.type, enabled=False):
            reach = torch.einsum("ni,oik->nko", embeddings, wide(self.context.conv.weight)).flip(1)
        reach[:, 0] += embeddings
        return reach.contiguous()

    def _positions(self, first: int) -> Iterator[Tensor]:
        table = cast(nn.Embedding, self.context.positions).weight
        earlier = table.new_zeros(self.context.conv_width - 1, table.shape[1])  # the state's embeddings include theirs
        for start in count(first, POSITIONS_AT_ONCE):
            rows = table[torch.arange(start, start + POSITIONS_AT_ONCE) % len(table)]
            joined = torch.cat([earlier, rows])
            earlier = joined[POSITIONS_AT_ONCE:]
            yield from wide(rows) + self.context.convolve(joined[None])[0]

    def _convolve(self, reach: Tensor) -> None:
        torch.add(self.sums.pending, reach, out=self.sums.total)
        self.sums.move_on()

    def __call__(self, byte: int) -> Tensor:
        self._convolve(self.by_byte[byte])
        x = self.sums.first
        if self.by_position is not None:
            x = x + next(self.by_position)
        if self.ngrams is not None:
            x = x + self.ngrams(byte)
        if x is self.sums.first or x.dtype != self.dtype:  # a level keeps its items, and the buffer is written again
            x = x.to(self.dtype, copy=True)
        return x if self.feedforward is None else x + self.feedforward(x)
