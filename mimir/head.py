"""The decision head, which turns the encoder's vectors into scores.

Its *workspace* is a few vectors, the *slots*. At each reasoning step the slots look up evidence in the context, and
then slots and options attend to each other. The scores are read out after every step.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_mimir import DECISION_TYPES, MimirConfig
from .layers import Attention, Block, FeedForward, Memory, RMSNorm, ZeroLinear, masked_mean
from .typed_values import TypedValues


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
