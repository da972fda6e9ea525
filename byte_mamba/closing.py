"""The rules for closing a pool.

A pool closes when its close head is sure enough, but never below the level's least length, and always at its greatest.
The fine level has two more rules. The *midpoint bonus* lowers the threshold a little, most of all for a pool of half
the greatest length. The *quota* limits how many of the latest pools may be short: while it is used up, no pool closes
until it is long enough not to count as short.

Each decision depends on the ones before it and costs little, so the rules run in Python, on the CPU.
"""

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

    def _minimum(self, short_pools: int) -> int:
        return max(self.least, self.quota_length) if short_pools >= self.quota_limit else self.least

    def decide(self, logits: Tensor, counts: Tensor, open_lengths: Tensor, history: Tensor) -> Tensor:
        """B x T, true after each item that closes a pool.

        `open_lengths` counts the items that each row's pool has already. `history` marks which of the pools before it
        were short.
        """
        closes = np.zeros(logits.shape, dtype=bool)
        rows = zip(logits.float().sigmoid().tolist(), counts.tolist(), open_lengths.tolist(), history.cpu().numpy())
        for marks, (probabilities, count, length, past) in zip(closes, rows):
            was_short, short_pools = bytearray(past), int(np.count_nonzero(past))
            minimum = self._minimum(short_pools)
            for item in range(count):
                length += 1
                if length >= self.most or (length >= minimum and probabilities[item] >= self.needed[length]):
                    marks[item] = True
                    was_short.append(length < self.quota_length)
                    entering_history, leaving_history = was_short[-1], was_short[-1 - self.history_length]
                    short_pools += entering_history - leaving_history
                    minimum, length = self._minimum(short_pools), 0
        return torch.from_numpy(closes).to(logits.device)

    def record(self, history: Tensor, lengths: Tensor, pools: Tensor) -> Tensor:
        """The history once each row has closed `pools` more pools, whose lengths lead its row of `lengths`."""
        joined = torch.cat([history, lengths < self.quota_length], dim=1)
        return torch.stack([row[count : count + self.history_length] for row, count in zip(joined, pools.tolist())])
