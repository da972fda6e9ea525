"""Hashed n-gram embeddings: a learned vector for the last two bytes, another for the last three, and so on.

A look-up costs almost nothing, and knows what a layer would need much work to compute, such as which word this is.
There are too many n-grams to give each a row, so a hash picks the row, and unrelated n-grams share it.
"""

import torch
from torch import Tensor, nn

from .configuration_byte_mamba import ByteMambaConfig
from .rows import last_items

# Stored tables depend on these two. The byte k places back is multiplied by the base to the power k + 1.
HASH_BASE, HASH_MODULUS = 1_000_003, 2**31 - 1


class NgramTable(nn.Embedding):
    """Its rows start at zero, so that an n-gram which training never met adds nothing."""


class Ngrams(nn.Module):
    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        self.lengths, self.rows = list(config.ngram_lengths), config.ngram_rows
        self.history = max(self.lengths) - 1
        self.multipliers = [pow(HASH_BASE, back + 1, HASH_MODULUS) for back in range(self.history + 1)]
        self.table = NgramTable(len(self.lengths) * self.rows, config.ngram_size)  # the first length's rows come first
        self.mix = nn.Linear(len(self.lengths) * config.ngram_size, config.hidden_size, bias=False)

    def rows_of(self, ids: Tensor) -> Tensor:
        """B x (history + T) gives B x T x lengths: the table's row for each n-gram that ends at each byte."""
        latest_first = ids.unfold(1, self.history + 1, 1).flip(-1)
        by_length = (latest_first * ids.new_tensor(self.multipliers)).cumsum(-1)
        hashes = by_length[..., [length - 1 for length in self.lengths]] % HASH_MODULUS
        return hashes % self.rows + self.rows * torch.arange(len(self.lengths), device=ids.device)

    def forward(self, ids: Tensor, counts: Tensor, earlier_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns B x T x D, and the latest ids, which are the next call's `earlier_ids`."""
        joined = torch.cat([earlier_ids, ids], dim=1)
        vectors = self.mix(self.table(self.rows_of(joined)).flatten(2))
        return vectors, last_items(joined[..., None], counts, self.history)[..., 0]
