"""A language model over raw bytes: three nested levels of Mamba-2, each of which runs only when a pool closes.

Training, scoring and `generate` share one path: `_advance` takes a state and any number of bytes.

The controller makes the pools depend on the decoder, which itself depends on the pools. So in eval mode `_advance`
guesses the controller's output, runs all bytes in parallel, and repeats that until the pools stop changing. Everything
before the first changed decision is already final, so the loop ends, and its result is that of byte-by-byte decoding.

In shapes, B is the batch, T the bytes of a row, and D the model's width.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from .cache import ByteMambaCache, Columns, State, as_byte_cache, map_tensors
from .configuration_byte_mamba import LEVELS, ByteMambaConfig
from .controller import ACTIONS, Controller, action_logits, nudges
from .decoder import CONTEXT, Decoder, Readouts, Share
from .generation import CACHE_KEYWORDS, ByteGenerationMixin
from .layers import QuietLinear, is_plain
from .levels import Level, Scored
from .light_decoder import LightDecoder
from .line_surprise import LineReader
from .local_context import LocalContext, PositionTable
from .losses import Decisions, light_close_loss, next_ids, pooling_losses
from .mixer import GatedNorm, Mamba2
from .ngrams import NgramTable
from .precision import PrecisionMixin, product_of
from .rows import Packing, take_one, valid_items, wide
from .stepping import LightStepper, PublishedStepper

# Eval mode reads its input in pieces of this size. That bounds the memory, and the work that a changed pool repeats.
PIECE_BYTES = 1024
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
    # Each B x T x width: the local context, the readout that each byte reads from each level, the decoder's output.
    hidden_states: tuple[Tensor, ...] | None = None

    @property
    def past_key_values(self) -> ByteMambaCache | None:
        return self.cache

    cache_params = past_key_values

    def get(self, key: str, default: object = None) -> object:
        """transformers 5.17's classifier-free guidance asks for the cache in this way, under its older name."""
        return super().get("cache" if key in CACHE_KEYWORDS else key, default)


class Pass(NamedTuple):
    """One parallel pass over a piece of the input, under a guess at the controller's output."""

    hidden: Tensor  # B x T x D: the decoder's output
    scored: list[Scored]  # by level, up to the highest that has items
    item_bytes: list[Tensor]  # by level, B x items: the byte at which the level decides about each item
    readouts: Readouts
    state: State

    def hidden_states(self) -> list[Tensor]:
        return [self.scored[0].items, *self.readouts.by_byte(), self.hidden]

    def closes_by_byte(self) -> Tensor:
        """B x T x levels."""
        fine_closes = self.readouts.closes[0]
        counts = fine_closes.new_zeros(LEVELS, *fine_closes.shape, dtype=torch.uint8)
        for number, (at, closes) in enumerate(zip(self.item_bytes, self.readouts.closes)):
            counts[number].scatter_add_(1, at, closes.to(torch.uint8))  # a padding item adds nothing to its byte
        return counts.permute(1, 2, 0).bool()


class Reading(NamedTuple):
    """The results for a whole input, with each row's real bytes first."""

    logits: Tensor
    closes: Tensor
    hidden_states: list[Tensor]  # empty unless they were asked for
    last_pass: Pass  # over the last piece, which in training is the only one


def _check_shapes(batch: int, length: int, mask: Tensor | None, closes: Tensor | None) -> None:
    if mask is not None and (mask.dim() != 2 or len(mask) != batch or mask.shape[1] < length):
        raise ValueError(f"attention_mask must be {batch} x {length} like the input, but has shape {tuple(mask.shape)}")
    if closes is not None and (closes.shape != (batch, length, LEVELS) or (closes[..., 1:] > closes[..., :-1]).any()):
        raise ValueError(f"closes must be B x T x {LEVELS}, and close a level only where the one below closes")


class ByteMambaForCausalLM(PrecisionMixin, PreTrainedModel, ByteGenerationMixin):
    config_class = ByteMambaConfig
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False
    _exact_layers = ("lm_head",)
    _no_split_modules = ["Block"]

    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__(config)
        config.check()
        self.context = LocalContext(config)
        self.levels = cast(Sequence[Level], nn.ModuleList(Level(config, level) for level in range(config.levels_used)))
        self.decoder = LightDecoder(config) if config.light_decoder else Decoder(config)
        self.lm_head = QuietLinear(config.hidden_size, config.vocab_size, bias=False)
        self.controller = None if config.light_decoder else Controller(config.hidden_size, LEVELS * ACTIONS)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.context.bytes

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.context.bytes = embeddings

    def _set_gradient_checkpointing(
        self, enable: bool = True, gradient_checkpointing_func: Callable[..., object] = checkpoint, **kwargs: Any
    ) -> None:
        # The reentrant kind does not see tensors inside tuples, so it would drop the gradient of a block's state.
        not_reentrant = partial(gradient_checkpointing_func, use_reentrant=False)
        super()._set_gradient_checkpointing(enable, not_reentrant, **kwargs)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Conv1d):
            scale = 0.0 if isinstance(module, Controller) else QUIET_SCALE if isinstance(module, QuietLinear) else 1.0
            inputs = module.weight[0].numel()
            bound = scale * (3 / inputs) ** 0.5  # at a scale of 1, the output has the input's variance
            init.uniform_(module.weight, -bound, bound)
        elif isinstance(module, NgramTable):
            init.zeros_(module.weight)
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
        """As in transformers, but weights that don't match the config are an error, and the model takes one device."""
        if kwargs.get("device_map") in ("auto", "balanced", "balanced_low_0"):
            kwargs["device_map"] = "sequential"  # which fills the first GPU before it uses another
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        places = {str(place) for place in (getattr(model, "hf_device_map", None) or {}).values()}
        if len(places) > 1 or "disk" in places:
            raise ValueError(
                f"the byte model must be on a single device, but device_map puts it on {', '.join(sorted(places))}; "
                "name one that it fits on, as in device_map='cpu'"
            )
        for kind, fault in (
            ("missing_keys", "the checkpoint lacks"),
            ("unexpected_keys", "the config has no place for"),
        ):
            if names := sorted(info[kind]):
                raise ValueError(f"{fault} {len(names)} tensors: {', '.join(names[:5])}")
        return (model, info) if output_loading_info else model

    def _first_state(self, batch: int) -> State:
        levels = tuple(level.first_state() for level in self.levels)
        fine, ngrams = levels[0].readout, self.context.ngrams
        one_row = State(
            position=fine.new_zeros(1, dtype=torch.long),
            embeddings=fine.new_zeros(1, self.config.context_conv_width - 1, self.config.hidden_size),
            levels=levels,
            used_fine=fine,
            control=wide(fine.new_zeros(1, LEVELS)),
            memo=None,
            ids=None if ngrams is None else fine.new_zeros(1, ngrams.history, dtype=torch.long),
            byte_mixers=self.decoder.first_mixers(fine) if isinstance(self.decoder, LightDecoder) else (),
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
        if state.memo is None and isinstance(self.decoder, Decoder) and self.decoder.uses_shares:
            return state._replace(memo=self.decoder.memo(state.used_fine, *(level.readout for level in state.levels)))
        return state

    def _pass(self, fine: Scored, context: Share | Tensor, state: State, control: Tensor, given: Tensor | None) -> Pass:
        """`control` is the guess at the controller's output, and `given` the caller's own closes, if there are any."""
        batch, length, _ = fine.items.shape
        scored, item_bytes = [fine], [torch.arange(length, device=control.device).expand(batch, -1)]
        closes: list[Tensor] = []
        new_readouts, states = [], list(state.levels)
        for number, level in enumerate(self.levels):
            if number >= len(scored):  # no pool closed below, so this level has no items
                closes.append(closes[0][:, :0])
                new_readouts.append(states[number].readout[:, None][:, :0])
                continue
            at = item_bytes[number]
            if given is None:
                closes.append(level.decide(scored[number], control[..., number].gather(1, at), states[number]))
            else:
                closes.append(given[..., number].gather(1, at) & valid_items(scored[number].counts, at.shape[1]))
            pooled = level(scored[number], closes[number], states[number], given is not None)
            new_readouts.append(pooled.readouts)
            states[number] = pooled.state
            if number + 1 < len(self.levels) and pooled.readouts.shape[1]:
                scored.append(self.levels[number + 1].score(pooled.readouts, pooled.counts))
                item_bytes.append(at.gather(1, pooled.ends))
        latest, is_light = [level.readout for level in state.levels], self.config.light_decoder
        readouts = Readouts(state.used_fine, latest, new_readouts, closes, are_read_at_close=is_light)
        if is_light:
            hidden, mixers = self.decoder(context, readouts, fine.counts, state.byte_mixers)
            after = state._replace(levels=tuple(states), byte_mixers=mixers)
        else:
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
        local, state = self.context(inputs, counts, state)
        fine = self.levels[0].score(local, counts)
        # The control at the first byte is known. The first guess for all the others is zero.
        control = F.pad(state.control[:, None], (0, 0, 0, length))
        if self.controller is None or isinstance(self.decoder, LightDecoder):
            return self._pass(fine, local, state, control, given)
        context = self.decoder.share(CONTEXT, local) if self.decoder.uses_shares else local
        one_pass_is_enough = length == 1 or given is not None or self.training or gain == 0
        settled = torch.zeros_like(counts)  # this only grows, so rounding cannot keep the loop going
        while True:
            done = self._pass(fine, context, state, control, given)
            control = torch.cat([state.control[:, None], nudges(self.controller, done.hidden, gain)], dim=1)
            if one_pass_is_enough:
                break
            settled = self._first_change(done, state, control, settled)
            if (settled == length).all():
                break
        return done._replace(state=done.state._replace(control=take_one(control, counts)))

    def _read(
        self, inputs: Tensor, packing: Packing, state: State, closes: Tensor | None = None, keep_hidden: bool = False
    ) -> Reading:
        length = inputs.shape[1]
        inputs, given = packing.pack(inputs), None if closes is None else packing.pack(closes.bool())
        size = length if self.training else PIECE_BYTES
        logits, marks, hidden = [], [], []
        for start in range(0, length, size):
            piece = slice(start, start + size)
            counts = (packing.counts - start).clamp(0, min(size, length - start))
            with self._at_precision():
                done = self._advance(inputs[:, piece], counts, state, None if given is None else given[:, piece])
            state = done.state
            logits.append(wide(self.lm_head(done.hidden.to(self.dtype))))
            marks.append(done.closes_by_byte())
            if keep_hidden:
                hidden.append(done.hidden_states())
        hidden_states = [torch.cat(pieces, dim=1) for pieces in zip(*hidden)]
        return Reading(torch.cat(logits, dim=1), torch.cat(marks, dim=1), hidden_states, done)

    def _catch_up(self, cache: ByteMambaCache) -> None:
        """Reads again what a cropped cache has kept."""
        if cache.unread is not None:
            embeddings, mask = cache.unread
            state = self._starting_state(len(mask), cache.state, None)
            cache.catch_up(self._read(embeddings, Packing(mask, embeddings), state).last_pass.state)

    @torch.inference_mode()
    def _stepper(self, cache: ByteMambaCache) -> Callable[[int], Tensor] | None:
        """A quick function from the next id to its logits, for the one row of `cache`, which it leaves as it is.

        It is None if the model has adapters or hooks, is compiled, or is training. Call it in inference mode.
        """
        if self.training or not all(map(is_plain, self.modules())):
            return None
        state = self._starting_state(1, cache.state, None)
        decode: Callable[[int], Tensor]
        with self._at_precision():
            if isinstance(self.decoder, LightDecoder):
                decode = LightStepper(self.context, self.levels, self.decoder, state)
            else:
                controller, gain = cast(Controller, self.controller), self.config.controller_gain
                decode = PublishedStepper(self.context, self.levels, self.decoder, controller, gain, state)
        head, dtype = product_of(self.lm_head), self.dtype

        def step(byte: int) -> Tensor:
            with self._at_precision():
                hidden = decode(byte)
            return wide(head(hidden.to(dtype)))

        return step

    def score_lines(self, lines: Iterable[str | bytes], digits_alike: bool = False) -> list[Tensor]:
        """For each line, read alone: the surprise in bits of each of its bytes, and then of its end.

        With `digits_alike`, a digit is surprising only where no digit was expected.
        """
        if isinstance(lines, str | bytes):
            raise TypeError("score_lines takes a list of lines, or an open file")
        encoded = (line.encode("utf-8", "surrogateescape") if isinstance(line, str) else line for line in lines)
        return LineReader(self, digits_alike).alone([line.removesuffix(b"\n").removesuffix(b"\r") for line in encoded])

    def _losses(self, logits: Tensor, targets: Tensor, reading: Reading) -> dict[str, Tensor]:
        """The output's loss fields, by name."""
        losses = {"lm_loss": F.cross_entropy(logits.flatten(0, 1), targets.to(logits.device).flatten())}
        if self.training:
            done = reading.last_pass
            levels = [Decisions(own.close_logits, at, own.counts) for own, at in zip(done.scored, done.item_bytes)]
            if self.controller is None:
                losses["close_loss"] = light_close_loss(reading.logits, levels, self.config.close_rates)
            else:
                losses["close_loss"], losses["controller_loss"] = pooling_losses(
                    reading.logits, action_logits(self.controller, done.hidden), levels, self.config.close_rates
                )
        return losses | {"loss": torch.stack(list(losses.values())).sum()}

    def _checked_inputs(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        """Whichever of the two was given."""
        if input_ids is not None and inputs_embeds is None:
            if input_ids.dim() != 2 or not input_ids.numel():
                raise ValueError(f"input_ids must be B x T and not empty, but has shape {tuple(input_ids.shape)}")
            if input_ids.min() < 0 or input_ids.max() >= self.config.vocab_size:
                raise ValueError(f"input_ids must be from 0 to {self.config.vocab_size - 1}")
            return input_ids
        if inputs_embeds is not None and input_ids is None:
            if inputs_embeds.shape[2:] != (self.config.hidden_size,) or not inputs_embeds.numel():
                raise ValueError(
                    f"inputs_embeds must be B x T x {self.config.hidden_size} and not empty, "
                    f"but has shape {tuple(inputs_embeds.shape)}"
                )
            return inputs_embeds
        raise ValueError("pass either input_ids or inputs_embeds, and not both")

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        closes: Tensor | None = None,
        restart: Tensor | None = None,
        cache: ByteMambaCache | None = None,
        past_key_values: ByteMambaCache | None = None,
        cache_params: ByteMambaCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Tensor | None,
    ) -> ByteMambaOutput | tuple[object, ...]:
        """Predicts the byte after each byte.

        input_ids: B x T.
        attention_mask: B x T, and 0 at padding, which may be anywhere. A padded position repeats the logits of the last
            real byte before it in this call. Extra columns on the left stand for the cache's bytes, and are ignored.
        labels: B x T, usually a copy of input_ids; they are shifted here. A label of -100 is left out of the loss.
        shift_labels: B x T, in place of labels: the id that follows each position.
        inputs_embeds: B x T x D, in place of input_ids. The positions' embeddings are added here.
        closes: B x T x levels, as in the output: pools to use in place of the model's own.
        restart: B, true for the rows that should forget what the cache holds.
        cache: the cache that an earlier call returned. past_key_values and cache_params are other names for it.
        """
        # It is not a named parameter, because Trainer would then give no eval loss for a batch that lacks it.
        shift_labels = kwargs.pop("shift_labels", None)
        if unknown := [name for name, value in kwargs.items() if value is not None]:
            raise TypeError(f"the byte model's forward takes no {', '.join(unknown)}")
        if output_attentions:
            raise ValueError("the byte model has no attention to output; the output's `closes` shows its pools")
        inputs = self._checked_inputs(input_ids, inputs_embeds)
        batch, length = inputs.shape[:2]
        _check_shapes(batch, length, attention_mask, closes)
        packing = Packing(None if attention_mask is None else attention_mask[:, -length:].bool(), inputs)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training

        cache = as_byte_cache(cache) or as_byte_cache(past_key_values) or as_byte_cache(cache_params)
        if cache is None and use_cache:
            cache = ByteMambaCache()
        if cache is not None:
            self._catch_up(cache)
        state = self._starting_state(batch, cache.state if cache else None, restart)
        reading = self._read(inputs, packing, state, closes, output_hidden_states)
        if cache is not None:
            cache.state, cache.length = reading.last_pass.state, cache.length + length
            if cache.is_recording:
                mask = valid_items(packing.counts, length) if packing.mask is None else packing.mask
                cache.record(Columns(self.context.embed(inputs), mask))

        logits = packing.unpack(reading.logits)
        if shift_labels is None and labels is not None:
            shift_labels = next_ids(labels.to(logits.device), packing.mask)
        output = ByteMambaOutput(
            logits=logits,
            cache=cache,
            closes=packing.unpack_marks(reading.closes),
            hidden_states=tuple(map(packing.unpack, reading.hidden_states)) or None,
            **({} if shift_labels is None else self._losses(logits, shift_labels, reading)),
        )
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


ByteMambaForCausalLM.register_for_auto_class("AutoModelForCausalLM")
