"""The rules for closing a pool. They are sequential and cheap, so they run on the host."""

import numpy as np
import torch
from torch import Tensor

from .configuration_byte_mamba import ByteMambaConfig


class CloseRule:
    """One level's limits and thresholds; the fine level also has the midpoint bonus and the quota."""

    def __init__(self, config: ByteMambaConfig, level: int) -> None:
        self.least, self.most = config.min_pool[level], config.max_pool[level]
        is_fine = level == 0
        self.history_length = config.quota_window - 1 if is_fine else 0
        self.quota_limit, self.quota_length = config.quota_limit, config.quota_length if is_fine else 0
        lengths = np.arange(self.most + 1)
        midpoint = 1 - np.abs(2 * lengths - self.most - 1) / max(1, self.most - 1)
        needed = config.close_threshold - is_fine * config.midpoint_weight * midpoint
        self.needed: list[float] = needed.astype(
            np.float32
        ).tolist()  # the probability that closes a pool of each length

    def _minimum(self, short_pools: int) -> int:
        return max(self.least, self.quota_length) if short_pools >= self.quota_limit else self.least

    def decide(self, logits: Tensor, counts: Tensor, open_lengths: Tensor, history: Tensor) -> Tensor:
        """B x T, true after each item that closes a pool. `history` marks which of the latest pools were short."""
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
                    short_pools += was_short[-1] - was_short[-1 - self.history_length]
                    minimum, length = self._minimum(short_pools), 0
        return torch.from_numpy(closes).to(logits.device)

    def record(self, history: Tensor, lengths: Tensor, pools: Tensor) -> Tensor:
        """The history after each row's first `pools` of `lengths`."""
        joined = torch.cat([history, lengths < self.quota_length], dim=1)
        return torch.stack([row[count : count + self.history_length] for row, count in zip(joined, pools.tolist())])
