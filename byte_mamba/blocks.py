"""The block that every level stacks: a Mamba-2 mixer and a feed-forward layer."""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_byte_mamba import ByteMambaConfig
from .gated_norm import GatedNorm
from .precision import has_bfloat16
from .rows import last_items, valid_items, wide
from .scan import scan

FIRST_TIME_STEPS = (0.001, 0.1)  # the ranges that Mamba-2 draws from
FIRST_DECAY_RATES = (1.0, 16.0)


class QuietLinear(nn.Linear):
    """Starts small: the last layer of a residual branch, or of a head that should start undecided."""


class FeedForward(nn.Module):
    def __init__(self, config: ByteMambaConfig, hidden: int | None = None, outputs: int | None = None) -> None:
        super().__init__()
        width = config.hidden_size
        hidden = hidden or config.ffn_expand * width
        self.norm = nn.LayerNorm(width, config.norm_eps)
        self.up = nn.Linear(width, hidden)
        self.down = QuietLinear(hidden, outputs or width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(x))))


class MixerState(NamedTuple):
    conv: Tensor  # B x (d_conv - 1) x channels: the convolution's latest inputs
    ssm: Tensor  # B x H x P x N


class Mamba2(nn.Module):
    """The tensor names, shapes and maths of `mamba_ssm.Mamba2` with one group."""

    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        self.inner, self.d_state, self.chunk_size = (
            config.expand * config.hidden_size,
            config.d_state,
            config.chunk_size,
        )
        self.heads, self.channels = self.inner // config.headdim, self.inner + 2 * config.d_state
        self.in_proj = nn.Linear(config.hidden_size, self.inner + self.channels + self.heads, bias=False)
        self.conv1d = nn.Conv1d(self.channels, self.channels, config.d_conv, groups=self.channels)
        self.dt_bias = nn.Parameter(torch.empty(self.heads))
        self.A_log = nn.Parameter(torch.empty(self.heads))
        self.D = nn.Parameter(torch.empty(self.heads))
        self.norm = GatedNorm(self.inner, config.norm_eps)
        self.out_proj = QuietLinear(self.inner, config.hidden_size, bias=False)

    def init_own_parameters(self) -> None:
        steps = torch.empty_like(self.dt_bias, dtype=torch.float32).uniform_(*map(math.log, FIRST_TIME_STEPS)).exp()
        init.copy_(self.dt_bias, steps.expm1().log())  # softplus, inverted
        init.copy_(self.A_log, torch.empty_like(steps).uniform_(*FIRST_DECAY_RATES).log())
        init.ones_(self.D)

    def _convolve(self, padded: Tensor) -> Tensor:
        # As an image one pixel wide, the channels stay last. Its backward is many times quicker than conv1d's.
        image, taps = padded[:, :, None].permute(0, 3, 1, 2), self.conv1d.weight[..., None]
        bias = cast(Tensor, self.conv1d.bias)
        if padded.dtype == torch.bfloat16 and padded.is_cpu and not has_bfloat16(padded.device):
            with torch.autocast("cpu", enabled=False):  # emulated, bfloat16 would go one channel at a time
                mixed = F.conv2d(wide(image), wide(taps), wide(bias), groups=self.channels).to(padded.dtype)
        else:
            mixed = F.conv2d(image, taps, bias, groups=self.channels)
        return mixed.squeeze(3).mT

    def forward(
        self, x: Tensor, counts: Tensor | None = None, state: MixerState | None = None
    ) -> tuple[Tensor, MixerState]:
        """B x L x D, of which each row's first `counts` are real, and the state after those."""
        batch, length, _ = x.shape
        counts = torch.full((batch,), length, device=x.device) if counts is None else counts
        gate, mixed, dt = self.in_proj(x).split([self.inner, self.channels, self.heads], dim=-1)
        dt = F.softplus(wide(dt) + self.dt_bias) * valid_items(counts, length)[..., None]
        history = self.conv1d.kernel_size[0] - 1
        if state is None:
            ssm = dt.new_zeros(batch, self.heads, self.inner // self.heads, self.d_state)
            state = MixerState(mixed.new_zeros(batch, history, self.channels), ssm)
        padded = torch.cat([state.conv.to(mixed.dtype), mixed], dim=1)
        values, B, C = F.silu(self._convolve(padded)).split([self.inner, self.d_state, self.d_state], dim=-1)
        values = values.unflatten(-1, (self.heads, -1))
        y, ssm = scan(values, dt, -wide(self.A_log).exp(), B, C, self.D, state.ssm, self.chunk_size)
        return self.out_proj(self.norm(y.flatten(2), gate)), MixerState(last_items(padded, counts, history), ssm)


class Block(GradientCheckpointingLayer):
    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.mixer = Mamba2(config)
        self.feedforward = FeedForward(config)

    def forward(self, x: Tensor, counts: Tensor | None, state: MixerState | None) -> tuple[Tensor, MixerState]:
        mixed, state = self.mixer(self.norm(x), counts, state)
        x = x + mixed
        return x + self.feedforward(x), state
