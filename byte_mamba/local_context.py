"""The local context: one vector for each byte, made from that byte and the few before it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import State
from .configuration_byte_mamba import ByteMambaConfig
from .layers import FeedForward, is_plain
from .ngrams import Ngrams
from .precision import product_of
from .rows import last_items, wide


class PositionTable(nn.Embedding):
    """Its rows start near zero, so that those which training seldom reaches add no noise."""


class LocalContext(nn.Module):
    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        self.period, self.conv_width = config.position_period, config.context_conv_width
        self.bytes = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = None if config.light_context else PositionTable(config.position_period, config.hidden_size)
        self.conv = nn.Conv1d(config.hidden_size, config.hidden_size, config.context_conv_width, bias=False)
        self.ngrams = Ngrams(config) if config.ngram_lengths else None
        self.feedforward = None if config.light_context else FeedForward(config, config.hidden_size)

    def convolve(self, inputs: Tensor) -> Tensor:
        """B x (conv_width - 1 + T) x D gives B x T x D."""
        if not is_plain(self.conv, nn.Conv1d):
            return self.conv(inputs.mT).mT
        if self.training:
            # Seen as an image one pixel high, the input can keep its channels last. That saves a copy, and a fifth
            # of the time.
            image = inputs[:, None].permute(0, 3, 1, 2)
            return F.conv2d(image, self.conv.weight[:, :, None])[:, :, 0].mT
        # Written as a linear layer, it can run in the lower precisions, and is quicker for a single byte.
        length = inputs.shape[1] - self.conv_width + 1
        windows = torch.stack([inputs[:, shift : shift + length] for shift in range(self.conv_width)], dim=-1)
        return product_of(self.conv)(windows.flatten(2))

    def embed(self, inputs: Tensor) -> Tensor:
        """`inputs` are ids, B x T, or the caller's own embeddings of them, B x T x D."""
        return self.bytes(inputs) if inputs.dim() == 2 else inputs

    def _ids(self, inputs: Tensor) -> Tensor:
        """N-grams need ids. An embedding stands for the id whose own is nearest, which is exact for a real byte's."""
        if inputs.dim() == 2:
            return inputs
        with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
            table = self.bytes(torch.arange(len(self.bytes.weight), device=inputs.device))
            # By a matrix product, which torch may be allowed to round, near neighbours could not be told apart.
            return torch.cdist(wide(inputs), wide(table)[None], compute_mode="donot_use_mm_for_euclid_dist").argmin(-1)

    def forward(self, inputs: Tensor, counts: Tensor, state: State) -> tuple[Tensor, State]:
        """Returns the contexts, B x T x D, and the state with what the next call needs of these bytes."""
        embedded, ids = self.embed(inputs), state.ids
        if self.positions is not None:
            positions = state.position[:, None] + torch.arange(inputs.shape[1], device=inputs.device)
            embedded = embedded + self.positions(positions % self.period)
        with_history = torch.cat([state.embeddings, embedded], dim=1)
        context = embedded + self.convolve(with_history)
        if self.ngrams is not None:
            looked_up, ids = self.ngrams(self._ids(inputs), counts, ids)
            context = context + looked_up
        if self.feedforward is not None:
            context = context + self.feedforward(context)
        embeddings = last_items(with_history, counts, self.conv_width - 1)
        return context, state._replace(position=state.position + counts, embeddings=embeddings, ids=ids)
