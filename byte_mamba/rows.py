"""Helpers for batches whose rows have different lengths. A row's items come first, and its padding after."""

import torch
import torch.nn.functional as F
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def valid_items(counts: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=counts.device) < counts[:, None]


def take(table: Tensor, index: Tensor) -> Tensor:
    """`table[b, index[b, i]]`: B x N x D and B x I give B x I x D. Faster than `gather`, which indexes each number."""
    first = torch.arange(len(table), device=index.device)[:, None] * table.shape[1]
    return F.embedding(index + first, table.flatten(0, 1))


def take_one(table: Tensor, index: Tensor) -> Tensor:
    return take(table, index[:, None])[:, 0]


def last_items(sequence: Tensor, ends: Tensor, count: int) -> Tensor:
    """The `count` items from `ends` on. With `count` old items put in front, those are each row's latest."""
    return take(sequence, ends[:, None] + torch.arange(count, device=ends.device))


def marked_first(marks: Tensor) -> Tensor:
    """For each row, the positions of its marks in order, and then the others."""
    return (~marks).to(torch.uint8).argsort(dim=1, stable=True)
