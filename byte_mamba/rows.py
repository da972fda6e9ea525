"""Helpers for batches whose rows have different lengths.

Inside the network a row's real items come first and its padding after, and `counts` says how many are real.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float32, unless its type is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def valid_items(counts: Tensor, length: int) -> Tensor:
    """B x length, true at each row's real items."""
    return torch.arange(length, device=counts.device) < counts[:, None]


def take(table: Tensor, index: Tensor) -> Tensor:
    """`table[b, index[b, i]]`: B x N x D and B x I give B x I x D. Faster than `gather`, which indexes each number."""
    row_starts = torch.arange(len(table), device=index.device)[:, None] * table.shape[1]
    return F.embedding(index + row_starts, table.flatten(0, 1))


def take_one(table: Tensor, index: Tensor) -> Tensor:
    """`table[b, index[b]]`: B x N x D and B give B x D."""
    return take(table, index[:, None])[:, 0]


def last_items(sequence: Tensor, counts: Tensor, kept: int) -> Tensor:
    """Each row's last `kept` real items, where the row holds `kept` old items, then `counts` new ones, then padding."""
    return take(sequence, counts[:, None] + torch.arange(kept, device=counts.device))


def prepend(value: int | bool, table: Tensor) -> Tensor:
    """B x N gives B x (1 + N), with `value` in the new first column."""
    return F.pad(table, (1, 0), value=value)


def marks_before(marks: Tensor) -> Tensor:
    """B x N gives B x (N + 1): how many marks come before each position, and last how many there are in all."""
    return prepend(0, marks.cumsum(1))


def marked_first(marks: Tensor) -> Tensor:
    """For each row, the positions of its marks in order, and then its other positions."""
    return (~marks).to(torch.uint8).argsort(dim=1, stable=True)


class Packing:
    """Moves each row's real bytes in front of its padding, and moves results back to where the caller had the bytes."""

    def __init__(self, mask: Tensor | None, inputs: Tensor) -> None:
        """`mask` is B x T and true at the real bytes of `inputs`. None stands for a batch without padding."""
        self.mask = mask
        if mask is None:
            self.counts = torch.full(inputs.shape[:1], inputs.shape[1], device=inputs.device)
        else:
            self.counts = mask.sum(1)
            self._order = marked_first(mask)
            self._latest_real = (mask.cumsum(1) - 1).clamp(min=0)  # as a position in the packed row

    def pack(self, tensor: Tensor) -> Tensor:
        """For B x T, or B x T x anything."""
        if self.mask is None:
            return tensor
        return tensor.gather(1, self._order) if tensor.dim() == 2 else tensor.take_along_dim(self._order[..., None], 1)

    def unpack(self, vectors: Tensor) -> Tensor:
        """A padded position gets the vector of the last real byte before it."""
        return vectors if self.mask is None else take(vectors, self._latest_real)

    def unpack_marks(self, marks: Tensor) -> Tensor:
        """A padded position gets no mark."""
        if self.mask is None:
            return marks
        return marks.take_along_dim(self._latest_real[..., None], dim=1) & self.mask[..., None]
