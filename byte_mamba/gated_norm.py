"""Mamba-2's last step: `y * silu(gate)`, divided by its root mean square, times a weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .rows import wide


class _GatedNorm(torch.autograd.Function):
    """Works in place, and keeps only its inputs. Autograd would make 14 tensors of their size; this makes four."""

    @staticmethod
    def forward(context: Any, y: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        gated = F.silu(gate).mul_(y)
        mean_square = torch.linalg.vector_norm(wide(gated), dim=-1, keepdim=True).square() / y.shape[-1]
        scale = (mean_square + eps).rsqrt().to(y.dtype)
        context.save_for_backward(y, gate, weight, scale)
        return gated.mul_(scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        y, gate, weight, scale = context.saved_tensors
        opening = F.silu(gate)
        normed = (opening * y).mul_(scale)
        work = grad * normed
        to_weight = work.flatten(0, -2).sum(0)
        along_normed = work.mul_(weight).mean(-1, keepdim=True)
        to_gated = torch.mul(grad, weight, out=work).addcmul_(normed, along_normed, value=-1).mul_(scale)
        to_y = opening.mul_(to_gated)
        return to_y, torch.ops.aten.silu_backward(to_gated.mul_(y), gate, grad_input=normed), to_weight, None


class GatedNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, y: Tensor, gate: Tensor) -> Tensor:
        return _GatedNorm.apply(y, gate, self.weight.to(y.dtype), self.eps)
