"""MIMIR: a stock ModernBERT encoder and a decision head, under the tensor names of the published MIMIR-1.

This file has the whole published network. Our additions are in the `extra_` files, which run only if the config or a
call asks for them. The network keeps nothing between calls. `forward` checks its inputs, and spends no work on their
padding. Both depend on the tensors' values, so under `torch.export` it takes a plain path instead, `forward_padded`.

A *record* is one request: a context, a question and options. The encoder reads two kinds of token rows.
A *chunk* is `[CLS] question [SEP] context [SEP]`, and a long context takes several. A *candidate row* ends in one
option's text; records that have the same row share it. A record's *keys* are the tokens of its chunks that the head
may attend to. A *typed value* is a number or date in the context, which gets a vector besides its tokens.

The shapes in this folder use these letters:

    R  records              C  chunks              L  tokens in the longest chunk
    S  keys of a record     U  candidate rows      M  tokens in the longest candidate row
    K  options of a record  V  typed values        E  the encoder's width
    I  reasoning steps                             W  the head's width
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import ModernBertModel, PreTrainedModel
from transformers import initialization as init
from transformers.models.modernbert.modeling_modernbert import ModernBertEncoderLayer
from transformers.utils import ModelOutput, logging

from .configuration_mimir import DECISION_TYPES, MimirConfig, require_filled

# Every file is named here, and none is run by it. transformers copies the files that an entry file names, and after a
# download was interrupted, it looks no further than those.
if TYPE_CHECKING:
    from .extra_match import MatchPath
    from .extra_open_questions import OpenQuestions  # noqa: F401
    from .extra_precision import FastLinear  # noqa: F401
    from .extra_reader import Prompt, Reader
    from .extra_wording import Unanswerable  # noqa: F401
    from .pipeline_answers import Result  # noqa: F401
    from .pipeline_mimir import DecisionPipeline  # noqa: F401
    from .pipeline_tasks import Task  # noqa: F401
    from .processing_context import Segment  # noqa: F401
    from .processing_mimir import MimirProcessor  # noqa: F401
    from .processing_requests import Request  # noqa: F401

logger = logging.get_logger("transformers.mimir")

# ---- Inputs ----


class Inputs(NamedTuple):
    """Each tensor is annotated with its axes."""

    chunk_ids: Annotated[Tensor, "C", "L"]  # the token ids of every record's chunks, padded with [PAD]
    chunk_mask: Annotated[Tensor, "C", "L"]  # true at real tokens, and false at padding
    chunk_record: Annotated[Tensor, "C"]  # the record that each chunk belongs to
    question_length: Annotated[Tensor, "C"]  # the question fills each chunk from position 1 to this one
    key_chunk: Annotated[Tensor, "R", "S"]  # the chunk that each key lies in
    key_position: Annotated[Tensor, "R", "S"]  # the key's position in that chunk
    key_mask: Annotated[Tensor, "R", "S"]  # true at real keys, and false at padding
    candidate_ids: Annotated[Tensor, "U", "M"]  # the token ids of the candidate rows, padded with [PAD]
    candidate_mask: Annotated[Tensor, "U", "M"]  # true at real tokens, and false at padding
    candidate_text_mask: Annotated[Tensor, "U", "M"]  # true at the option's own tokens, whose mean becomes its vector
    candidate_index: Annotated[Tensor, "R", "K"]  # the candidate row of each of a record's options
    candidate_present: Annotated[Tensor, "R", "K"]  # true at real options, which come first, and false at padding
    decision_type: Annotated[Tensor, "R"]  # what each record asks for, as an index into DECISION_TYPES
    typed_kind: Annotated[Tensor, "V"]  # 0 for a number, and 1 for a date
    typed_number: Annotated[Tensor, "V"]  # the number, as a float; NaN for a date
    typed_year: Annotated[Tensor, "V"]  # the date's year; 0 for a number
    typed_month: Annotated[Tensor, "V"]  # its month, from 1 to 12; 0 for a number
    typed_day: Annotated[Tensor, "V"]  # its day of the month, from 1 to 31; 0 for a number
    typed_second: Annotated[Tensor, "V"]  # its time of day, in seconds since midnight; 0 for a number or a plain date
    typed_chunk: Annotated[Tensor, "V"]  # the chunk with the token that the value's vector is added to
    typed_position: Annotated[Tensor, "V"]  # that token's position in the chunk

    def with_bool_masks(self) -> "Inputs":
        return self._replace(**{name: getattr(self, name).bool() for name in MASKS})

    def to(self, device: torch.device) -> "Inputs":
        return Inputs(*(tensor.to(device) for tensor in self))


INPUTS = Inputs._fields
MASKS = ("chunk_mask", "key_mask", "candidate_mask", "candidate_text_mask", "candidate_present")
AXES = {name: hint.__metadata__ for name, hint in Inputs.__annotations__.items()}


def check_inputs(inputs: Inputs, vocab_size: int) -> None:
    """Raises a ValueError that names the tensor with a wrong shape or an index out of range."""
    sizes: dict[str, int] = {}
    tensors = inputs._asdict()
    for name, tensor in tensors.items():
        axes = AXES[name]
        if tensor.dim() != len(axes):
            raise ValueError(f"{name} must be {' x '.join(axes)}, but has shape {tuple(tensor.shape)}")
        for axis, size in zip(axes, tensor.shape):
            if size == 0 and axis != "V":
                raise ValueError(f"{name} is empty: {axis} must be at least 1")
            if sizes.setdefault(axis, size) != size:
                raise ValueError(f"{name} has {axis} = {size}, but the tensors before it have {axis} = {sizes[axis]}")
    limits = {
        "chunk_ids": vocab_size,
        "chunk_record": sizes["R"],
        "question_length": sizes["L"],
        "key_chunk": sizes["C"],
        "key_position": sizes["L"],
        "candidate_ids": vocab_size,
        "candidate_index": sizes["U"],
        "decision_type": len(DECISION_TYPES),
        "typed_kind": 2,
        "typed_chunk": sizes["C"],
        "typed_position": sizes["L"],
    }
    for name, limit in limits.items():
        tensor = tensors[name]
        outside = tensor[(tensor < 0) | (tensor >= limit)]
        if len(outside):
            raise ValueError(f"{name} holds {outside[0].item()}, outside 0 to {limit - 1}")


# ---- Layers ----
# Rows are R x N x W, and their mask is R x N, true at real rows.


class ZeroLinear(nn.Linear):
    """Starts at zero. A class of its own, because transformers never lets a parent initialise a child's weight."""


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x.float(), self.weight.shape, self.weight.float(), torch.finfo(torch.float32).eps)
        return normed.to(x.dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """Scaled dot-product attention. Every query must have a key."""
    if not (queries.is_cpu and values.dtype == torch.bfloat16 and queries.requires_grad):
        return F.scaled_dot_product_attention(queries, keys, values, mask, dropout)
    # The fused kernel's bfloat16 backward is up to nine times slower on a CPU than these plain products.
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(2, 3)
    weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
    return F.dropout(weights, dropout) @ values


class Memory(NamedTuple):
    """Rows, mapped to one attention's keys and values. Rows that no step changes are mapped only once."""

    keys: Tensor  # R x heads x N x head_size
    values: Tensor
    mask: Tensor

    def join(self, other: "Memory") -> "Memory":
        return Memory(
            torch.cat([self.keys, other.keys], dim=2),
            torch.cat([self.values, other.values], dim=2),
            torch.cat([self.mask, other.mask], dim=1),
        )


class Attention(nn.Module):
    def __init__(self, config: MimirConfig, output: type[nn.Linear] = ZeroLinear) -> None:
        super().__init__()
        self.heads = config.heads
        self.query = nn.Linear(config.width, config.width, bias=False)
        self.key_value = nn.Linear(config.width, 2 * config.width, bias=False)
        self.output = output(config.width, config.width, bias=False)
        self.query_norm = RMSNorm(config.head_size)
        self.key_norm = RMSNorm(config.head_size)

    def _split(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def remember(self, rows: Tensor, mask: Tensor | None = None) -> Memory:
        keys, values = self.key_value(rows).chunk(2, dim=-1)
        mask = torch.ones_like(rows[..., 0], dtype=torch.bool) if mask is None else mask
        return Memory(self.key_norm(self._split(keys)), self._split(values), mask)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        mask = memory.mask[:, None, None]
        any_key = mask.any(-1, keepdim=True)
        # A softmax over no keys is NaN in some runtimes, so it reads all of them and its result is dropped.
        queries = self.query_norm(self._split(self.query(x)))
        mixed = attend(queries, memory.keys, memory.values, mask | ~any_key) * any_key
        return self.output(mixed.transpose(1, 2).flatten(2))

    def with_weights(self, x: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """The result, and the weights (R x keys) averaged over heads and queries."""
        mask = memory.mask[:, None, None]
        queries = self.query_norm(self._split(self.query(x)))
        scores = (queries @ memory.keys.transpose(2, 3)).float() * queries.shape[-1] ** -0.5
        weights = scores.masked_fill(~mask, torch.finfo(torch.float32).min).softmax(-1) * mask
        mixed = weights.to(memory.values.dtype) @ memory.values
        return self.output(mixed.transpose(1, 2).flatten(2)), weights.mean((1, 2))


class Block(nn.Module):
    """Attention with its norms and its residual connection."""

    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.query_norm = RMSNorm(config.width)
        self.memory_norm = RMSNorm(config.width)
        self.attention = Attention(config)

    def remember(self, rows: Tensor, mask: Tensor | None = None) -> Memory:
        return self.attention.remember(self.memory_norm(rows), mask)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        return x + self.attention(self.query_norm(x), memory)

    def read(self, x: Tensor, rows: Tensor, mask: Tensor | None = None) -> Tensor:
        return self(x, self.remember(rows, mask))


class FeedForward(nn.Module):
    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.norm = RMSNorm(config.width)
        self.gate_up = nn.Linear(config.width, 2 * config.feedforward_hidden, bias=False)
        self.down = ZeroLinear(config.feedforward_hidden, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(self.norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


def masked_mean(rows: Tensor, mask: Tensor) -> Tensor:
    """R x W; zero where the mask is empty."""
    total = (rows.float() * mask[..., None]).sum(1)
    return (total / mask.sum(1, keepdim=True).clamp(min=1)).to(rows.dtype)


# ---- Typed values ----
# Numbers and dates as vectors, which the encoder adds to the tokens that spell them.

NUMBER, DATE = 0, 1
CALENDAR_FEATURES = 8
VALUES_A_MEAN = 10
NUDGES = 16


def signed_log(numbers: Tensor) -> Tensor:
    finite = torch.nan_to_num(numbers.float(), nan=0.0, posinf=0.0, neginf=0.0)
    return finite.sign() * finite.abs().log1p()


def days_since_1970(year: Tensor, month: Tensor, day: Tensor) -> Tensor:
    # Years are counted from March, which puts the leap day last.
    year = year - (month <= 2).long()
    day_of_year = (153 * ((month + 9) % 12) + 2) // 5 + day - 1
    days_from_year_0_to_1970 = 719_468
    return year * 365 + year // 4 - year // 100 + year // 400 + day_of_year - days_from_year_0_to_1970


def bin_features(values: Tensor, edges: Tensor) -> Tensor:
    """V x bins: 1 for each bin below the value, 0 for each above it, and a fraction for the bin that holds it.

    The first bin may go below 0 and the last above 1, so that values outside the edges still differ.
    """
    lower, upper, values = edges[:-1], edges[1:], values[:, None]
    widths = upper - lower
    filled = (values - lower) / torch.where(widths > 0, widths, 1.0)
    index = torch.arange(len(widths), device=edges.device)
    filled = torch.where(index > 0, filled.clamp(min=0), filled)
    filled = torch.where(index < len(widths) - 1, filled.clamp(max=1), filled)
    return torch.where(widths > 0, filled, (values >= upper).float())


def blurred_quantiles(values: Tensor, count: int) -> Tensor:
    """`count` rising edges with about as many values between each two. They are published, so none may be a value.

    The inner edges follow the means of runs of values, and the outer two are round numbers beyond all of them.
    """
    ordered = values.double().sort().values
    means = torch.stack([run.mean() for run in ordered.tensor_split(min(count, len(ordered) // VALUES_A_MEAN))])
    edges = F.interpolate(means[None, None], count, mode="linear", align_corners=True)[0, 0]
    step = 2 ** ((ordered[-1] - ordered[0]) / 4).log2().ceil()
    edges[0], edges[-1] = ((ordered[0] / step).floor() - 0.1) * step, ((ordered[-1] / step).ceil() + 0.1) * step
    # Many rows may share a value, which is then a mean too. So each edge moves a little, to where no value is near.
    tried = edges[:, None] + step * torch.linspace(0.001, 0.01, NUDGES)
    above = torch.searchsorted(ordered, tried).clamp(1, len(ordered) - 1)
    clearance = torch.minimum((tried - ordered[above - 1]).abs(), (tried - ordered[above]).abs())
    return tried.gather(1, clearance.argmax(1, keepdim=True))[:, 0].sort().values


class TypedValues(nn.Module):
    number_edges: Tensor
    day_edges: Tensor

    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        number_edges, day_edges = self.unfitted_edges(config.value_bins)
        self.register_buffer("number_edges", number_edges)
        self.register_buffer("day_edges", day_edges)
        self.hidden = nn.Linear(2 * config.value_bins + CALENDAR_FEATURES, config.width, bias=False)
        self.output = ZeroLinear(config.width, config.hidden_size, bias=False)

    @staticmethod
    def unfitted_edges(bins: int) -> tuple[Tensor, Tensor]:
        """Even bins for numbers from about -9e6 to 9e6, on the log scale, and for days from 1970 to 2050."""
        number_edges = torch.linspace(-16, 16, bins + 1, dtype=torch.float32)
        return number_edges, torch.linspace(0, 29_220, bins + 1, dtype=torch.float32)

    def fit_edges(self, numbers: Tensor, days: Tensor) -> None:
        """Spreads the edges as the training values are spread. A kind with too few values gets the unfitted edges."""
        kinds = zip((self.number_edges, self.day_edges), (signed_log(numbers), days.float()))
        for (edges, values), unfitted in zip(kinds, self.unfitted_edges(len(self.day_edges) - 1)):
            has_enough = len(values) >= 2 * VALUES_A_MEAN and values.min() < values.max()
            edges.copy_(blurred_quantiles(values, len(edges)) if has_enough else unfitted)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The edges follow the device but not the dtype: bfloat16 would round a date to 128 days.
        number_edges, day_edges = self.number_edges, self.day_edges
        super()._apply(fn, recurse)
        if self.number_edges.dtype != torch.float32:
            self.number_edges = number_edges.to(self.number_edges.device, torch.float32)
            self.day_edges = day_edges.to(self.day_edges.device, torch.float32)
        return self

    def forward(self, inputs: Inputs) -> Tensor:
        """V x E: one vector for each typed value."""
        month, day = inputs.typed_month, inputs.typed_day
        days = days_since_1970(inputs.typed_year, month, day)
        weekday = (days + 3) % 7  # 1970-01-01 was a Thursday
        turns = torch.stack([(month - 1) / 12, (day - 1) / 31, weekday / 7, inputs.typed_second / 86_400], dim=-1)
        angles = 2 * math.pi * turns.float()
        number = bin_features(signed_log(inputs.typed_number), self.number_edges)
        date = torch.cat([bin_features(days.float(), self.day_edges), angles.sin(), angles.cos()], dim=-1)
        is_date = (inputs.typed_kind == DATE)[:, None]
        features = torch.cat([torch.where(is_date, 0.0, number), torch.where(is_date, date, 0.0)], dim=-1)
        return self.output(F.silu(self.hidden(features.to(self.hidden.weight.dtype))))


# ---- The decision head ----
# Its *workspace* is a few vectors, the *slots*. At each reasoning step the slots look up evidence in the context, and
# then slots and options attend to each other. The scores are read out after every step.


class Rows(NamedTuple):
    """Some vectors of each record, padded to N."""

    vectors: Tensor  # R x N x width
    mask: Tensor  # R x N: true at real rows


class StateMemory(nn.Module):
    """Condenses the context into `latents` rows."""

    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.empty(config.latents, config.width))
        self.question = nn.Linear(config.width, config.width, bias=False)
        self.read = Block(config)
        self.read_feedforward = FeedForward(config)
        self.mix = Block(config)
        self.mix_feedforward = FeedForward(config)

    def forward(self, tokens: Rows, question_mean: Tensor) -> Tensor:
        latents = self.latents + self.question(question_mean)[:, None]
        latents = self.read_feedforward(self.read.read(latents, *tokens))
        return self.mix_feedforward(self.mix.read(latents, latents))


class CandidateProcessor(nn.Module):
    """Lets the options read the question, and then each other, before the first step."""

    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.read_question = Block(config)
        self.interact = Block(config)
        self.feedforward = FeedForward(config)

    def forward(self, options: Rows, question: Rows) -> Rows:
        vectors = self.read_question.read(options.vectors, *question)
        return Rows(self.feedforward(self.interact.read(vectors, vectors, options.mask)), options.mask)


class Recollection(NamedTuple):
    """The keys and values that the cell's attentions read at every step. They are computed once, and then extended."""

    recall: Memory  # for the slots: the latents, the question, and the evidence found so far
    gap: Memory  # for the search for evidence: the context's tokens
    candidates: Memory  # for the options: the latents, the context's tokens, and the evidence found so far


class Cell(nn.Module):
    """One reasoning step."""

    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.recall = Block(config)
        self.slot_norm = RMSNorm(config.width)
        self.token_norm = RMSNorm(config.width)
        self.evidence_norm = RMSNorm(config.width)
        self.gap = Attention(config, output=nn.Linear)
        self.relation = ZeroLinear(3 * config.width, 3, bias=False)
        self.support = ZeroLinear(config.width, config.width, bias=False)
        self.contradict = ZeroLinear(config.width, config.width, bias=False)
        self.workspace_feedforward = FeedForward(config)
        self.read_candidates = Block(config)
        self.candidates_read = Block(config)
        self.interact = Block(config)
        self.candidate_feedforward = FeedForward(config)

    def recollect(self, latents: Tensor, question: Rows, tokens: Rows) -> Recollection:
        return Recollection(
            self.recall.remember(latents).join(self.recall.remember(*question)),
            self.gap.remember(self.token_norm(tokens.vectors), tokens.mask),
            self.candidates_read.remember(latents).join(self.candidates_read.remember(*tokens)),
        )

    def forward(self, slots: Tensor, options: Rows, known: Recollection) -> tuple[Tensor, Rows, Recollection, Tensor]:
        """Returns the new slots, options and recollection, and the attention that each key got, R x S."""
        slots = self.recall(slots, known.recall.join(self.recall.remember(slots)))
        asking = self.slot_norm(slots)
        found, evidence = self.gap.with_weights(asking, known.gap)
        normed = self.evidence_norm(found)
        # The three shares say whether what was found supports a slot, contradicts it, or is irrelevant.
        relation = self.relation(torch.cat([asking, normed, asking * normed], dim=-1)).softmax(-1)
        slots = slots + relation[..., :1] * self.support(normed) + relation[..., 1:2] * self.contradict(normed)
        known = known._replace(
            recall=known.recall.join(self.recall.remember(found)),
            candidates=known.candidates.join(self.candidates_read.remember(found)),
        )
        slots = self.read_candidates.read(self.workspace_feedforward(slots), *options)
        vectors = self.candidates_read(options.vectors, known.candidates.join(self.candidates_read.remember(slots)))
        vectors = self.candidate_feedforward(self.interact.read(vectors, vectors, options.mask))
        return slots, Rows(vectors, options.mask), known, evidence


class Reasoner(nn.Module):
    """Holds the cell that every step shares. Calling it gives the slots that the first step starts from."""

    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.empty(config.slots, config.width))
        self.schemas = nn.Embedding(len(DECISION_TYPES), config.width)
        self.question = nn.Linear(config.width, config.width, bias=False)
        self.cell = Cell(config)

    def forward(self, decision_type: Tensor, question_mean: Tensor) -> Tensor:
        return self.slots + (self.schemas(decision_type) + self.question(question_mean))[:, None]


def _readout_mlp(inputs: int, width: int, outputs: int, last: type[nn.Linear] = nn.Linear) -> nn.Sequential:
    return nn.Sequential(RMSNorm(inputs), nn.Linear(inputs, width, bias=False), nn.SiLU(), last(width, outputs))


class Readout(nn.Module):
    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        width = config.width
        last = ZeroLinear if config.match else nn.Linear  # beside the match path, a new head adds nothing
        self.utility = _readout_mlp(width, width, 1, last)
        self.abstain = _readout_mlp(width, width, 1, last)
        self.ordinal_score = _readout_mlp(width, width, 1, last)
        self.threshold = _readout_mlp(2 * width, width, 1)
        self.histogram = _readout_mlp(width, width, config.histogram_bins, last)

    def is_silent(self) -> Tensor:
        """Whether every score that is added to the match path's is still zero, whatever the request."""
        last_layers = (mlp[-1] for mlp in (self.utility, self.abstain, self.ordinal_score, self.histogram))
        return torch.stack([part.abs().sum() for layer in last_layers for part in layer.parameters()]).sum() == 0

    def forward(self, workspace: Tensor, options: Tensor) -> tuple[Tensor, ...]:
        """The utilities, thresholds, abstain, ordinal_score and histogram_logits of one step."""
        # The last option is paired with the first and dropped afterwards, so that K = 1 exports like any other size.
        pairs = torch.cat([options, options.roll(-1, dims=1)], dim=-1)
        raw = self.threshold(pairs)[..., 0].float()
        is_first = torch.arange(raw.shape[1], device=raw.device) == 0
        thresholds = torch.where(is_first, raw, F.softplus(raw)).cumsum(1)  # each adds a positive gap to the last
        return (
            self.utility(options)[..., 0].float(),
            thresholds[:, :-1],
            self.abstain(workspace)[..., 0].float(),
            self.ordinal_score(workspace)[..., 0].float(),
            self.histogram(workspace).float(),
        )


class DecisionHead(nn.Module):
    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.projection = nn.Linear(config.hidden_size, config.width, bias=False)
        self.roles = nn.Embedding(3, config.width)
        self.typed_values = TypedValues(config)
        self.state_memory = StateMemory(config)
        self.candidate_processor = CandidateProcessor(config)
        self.reasoner = Reasoner(config)
        self.readout = Readout(config)

    def forward(
        self, tokens: Rows, question: Rows, options: Rows, decision_type: Tensor, steps: int
    ) -> tuple[Tensor, ...]:
        """Takes encoder-width rows; gives the seven outputs in `MimirModelOutput`'s order."""
        roles = self.roles(torch.arange(3, device=decision_type.device))
        tokens, question, options = (
            Rows(self.projection(rows.vectors) + roles[role], rows.mask)
            for role, rows in enumerate((tokens, question, options))
        )
        question_mean = masked_mean(*question)
        known = self.reasoner.cell.recollect(self.state_memory(tokens, question_mean), question, tokens)
        options = self.candidate_processor(options, question)
        slots = self.reasoner(decision_type, question_mean)
        readouts = []
        for _ in range(steps):
            slots, options, known, evidence = self.reasoner.cell(slots, options, known)
            readouts.append((*self.readout(slots.mean(1), options.vectors), evidence))
        return (*(torch.stack(by_step) for by_step in zip(*readouts)), slots.mean(1).float())


# ---- The encoder ----
# There are two paths, with the same results. The padded path calls the stock layers on padded rows. It is the
# reference, and the one that exports. The packed path spends nothing on padding: it sorts rows into buckets of nearly
# equal length, and lays their N tokens end to end. The linear maps then see one N x E matrix, and attention sees each
# bucket as a view of that matrix.

BUCKET_FILL = 0.9  # a row fills at least this share of its bucket's length


class Encoded(NamedTuple):
    states: Tensor  # N x E: the chunks' tokens, row after row
    chunk_start: Tensor  # C: where each chunk begins among them
    options: Tensor  # U x E: one vector for each candidate row
    hidden_states: tuple[Tensor, ...] | None = None  # the chunks before each layer and after the last, C x L x E each


def add_rows(target: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Adds each of `rows` to the row of `target` that `index` names. An index may repeat."""
    return target.scatter_add(0, index[:, None].expand_as(rows), rows.to(target.dtype))


def pooled_tokens(encoder: ModernBertModel, text_mask: Tensor) -> Tensor:
    """U x M: the tokens whose mean is an option's vector. With the match path that is [CLS], as for a context."""
    if not encoder.config.match:
        return text_mask
    return text_mask.any(1, keepdim=True) & (torch.arange(text_mask.shape[1], device=text_mask.device) == 0)


def attention_mask(valid: Tensor, window: int | None) -> Tensor:
    """Rows x 1 x (1 or L) x L, true where a token may attend. `window` is how far it reaches to either side.

    A padding token may have no real token in reach. It attends to everything, since an empty softmax gives NaN.
    """
    allowed = valid[:, None, None]
    if window is not None:
        position = torch.arange(valid.shape[1], device=valid.device)
        allowed = allowed & ((position[:, None] - position).abs() <= window)
    return allowed | ~allowed.any(-1, keepdim=True)


def _run_stock_layers(
    encoder: ModernBertModel,
    ids: Tensor,
    mask: Tensor,
    typed: tuple[Tensor, Tensor] | None,
    kept: list[Tensor] | None = None,
) -> Tensor:
    """`typed` is each typed value's token, counted across rows, and its vector. `kept` collects the layers' inputs."""
    config = encoder.config
    states = encoder.embeddings(input_ids=ids)
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    for number, layer in enumerate(encoder.layers):
        if typed is not None and number == config.injection_layer:
            states = add_rows(states.flatten(0, 1), *typed).view_as(states)
        if kept is not None:
            kept.append(states)
        window = config.local_attention // 2 if layer.attention_type == "sliding_attention" else None
        bias = torch.where(attention_mask(mask, window), 0.0, -torch.inf).to(states.dtype)
        rotation = encoder.rotary_emb(states, positions, layer.attention_type)
        states = layer(states, attention_mask=bias, position_embeddings=rotation)
    return encoder.final_norm(states)


def has_layer_hooks(encoder: ModernBertModel) -> bool:
    """The packed path calls the parts of a layer, so it would miss a hook on a whole layer or its attention."""
    skipped = (module for layer in encoder.layers for module in (layer, layer.attn))
    return any(module._forward_hooks or module._forward_pre_hooks or hasattr(module, "_hf_hook") for module in skipped)


def encode_padded(
    encoder: ModernBertModel, inputs: Inputs, typed_vectors: Tensor, keep_states: bool = False
) -> Encoded:
    """No size in here depends on a tensor's values, which is what `torch.export` needs."""
    chunks, length = inputs.chunk_ids.shape
    typed = (inputs.typed_chunk * length + inputs.typed_position, typed_vectors)
    kept: list[Tensor] = []
    states = _run_stock_layers(encoder, inputs.chunk_ids, inputs.chunk_mask, typed, kept if keep_states else None)
    candidates = _run_stock_layers(encoder, inputs.candidate_ids, inputs.candidate_mask, None)
    start = torch.arange(chunks, device=states.device) * length
    options = masked_mean(candidates, pooled_tokens(encoder, inputs.candidate_text_mask))
    return Encoded(states.flatten(0, 1), start, options, (*kept, states) if keep_states else None)


class Packing(NamedTuple):
    buckets: list[tuple[int, int]]  # (rows, length) of each
    row: Tensor  # N: the row that each packed token comes from
    position: Tensor  # N: its position there
    start: Tensor  # rows: where each row begins among the packed tokens


def pack(lengths: Tensor) -> Packing:
    """Plans where the tokens of rows with these lengths go. Rows of length 0 are left out."""
    ordered, order = lengths.sort(descending=True, stable=True)
    buckets: list[tuple[int, int]] = []
    for length in ordered[ordered > 0].tolist():
        if buckets and length >= BUCKET_FILL * buckets[-1][1]:
            buckets[-1] = (buckets[-1][0] + 1, buckets[-1][1])
        else:
            buckets.append((1, length))
    bucket_lengths = lengths.new_tensor([length for rows, length in buckets for _ in range(rows)])  # one for each row
    order = order[: len(bucket_lengths)]
    tokens_before = bucket_lengths.cumsum(0) - bucket_lengths
    start = torch.zeros_like(lengths).scatter(0, order, tokens_before)  # back in the rows' own order
    row = order.repeat_interleave(bucket_lengths)
    position = torch.arange(len(row), device=row.device) - start[row]
    return Packing(buckets, row, position, start)


class PackedLayers:
    """Applies ModernBERT layers to one packing's tokens; holds the masks and rotations that the layers share."""

    def __init__(self, encoder: ModernBertModel, packing: Packing, valid: Tensor) -> None:
        self.encoder = encoder
        self.buckets = packing.buckets
        self.sizes = [rows * length for rows, length in packing.buckets]
        by_bucket = [part.view(shape) for part, shape in zip(valid.split(self.sizes), self.buckets)]
        self.masks, self.rotations = {}, {}
        for kind in set(encoder.config.layer_types):
            window = encoder.config.local_attention // 2 if kind == "sliding_attention" else None
            self.masks[kind] = [self._mask(part, window) for part in by_bucket]
            cos, sin = encoder.rotary_emb(valid.float(), packing.position[None], kind)
            # Rotary embedding swaps a head's halves and negates the first. That sign is put into the sines, once.
            first, second = sin.chunk(2, dim=-1)
            self.rotations[kind] = (cos[0, :, None, None], torch.cat([-first, second], dim=-1)[0, :, None, None])

    @staticmethod
    def _mask(valid: Tensor, window: int | None) -> Tensor | None:
        """None where every token may attend to every other, which lets attention use its fastest kernel."""
        if window is not None and valid.shape[1] > window + 1:
            return attention_mask(valid, window)
        return None if valid.all() else attention_mask(valid, None)

    def __call__(self, layer: ModernBertEncoderLayer, states: Tensor) -> Tensor:
        if self.encoder.gradient_checkpointing and self.encoder.training:
            return checkpoint(self._run, layer, states, use_reentrant=False)
        return self._run(layer, states)

    def _run(self, layer: ModernBertEncoderLayer, states: Tensor) -> Tensor:
        """What the stock layer computes, on N x E packed tokens."""
        attention = layer.attn
        projected = attention.Wqkv(layer.attn_norm(states)).view(len(states), 3, -1, attention.head_dim)
        queries_keys, values = projected.split([2, 1], dim=1)
        cos, signed_sin = (part.to(projected.dtype) for part in self.rotations[layer.attention_type])
        queries_keys = torch.addcmul(queries_keys * cos, queries_keys.roll(attention.head_dim // 2, -1), signed_sin)
        parts = (part.split(self.sizes) for part in (*queries_keys.unbind(1), values.squeeze(1)))
        dropout = attention.attention_dropout if attention.training else 0.0
        mixed = []
        for shape, mask, *query_key_value in zip(self.buckets, self.masks[layer.attention_type], *parts):
            query, key, value = (part.unflatten(0, shape).transpose(1, 2) for part in query_key_value)
            result = attend(query, key, value, mask, dropout)
            mixed.append(result.transpose(1, 2).reshape(-1, states.shape[1]))
        states = states + attention.out_drop(attention.Wo(torch.cat(mixed)))
        return states + layer.mlp(layer.mlp_norm(states))


def _rows_to_encode(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Stacks the chunks on the candidate rows. Returns the ids, the mask, the option-text mask and the lengths."""
    width = max(inputs.chunk_ids.shape[1], inputs.candidate_ids.shape[1])

    def stack(*parts: Tensor) -> Tensor:
        return torch.cat([F.pad(part, (0, width - part.shape[1])) for part in parts])

    mask = stack(inputs.chunk_mask, inputs.candidate_mask)
    text_mask = stack(torch.zeros_like(inputs.chunk_mask), inputs.candidate_text_mask)
    # A row must be encoded up to the last token that anything reads, even if its mask calls that token padding.
    read = mask | text_mask
    read[inputs.key_chunk[inputs.key_mask], inputs.key_position[inputs.key_mask]] = True
    read[inputs.typed_chunk, inputs.typed_position] = True
    read[torch.arange(len(inputs.chunk_ids), device=read.device), inputs.question_length] = True
    lengths = (read * torch.arange(1, width + 1, device=read.device)).amax(1)
    lengths[len(inputs.chunk_ids) :] *= inputs.candidate_text_mask.any(1)  # a row with no option text is skipped
    return stack(inputs.chunk_ids, inputs.candidate_ids), mask, text_mask, lengths


def encode_packed(encoder: ModernBertModel, inputs: Inputs, typed_vectors: Tensor) -> Encoded:
    """Chunks and candidate rows share one pass. A candidate row with an empty text mask costs nothing."""
    inputs = inputs._replace(candidate_text_mask=pooled_tokens(encoder, inputs.candidate_text_mask))
    ids, mask, text_mask, lengths = _rows_to_encode(inputs)
    packing = pack(lengths)
    tokens = (packing.row, packing.position)
    run_layer = PackedLayers(encoder, packing, mask[tokens])
    states = encoder.embeddings(input_ids=ids[tokens])
    for number, layer in enumerate(encoder.layers):
        if number == encoder.config.injection_layer and len(typed_vectors):
            states = add_rows(states, packing.start[inputs.typed_chunk] + inputs.typed_position, typed_vectors)
        states = run_layer(layer, states)
    states = encoder.final_norm(states)

    chunks, is_text = len(inputs.chunk_ids), text_mask[tokens]
    totals = states.new_zeros(len(inputs.candidate_ids), states.shape[1], dtype=torch.float32)
    totals = totals.index_add(0, packing.row[is_text] - chunks, states[is_text].float())
    options = totals / inputs.candidate_text_mask.sum(1, keepdim=True).clamp(min=1)
    return Encoded(states, packing.start[:chunks], options.to(states.dtype))


def gather_records(encoded: Encoded, inputs: Inputs, question_positions: int) -> tuple[Rows, Rows, Rows]:
    """Each record's context tokens, question tokens (averaged over its chunks) and options."""
    states, start = encoded.states, encoded.chunk_start
    # `F.embedding(index, rows)` is `rows[index]`. Padding looks up row 0, and the masks hide it.
    key_index = (start[inputs.key_chunk] + inputs.key_position) * inputs.key_mask  # R x S
    tokens = F.embedding(key_index, states)

    position = torch.arange(1, question_positions + 1, device=states.device)
    asked = position <= inputs.question_length[:, None]  # C x question_positions: true inside the question
    question_index = (start[:, None] + position) * asked
    by_chunk = F.embedding(question_index, states).float() * asked[..., None]
    records = inputs.decision_type.shape[0]
    totals = add_rows(by_chunk.new_zeros(records, by_chunk[0].numel()), inputs.chunk_record, by_chunk.flatten(1))
    counts = add_rows(by_chunk.new_zeros(records, question_positions), inputs.chunk_record, asked)
    question = totals.view(records, question_positions, -1) / counts.clamp(min=1)[..., None]
    return (
        Rows(tokens, inputs.key_mask),
        Rows(question.to(states.dtype), counts > 0),
        Rows(F.embedding(inputs.candidate_index, encoded.options), inputs.candidate_present),
    )


# ---- Answer distributions ----
# Options are the last axis, and any axes may come before it. `present` is true at a record's real options.

SCORES = ("utilities", "thresholds", "abstain", "ordinal_score", "histogram_logits")  # the outputs that make an answer
PADDING = -100.0  # what Trainer pads with when it joins batches of unequal width
IMPOSSIBLE = -1e30  # finite, so that a masked entry gives a zero gradient and not NaN


def ordinal_log_probs(thresholds: Tensor, score: Tensor, present: Tensor) -> Tensor:
    """The chance of a level or a lower one is sigmoid(its threshold - score), so each level lies between two cuts."""
    cuts = (thresholds - score[..., None]).masked_fill(~present[..., 1:], -IMPOSSIBLE)
    upper = F.pad(cuts, (0, 1), value=-IMPOSSIBLE)  # the top level has no upper bound
    lower = F.pad(cuts, (1, 0), value=IMPOSSIBLE)  # and the bottom level no lower one
    # log(sigmoid(upper) - sigmoid(lower)), in a form that keeps its precision in both tails.
    gap = torch.log(-torch.expm1((lower - upper).clamp(max=-1e-12)))
    return (F.logsigmoid(upper) + F.logsigmoid(-lower) + gap).masked_fill(~present, IMPOSSIBLE)


def log_probs(kind: str, output: Mapping[str, Tensor], present: Tensor) -> Tensor:
    """Of the options, for records of one type. A choice has "none applies" after them, and an estimate has bins."""
    if kind == "continuous":
        return output["histogram_logits"].log_softmax(-1)
    if kind == "ordinal":
        return ordinal_log_probs(output["thresholds"], output["ordinal_score"], present)
    utilities, abstain = output["utilities"].masked_fill(~present, IMPOSSIBLE), output["abstain"][..., None]
    if kind == "multilabel":  # each option has a sigmoid of its own, and applies when its utility is above `abstain`
        return F.logsigmoid(utilities - abstain)
    return (utilities if kind == "ranking" else torch.cat([utilities, abstain], -1)).log_softmax(-1)


def answer_log_probs(output: Mapping[str, Tensor], step: int, decision_type: Tensor, present: Tensor) -> Tensor:
    """R x N: each record's log-probabilities at one step, padded with PADDING.

    A row has the record's options, and right after them "none applies" if its type has that. An estimate has its bins.
    """
    at_step = {name: output[name][step] for name in SCORES}
    by_type = {kind: log_probs(kind, at_step, present) for kind in DECISION_TYPES}
    with_none = by_type["categorical"]
    choice = F.pad(with_none[:, :-1], (0, 1), value=IMPOSSIBLE).scatter(1, present.sum(1, True), with_none[:, -1:])
    by_type |= {"binary": choice, "categorical": choice}
    rows = [by_type[DECISION_TYPES[kind]][record] for record, kind in enumerate(decision_type.tolist())]
    return pad_sequence(rows, batch_first=True, padding_value=PADDING).clamp(min=PADDING)


# ---- Losses ----
# The training losses: each type's negative log-likelihood, and two optional guidance losses.
#
# The likelihood treats options, and an estimate's bins, as unrelated classes. On little data that teaches slowly, and
# meanwhile the random gradients of a new head damage the pretrained encoder. The guidance losses give a direct signal.
# Each is for one decision type, and is averaged over all records, with records of other types counting as zero.

COSINE_SCALE = 16.0  # turns cosines, which lie between -1 and 1, into logits
DISTANCE_SCALE = 16.0  # an error of a quarter of the range costs 1


def _histogram_target(positions: Tensor, bins: int, smoothing: float) -> Tensor:
    """R x bins: the distribution to learn for labels at these positions, which run from 0 to 1."""
    if not smoothing:
        return F.one_hot((positions * bins).long().clamp(0, bins - 1), bins).float()
    centres = (torch.arange(bins, device=positions.device) + 0.5) / bins
    return (-0.5 * ((centres - positions[:, None]) / smoothing) ** 2).softmax(-1)


def option_loss(kind: str, output: Mapping[str, Tensor], present: Tensor, chosen: Tensor) -> Tensor:
    """Each record's negative log-likelihood, taking all of them to be of this type, which is one that has options."""
    if kind == "multilabel":
        signed_logits = (output["utilities"] - output["abstain"][..., None]) * torch.where(chosen, 1.0, -1.0)
        return -(F.logsigmoid(signed_logits) * present).sum(-1)
    if kind not in ("ranking", "ordinal"):
        chosen = torch.cat([chosen, ~chosen.any(-1, keepdim=True)], -1)
    return -log_probs(kind, output, present).masked_fill(~chosen, IMPOSSIBLE).logsumexp(-1)  # any right entry will do


def negative_log_likelihood(
    output: Mapping[str, Tensor],
    decision_type: Tensor,
    present: Tensor,
    option_labels: Tensor,
    value_labels: Tensor,
    value_smoothing: float = 0.0,
) -> Tensor:
    """I x R: the loss of every record at every step. The labels are as in `MimirModel.forward`."""
    chosen = option_labels & present
    losses = {kind: option_loss(kind, output, present, chosen) for kind in DECISION_TYPES if kind != "continuous"}
    target = _histogram_target(value_labels.nan_to_num(), output["histogram_logits"].shape[-1], value_smoothing)
    losses["continuous"] = -(log_probs("continuous", output, present) * target).sum(-1)
    # Every record has been scored as every type. Now each takes the loss of its own.
    by_type = torch.stack([losses[name] for name in DECISION_TYPES], dim=-1)
    return by_type.take_along_dim(decision_type[None, :, None], dim=-1)[..., 0]


def checked_labels(
    decision_type: Tensor, present: Tensor, option_labels: Tensor | None, value_labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Fills in a label tensor that no record needs, and refuses labels that give a record no right answer."""

    def of_type(*names: str) -> Tensor:
        return torch.isin(decision_type, decision_type.new_tensor([DECISION_TYPES.index(name) for name in names]))

    if option_labels is None and not of_type("continuous").all():
        raise ValueError("option_labels is needed for every record that is not continuous")
    option_labels = torch.zeros_like(present) if option_labels is None else option_labels.bool()
    if value_labels is None:
        value_labels = torch.full_like(decision_type, torch.nan, dtype=torch.float32)
    if option_labels.shape != present.shape or (option_labels & ~present).any():
        raise ValueError("option_labels must be R x K, and mark only options that are present")
    if (of_type("ranking", "ordinal") & ~option_labels.any(-1)).any():
        raise ValueError("option_labels must mark an option for every ranking and ordinal record")
    if value_labels.shape != decision_type.shape:
        raise ValueError("value_labels must have one entry a record")
    if (of_type("continuous") & ~((value_labels >= 0) & (value_labels <= 1))).any():
        raise ValueError("value_labels must be from 0 (low) to 1 (high) for every continuous record")
    return option_labels, value_labels.float()


def alignment_logits(encoded: Encoded, inputs: Inputs) -> Tensor:
    """R x K: the scaled cosine between the encoder's mean vector for a context and its vector for each option."""
    tokens, _, options = gather_records(encoded, inputs, 1)
    centre = masked_mean(*options).float()[:, None]  # removes the large direction that all vectors share
    context = F.normalize(masked_mean(*tokens).float()[:, None] - centre, dim=-1)
    cosines = (context * F.normalize(options.vectors.float() - centre, dim=-1)).sum(-1)
    return (COSINE_SCALE * cosines).masked_fill(~options.mask, torch.finfo(cosines.dtype).min)


def alignment_loss(encoded: Encoded, inputs: Inputs, option_labels: Tensor) -> Tensor:
    """For a choice among three or more options, draws the encoder's vector of a context towards its right option."""
    counted = option_labels & (inputs.decision_type == DECISION_TYPES.index("categorical"))[:, None]
    return -alignment_logits(encoded, inputs).log_softmax(-1)[counted].sum() / len(counted)


def distance_loss(histogram_logits: Tensor, decision_type: Tensor, value_labels: Tensor) -> Tensor:
    """For an estimate, the squared error of the number that it would answer, at every step."""
    bins = histogram_logits.shape[-1]
    answers = (histogram_logits.softmax(-1) * (torch.arange(bins, device=value_labels.device) + 0.5) / bins).sum(-1)
    errors = (answers - value_labels)[:, decision_type == DECISION_TYPES.index("continuous")]
    return DISTANCE_SCALE * errors.square().sum() / answers.numel()


# ---- The model ----


@dataclass
class MimirModelOutput(ModelOutput):
    """I steps, R records, K options, S keys. Always float32; entries for absent options mean nothing."""

    loss: Tensor | None = None
    utilities: Tensor | None = None  # I x R x K: each option's score
    thresholds: Tensor | None = None  # I x R x (K - 1): the rising cuts between a rating's levels
    abstain: Tensor | None = None  # I x R: the score of "none applies"
    ordinal_score: Tensor | None = None  # I x R: where a rating falls among the thresholds
    histogram_logits: Tensor | None = None  # I x R x histogram_bins: an estimate's distribution over its range
    evidence: Tensor | None = None  # I x R x S: the share of attention that each key got
    workspace: Tensor | None = None  # R x W: the mean of the slots after the last step
    logits: Tensor | None = None  # R x N: the answers' log-probabilities at the serving step; see `output_logits`
    hidden_states: tuple[Tensor, ...] | None = None  # C x L x E each, in the model's dtype; see `output_hidden_states`
    match_vector: Tensor | None = None  # R x E: the context's unit vector; only with the match path
    scope_margin: Tensor | None = None  # R: below 0 for a context that is out of scope; only with the match path


class MimirModel(PreTrainedModel):
    if TYPE_CHECKING:  # transformers evaluates a model's annotations, and the additions are not imported
        match: MatchPath | None
        reader: Reader | None  # only the pipelines call it, since it takes texts

    config_class = MimirConfig
    base_model_prefix = "encoder"
    main_input_name = "chunk_ids"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _exact_layers = ("head.typed_values.",)  # the beginnings of the names of layers that set_precision leaves alone
    _lower_precision: str | None = None
    _no_split_modules = ["ModernBertEncoderLayer", "DecisionHead", "Reader"]
    # The match path's tables of whole numbers must not be listed, since transformers would make floats of them.
    _keep_in_fp32_modules_strict = [
        "number_edges", "day_edges", "task_centres", "task_gains", "task_weights", "task_scales", "option_names",
        "option_weights", "option_counts", "option_means", "option_columns", "option_radii", "column_means",
        "column_scales", "column_frequencies", "node_cuts", "node_scores",
    ]  # fmt: skip

    def __init__(self, config: MimirConfig) -> None:
        super().__init__(config)
        config.check()
        self.encoder = ModernBertModel(config)
        self.head = DecisionHead(config)
        self.match = self.reader = None
        if config.match:
            from .extra_match import MatchPath

            self.match = MatchPath(config)
        if config.reader:
            from .extra_reader import Reader

            self.reader = Reader(config.reader)
        self.runtime: nn.Module | None = None  # `--backend` puts one here, and `encode` then computes with it
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ZeroLinear):
            for parameter in module.parameters():
                init.zeros_(parameter)
        elif module is self.match or module is self.reader:
            for table in module.buffers(recurse=False):
                init.zeros_(table)
        elif isinstance(module, nn.Linear):
            init.uniform_(module.weight, -(module.in_features**-0.5), module.in_features**-0.5)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=self.config.initializer_range)
        elif isinstance(module, RMSNorm):
            init.ones_(module.weight)
        elif isinstance(module, StateMemory | Reasoner):
            rows = module.latents if isinstance(module, StateMemory) else module.slots
            init.copy_(rows, nn.init.orthogonal_(torch.empty_like(rows, dtype=torch.float32)))
        elif isinstance(module, TypedValues):
            number_edges, day_edges = module.unfitted_edges(self.config.value_bins)
            init.copy_(module.number_edges, number_edges)
            init.copy_(module.day_edges, day_edges)

    @classmethod
    def from_pretrained(
        cls, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> "MimirModel | tuple[MimirModel, dict[str, object]]":
        """As in transformers, but weights that don't match the config are an error, unless the whole head is absent."""
        require_filled(args[0] if args and "state_dict" not in kwargs else None)
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        missing = set(info["missing_keys"])
        if missing == {name for name in model.state_dict() if name.startswith(("head.", "match."))}:
            logger.warning("The checkpoint has no decision head. The new head is untrained: train it before use.")
        elif missing:
            raise ValueError(f"the checkpoint lacks {len(missing)} tensors: {', '.join(sorted(missing)[:5])}")
        if unexpected := sorted(info["unexpected_keys"]):
            raise ValueError(f"the config has no place for {len(unexpected)} tensors: {', '.join(unexpected[:5])}")
        return (model, info) if output_loading_info else model

    @property
    def precision(self) -> str:
        """The number format in use: the one that was set, or else the weights' own."""
        return self._lower_precision or str(self.dtype).removeprefix("torch.")

    @property
    def arithmetic(self) -> str:
        """A name for how the model rounds on this machine. A calibration holds only where it is the same."""
        from .pipeline_tasks import arithmetic_of

        return arithmetic_of(self)

    def set_precision(self, precision: str) -> Self:
        """`float32`, `bfloat16`, `int8`, or `auto` to pick by the hardware. It acts in eval mode, without gradients."""
        from .extra_precision import set_precision

        set_precision(self, precision)
        return self

    def _at_precision(self) -> AbstractContextManager[object]:
        """In bfloat16, the products that are not a layer's are narrowed inside this block too."""
        if self._lower_precision != "bfloat16":
            return nullcontext()
        from .extra_precision import is_inferring

        return torch.autocast(self.device.type, torch.bfloat16) if is_inferring(self) else nullcontext()

    def set_reader(self, reader: "Reader | None") -> None:
        self.reader = reader and reader.to(self.device).eval()
        self.config.reader = reader and reader.settings

    def read(self, prompts: Sequence["Prompt"]) -> list[Tensor]:
        """The reader's log-probability of each prompt's answers, at the model's precision."""
        if self.reader is None:
            raise ValueError("this model has no reader")
        with self._at_precision():
            return self.reader(prompts)

    def judge(self, pairs: Sequence[tuple[str, str]]) -> Tensor:
        """The log odds that each text entails its statement, by the reader's judge, at the model's precision."""
        if self.reader is None or self.reader.judge is None:
            raise ValueError("this model has no judge")
        with self._at_precision():
            return self.reader.judge(pairs)

    def freeze_lower_layers(self) -> None:
        """Leaves the head, the final norm and the top `trained_layers` to be trained."""
        self.encoder.embeddings.requires_grad_(False)
        self.encoder.layers[: self.config.injection_layer].requires_grad_(False)

    def encode(self, inputs: Inputs, keep_states: bool = False) -> Encoded:
        """The encoder's half of `forward`. The pipeline calls the halves itself, to cache options between them."""
        typed_vectors = self.head.typed_values(inputs)
        if self.runtime is not None and not keep_states:
            return self.runtime(inputs, typed_vectors)
        with self._at_precision():
            if keep_states or has_layer_hooks(self.encoder):
                return encode_padded(self.encoder, inputs, typed_vectors, keep_states)
            return encode_packed(self.encoder, inputs, typed_vectors)

    def reason(self, encoded: Encoded, inputs: Inputs, steps: int, with_head: bool = True) -> MimirModelOutput:
        """The head's half of `forward`, for the first `steps` reasoning steps."""
        question_positions = max(1, min(self.config.question_cap, int(inputs.question_length.max())))
        with self._at_precision():
            return self._score(encoded, inputs, gather_records(encoded, inputs, question_positions), steps, with_head)

    def _score(
        self, encoded: Encoded, inputs: Inputs, rows: tuple[Rows, Rows, Rows], steps: int, with_head: bool = True
    ) -> MimirModelOutput:
        if self.match is None:
            return MimirModelOutput(None, *self.head(*rows, inputs.decision_type, steps))
        return self.match.with_head(self.head if with_head else None, encoded, inputs, rows, steps)

    def forward_padded(self, inputs: Inputs) -> MimirModelOutput:
        encoded = encode_padded(self.encoder, inputs, self.head.typed_values(inputs))
        rows = gather_records(encoded, inputs, self.config.question_cap)
        return self._score(encoded, inputs, rows, self.config.iterations)

    def forward(
        self,
        chunk_ids: Tensor,
        chunk_mask: Tensor,
        chunk_record: Tensor,
        question_length: Tensor,
        key_chunk: Tensor,
        key_position: Tensor,
        key_mask: Tensor,
        candidate_ids: Tensor,
        candidate_mask: Tensor,
        candidate_text_mask: Tensor,
        candidate_index: Tensor,
        candidate_present: Tensor,
        decision_type: Tensor,
        typed_kind: Tensor,
        typed_number: Tensor,
        typed_year: Tensor,
        typed_month: Tensor,
        typed_day: Tensor,
        typed_second: Tensor,
        typed_chunk: Tensor,
        typed_position: Tensor,
        *,
        option_labels: Tensor | None = None,
        value_labels: Tensor | None = None,
        value_smoothing: float = 0.0,
        guidance_weight: float = 0.0,
        option_vectors: Tensor | None = None,
        with_head: bool = True,
        output_logits: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        inputs_embeds: None = None,
        return_dict: bool | None = None,
    ) -> MimirModelOutput | tuple[Tensor, ...]:
        """With labels, the output starts with the negative log-likelihood, averaged over records and steps.

        option_labels: R x K, true at the right options; a row with none means "none applies".
        value_labels: R, where a continuous record's label lies between low (0) and high (1).
        value_smoothing: spreads that label over the bins as a Gaussian of this width, on the same scale.
        guidance_weight: adds this much of the two guidance losses.
        option_vectors: U x E, vectors from an earlier pass. A candidate row whose text mask is all false is not
            encoded, and takes its vector from here.
        with_head: if false, a model with the match path scores by that path alone, and `workspace` is zero.
        output_logits: adds `logits`, laid out as `answer_log_probs` says. By default a ModelOutput has them when there
            are labels in eval mode, which is how Trainer.evaluate and Trainer.predict get their predictions.
        output_hidden_states: adds the chunks' states before each encoder layer, and after the final norm.
        """
        if output_attentions or self.config.output_attentions:
            raise ValueError("MIMIR has no output_attentions; `evidence` is the head's attention over the context")
        if inputs_embeds is not None:
            raise ValueError("MIMIR takes no inputs_embeds, since it reads two sets of rows; hook its input embeddings")
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        return_dict = self.config.return_dict if return_dict is None else return_dict
        inputs = Inputs(
            chunk_ids, chunk_mask, chunk_record, question_length, key_chunk, key_position, key_mask,
            candidate_ids, candidate_mask, candidate_text_mask, candidate_index, candidate_present, decision_type,
            typed_kind, typed_number, typed_year, typed_month, typed_day, typed_second, typed_chunk, typed_position,
        ).with_bool_masks()  # fmt: skip
        if torch.compiler.is_exporting():
            output = self.forward_padded(inputs)
            return output if return_dict else output.to_tuple()

        check_inputs(inputs, self.config.vocab_size)
        encoded = self.encode(
            self.match.without_learned_options(inputs) if self.match else inputs, output_hidden_states
        )
        if option_vectors is not None:
            has_text = inputs.candidate_text_mask.any(1, keepdim=True)
            encoded = encoded._replace(options=encoded.options.where(has_text, option_vectors.to(encoded.options)))
        output = self.reason(encoded, inputs, self.config.iterations, with_head)

        loss, logits, present = None, None, inputs.candidate_present
        if option_labels is not None or value_labels is not None:
            options, values = checked_labels(decision_type, present, option_labels, value_labels)
            loss = negative_log_likelihood(output, decision_type, present, options, values, value_smoothing).mean()
            if guidance_weight:
                distance = distance_loss(output["histogram_logits"], decision_type, values)
                # The match path already scores by similarity, so the likelihood itself aligns the vectors.
                alignment = 0.0 if self.match else alignment_loss(encoded, inputs, options)
                loss = loss + guidance_weight * (alignment + distance)
        if output_logits is None:
            output_logits = loss is not None and return_dict and not self.training
        if output_logits:
            logits = answer_log_probs(output, self.config.serving_step, decision_type, present)
        output = MimirModelOutput(loss=loss, **output, logits=logits, hidden_states=encoded.hidden_states)
        return output if return_dict else output.to_tuple()


MimirModel.register_for_auto_class("AutoModel")
