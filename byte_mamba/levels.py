"""A level: it groups its items into pools, and runs its blocks once for each pool that closes.

The fine level's items are the bytes' local contexts. What a level's blocks make of a closed pool is that pool's
*readout*, and the readouts are the items of the level above.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .closing import CloseRule
from .configuration_byte_mamba import ByteMambaConfig
from .layers import FeedForward
from .mixer import Mamba2, MixerState
from .rows import marked_first, marks_before, prepend, take, take_one, valid_items, wide

NO_WEIGHT = -1e30  # the softmax logit of padding and of an empty pool; minus infinity would give NaN gradients
POOLS_A_SHAPE = 8  # training pads the pools to a multiple of this, because oneDNN compiles a kernel for each new shape


class OpenPool(NamedTuple):
    """A summary of the items in a pool that has not closed yet.

    It joins the pool's softmax as if it were a single item: their weighted mean, with their total weight.
    """

    length: Tensor  # B
    first: Tensor  # B x D: the first item
    mean: Tensor  # B x D
    log_weight: Tensor  # B


class LevelState(NamedTuple):
    pool: OpenPool
    mixers: tuple[MixerState, ...]  # one for each block
    readout: Tensor  # B x D: the latest one
    history: Tensor  # B x pools: which of the latest pools were short, for the quota


class Scored(NamedTuple):
    """A level's items, and what its two heads make of each. None of this depends on where the level closes."""

    items: Tensor  # B x T x D
    counts: Tensor  # B
    close_logits: Tensor  # B x T: above 0 where the head would close the pool after the item
    weight_logits: Tensor  # B x T: a softmax within each pool makes these the items' weights


class Pooled(NamedTuple):
    readouts: Tensor  # B x pools x D: one for each pool that closed
    counts: Tensor  # B: how many closed
    ends: Tensor  # B x pools: the position of each one's last item
    state: LevelState


class Block(GradientCheckpointingLayer):
    def __init__(self, config: ByteMambaConfig, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, config.norm_eps)
        self.mixer = Mamba2(config, width)
        self.feedforward = FeedForward(config, width)

    def forward(self, x: Tensor, counts: Tensor | None, state: MixerState | None) -> tuple[Tensor, MixerState]:
        mixed, after = self.mixer(self.norm(x), counts, state)
        x = x + mixed
        return x + self.feedforward(x), after


def run_blocks(
    blocks: Iterable[nn.Module], x: Tensor, counts: Tensor | None, states: Iterable[MixerState | None]
) -> tuple[Tensor, tuple[MixerState, ...]]:
    after = []
    for block, state in zip(blocks, states):
        x, state = block(x, counts, state)
        after.append(state)
    return x, tuple(after)


class Level(nn.Module):
    def __init__(self, config: ByteMambaConfig, level: int) -> None:
        super().__init__()
        self.item_size, width = [config.hidden_size, *config.used_level_sizes][level : level + 2]
        self.rule = CloseRule(config, level)
        # The close head is trained as an ordinary classifier, which says yes from a probability of 0.5. Added to its
        # logit, this offset turns that 0.5 into `close_threshold`.
        self.close_offset = math.log(config.close_threshold / (1 - config.close_threshold))
        self.close_head = FeedForward(config, self.item_size, config.head_size or self.item_size, outputs=1)
        self.weight_head = FeedForward(config, self.item_size, config.head_size or self.item_size, outputs=1)
        self.pool_up = nn.Linear(3 * self.item_size, width)
        self.pool_down = nn.Linear(width, width)
        self.pool_norm = nn.LayerNorm(width, config.norm_eps)
        self.lengths = nn.Embedding(config.max_pool[level] + 1, width)
        self.start = nn.Parameter(torch.empty(width))  # what the blocks read before the first pool
        self.blocks = nn.ModuleList(Block(config, width) for _ in range(config.blocks[level]))
        self.readout_norm = nn.LayerNorm(width, config.norm_eps)

    def first_state(self) -> LevelState:
        """The state of a batch of one row that has read only the start vector."""
        x, mixers = run_blocks(self.blocks, self.start[None, None], None, [None] * len(self.blocks))
        zeros = wide(self.start.new_zeros(1, self.item_size))
        pool = OpenPool(zeros.new_zeros(1, dtype=torch.long), zeros, zeros, zeros.new_full((1,), NO_WEIGHT))
        history = zeros.new_zeros(1, self.rule.history_length, dtype=torch.bool)
        return LevelState(pool, mixers, self.readout_norm(x)[:, 0], history)

    def score(self, items: Tensor, counts: Tensor) -> Scored:
        # The close head reads detached items, so that its loss trains nothing but the head.
        close_logits = wide(self.close_head(items.detach())[..., 0])
        return Scored(items, counts, close_logits, wide(self.weight_head(items)[..., 0]))

    def decide(self, scored: Scored, control: Tensor, state: LevelState) -> Tensor:
        """B x T, true after each item that closes a pool. `control` is what the controller adds to each logit."""
        logits = scored.close_logits.detach() + self.close_offset + control
        return self.rule.decide(logits, scored.counts, state.pool.length, state.history)

    @staticmethod
    def _weighted_means(scored: Scored, closes: Tensor, pool: OpenPool, slots: int) -> tuple[Tensor, Tensor]:
        """Each pool's softmax-weighted mean, B x slots x D, and the log of its total weight, B x slots.

        A slot is a pool's number in its row. The pool that is left open takes the slot after the closed ones.
        """
        batch, length, width = scored.items.shape
        own_logits = scored.weight_logits.masked_fill(~valid_items(scored.counts, length), NO_WEIGHT)
        own_slots = marks_before(closes)[:, :-1]
        # The pool that was open before these items goes in front of them, as one more item of slot 0.
        logits = torch.cat([pool.log_weight[:, None], own_logits], dim=1)
        items = torch.cat([pool.mean[:, None], wide(scored.items)], dim=1)
        slot = prepend(0, own_slots)

        peaks = logits.new_full((batch, slots), NO_WEIGHT).scatter_reduce(1, slot, logits.detach(), "amax")
        weights = (logits - peaks.gather(1, slot)).exp()
        # A pool's heaviest item weighs 1, so the clamp changes only the slots that have no items.
        totals = torch.zeros_like(peaks).scatter_add(1, slot, weights).clamp(min=1)
        slot_in_batch = (slot + slots * torch.arange(batch, device=slot.device)[:, None]).flatten()
        weighted = (items * weights[..., None]).flatten(0, 1)
        sums = items.new_zeros(batch * slots, width).index_add(0, slot_in_batch, weighted)
        return sums.view(batch, slots, width) / totals[..., None], peaks + totals.log()

    def forward(self, scored: Scored, closes: Tensor, state: LevelState, are_given: bool = False) -> Pooled:
        """`are_given` says that the closes are the caller's, and so may break the rules."""
        items, pool, counts = scored.items, state.pool, closes.sum(1)
        pools = int(counts.max())
        if self.training:  # at least one pool, real or padding, because FSDP needs every parameter in every step
            pools = min(closes.shape[1], POOLS_A_SHAPE * max(1, math.ceil(pools / POOLS_A_SHAPE)))
        means, log_weights = self._weighted_means(scored, closes, pool, pools + 1)
        ends = marked_first(closes)[:, :pools]
        # The first pool's start is negative if it began before these items.
        starts = torch.cat([-pool.length[:, None], ends + 1], dim=1)
        began_earlier = (starts < 0)[..., None]
        firsts = torch.where(began_earlier, pool.first[:, None], take(items, starts.clamp(0, items.shape[1] - 1)))
        open_slot = counts[:, None]
        still_open = OpenPool(
            length=scored.counts - starts.gather(1, open_slot)[:, 0],
            first=take_one(firsts, counts),
            mean=take_one(means, counts),
            log_weight=log_weights.gather(1, open_slot)[:, 0],
        )
        if not pools:
            return Pooled(state.readout[:, None][:, :0], counts, ends, state._replace(pool=still_open))

        lengths = (ends + 1 - starts[:, :-1]) * valid_items(counts, pools)
        if are_given and lengths.max() > self.rule.most:
            raise ValueError(f"closes leaves a pool of {int(lengths.max())} items, but max_pool is {self.rule.most}")
        summary = torch.cat([means[:, :-1], firsts[:, :-1], take(items, ends)], dim=-1).to(items.dtype)
        vectors = self.pool_norm(self.pool_down(F.gelu(self.pool_up(summary))).to(items.dtype)) + self.lengths(lengths)
        vectors, mixers = run_blocks(self.blocks, vectors, counts, state.mixers)
        readouts = self.readout_norm(vectors)
        latest = take_one(torch.cat([state.readout[:, None], readouts], dim=1), counts)
        history = self.rule.record(state.history, lengths, counts)
        return Pooled(readouts, counts, ends, LevelState(still_open, mixers, latest, history))
