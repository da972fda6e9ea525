"""Our additions to the published design, which the smaller presets use: n-gram tables, and a light decoder."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from .configuration_byte_mamba import ByteMambaConfig
from .modeling_byte_mamba import Block, FeedForward, QuietLinear, Readouts, State, last_items, run_blocks, take

# ---- N-grams ----
# Hashed n-gram embeddings: a learned vector for the last two bytes, another for the last three, and so on.
#
# A look-up costs almost nothing, and knows what a layer would need much work to compute, such as which word this is.
# There are too many n-grams to give each a row, so a hash picks the row, and unrelated n-grams share it.

# Stored tables depend on these two. The byte k places back is multiplied by the base to the power k + 1.
HASH_BASE, HASH_MODULUS = 1_000_003, 2**31 - 1


class NgramTable(nn.Embedding):
    starts_at_zero = True  # so that an n-gram which training never met adds nothing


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


# ---- The light decoder ----
# The light decoder, which is our addition: a narrow stack of layers over the sum of a byte's context and its readouts.
#
# It differs from the published decoder in when a pool can be read: at the byte that closes it, and not at the next. So
# a pool can close at the space after a word, where it is plain that the word has ended.


class LightDecoder(nn.Module):
    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        width, hidden = config.hidden_size, config.decoder_expand * config.hidden_size
        self.readers = nn.ModuleList(QuietLinear(size, width, bias=False) for size in config.used_level_sizes)
        self.blocks = cast(Sequence[Block], nn.ModuleList(Block(config, width) for _ in range(config.byte_blocks)))
        self.layers = nn.ModuleList(FeedForward(config, width, hidden) for _ in range(config.decoder_layers))
        self.norm = nn.LayerNorm(width, config.norm_eps)

    def hardness(self, entropy: Tensor, level: int) -> Tensor:
        """For `pooling_losses`: a pool should close where the prediction turns hard, which in English is at a space."""
        # A word's second letter is as hard as its first. Only at the first has the entropy just risen.
        return entropy if level else entropy + entropy.diff(prepend=entropy[:, :1])

    def forward(self, context: Tensor, readouts: Readouts, counts: Tensor, state: State) -> tuple[Tensor, State]:
        """Returns B x T x D."""
        if self.training and torch.is_autocast_enabled(context.device.type):
            # So few layers lose nothing that matters by adding up in bfloat16, and each is spared its conversions.
            context = context.to(torch.get_autocast_dtype(context.device.type))
        for reader, latest, new, index in zip(self.readers, readouts.latest, readouts.new, readouts.indices()):
            # A readout is narrowed once, and then copied to the bytes that read it.
            context = context + take(reader(torch.cat([latest[:, None], new], dim=1)), index)
        x, mixers = run_blocks(self.blocks, context, counts, state.byte_mixers)
        for layer in self.layers:
            x = x + layer(x)
        return self.norm(x), state._replace(byte_mixers=mixers)
