"""Decodes one row, a byte at a time, with few operator calls. `forward` is its reference, and a test holds it to that.

`forward` serves any batch, padding and length, so most of its calls for one byte are bookkeeping. Here counts and
lengths are Python numbers, the state is written in place, and a level does nothing but score an item until its pool
closes. It reads the layers' weights directly, so it suits only a model without adapters or hooks.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import State
from .closing import Closer
from .controller import COMPRESS, REFRESH, action_logits
from .decoder import CONTEXT, FINE, PREVIOUS_FINE, SECOND, Decoder, Memo, Share
from .layers import FeedForward
from .levels import Block, Level, LevelState
from .light_decoder import LightDecoder
from .local_context import LocalContext
from .mixer import MixerState
from .ngrams import HASH_MODULUS
from .rows import wide

POSITIONS_AT_ONCE = 128  # the convolution's weight is read once for so many bytes


def can_step(model: nn.Module) -> bool:
    """Whether every layer is torch's or ours, with nothing added to it."""
    homes = ("torch.nn.modules", __name__.rpartition(".")[0])
    return all(type(tensor) is nn.Parameter for tensor in model.parameters()) and all(
        type(layer).__module__.rpartition(".")[0] in homes
        and "forward" not in vars(layer)
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        for layer in model.modules()
    )


class _Norm:
    """This class and the next two hold their tensors directly, since finding them on a module takes time."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        self.arguments = (norm.normalized_shape, norm.weight, norm.bias, norm.eps)
        self.dtype = norm.weight.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return torch.layer_norm(x if x.dtype == self.dtype else x.to(self.dtype), *self.arguments)


class _FeedForward:
    def __init__(self, layer: FeedForward) -> None:
        self.norm = _Norm(layer.norm)
        self.up, self.down = (layer.up.weight, layer.up.bias), (layer.down.weight, layer.down.bias)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(F.gelu(F.linear(self.norm(x), *self.up)), *self.down)


class _Block:
    def __init__(self, block: Block, state: MixerState) -> None:
        mixer = block.mixer
        self.norm, self.feedforward = _Norm(block.norm), _FeedForward(block.feedforward)
        self.in_proj, self.out_proj = mixer.in_proj.weight, mixer.out_proj.weight
        self.sizes, self.parts = [mixer.inner, mixer.channels, mixer.heads], [mixer.inner, mixer.d_state, mixer.d_state]
        self.taps, self.conv_bias = (
            wide(mixer.conv1d.weight[:, 0].T).contiguous(),
            wide(cast(Tensor, mixer.conv1d.bias)),
        )
        self.dt_bias, self.A, self.D = wide(mixer.dt_bias), -wide(mixer.A_log).exp(), wide(mixer.D)[:, None]
        self.scale, self.eps = wide(mixer.norm.weight), mixer.norm.eps
        self.history, self.ssm = wide(state.conv[0]), state.ssm[0].clone()  # H x P x N

    def __call__(self, x: Tensor) -> Tensor:
        gate, mixed, dt = F.linear(self.norm(x), self.in_proj).to(self.ssm.dtype).split_with_sizes(self.sizes)
        window = torch.cat([self.history, mixed[None]])
        self.history = window[1:]
        values, B, C = F.silu((window * self.taps).sum(0).add_(self.conv_bias)).split_with_sizes(self.parts)
        dt, values = F.softplus(dt + self.dt_bias), values.view(len(dt), -1)
        self.ssm.mul_((dt * self.A).exp_().view(-1, 1, 1)).addcmul_((values * dt[:, None])[..., None], B)
        y = (self.ssm * C).sum(-1).addcmul_(values, self.D).view(-1).mul_(F.silu(gate))
        y = y.mul_(y.square().mean().add_(self.eps).rsqrt_()).mul_(self.scale)
        x = x + F.linear(y.to(x.dtype), self.out_proj)
        return x.add_(self.feedforward(x))


class _Context:
    """The convolution is linear. So each byte and each position adds a vector from a table to each output in reach."""

    def __init__(self, context: LocalContext, state: State) -> None:
        self.context, self.ngrams, self.dtype = context, context.ngrams, context.bytes.weight.dtype
        self.feedforward = None if context.feedforward is None else _FeedForward(context.feedforward)
        self.by_byte = self._reach(context.bytes.weight)
        self.by_position = None if context.positions is None else self._positions(int(state.position))
        # What the bytes so far add to the next outputs. Its last row is always zero.
        self.pending = torch.zeros_like(self.by_byte[0])
        for reach in self._reach(state.embeddings[0]):
            self._advance(reach)
        self.ids = deque(
            [] if state.ids is None else state.ids[0].tolist(), self.ngrams.history + 1 if self.ngrams else 0
        )

    def _reach(self, embeddings: Tensor) -> Tensor:
        """N x D gives N x conv_width x D: what each adds to its own output, and then to the later ones."""
        with torch.autocast(embeddings.device.type, enabled=False):
            embeddings = wide(embeddings)
            reach = torch.einsum("ni,oik->nko", embeddings, wide(self.context.conv.weight)).flip(1)
        reach[:, 0] += embeddings
        return reach.contiguous()

    def _positions(self, first: int) -> Iterator[Tensor]:
        table = cast(nn.Embedding, self.context.positions).weight
        for start in count(first, POSITIONS_AT_ONCE):
            yield from self._reach(table[torch.arange(start, start + POSITIONS_AT_ONCE) % len(table)])

    def _advance(self, reach: Tensor) -> Tensor:
        total = self.pending + reach
        self.pending[:-1] = total[1:]
        return total[0]

    def _ngram_rows(self, byte: int) -> list[int]:
        assert self.ngrams is not None
        self.ids.append(byte)
        hashes, total, rows = [], 0, self.ngrams.rows
        for earlier, multiplier in zip(reversed(self.ids), self.ngrams.multipliers):
            hashes.append(total := total + earlier * multiplier)
        return [hashes[length - 1] % HASH_MODULUS % rows + rows * n for n, length in enumerate(self.ngrams.lengths)]

    def __call__(self, byte: int) -> Tensor:
        reach = self.by_byte[byte]
        x = self._advance(reach if self.by_position is None else reach + next(self.by_position)).to(self.dtype)
        if self.ngrams is not None:
            rows = self.ngrams.table.weight.index_select(0, torch.tensor(self._ngram_rows(byte), device=x.device))
            x = x + F.linear(rows.view(-1), self.ngrams.mix.weight)
        return x if self.feedforward is None else x + self.feedforward(x)


class _Level:
    def __init__(self, level: Level, state: LevelState) -> None:
        self.level, self.closer = level, Closer(level.rule, int(state.pool.length), state.history[0].cpu().numpy())
        self.close_head, self.weight_head = _FeedForward(level.close_head), _FeedForward(level.weight_head)
        self.blocks = [_Block(cast(Block, block), own) for block, own in zip(level.blocks, state.mixers)]
        self.pool_norm, self.readout_norm = _Norm(level.pool_norm), _Norm(level.readout_norm)
        self.earlier = state.pool if self.closer.length else None  # the part of the open pool that `forward` read
        self.items: list[Tensor] = []

    def _summary(self) -> Tensor:
        """The weight head runs on the whole pool at once, so that its weights are read once."""
        items, first = torch.stack(self.items), self.items[0]
        logits, values = wide(self.weight_head(items)[:, 0]), wide(items)
        if self.earlier is not None:
            logits, values = torch.cat([self.earlier.log_weight, logits]), torch.cat([self.earlier.mean, values])
            first = self.earlier.first[0]
        mean = (logits.softmax(0)[:, None] * values).sum(0)
        self.earlier, self.items = None, []
        return torch.cat([mean, first, items[-1]]).to(items.dtype)

    def __call__(self, item: Tensor, control: float) -> Tensor | None:
        """The new readout, if the pool closes."""
        self.items.append(item)
        needed, level = self.closer.next_item(), self.level
        if needed > 1:
            return None
        if needed > 0:
            logit = wide(self.close_head(item)) + (level.close_offset + control)
            if not float(logit.float().sigmoid()) >= needed:
                return None
        length = self.closer.close()
        x = self.pool_norm(level.pool_down(F.gelu(level.pool_up(self._summary())))) + level.lengths.weight[length]
        for block in self.blocks:
            x = block(x)
        return self.readout_norm(x)


def _pool(levels: Sequence[_Level], item: Tensor, control: Sequence[float]) -> list[Tensor]:
    """The new readouts, from the fine level up to the last that closes."""
    readouts = []
    for level, nudge in zip(levels, control):
        if (readout := level(item, nudge)) is None:
            break
        readouts.append(item := readout)
    return readouts


class LightStepper:
    """Each call takes an id, and gives the decoder's output."""

    def __init__(self, context: LocalContext, levels: Sequence[Level], decoder: LightDecoder, state: State) -> None:
        self.context, self.levels = _Context(context, state), list(map(_Level, levels, state.levels))
        self.blocks = list(map(_Block, decoder.blocks, state.byte_mixers))
        self.layers, self.norm = [_FeedForward(cast(FeedForward, one)) for one in decoder.layers], _Norm(decoder.norm)
        self.readers = list(decoder.readers) if levels else []
        self.narrowed = [reader(level.readout[0]) for reader, level in zip(self.readers, state.levels)]
        self.no_control = [0.0] * len(levels)

    def __call__(self, byte: int) -> Tensor:
        x = self.context(byte)
        for number, readout in enumerate(_pool(self.levels, x, self.no_control)):
            self.narrowed[number] = self.readers[number](readout)
        for vector in self.narrowed:
            x = x + vector
        for block in self.blocks:
            x = block(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.norm(x)


class PublishedStepper:
    """The same for the published decoder, with its controller."""

    def __init__(
        self,
        context: LocalContext,
        levels: Sequence[Level],
        decoder: Decoder,
        controller: nn.Module,
        gain: float,
        state: State,
    ) -> None:
        self.context, self.levels = _Context(context, state), list(map(_Level, levels, state.levels))
        self.decoder, self.controller, self.gain, self.control = decoder, controller, gain, state.control[0].tolist()
        memo = cast(Memo, state.memo)
        self.constants, self.fine, self.upper = memo.constants, memo.fine, [memo.second, memo.third]
        self._add_up(memo.previous_fine.between(0, 1), memo.previous_fine.between(1, 2))

    def _add_up(self, for_next_byte: Share, for_later_bytes: Share) -> None:
        """The arguments are shares of the fine readout that the byte before reads."""
        latest = self.fine.plus(self.upper[0]).plus(self.upper[1])
        self.next, self.later, self.previous = latest.plus(for_next_byte), latest.plus(for_later_bytes), for_later_bytes

    def __call__(self, byte: int) -> Tensor:
        item, decoder = self.context(byte), self.decoder
        total, self.next = decoder.share(CONTEXT, item[None, None]).plus(self.next), self.later
        hidden = F.gelu(decoder.down(F.gelu(decoder.normalised(total, self.constants))))
        if readouts := [readout[None, None] for readout in _pool(self.levels, item, self.control)]:
            self.fine = decoder.share(FINE, readouts[0])
            for number, readout in enumerate(readouts[1:]):
                self.upper[number] = decoder.share(SECOND + number, readout)
            self._add_up(self.previous, decoder.share(PREVIOUS_FINE, readouts[0]))
        if self.gain:
            actions = action_logits(self.controller, hidden)[0, 0].softmax(-1).tolist()
            self.control = [self.gain * (level[REFRESH] - level[COMPRESS]) for level in actions]
        return hidden[0, 0]
