"""A language model over raw bytes: three nested levels of Mamba-2, each of which runs only when a pool closes.

Training, scoring and generation share one path: `_advance` takes a state and any number of bytes.

The controller makes the pools depend on the decoder, which itself depends on the pools. So in eval mode `_advance`
guesses the controller's output, runs all bytes in parallel, and repeats that until the pools stop changing. Everything
before the first changed decision is already final, so the loop ends, and its result is that of byte-by-byte decoding.

In shapes, B is the batch, T the bytes of a row, and D the model's width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from .cache import ByteMambaCache, State, map_tensors
from .configuration_byte_mamba import LEVELS, ByteMambaConfig
from .controller import ACTIONS, Controller, action_logits, control_by_byte
from .decoder import CONTEXT, Decoder, Readouts, Share
from .generation import ByteGenerationMixin
from .layers import QuietLinear
from .levels import Level, Scored
from .local_context import LocalContext, PositionTable
from .losses import Decisions, next_ids, pooling_losses
from .mixer import GatedNorm, Mamba2
from .precision import PrecisionMixin
from .rows import Packing, take_one, valid_items, wide

# Eval mode reads its input in pieces of this size. That bounds the memory, and the work that a changed pool repeats.
PIECE_BYTES = 1024
# A call with fewer bytes x D x D than this is too brief to gain from precision.py's faster float32 products.
# That is a call of under 57 bytes at the small preset, and no call at release size.
BRIEF_WORK = 2**21
QUIET_SCALE = 0.2  # the size of a QuietLinear's first weights, against another layer's


@dataclass
class ByteMambaOutput(ModelOutput):
    loss: Tensor | None = None  # lm_loss, plus close_loss and controller_loss in training mode
    logits: Tensor | None = None  # B x T x vocabulary
    cache: ByteMambaCache | None = None
    closes: Tensor | None = None  # B x T x levels: true where a pool closed after the byte
    lm_loss: Tensor | None = None  # the cross-entropy of the next byte, in nats
    close_loss: Tensor | None = None
    controller_loss: Tensor | None = None

    @property
    def past_key_values(self) -> ByteMambaCache | None:
        return self.cache

    cache_params = past_key_values


class Pass(NamedTuple):
    """One parallel pass over a piece of the input, under a guess at the controller's output."""

    hidden: Tensor  # B x T x D: the decoder's output
    scored: list[Scored]  # by level, up to the highest that has items
    item_bytes: list[Tensor]  # by level, B x items: the byte at which the level decides about each item
    readouts: Readouts
    state: State

    def closes_by_byte(self) -> Tensor:
        """B x T x levels."""
        fine_closes = self.readouts.closes[0]
        marks = fine_closes.new_zeros(*fine_closes.shape, LEVELS)
        for number, (at, closes) in enumerate(zip(self.item_bytes, self.readouts.closes)):
            rows = closes.nonzero()[:, 0]
            marks[rows, at[closes], number] = True
        return marks


class Reading(NamedTuple):
    """The results for a whole input, with each row's real bytes first."""

    logits: Tensor
    closes: Tensor
    last_pass: Pass  # over the last piece, which in training is the only one


class ByteMambaForCausalLM(PrecisionMixin, PreTrainedModel, ByteGenerationMixin):
    config_class = ByteMambaConfig
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False
    _is_stateful = True
    _no_split_modules = ["Block"]

    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__(config)
        config.check()
        self.context = LocalContext(config)
        self.levels = cast(Sequence[Level], nn.ModuleList(Level(config, level) for level in range(LEVELS)))
        self.decoder = Decoder(config)
        self.lm_head = QuietLinear(config.hidden_size, config.vocab_size, bias=False)
        self.controller = Controller(config.hidden_size, LEVELS * ACTIONS)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.context.bytes

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Conv1d):
            scale = 0.0 if isinstance(module, Controller) else QUIET_SCALE if isinstance(module, QuietLinear) else 1.0
            inputs = module.weight[0].numel()
            bound = scale * (3 / inputs) ** 0.5  # at a scale of 1, the output has the input's variance
            init.uniform_(module.weight, -bound, bound)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=0.01 if isinstance(module, PositionTable) else 0.5)
        elif isinstance(module, nn.LayerNorm | GatedNorm):
            init.ones_(module.weight)
        elif isinstance(module, Level):
            init.normal_(module.start)
        elif isinstance(module, Mamba2):
            module.init_own_parameters()
        if isinstance(bias := getattr(module, "bias", None), Tensor):
            init.zeros_(bias)

    @classmethod
    def from_pretrained(
        cls, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Self | tuple[Self, dict[str, Any]]:
        """As in transformers, but weights that don't match the config are an error."""
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        for kind, fault in (
            ("missing_keys", "the checkpoint lacks"),
            ("unexpected_keys", "the config has no place for"),
        ):
            if names := sorted(info[kind]):
                raise ValueError(f"{fault} {len(names)} tensors: {', '.join(names[:5])}")
        return (model, info) if output_loading_info else model

    def _first_state(self, batch: int) -> State:
        levels = tuple(level.first_state() for level in self.levels)
        fine = levels[0].readout
        one_row = State(
            position=fine.new_zeros(1, dtype=torch.long),
            embeddings=fine.new_zeros(1, self.config.context_conv_width - 1, self.config.hidden_size),
            levels=levels,
            used_fine=fine,
            control=wide(fine.new_zeros(1, LEVELS)),
            memo=None,
        )
        return map_tensors(lambda tensor: tensor.expand(batch, *tensor.shape[1:]), one_row)

    def _starting_state(self, batch: int, cached: State | None, restart: Tensor | None) -> State:
        if cached is None:
            state = self._first_state(batch)
        elif len(cached.position) != batch:
            raise ValueError(f"the cache holds {len(cached.position)} rows, but the input has {batch}")
        elif restart is None:
            state = cached
        else:

            def by_row(fresh: Tensor, old: Tensor) -> Tensor:
                return torch.where(restart.view(-1, *[1] * (fresh.dim() - 1)), fresh, old)

            state = map_tensors(by_row, self._first_state(batch), cached)
        memo = state.memo or self.decoder.memo(state.used_fine, *(level.readout for level in state.levels))
        return state._replace(memo=memo)

    def _pass(self, fine: Scored, context: Share, state: State, control: Tensor, given: Tensor | None) -> Pass:
        """`control` is the guess at the controller's output, and `given` the caller's own closes, if there are any."""
        batch, length, _ = fine.items.shape
        scored, item_bytes = [fine], [torch.arange(length, device=control.device).expand(batch, -1)]
        closes: list[Tensor] = []
        new_readouts, states = [], list(state.levels)
        for number, level in enumerate(self.levels):
            if number >= len(scored):  # no pool closed below, so this level has no items
                closes.append(closes[0][:, :0])
                new_readouts.append(fine.items[:, :0])
                continue
            at = item_bytes[number]
            if given is None:
                closes.append(level.decide(scored[number], control[..., number].gather(1, at), states[number]))
            else:
                closes.append(given[..., number].gather(1, at) & valid_items(scored[number].counts, at.shape[1]))
            pooled = level(scored[number], closes[number], states[number])
            new_readouts.append(pooled.readouts)
            states[number] = pooled.state
            if number + 1 < LEVELS and pooled.readouts.shape[1]:
                scored.append(self.levels[number + 1].score(pooled.readouts, pooled.counts))
                item_bytes.append(at.gather(1, pooled.ends))
        readouts = Readouts(state.used_fine, [level.readout for level in state.levels], new_readouts, closes)
        hidden, used_fine, memo = self.decoder(context, readouts, fine.counts, state.memo)
        after = state._replace(levels=tuple(states), used_fine=used_fine, memo=memo)
        return Pass(hidden, scored, item_bytes, readouts, after)

    def _first_change(self, done: Pass, state: State, control: Tensor, settled: Tensor) -> Tensor:
        """For each row, the first byte after `settled` at which `control` would change a decision of `done`, or T."""
        length = done.hidden.shape[1]
        first = torch.full_like(settled, length)
        for number, (scored, at) in enumerate(zip(done.scored, done.item_bytes)):
            again = self.levels[number].decide(scored, control[..., number].gather(1, at), state.levels[number])
            changed = (again != done.readouts.closes[number]) & (at > settled[:, None])
            first = torch.minimum(first, torch.where(changed, at, length).amin(1))
        return first

    def _advance(self, inputs: Tensor, counts: Tensor, state: State, given: Tensor | None) -> Pass:
        """Reads one piece, in which each row's first `counts` bytes are real."""
        length, gain = inputs.shape[1], self.config.controller_gain
        local, embeddings = self.context(inputs, counts, state)
        fine, context = self.levels[0].score(local, counts), self.decoder.share(CONTEXT, local)
        # The control at the first byte is known. The first guess for all the others is zero.
        control = F.pad(state.control[:, None], (0, 0, 0, length))
        one_pass_is_enough = length == 1 or given is not None or self.training or gain == 0
        settled = torch.zeros_like(counts)  # this only grows, so rounding cannot keep the loop going
        while True:
            done = self._pass(fine, context, state, control, given)
            control = control_by_byte(self.controller, done.hidden, state.control, gain)
            if one_pass_is_enough:
                break
            settled = self._first_change(done, state, control, settled)
            if (settled == length).all():
                break
        after = done.state._replace(
            position=state.position + counts, embeddings=embeddings, control=take_one(control, counts)
        )
        return done._replace(state=after)

    def _read(self, inputs: Tensor, packing: Packing, state: State, closes: Tensor | None) -> Reading:
        batch, length = inputs.shape[:2]
        inputs, given = packing.pack(inputs), None if closes is None else packing.pack(closes.bool())
        size = length if self.training else PIECE_BYTES
        is_brief = batch * length * self.config.hidden_size**2 < BRIEF_WORK
        logits, marks = [], []
        for start in range(0, length, size):
            piece = slice(start, start + size)
            counts = (packing.counts - start).clamp(0, min(size, length - start))
            with self._at_precision(brief=is_brief):
                done = self._advance(inputs[:, piece], counts, state, None if given is None else given[:, piece])
            state = done.state
            logits.append(wide(self.lm_head(done.hidden.to(self.dtype))))
            marks.append(done.closes_by_byte())
        return Reading(torch.cat(logits, dim=1), torch.cat(marks, dim=1), done)

    def _losses(self, logits: Tensor, targets: Tensor, reading: Reading) -> dict[str, Tensor]:
        """The output's loss fields, by name."""
        losses = {"lm_loss": F.cross_entropy(logits.flatten(0, 1), targets.flatten())}
        if self.training:
            done = reading.last_pass
            levels = [Decisions(own.close_logits, at, own.counts) for own, at in zip(done.scored, done.item_bytes)]
            losses["close_loss"], losses["controller_loss"] = pooling_losses(
                reading.logits, action_logits(self.controller, done.hidden), levels, self.config.close_rates
            )
        return losses | {"loss": torch.stack(list(losses.values())).sum()}

    def _check(self, input_ids: Tensor, closes: Tensor | None) -> None:
        if input_ids.dim() != 2 or not input_ids.numel():
            raise ValueError(f"input_ids must be B x T and not empty, but has shape {tuple(input_ids.shape)}")
        if input_ids.min() < 0 or input_ids.max() >= self.config.vocab_size:
            raise ValueError(f"input_ids must be from 0 to {self.config.vocab_size - 1}")
        if closes is not None and (
            closes.shape != (*input_ids.shape, LEVELS) or (closes[..., 1:] > closes[..., :-1]).any()
        ):
            raise ValueError(f"closes must be B x T x {LEVELS}, and close a level only where the one below closes")

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        shift_labels: Tensor | None = None,
        closes: Tensor | None = None,
        restart: Tensor | None = None,
        cache: ByteMambaCache | None = None,
        past_key_values: ByteMambaCache | None = None,
        cache_params: ByteMambaCache | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
    ) -> ByteMambaOutput | tuple[object, ...]:
        """Predicts the byte after each byte.

        input_ids: B x T.
        attention_mask: B x T, and 0 at padding, which may be anywhere. A padded position repeats the logits of the last
            real byte before it. Extra columns on the left stand for what the cache has read, and are ignored.
        labels: B x T, usually a copy of input_ids; they are shifted here. A label of -100 is left out of the loss.
        shift_labels: B x T, in place of labels: the id that follows each position.
        closes: B x T x levels, as in the output: pools to use in place of the model's own.
        restart: B, true for the rows that should forget what the cache holds.
        cache: the cache that an earlier call returned. past_key_values and cache_params are other names for it.
        """
        self._check(input_ids, closes)
        cache = cache or past_key_values or cache_params
        batch, length = input_ids.shape
        packing = Packing(None if attention_mask is None else attention_mask[:, -length:].bool(), input_ids)
        state = self._starting_state(batch, cache.state if cache else None, restart)
        reading = self._read(input_ids, packing, state, closes)

        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if cache is None and use_cache:
            cache = ByteMambaCache()
        if cache is not None:
            cache.state, cache.length = reading.last_pass.state, cache.length + length

        logits = packing.unpack(reading.logits)
        if shift_labels is None and labels is not None:
            shift_labels = next_ids(labels, packing.mask)
        losses = {} if shift_labels is None else self._losses(logits, shift_labels, reading)
        output = ByteMambaOutput(logits=logits, cache=cache, closes=packing.unpack_marks(reading.closes), **losses)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


ByteMambaForCausalLM.register_for_auto_class("AutoModelForCausalLM")
