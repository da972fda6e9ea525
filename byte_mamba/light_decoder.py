"""The light decoder, which is our addition: a narrow stack of layers over the sum of a byte's context and its readouts.

It differs from the published decoder in when a pool can be read: at the byte that closes it, and not at the next. So a
pool can close at the space after a word, where it is plain that the word has ended.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from .configuration_byte_mamba import ByteMambaConfig
from .decoder import Readouts
from .layers import FeedForward, QuietLinear
from .levels import Block, run_blocks
from .mixer import MixerState
from .rows import take


class LightDecoder(nn.Module):
    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        width, hidden = config.hidden_size, config.decoder_expand * config.hidden_size
        self.readers = nn.ModuleList(QuietLinear(size, width, bias=False) for size in config.used_level_sizes)
        self.blocks = cast(Sequence[Block], nn.ModuleList(Block(config, width) for _ in range(config.byte_blocks)))
        self.layers = nn.ModuleList(FeedForward(config, width, hidden) for _ in range(config.decoder_layers))
        self.norm = nn.LayerNorm(width, config.norm_eps)

    def first_mixers(self, like: Tensor) -> tuple[MixerState, ...]:
        return tuple(block.mixer.empty_state(1, like) for block in self.blocks)

    def forward(
        self, context: Tensor, readouts: Readouts, counts: Tensor, mixers: tuple[MixerState, ...]
    ) -> tuple[Tensor, tuple[MixerState, ...]]:
        """Returns B x T x D, and the state of the byte-level blocks."""
        for reader, latest, new, index in zip(self.readers, readouts.latest, readouts.new, readouts.indices()):
            # A readout is narrowed once, and then copied to the bytes that read it.
            context = context + take(reader(torch.cat([latest[:, None], new], dim=1)), index)
        x, mixers = run_blocks(self.blocks, context, counts, mixers)
        for layer in self.layers:
            x = x + layer(x)
        return self.norm(x), mixers
