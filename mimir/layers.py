"""The parts that MIMIR's head is built from. Rows are R x N x W, and their mask is R x N, true at real rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_mimir import MimirConfig


class ZeroLinear(nn.Linear):
    """Starts at zero. A class of its own, because transformers never lets a parent initialise a child's weight."""


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x.float(), self.weight.shape, self.weight.float(), torch.finfo(torch.float32).eps)
        return normed.to(x.dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """Scaled dot-product attention. Every query must have a key."""
    if not (queries.is_cpu and values.dtype == torch.bfloat16 and queries.requires_grad):
        return F.scaled_dot_product_attention(queries, keys, values, mask, dropout)
    # The fused kernel's bfloat16 backward is up to nine times slower on a CPU than these plain products.
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(2, 3)
    weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
    return F.dropout(weights, dropout) @ values


class Memory(NamedTuple):
    """Rows, mapped to one attention's keys and values. Rows that no step changes are mapped only once."""

    keys: Tensor  # R x heads x N x head_size
    values: Tensor
    mask: Tensor

    def join(self, other: "Memory") -> "Memory":
        return Memory(
            torch.cat([self.keys, other.keys], dim=2),
            torch.cat([self.values, other.values], dim=2),
            torch.cat([self.mask, other.mask], dim=1),
        )


class Attention(nn.Module):
    def __init__(self, config: MimirConfig, output: type[nn.Linear] = ZeroLinear) -> None:
        super().__init__()
        self.heads = config.heads
        self.query = nn.Linear(config.width, config.width, bias=False)
        self.key_value = nn.Linear(config.width, 2 * config.width, bias=False)
        self.output = output(config.width, config.width, bias=False)
        self.query_norm = RMSNorm(config.head_size)
        self.key_norm = RMSNorm(config.head_size)

    def _split(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def remember(self, rows: Tensor, mask: Tensor | None = None) -> Memory:
        keys, values = self.key_value(rows).chunk(2, dim=-1)
        mask = torch.ones_like(rows[..., 0], dtype=torch.bool) if mask is None else mask
        return Memory(self.key_norm(self._split(keys)), self._split(values), mask)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        mask = memory.mask[:, None, None]
        any_key = mask.any(-1, keepdim=True)
        # A softmax over no keys is NaN in some runtimes, so it reads all of them and its result is dropped.
        queries = self.query_norm(self._split(self.query(x)))
        mixed = attend(queries, memory.keys, memory.values, mask | ~any_key) * any_key
        return self.output(mixed.transpose(1, 2).flatten(2))

    def with_weights(self, x: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """The result, and the weights (R x keys) averaged over heads and queries."""
        mask = memory.mask[:, None, None]
        queries = self.query_norm(self._split(self.query(x)))
        scores = (queries @ memory.keys.transpose(2, 3)).float() * queries.shape[-1] ** -0.5
        weights = scores.masked_fill(~mask, torch.finfo(torch.float32).min).softmax(-1) * mask
        mixed = weights.to(memory.values.dtype) @ memory.values
        return self.output(mixed.transpose(1, 2).flatten(2)), weights.mean((1, 2))


class Block(nn.Module):
    """Attention with its norms and its residual connection."""

    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.query_norm = RMSNorm(config.width)
        self.memory_norm = RMSNorm(config.width)
        self.attention = Attention(config)

    def remember(self, rows: Tensor, mask: Tensor | None = None) -> Memory:
        return self.attention.remember(self.memory_norm(rows), mask)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        return x + self.attention(self.query_norm(x), memory)

    def read(self, x: Tensor, rows: Tensor, mask: Tensor | None = None) -> Tensor:
        return self(x, self.remember(rows, mask))


class FeedForward(nn.Module):
    def __init__(self, config: MimirConfig) -> None:
        super().__init__()
        self.norm = RMSNorm(config.width)
        self.gate_up = nn.Linear(config.width, 2 * config.feedforward_hidden, bias=False)
        self.down = ZeroLinear(config.feedforward_hidden, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(self.norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


def masked_mean(rows: Tensor, mask: Tensor) -> Tensor:
    """R x W; zero where the mask is empty."""
    total = (rows.float() * mask[..., None]).sum(1)
    return (total / mask.sum(1, keepdim=True).clamp(min=1)).to(rows.dtype)
