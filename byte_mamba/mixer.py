"""The Mamba-2 mixer: a short convolution, a recurrence, and a gated norm.

It has H heads of P numbers each, and each of those numbers has a state of N. The recurrence itself is in scan.py.
"""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, once_differentiable
from transformers import initialization as init

from .configuration_byte_mamba import ByteMambaConfig
from .layers import QuietLinear, is_plain
from .products import has_bfloat16
from .rows import last_items, valid_items, wide
from .scan import scan

# A new mixer draws each head's time step and decay rate from these ranges, as Mamba-2 does.
FIRST_TIME_STEPS = (0.001, 0.1)
FIRST_DECAY_RATES = (1.0, 16.0)


class _GatedNorm(torch.autograd.Function):
    """The backward pass is written out to save memory. Autograd would make 14 tensors of y's size; this makes four."""

    @staticmethod
    def forward(context: BackwardCFunction, y: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        gated = F.silu(gate).mul_(y)
        mean_square = torch.linalg.vector_norm(wide(gated), dim=-1, keepdim=True).square() / y.shape[-1]
        scale = (mean_square + eps).rsqrt().to(y.dtype)
        context.save_for_backward(y, gate, weight, scale)
        return gated.mul_(scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(context: BackwardCFunction, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Each `to_x` is the gradient with respect to x. A tensor's memory is reused once its value is not needed."""
        y, gate, weight, scale = cast(tuple[Tensor, ...], context.saved_tensors)
        opening = F.silu(gate)
        normed = (opening * y).mul_(scale)
        work = grad * normed
        to_weight = work.flatten(0, -2).sum(0)
        along_normed = work.mul_(weight).mean(-1, keepdim=True)
        to_gated = torch.mul(grad, weight, out=work).addcmul_(normed, along_normed, value=-1).mul_(scale)
        to_y = opening.mul_(to_gated)
        to_gate = torch.ops.aten.silu_backward(to_gated.mul_(y), gate, grad_input=normed)
        return to_y, to_gate, to_weight, None


class GatedNorm(nn.Module):
    """`y * silu(gate)`, divided by its root mean square, times a weight."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, y: Tensor, gate: Tensor) -> Tensor:
        return _GatedNorm.apply(y, gate, self.weight.to(y.dtype), self.eps)


class MixerState(NamedTuple):
    conv: Tensor  # B x (d_conv - 1) x channels: the convolution's latest inputs
    ssm: Tensor  # B x H x P x N: the recurrence's state


class Mamba2(nn.Module):
    """The tensor names, shapes and maths are those of `mamba_ssm.Mamba2` with one group."""

    def __init__(self, config: ByteMambaConfig, width: int) -> None:
        super().__init__()
        self.inner = config.expand * width  # H x P
        self.heads = self.inner // config.headdim
        self.channels = self.inner + 2 * config.d_state  # what the convolution mixes: the scan's x, B and C
        self.d_state, self.d_conv, self.chunk_size = config.d_state, config.d_conv, config.chunk_size
        self.in_proj = nn.Linear(width, self.inner + self.channels + self.heads, bias=False)
        self.conv1d = nn.Conv1d(self.channels, self.channels, config.d_conv, groups=self.channels)
        self.dt_bias = nn.Parameter(torch.empty(self.heads))
        self.A_log = nn.Parameter(torch.empty(self.heads))
        self.D = nn.Parameter(torch.empty(self.heads))
        self.norm = GatedNorm(self.inner, config.norm_eps)
        self.out_proj = QuietLinear(self.inner, width, bias=False)

    def init_own_parameters(self) -> None:
        steps = torch.empty_like(self.dt_bias, dtype=torch.float32).uniform_(*map(math.log, FIRST_TIME_STEPS)).exp()
        init.copy_(self.dt_bias, steps.expm1().log())  # the inverse of the softplus that `forward` applies
        init.copy_(self.A_log, torch.empty_like(steps).uniform_(*FIRST_DECAY_RATES).log())
        init.ones_(self.D)

    def empty_state(self, batch: int, like: Tensor) -> MixerState:
        ssm = wide(like.new_zeros(batch, self.heads, self.inner // self.heads, self.d_state))
        return MixerState(like.new_zeros(batch, self.d_conv - 1, self.channels), ssm)

    def _convolve(self, inputs: Tensor) -> Tensor:
        """B x (d_conv - 1 + L) x channels gives B x L x channels."""
        if not is_plain(self.conv1d, nn.Conv1d):
            return self.conv1d(inputs.mT).mT
        # Seen as an image one pixel wide, the input can keep its channels last. The backward pass is then many
        # times quicker than conv1d's.
        image, taps = inputs[:, :, None].permute(0, 3, 1, 2), self.conv1d.weight[..., None]
        bias = cast(Tensor, self.conv1d.bias)
        if inputs.dtype == torch.bfloat16 and inputs.is_cpu and not has_bfloat16(inputs.device):
            # A CPU that only emulates bfloat16 would convolve one channel at a time.
            with torch.autocast("cpu", enabled=False):
                mixed = F.conv2d(wide(image), wide(taps), wide(bias), groups=self.channels).to(inputs.dtype)
        else:
            mixed = F.conv2d(image, taps, bias, groups=self.channels)
        return mixed.squeeze(3).mT

    def forward(
        self, x: Tensor, counts: Tensor | None = None, state: MixerState | None = None
    ) -> tuple[Tensor, MixerState]:
        """`x` is B x L x D, and each row's first `counts` items are real. The state returned is the one after those."""
        batch, length, _ = x.shape
        counts = torch.full((batch,), length, device=x.device) if counts is None else counts
        gate, mixed, dt = self.in_proj(x).split([self.inner, self.channels, self.heads], dim=-1)
        # Padding gets a time step of 0, which leaves the state as it is.
        dt = F.softplus(wide(dt) + self.dt_bias) * valid_items(counts, length)[..., None]
        history = self.d_conv - 1
        if state is None:
            state = self.empty_state(batch, mixed)
        with_history = torch.cat([state.conv.to(mixed.dtype), mixed], dim=1)
        values, B, C = F.silu(self._convolve(with_history)).split([self.inner, self.d_state, self.d_state], dim=-1)
        values = values.unflatten(-1, (self.heads, -1))
        y, ssm = scan(values, dt, -wide(self.A_log).exp(), B, C, self.D, state.ssm, self.chunk_size)
        return self.out_proj(self.norm(y.flatten(2), gate)), MixerState(last_items(with_history, counts, history), ssm)
