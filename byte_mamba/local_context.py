"""c[t]: what a byte and the few before it say, before any pooling."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import FeedForward
from .cache import State
from .configuration_byte_mamba import ByteMambaConfig
from .rows import last_items


class PositionTable(nn.Embedding):
    """Starts near zero, so that rows which training seldom reaches add no noise."""


class LocalContext(nn.Module):
    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        self.bytes = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = PositionTable(config.position_period, config.hidden_size)
        self.conv = nn.Conv1d(config.hidden_size, config.hidden_size, config.context_conv_width, bias=False)
        self.feedforward = FeedForward(config)

    def forward(self, ids: Tensor, counts: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """B x T x D, and the convolution's latest inputs."""
        positions = state.position[:, None] + torch.arange(ids.shape[1], device=ids.device)
        embedded = self.bytes(ids) + self.positions(positions % self.positions.num_embeddings)
        padded, width = torch.cat([state.embeddings, embedded], dim=1), self.conv.kernel_size[0]
        if self.training:  # a fifth quicker: in two dimensions the channels may stay last, so nothing is copied
            mixed = F.conv2d(padded[:, None].permute(0, 3, 1, 2), self.conv.weight[:, :, None])[:, :, 0].mT
        else:  # as a linear layer, which has lower precisions and is quicker for one byte
            windows = torch.stack([padded[:, shift : shift + ids.shape[1]] for shift in range(width)], dim=-1)
            mixed = F.linear(windows.flatten(2), self.conv.weight.flatten(1))
        context = embedded + mixed
        return context + self.feedforward(context), last_items(padded, counts, width - 1)
