"""A level: it pools the items from below, and runs its blocks once for each pool that closes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import Block, FeedForward, MixerState
from .closing import CloseRule
from .configuration_byte_mamba import ByteMambaConfig
from .rows import marked_first, take, take_one, valid_items, wide

NO_WEIGHT = -1e30  # the softmax logit of padding and of an empty pool; finite, to keep gradients so
POOLS_A_SHAPE = 8  # training pads to a multiple of this, because oneDNN compiles a kernel for each new shape


class OpenPool(NamedTuple):
    """All that a pool needs of its items so far. To the softmax it is one more item."""

    length: Tensor  # B
    first: Tensor  # B x D
    mean: Tensor  # B x D
    log_weight: Tensor  # B


class LevelState(NamedTuple):
    pool: OpenPool
    mixers: tuple[MixerState, ...]
    readout: Tensor  # B x D, the latest
    history: Tensor  # B x pools: which of the latest were short, for the quota


class Scored(NamedTuple):
    """Items, and what the heads make of each; none of it depends on where this level closes."""

    items: Tensor  # B x T x D
    counts: Tensor  # B
    close_logits: Tensor  # B x T, trained as an ordinary classifier
    weight_logits: Tensor  # B x T


class Pooled(NamedTuple):
    readouts: Tensor  # B x P x D, one a closed pool
    counts: Tensor  # B
    ends: Tensor  # B x P: the last item of each
    state: LevelState


class Level(nn.Module):
    def __init__(self, config: ByteMambaConfig, level: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.rule = CloseRule(config, level)
        # An ordinary classifier says yes from 0.5. This moves that point to the threshold.
        self.close_offset = math.log(config.close_threshold / (1 - config.close_threshold))
        self.close_head = FeedForward(config, hidden=width, outputs=1)
        self.weight_head = FeedForward(config, hidden=width, outputs=1)
        self.pool_up = nn.Linear(3 * width, width)
        self.pool_down = nn.Linear(width, width)
        self.pool_norm = nn.LayerNorm(width, config.norm_eps)
        self.lengths = nn.Embedding(config.max_pool[level] + 1, width)
        self.start = nn.Parameter(torch.empty(width))  # the BOE
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks[level]))
        self.readout_norm = nn.LayerNorm(width, config.norm_eps)

    def _run_blocks(
        self, x: Tensor, counts: Tensor | None, states: tuple[MixerState | None, ...]
    ) -> tuple[Tensor, tuple[MixerState, ...]]:
        after = []
        for block, state in zip(self.blocks, states):
            x, state = block(x, counts, state)
            after.append(state)
        return self.readout_norm(x), tuple(after)

    def first_state(self) -> LevelState:
        """For a batch of one, after the start vector."""
        readouts, mixers = self._run_blocks(self.start[None, None], None, (None,) * len(self.blocks))
        zeros = wide(torch.zeros_like(self.start)[None])
        pool = OpenPool(zeros.new_zeros(1, dtype=torch.long), zeros, zeros, zeros.new_full((1,), NO_WEIGHT))
        return LevelState(pool, mixers, readouts[:, 0], zeros.new_zeros(1, self.rule.history_length, dtype=torch.bool))

    def score(self, items: Tensor, counts: Tensor) -> Scored:
        # The close head reads detached items: its loss must not reach the content path.
        return Scored(
            items, counts, wide(self.close_head(items.detach())[..., 0]), wide(self.weight_head(items)[..., 0])
        )

    def decide(self, scored: Scored, control: Tensor, state: LevelState) -> Tensor:
        logits = scored.close_logits.detach() + self.close_offset + control
        return self.rule.decide(logits, scored.counts, state.pool.length, state.history)

    @staticmethod
    def _weighted_means(scored: Scored, closes: Tensor, pool: OpenPool, slots: int) -> tuple[Tensor, Tensor]:
        """B x slots x D and B x slots: each pool's softmax-weighted mean, and the log of its total weight."""
        batch, length, width = scored.items.shape
        own_logits = scored.weight_logits.masked_fill(~valid_items(scored.counts, length), NO_WEIGHT)
        logits = torch.cat([pool.log_weight[:, None], own_logits], dim=1)
        items = torch.cat([pool.mean[:, None], wide(scored.items)], dim=1)
        slot = F.pad(closes.cumsum(1), (2, 0))[:, :-1]
        peaks = logits.new_full((batch, slots), NO_WEIGHT).scatter_reduce(1, slot, logits.detach(), "amax")
        weights = (logits - peaks.gather(1, slot)).exp()
        totals = torch.zeros_like(peaks).scatter_add(1, slot, weights).clamp(min=1)
        flat_slot = (slot + slots * torch.arange(batch, device=slot.device)[:, None]).flatten()
        sums = items.new_zeros(batch * slots, width).index_add(0, flat_slot, (items * weights[..., None]).flatten(0, 1))
        return sums.view(batch, slots, width) / totals[..., None], peaks + totals.log()

    def forward(self, scored: Scored, closes: Tensor, state: LevelState) -> Pooled:
        items, pool, counts = scored.items, state.pool, closes.sum(1)
        pools = int(counts.max())
        if self.training:  # never none, since FSDP needs every parameter in every step
            pools = min(closes.shape[1], POOLS_A_SHAPE * max(1, math.ceil(pools / POOLS_A_SHAPE)))
        means, log_weights = self._weighted_means(scored, closes, pool, pools + 1)
        ends = marked_first(closes)[:, :pools]
        starts = torch.cat([-pool.length[:, None], ends + 1], dim=1)  # the first pool may have begun before these items
        firsts = torch.where(
            (starts < 0)[..., None], pool.first[:, None], take(items, starts.clamp(0, items.shape[1] - 1))
        )
        still_open = OpenPool(
            scored.counts - starts.gather(1, counts[:, None])[:, 0],
            take_one(firsts, counts),
            take_one(means, counts),
            log_weights.gather(1, counts[:, None])[:, 0],
        )
        if not pools:
            return Pooled(items[:, :0], counts, ends, state._replace(pool=still_open))

        lengths = (ends + 1 - starts[:, :-1]) * valid_items(counts, pools)
        if lengths.max() > self.rule.most:
            raise ValueError(f"closes leaves a pool of {int(lengths.max())} items, but max_pool is {self.rule.most}")
        summary = torch.cat([means[:, :-1], firsts[:, :-1], take(items, ends)], dim=-1).to(items.dtype)
        vectors = self.pool_norm(self.pool_down(F.gelu(self.pool_up(summary))).to(items.dtype)) + self.lengths(lengths)
        readouts, mixers = self._run_blocks(vectors, counts, state.mixers)
        latest = take_one(torch.cat([state.readout[:, None], readouts], dim=1), counts)
        history = self.rule.record(state.history, lengths, counts)
        return Pooled(readouts, counts, ends, LevelState(still_open, mixers, latest, history))
