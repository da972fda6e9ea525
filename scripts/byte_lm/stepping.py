"""Decodes one row, a byte at a time, with few operator calls. `forward` is its reference, and a test holds it to that.

`forward` serves any batch, padding and length, so most of its calls for one byte are bookkeeping. Here counts and
lengths are Python numbers, the state is written in place, and a level does nothing but score an item until its pool
closes. It reads the layers' weights directly, so it suits only a model whose layers are all plain.

At this size a call costs more than its arithmetic, and so does finding a tensor on a module or taking a view of one.
So each class here looks up its tensors, and makes its buffers and their views, once.
"""

import filecmp
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate, count, repeat
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.byte_mamba import modeling_byte_mamba as network
from triptych.byte_mamba.extra_light import HASH_MODULUS, LightDecoder, Ngrams
from triptych.byte_mamba.generation_byte_mamba import ByteMambaCache
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM, MixerState, Share, State, product_of, wide

POSITIONS_AT_ONCE = 256  # the convolution's weight is read once for so many bytes
SHORT_VECTOR = 1024

Step = Callable[[Tensor], Tensor]


def gelu(x: Tensor) -> Tensor:
    """On a CPU, torch hands float32 to oneDNN, whose set-up takes longer than a short vector does in float64."""
    return F.gelu(x.double()).to(x.dtype) if x.is_cpu and x.numel() <= SHORT_VECTOR else F.gelu(x)


def norm_step(norm: nn.LayerNorm) -> Step:
    arguments, dtype = (norm.normalized_shape, norm.weight, norm.bias, norm.eps), norm.weight.dtype
    return lambda x: torch.layer_norm(x if x.dtype == dtype else x.to(dtype), *arguments)


def feedforward_step(layer: nn.Module) -> Step:
    own = cast(network.FeedForward, layer)
    norm, up, down = norm_step(own.norm), product_of(own.up), product_of(own.down)
    return lambda x: down(gelu(up(norm(x))))


class Sums:
    """A causal convolution's next outputs, as far as the inputs so far make them: one row for each of its taps."""

    def __init__(self, empty: Tensor) -> None:
        self.pending, self.total = empty.clone(), empty.clone()
        self.output, self._later, self._sooner = self.total[0], self.total[1:], self.pending[:-1]

    def add(self, *factors: Tensor) -> None:
        """Takes what the next input adds to each row, or the two factors of that, and fills `output`."""
        (torch.add if len(factors) == 1 else torch.addcmul)(self.pending, *factors, out=self.total)
        self._sooner.copy_(self._later)


class MixerStep:
    """All of a mixer that lies between its two linear layers."""

    def __init__(self, mixer: network.Mamba2, state: MixerState) -> None:
        self.ssm = state.ssm[0].clone()  # H x P x N
        self.ssm_rows = self.ssm.flatten(0, 1)
        self.taps = wide(mixer.conv1d.weight[:, 0].T).flip(0).contiguous()
        self.sums = Sums(wide(cast(Tensor, mixer.conv1d.bias)).repeat(len(self.taps), 1))
        for earlier in wide(state.conv[0]):
            self.sums.add(self.taps, earlier)
        self.values, self.B, self.C = self.sums.output.split([mixer.inner, mixer.d_state, mixer.d_state])
        self.values_by_head = self.values.view(mixer.heads, -1, 1)

        self.bias = F.pad(wide(mixer.dt_bias), (mixer.inner + mixer.channels, 0))
        self.projected = torch.empty_like(self.bias)
        self.gate, self.mixed, dt = self.projected.split([mixer.inner, mixer.channels, mixer.heads])
        self.dt, self.A = dt.view(-1, 1, 1), -wide(mixer.A_log).exp().view(-1, 1, 1)
        self.D = wide(mixer.D).repeat_interleave(mixer.inner // mixer.heads)
        self.scale, self.eps = wide(mixer.norm.weight), mixer.norm.eps

    def __call__(self, projected: Tensor) -> Tensor:
        torch.add(projected, self.bias, out=self.projected)  # which fills gate, mixed and dt
        self.sums.add(self.taps, self.mixed)
        F.silu(self.sums.output, inplace=True)  # which fills values, B and C
        dt = F.softplus(self.dt)
        self.ssm.mul_((dt * self.A).exp_()).addcmul_(self.values_by_head * dt, self.B)
        y = (self.values * self.D).addmv_(self.ssm_rows, self.C).mul_(F.silu(self.gate))
        return torch.rms_norm(y, y.shape, self.scale, self.eps)


class BlockStep:
    def __init__(self, block: network.Block, state: MixerState) -> None:
        self.norm, self.mixer = norm_step(block.norm), MixerStep(block.mixer, state)
        self.in_proj, self.out_proj = product_of(block.mixer.in_proj), product_of(block.mixer.out_proj)
        self.feedforward = feedforward_step(block.feedforward)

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
        hashes = list(accumulate(earlier * factor for earlier, factor in zip(reversed(self.ids), self.multipliers)))
        rows = [hashes[length - 1] % HASH_MODULUS % self.rows + self.rows * n for n, length in enumerate(self.lengths)]
        return self.mix(self.table.index_select(0, torch.tensor(rows, device=self.table.device)).view(-1))


class ContextStep:
    """The convolution is linear. So each byte adds a vector from a table to each output in its reach.

    What the positions add does not depend on the bytes, and is computed ahead.
    """

    def __init__(self, context: network.LocalContext, state: State) -> None:
        self.context, self.dtype = context, context.bytes.weight.dtype
        self.feedforward = None if context.feedforward is None else feedforward_step(context.feedforward)
        self.ngrams = None if context.ngrams is None else NgramStep(context.ngrams, cast(Tensor, state.ids)[0])
        self.by_position = None if context.positions is None else self._positions(int(state.position))
        reaches = self._reach(torch.cat([wide(context.bytes.weight), wide(state.embeddings[0])])).unbind()
        self.by_byte, self.sums = reaches[: len(context.bytes.weight)], Sums(torch.zeros_like(reaches[0]))
        for reach in reaches[len(self.by_byte) :]:
            self.sums.add(reach)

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

    def __call__(self, byte: int) -> Tensor:
        self.sums.add(self.by_byte[byte])
        x = self.sums.output
        if self.by_position is not None:
            x = x + next(self.by_position)
        if self.ngrams is not None:
            x = x + self.ngrams(byte)
        if x is self.sums.output or x.dtype != self.dtype:  # a level keeps its items, and the buffer is written again
            x = x.to(self.dtype, copy=True)
        return x if self.feedforward is None else x + self.feedforward(x)


class _Level:
    def __init__(self, level: network.Level, state: network.LevelState) -> None:
        self.closer = network.Closer(level.rule, int(state.pool.length), state.history[0].cpu().numpy())
        self.close_head, self.close_offset = feedforward_step(level.close_head), level.close_offset
        self.weight_head, self.lengths = feedforward_step(level.weight_head), level.lengths.weight.unbind()
        self.pool_up, self.pool_down = product_of(level.pool_up), product_of(level.pool_down)
        self.blocks = [BlockStep(cast(network.Block, block), own) for block, own in zip(level.blocks, state.mixers)]
        self.pool_norm, self.readout_norm = norm_step(level.pool_norm), norm_step(level.readout_norm)
        self.earlier = state.pool if self.closer.length else None  # the part of the open pool that `forward` read
        self.items: list[Tensor] = []

    def _summary(self) -> Tensor:
        """The weight head runs on the whole pool at once, so that its weights are read once."""
        items, first, last = torch.stack(self.items), self.items[0], self.items[-1]
        logits, values = wide(self.weight_head(items)), wide(items)
        if self.earlier is not None:
            logits, values = torch.cat([self.earlier.log_weight[None], logits]), torch.cat([self.earlier.mean, values])
            first = self.earlier.first[0]
        self.earlier, self.items = None, []
        return torch.cat([(logits.softmax(0) * values).sum(0), first, last]).to(last.dtype)

    def __call__(self, item: Tensor, control: float) -> Tensor | None:
        """The new readout, if the pool closes. The close head runs only if the rules leave the decision to it."""
        self.items.append(item)
        if (needed := self.closer.next_item()) > 1:
            return None
        if needed > 0:
            logit = self.close_head(item).item() + self.close_offset + control
            if not (1 + math.tanh(logit / 2)) / 2 >= needed:  # the sigmoid, in a form that cannot overflow
                return None
        x = self.pool_norm(self.pool_down(gelu(self.pool_up(self._summary())))) + self.lengths[self.closer.close()]
        for block in self.blocks:
            x = block(x)
        return self.readout_norm(x)


def _pool(levels: Sequence[_Level], item: Tensor, control: Iterable[float]) -> list[Tensor]:
    """The new readouts, from the fine level up to the last that closes."""
    readouts = []
    for level, nudge in zip(levels, control):
        if (readout := level(item, nudge)) is None:
            break
        readouts.append(item := readout)
    return readouts


class LightStepper:
    """Each call takes an id, and gives the decoder's output."""

    def __init__(self, model: ByteMambaForCausalLM, state: State) -> None:
        self.context, decoder = ContextStep(model.context, state), cast(LightDecoder, model.decoder)
        self.levels = list(map(_Level, model.levels, state.levels))
        self.blocks = list(map(BlockStep, decoder.blocks, state.byte_mixers))
        self.layers = list(map(feedforward_step, decoder.layers))
        self.norm, self.readers = norm_step(decoder.norm), list(map(product_of, decoder.readers))
        self.narrowed = [reader(level.readout[0]) for reader, level in zip(self.readers, state.levels)]

    def __call__(self, byte: int) -> Tensor:
        x = self.context(byte)
        for number, readout in enumerate(_pool(self.levels, x, repeat(0.0))):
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

    def __init__(self, model: ByteMambaForCausalLM, state: State) -> None:
        self.context, memo = ContextStep(model.context, state), cast(network.Memo, state.memo)
        self.levels = list(map(_Level, model.levels, state.levels))
        self.decoder, self.constants = cast(network.Decoder, model.decoder), memo.constants
        self.controller, self.gain = cast(nn.Module, model.controller), model.config.controller_gain
        self.control = state.control[0].tolist()
        self.latest = list(memo.latest)  # the share of each level's latest readout
        self._add_up(memo.previous_fine.between(0, 1), memo.previous_fine.between(1, 2))

    def _add_up(self, for_next_byte: Share, for_later_bytes: Share) -> None:
        """The arguments are shares of the fine readout that the byte before reads."""
        latest = reduce(Share.plus, self.latest)
        self.next, self.later, self.previous = latest.plus(for_next_byte), latest.plus(for_later_bytes), for_later_bytes

    def __call__(self, byte: int) -> Tensor:
        item, decoder = self.context(byte), self.decoder
        total = decoder.share(network.CONTEXT, item[None, None]).plus(self.next)
        hidden, self.next = decoder.second_layer(decoder.normalised(total, self.constants)[0, 0]), self.later
        if readouts := _pool(self.levels, item, self.control):
            self.latest[: len(readouts)] = map(decoder.share, network.LEVEL_SLOTS, readouts)
            self._add_up(self.previous, decoder.share(network.PREVIOUS_FINE, readouts[0]))
        if self.gain:
            self.control = network.nudges(self.controller, hidden, self.gain).tolist()
        return hidden


@torch.inference_mode()
def stepper(model: ByteMambaForCausalLM, cache: ByteMambaCache) -> Callable[[int], Tensor] | None:
    """A quick function from the next id to its logits, for the one row of `cache`, which it leaves as it is.

    It is None if the model has adapters or hooks, is compiled or training, or runs other code than this release's.
    Call it in inference mode.
    """
    # A model that `AutoModel` loaded has classes of its own, from its folder's copy of the code.
    code = inspect.getmodule(type(model))
    if code is None or not filecmp.cmp(inspect.getfile(code), inspect.getfile(ByteMambaForCausalLM), shallow=False):
        return None
    if model.training or not all(map(code.is_plain, model.modules())):
        return None
    state = model._starting_state(1, cache.state, None)
    with model._at_precision():
        decode = LightStepper(model, state) if model.config.light_decoder else PublishedStepper(model, state)
    head, dtype = product_of(model.lm_head), model.dtype

    def step(byte: int) -> Tensor:
        with model._at_precision():
            hidden = decode(byte)
        return wide(head(hidden.to(dtype)))

    return step
