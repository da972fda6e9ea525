"""Decodes one row, a byte at a time, with few operator calls. `forward` is its reference, and a test holds it to that.

`forward` serves any batch, padding and length, so most of its calls for one byte are bookkeeping. Here counts and
lengths are Python numbers, the state is written in place, and a level does nothing but score an item until its pool
closes. It reads the layers' weights directly, so it suits only a model whose layers are all plain.
"""

import filecmp
import inspect
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import cast

import torch
from torch import Tensor, nn

from triptych.byte_lm.step_layers import BlockStep, ContextStep, FeedForwardStep, NormStep, gelu
from triptych.byte_mamba.extra_light import LightDecoder
from triptych.byte_mamba.generation_byte_mamba import ByteMambaCache
from triptych.byte_mamba.modeling_byte_mamba import (
    CONTEXT,
    LEVEL_SLOTS,
    PREVIOUS_FINE,
    Block,
    ByteMambaForCausalLM,
    Closer,
    Decoder,
    FeedForward,
    Level,
    LevelState,
    LocalContext,
    Memo,
    Share,
    State,
    nudges,
    product_of,
    wide,
)


class _Level:
    def __init__(self, level: Level, state: LevelState) -> None:
        self.closer = Closer(level.rule, int(state.pool.length), state.history[0].cpu().numpy())
        self.close_head, self.close_offset = FeedForwardStep(level.close_head), level.close_offset
        self.weight_head, self.lengths = FeedForwardStep(level.weight_head), level.lengths.weight.unbind()
        self.pool_up, self.pool_down = product_of(level.pool_up), product_of(level.pool_down)
        self.blocks = [BlockStep(cast(Block, block), own) for block, own in zip(level.blocks, state.mixers)]
        self.pool_norm, self.readout_norm = NormStep(level.pool_norm), NormStep(level.readout_norm)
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
        self.context = ContextStep(context, state)
        self.levels = list(map(_Level, levels, state.levels))
        self.blocks = list(map(BlockStep, decoder.blocks, state.byte_mixers))
        self.layers = [FeedForwardStep(cast(FeedForward, layer)) for layer in decoder.layers]
        self.norm, self.readers = NormStep(decoder.norm), list(map(product_of, decoder.readers))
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
        self.context, memo = ContextStep(context, state), cast(Memo, state.memo)
        self.levels = list(map(_Level, levels, state.levels))
        self.decoder, self.constants = decoder, memo.constants
        self.controller, self.gain, self.control = controller, gain, state.control[0].tolist()
        self.latest = list(memo.latest)  # the share of each level's latest readout
        self._add_up(memo.previous_fine.between(0, 1), memo.previous_fine.between(1, 2))

    def _add_up(self, for_next_byte: Share, for_later_bytes: Share) -> None:
        """The arguments are shares of the fine readout that the byte before reads."""
        latest = reduce(Share.plus, self.latest)
        self.next, self.later, self.previous = latest.plus(for_next_byte), latest.plus(for_later_bytes), for_later_bytes

    def __call__(self, byte: int) -> Tensor:
        item, decoder = self.context(byte), self.decoder
        first_layer = decoder.normalised(decoder.share(CONTEXT, item).plus(self.next), self.constants)
        hidden, self.next = decoder.second_layer(first_layer[0, 0]), self.later
        if readouts := _pool(self.levels, item, self.control):
            self.latest[: len(readouts)] = map(decoder.share, LEVEL_SLOTS, readouts)
            self._add_up(self.previous, decoder.share(PREVIOUS_FINE, readouts[0]))
        if self.gain:
            self.control = nudges(self.controller, hidden, self.gain).tolist()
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
    state, parts = model._starting_state(1, cache.state, None), (model.context, model.levels)
    decode: Callable[[int], Tensor]
    with model._at_precision():
        if model.controller is None:
            decode = LightStepper(*parts, cast(LightDecoder, model.decoder), state)
        else:
            gain = model.config.controller_gain
            decode = PublishedStepper(*parts, cast(Decoder, model.decoder), model.controller, gain, state)
    head, dtype = product_of(model.lm_head), model.dtype

    def step(byte: int) -> Tensor:
        with model._at_precision():
            hidden = decode(byte)
        return wide(head(hidden.to(dtype)))

    return step
