"""What a linear layer computes, in each number format. Each Triptych folder has this same file.

A *product* is a function from a layer's input to its output, made once from its weight and its bias.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .hardware import largest_level
from .kernels import integer_kernel, onednn_float32

Product = Callable[[Tensor], Tensor]
ROUNDED_AT_ONCE = 2**18  # so many weights stay in the CPU's cache through all the steps of rounding
SHORT_ROW = 2048  # MKL reads a matrix with rows up to this long faster as the left factor, and others as the right
LEAST_WORK = 2**20  # with fewer multiplications than this, torch's own float32 product is as quick as any


class Rounded(NamedTuple):
    """A weight in 8-bit integers. Each output channel has its own scale."""

    levels: Tensor  # outputs x inputs, int8
    scales: Tensor  # outputs: the size of one level
    row_sums: Tensor  # outputs: the sum of the rounded weights

    def columns(self, part: slice) -> "Rounded":
        levels = self.levels[:, part].contiguous()
        return Rounded(levels, self.scales, levels.sum(1, dtype=torch.int32) * self.scales)


def round_weight(weight: Tensor, largest: int | None = None) -> Rounded:
    """`largest` is the greatest level; by default, the greatest that this CPU can multiply."""
    weight, rows = weight.detach(), max(1, ROUNDED_AT_ONCE // weight.shape[1])
    scales, row_sums = (weight.new_empty(len(weight), dtype=torch.float32) for _ in range(2))
    rounded = Rounded(weight.new_empty(weight.shape, dtype=torch.int8), scales, row_sums)
    for part, levels, scale, row_sum in zip(*(tensor.split(rows) for tensor in (weight, *rounded))):
        exact = part.float()
        scale.copy_(exact.abs().amax(1).clamp_(min=1e-30) / (largest or largest_level()))
        whole_numbers = (exact / scale[:, None]).round_()
        row_sum.copy_(whole_numbers.sum(1) * scale)
        levels.copy_(whole_numbers)
    return rounded


def int8_product(weight: Rounded, bias: Tensor | None) -> Product:
    """Each token gets its own scale too, so no answer depends on the rest of its batch."""
    multiply, row_sums = integer_kernel()(weight.levels, weight.scales), weight.row_sums

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).float().contiguous()
        # Each token's values become 256 levels, where a value is about `low + level * step`.
        low = rows.amin(1, keepdim=True).clamp_(max=0)
        step = (rows.amax(1, keepdim=True).clamp_(min=1e-30) - low) / 255
        # The cast rounds down, hence the 0.5. It goes by way of int16, since torch's cast straight to uint8 is slow.
        levels = (rows * step.reciprocal()).add_(0.5 - low / step).to(torch.int16).to(torch.uint8)
        y = multiply(levels).mul_(step).addcmul_(low, row_sums)
        return (y if bias is None else y.add_(bias)).to(x.dtype).view(*x.shape[:-1], -1)

    return product


def plain_product(weight: Tensor, bias: Tensor | None) -> Product:
    return lambda x: F.linear(x, weight, bias)


def float32_product(weight: Tensor, bias: Tensor | None) -> Product:
    """For AMD's CPUs. There MKL is slower than oneDNN, and gives a matrix-vector product to a single thread.

    It does share a batch of products among all threads, so one row is multiplied with blocks of the weight's rows.
    """
    blocks, inputs = weight.unflatten(0, (math.gcd(len(weight), 64), -1)), weight.shape[1]
    is_short, least_input = inputs <= SHORT_ROW and weight.is_contiguous(), LEAST_WORK / len(weight)

    def product(x: Tensor) -> Tensor:
        if x.numel() < least_input or torch.is_autocast_enabled("cpu"):
            return F.linear(x, weight, bias)
        if x.numel() > inputs:
            return onednn_float32(x.contiguous(), weight, bias) if weight.is_contiguous() else F.linear(x, weight, bias)
        rows = x.reshape(1, -1).expand(len(blocks), -1, -1)
        y = (torch.bmm(blocks, rows.mT) if is_short else torch.bmm(rows, blocks.mT)).view(*x.shape[:-1], -1)
        return y if bias is None else y.add_(bias)

    return product
