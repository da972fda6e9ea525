"""The rules for closing a pool.

A pool closes when its close head is sure enough, but never below the level's least length, and always at its greatest.
The fine level has two more rules. The *midpoint bonus* lowers the threshold a little, most of all for a pool of half
the greatest length. The *quota* limits how many of the latest pools may be short: while it is used up, no pool closes
until it is long enough not to count as short.

Each decision depends on the ones before it and costs little, so the rules run in Python, on the CPU. All that they
need comes there in one transfer.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .configuration_byte_mamba import ByteMambaConfig


class CloseRule:
    def __init__(self, config: ByteMambaConfig, level: int) -> None:
        self.least, self.most = config.min_pool[level], config.max_pool[level]
        is_fine = level == 0
        self.history_length = config.quota_window - 1 if is_fine else 0
        self.quota_limit, self.quota_length = config.quota_limit, config.quota_length if is_fine else 0
        lengths = np.arange(self.most + 1)
        midpoint = 1 - np.abs(2 * lengths - self.most - 1) / max(1, self.most - 1)
        needed = config.close_threshold - is_fine * config.midpoint_weight * midpoint
        # For each length, the probability that closes a pool. It is rounded as the heads' probabilities are.
        self.needed: list[float] = needed.astype(np.float32).tolist()

    @torch.compiler.disable
    def decide(self, logits: Tensor, counts: Tensor, open_lengths: Tensor, history: Tensor) -> Tensor:
        """B x T, true after each item that closes a pool.

        `open_lengths` counts the items that each row's pool has already. `history` marks which of the pools before it
        were short.
        """
        columns = (counts[:, None], open_lengths[:, None], logits.float().sigmoid(), history)
        table = torch.cat([column.float() for column in columns], dim=1).cpu().numpy()
        closes = np.zeros(logits.shape, dtype=bool)
        for marks, row in zip(closes, table):
            closer = Closer(self, int(row[1]), row[2 + len(marks) :])
            for item, probability in enumerate(row[2 : 2 + int(row[0])].tolist()):
                if (needed := closer.next_item()) <= 0 or probability >= needed:
                    marks[item] = True
                    closer.close()
        return torch.from_numpy(closes).to(logits.device)

    def record(self, history: Tensor, lengths: Tensor, pools: Tensor) -> Tensor:
        """The history once each row has closed `pools` more pools, whose lengths lead its row of `lengths`."""
        joined = torch.cat([history, lengths < self.quota_length], dim=1)
        return joined.gather(1, pools[:, None] + torch.arange(self.history_length, device=pools.device))


class Closer:
    """Follows one row through the rules, an item at a time."""

    def __init__(self, rule: CloseRule, length: int, history: np.ndarray) -> None:
        self.rule, self.length = rule, length
        self.was_short = bytearray(history.astype(bool))
        self.short_pools = int(np.count_nonzero(history))

    def next_item(self) -> float:
        """The probability from which the pool closes after this item: 0 if it has to, and infinity if it may not."""
        rule = self.rule
        self.length += 1
        if self.length >= rule.most:
            return 0.0
        is_barred = self.length < rule.quota_length and self.short_pools >= rule.quota_limit
        return math.inf if is_barred or self.length < rule.least else rule.needed[self.length]

    def close(self) -> int:
        """Returns the pool's length."""
        length, self.length = self.length, 0
        self.was_short.append(length < self.rule.quota_length)
        self.short_pools += self.was_short[-1] - self.was_short.pop(0)
        return length
