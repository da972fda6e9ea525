"""A language model over raw bytes: three nested levels of Mamba-2, each of which runs only when a pool closes.

There is one path for training, scoring and generation: `_advance` takes a state and any number of bytes. The
controller makes pools depend on the decoder and the decoder on pools, so in eval mode a parallel pass is repeated
until its pools stop changing. All before the first change is final, so that ends, and equals byte-by-byte decoding.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from .blocks import Mamba2, QuietLinear
from .cache import ByteMambaCache, State, map_tensors
from .configuration_byte_mamba import LEVELS, ByteMambaConfig
from .decoder import CONTEXT, Decoder, Memo, Share
from .gated_norm import GatedNorm
from .generation import ByteGenerationMixin
from .levels import Level, Scored
from .local_context import LocalContext, PositionTable
from .losses import COMPRESS, REFRESH, Decisions, pooling_losses
from .precision import PrecisionMixin
from .rows import marked_first, take, take_one, valid_items, wide

PIECE_BYTES = 1024  # in eval mode; bounds memory, and how much a changed pool makes us repeat
BRIEF_WORK = 2**21  # bytes x width x width; 57 bytes at the small preset, and none at release size
QUIET_SCALE = 0.2
IGNORED_LABEL = -100


@dataclass
class ByteMambaOutput(ModelOutput):
    loss: Tensor | None = None  # lm_loss, plus the two others in training mode
    logits: Tensor | None = None  # B x T x vocabulary
    cache: Any = None
    closes: Tensor | None = None  # B x T x levels, true where a pool closed after the byte
    lm_loss: Tensor | None = None
    close_loss: Tensor | None = None
    controller_loss: Tensor | None = None

    @property
    def past_key_values(self) -> Any:
        return self.cache

    cache_params = past_key_values


class Controller(nn.Linear):
    """Hold, refresh and compress scores for each level. Starts at zero, which is neutral."""


class Pass(NamedTuple):
    """One parallel pass over a piece, under a guess at the controller's output."""

    hidden: Tensor  # B x T x D
    scored: list[Scored]  # by level, as far up as there are items
    item_bytes: list[Tensor]  # by level: the byte at which each item is decided
    closes: list[Tensor]  # by level, over its items
    state: State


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
        self.levels: Any = nn.ModuleList(Level(config, level) for level in range(LEVELS))
        self.decoder = Decoder(config)
        self.lm_head = QuietLinear(config.hidden_size, config.vocab_size, bias=False)
        self.controller = Controller(config.hidden_size, 3 * LEVELS)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.context.bytes

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Conv1d):
            scale = 0.0 if isinstance(module, Controller) else QUIET_SCALE if isinstance(module, QuietLinear) else 1.0
            bound = scale * (3 / module.weight[0].numel()) ** 0.5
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
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As in transformers, but weights that don't match the config are an error."""
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        for kind, fault in (
            ("missing_keys", "the checkpoint lacks"),
            ("unexpected_keys", "the config has no place for"),
        ):
            if names := sorted(info[kind]):
                raise ValueError(f"{fault} {len(names)} tensors: {', '.join(names[:5])}")
        return (model, info) if output_loading_info else model

    def _starting_state(self, batch: int, cached: State | None, restart: Tensor | None) -> State:
        if cached is not None and len(cached.position) != batch:
            raise ValueError(f"the cache holds {len(cached.position)} rows, but input_ids has {batch}")
        state = cached
        if state is None or restart is not None:
            levels = tuple(level.first_state() for level in self.levels)
            fine = levels[0].readout
            embeddings = fine.new_zeros(1, self.config.context_conv_width - 1, self.config.hidden_size)
            fresh = State(levels[0].pool.length, embeddings, levels, fine, wide(fine.new_zeros(1, LEVELS)), None)
            state = map_tensors(lambda tensor: tensor.expand(batch, *tensor.shape[1:]), fresh)
            if cached is not None and restart is not None:
                state = map_tensors(
                    lambda new, old: torch.where(restart.view(-1, *[1] * (new.dim() - 1)), new, old), state, cached
                )
        assert state is not None
        return state._replace(memo=state.memo or self.decoder.memo(state.used_fine, *(s.readout for s in state.levels)))

    def _pass(self, fine: Scored, context: Share, state: State, control: Tensor, given: Tensor | None) -> Pass:
        """`control` and `given` are B x T x levels."""
        batch, length, _ = fine.items.shape
        scored, item_bytes = [fine], [torch.arange(length, device=control.device).expand(batch, -1)]
        closes: list[Tensor] = []
        readouts, states = [], list(state.levels)
        for number, level in enumerate(self.levels):
            if number >= len(scored):  # nothing closed below
                closes.append(closes[0][:, :0])
                readouts.append(fine.items[:, :0])
                continue
            at = item_bytes[number]
            if given is None:
                closes.append(level.decide(scored[number], control[..., number].gather(1, at), states[number]))
            else:
                closes.append(given[..., number].gather(1, at) & valid_items(scored[number].counts, at.shape[1]))
            pooled = level(scored[number], closes[number], states[number])
            readouts.append(pooled.readouts)
            states[number] = pooled.state
            if number + 1 < LEVELS and pooled.readouts.shape[1]:
                scored.append(self.levels[number + 1].score(pooled.readouts, pooled.counts))
                item_bytes.append(at.gather(1, pooled.ends))
        assert isinstance(state.memo, Memo)
        hidden, memo = self.decoder(context, readouts, closes, fine.counts, state.memo)
        table = torch.cat([state.used_fine[:, None], state.levels[0].readout[:, None], readouts[0]], dim=1)
        used = F.pad(F.pad(closes[0].cumsum(1), (1, 0)) + 1, (1, 0)).gather(1, fine.counts[:, None])[:, 0]
        after = state._replace(levels=tuple(states), used_fine=take_one(table, used), memo=memo)
        return Pass(hidden, scored, item_bytes, closes, after)

    def _controller_logits(self, hidden: Tensor) -> Tensor:
        return wide(self.controller(hidden.detach())).unflatten(-1, (LEVELS, 3))

    def _control(self, hidden: Tensor, first: Tensor) -> Tensor:
        """B x (T + 1) x levels: what is added to the close logits at each byte, and at the one after the last."""
        actions = self._controller_logits(hidden).detach().softmax(-1)
        return torch.cat(
            [first[:, None], self.config.controller_gain * (actions[..., REFRESH] - actions[..., COMPRESS])], 1
        )

    def _first_change(self, done: Pass, state: State, control: Tensor, settled: Tensor) -> Tensor:
        """For each row, the first byte after `settled` at which `control` decides otherwise than `done` did; else T."""
        length = done.hidden.shape[1]
        first = torch.full_like(settled, length)
        for number, (scored, at) in enumerate(zip(done.scored, done.item_bytes)):
            again = self.levels[number].decide(scored, control[..., number].gather(1, at), state.levels[number])
            changed = (again != done.closes[number]) & (at > settled[:, None])
            first = torch.minimum(first, torch.where(changed, at, length).amin(1))
        return first

    def _advance(self, ids: Tensor, counts: Tensor, state: State, given: Tensor | None) -> Pass:
        length = ids.shape[1]
        local, embeddings = self.context(ids, counts, state)
        fine, context = self.levels[0].score(local, counts), self.decoder.share(CONTEXT, local)
        control = F.pad(state.control[:, None], (0, 0, 0, length))
        exact = length > 1 and given is None and not self.training and self.config.controller_gain != 0
        settled = torch.zeros_like(counts)  # only moves on, so that rounding cannot keep the loop going
        while True:
            done = self._pass(fine, context, state, control, given)
            control = self._control(done.hidden, state.control)
            if not exact or ((settled := self._first_change(done, state, control, settled)) == length).all():
                break
        after = done.state._replace(
            position=state.position + counts, embeddings=embeddings, control=take_one(control, counts)
        )
        return done._replace(state=after)

    @staticmethod
    def _closes_by_byte(done: Pass) -> Tensor:
        marks = done.closes[0].new_zeros(*done.closes[0].shape, LEVELS)
        for number, (at, closes) in enumerate(zip(done.item_bytes, done.closes)):
            marks[closes.nonzero()[:, 0], at[closes], number] = True
        return marks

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
        cache: Any = None,
        past_key_values: Any = None,
        cache_params: Any = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
    ) -> ByteMambaOutput | tuple[Any, ...]:
        """Padding may be anywhere; a padded position repeats the logits of the last real byte before it.

        labels: like input_ids, shifted here; shift_labels: each position's next id. -100 is left out.
        closes: pools to use in place of the model's own, shaped like the output's.
        restart: B, true for the rows that should forget the cache.
        cache: goes by three names, as in transformers' versions.
        """
        self._check(input_ids, closes)
        cache = cache or past_key_values or cache_params
        batch, length = input_ids.shape
        mask = (
            torch.ones_like(input_ids, dtype=torch.bool)
            if attention_mask is None
            else attention_mask[:, -length:].bool()
        )
        order, counts = marked_first(mask), mask.sum(1)
        ids = input_ids.gather(1, order)
        given = None if closes is None else closes.bool().take_along_dim(order[..., None], dim=1)

        state = self._starting_state(batch, cache and cache.state, restart)
        size = length if self.training else PIECE_BYTES
        pieces, marks = [], []
        for start in range(0, length, size):
            piece = slice(start, start + size)
            own_counts = (counts - start).clamp(0, min(size, length - start))
            with self._at_precision(brief=ids.numel() * self.config.hidden_size**2 < BRIEF_WORK):
                done = self._advance(ids[:, piece], own_counts, state, None if given is None else given[:, piece])
            state = done.state
            pieces.append(wide(self.lm_head(done.hidden.to(self.dtype))))
            marks.append(self._closes_by_byte(done))
        packed_logits, source = torch.cat(pieces, dim=1), (mask.cumsum(1) - 1).clamp(min=0)
        logits = packed_logits if attention_mask is None else take(packed_logits, source)

        if cache is None and (self.config.use_cache and not self.training if use_cache is None else use_cache):
            cache = ByteMambaCache()
        if cache is not None:
            cache.state, cache.length = state, cache.length + length
        losses: dict[str, Tensor] = {}
        if shift_labels is None and labels is not None:
            predicted = mask[:, 1:] & (mask.cumsum(1)[:, :-1] > 0)
            shift_labels = F.pad(labels[:, 1:].masked_fill(~predicted, IGNORED_LABEL), (0, 1), value=IGNORED_LABEL)
        if shift_labels is not None:
            losses["lm_loss"] = F.cross_entropy(logits.flatten(0, 1), shift_labels.flatten())
            if self.training:
                levels = [Decisions(s.close_logits, at, s.counts) for s, at in zip(done.scored, done.item_bytes)]
                extra = pooling_losses(
                    packed_logits, self._controller_logits(done.hidden), levels, self.config.close_rates
                )
                losses["close_loss"], losses["controller_loss"] = extra
            losses["loss"] = torch.stack(list(losses.values())).sum()
        closed = torch.cat(marks, dim=1).take_along_dim(source[..., None], dim=1) & mask[..., None]
        output = ByteMambaOutput(logits=logits, cache=cache, closes=closed, **losses)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


ByteMambaForCausalLM.register_for_auto_class("AutoModelForCausalLM")
