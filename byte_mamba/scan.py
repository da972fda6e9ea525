"""Mamba-2's recurrence, `h = exp(dt A) h + dt x B` and `y = h C + D x`, in plain PyTorch or with mamba-ssm's kernels.

    x: batch x L x H x P    dt: batch x L x H    A, D: H    B, C: batch x L x N    state: batch x H x P x N

The state is h. Where dt is 0 it stays as it is, which is how padding is skipped. dt, A and h are float32 or wider.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor

LOWEST_LOG_DECAY = -40.0  # a smaller decay is lost in rounding anyway, and could be a denormal number, which is slow
KERNEL_CHUNK = 256
KERNEL_DEVICE = "cuda"
OLDEST_MAMBA_SSM = "2.3"  # earlier ones cannot be imported beside transformers 5


class Kernels(NamedTuple):
    chunk_scan: Callable[..., tuple[Tensor, Tensor]]
    state_update: Callable[..., Tensor]


@cache
def _kernels() -> Kernels | None:
    """None without a usable mamba-ssm. The answer is cached, so the warning comes only once."""
    try:
        import mamba_ssm

        if Version(mamba_ssm.__version__) < Version(OLDEST_MAMBA_SSM):
            raise ImportError(f"its version is {mamba_ssm.__version__}")
        from mamba_ssm.ops.triton.selective_state_update import selective_state_update
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        if find_spec("mamba_ssm") is not None:
            warnings.warn(
                f"mamba-ssm is installed but cannot be used ({type(error).__name__}: {error}), so the byte model runs "
                f"its scan in plain PyTorch. It needs mamba-ssm {OLDEST_MAMBA_SSM} or later, built for this torch.",
                stacklevel=1,
            )
        return None
    return Kernels(mamba_chunk_scan_combined, selective_state_update)


def step(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The recurrence for a single position, without its `D x` term."""
    written = (x[:, 0] * dt[:, 0, :, None])[..., None]
    state = torch.addcmul(state * (dt[:, 0] * A).exp()[..., None, None], written, B[:, :, None].to(state.dtype))
    return (C.to(state.dtype) @ state.flatten(1, 2).mT).view_as(x).to(x.dtype), state


def chunked(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, state: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """The recurrence for many positions, in chunks of Q.

    Within a chunk, every output is a weighted sum of the chunk's earlier inputs, which is one matrix product. Only the
    state has to be carried from chunk to chunk in a loop.
    """
    batch, length, heads, _ = x.shape
    chunks = math.ceil(length / chunk)
    chunk = math.ceil(length / chunks)  # evened out, so that the last chunk needs little padding

    def split(tensor: Tensor) -> Tensor:
        if spare := chunks * chunk - length:
            tensor = F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, spare))
        return tensor.unflatten(1, (chunks, chunk))

    def decay(log: Tensor) -> Tensor:
        return log.clamp(LOWEST_LOG_DECAY, 0).exp()

    x, dt, B, C = map(split, (x, dt, B, C))
    dtype = x.dtype
    log_decay = (dt * A).cumsum(2)  # batch x chunks x Q x H, from the chunk's start
    by_head = log_decay.transpose(2, 3)
    # For each head, Q x Q: how much of each input reaches each output. dt and D are folded into these small matrices,
    # which saves two passes over x, the largest tensor.
    mixing = decay(by_head[..., None] - by_head[..., None, :]).to(dtype) * (C @ B.mT).tril()[:, :, None]
    mixing = mixing * dt.transpose(2, 3)[..., None, :].to(dtype) + D[:, None].expand(-1, chunk).diag_embed().to(dtype)
    within = (mixing @ x.transpose(2, 3)).transpose(2, 3)

    # What each chunk's inputs add to the state, and from that the state with which each chunk is entered.
    at_chunk_end = x * (dt * decay(log_decay[:, :, -1:] - log_decay))[..., None].to(dtype)
    added = (at_chunk_end.flatten(3).mT @ B).unflatten(2, (heads, -1))  # batch x chunks x H x P x N
    entering = []
    for kept, new in zip(decay(log_decay[:, :, -1])[..., None, None].unbind(1), added.unbind(1)):
        entering.append(state.to(dtype))
        state = (kept * state).add_(new)
    carried = (C @ torch.stack(entering, 1).flatten(2, 3).mT).view_as(x)
    y = (carried * decay(log_decay)[..., None].to(dtype)).add_(within)
    return y.reshape(batch, chunks * chunk, heads, -1)[:, :length], state


def with_kernels(
    kernels: Kernels, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The recurrence on mamba-ssm's kernels, without its `D x` term."""
    if x.shape[1] > 1 or torch.is_grad_enabled():  # the kernel for a single position has no backward pass
        y, final = kernels.chunk_scan(
            x, dt, A, B[:, :, None], C[:, :, None], KERNEL_CHUNK, initial_states=state, return_final_states=True
        )
        return y, final.to(state.dtype)
    # The kernel writes in place, and a cache must not change.
    state = state.clone(memory_format=torch.contiguous_format)
    zeros = A.new_zeros(len(A), 1).expand(x.shape[2:])  # the kernel fails unless it is given a D and a dt_bias
    rates, steps = A[:, None, None].expand(state.shape[1:]), dt[:, 0, :, None].expand_as(x[:, 0])
    y = kernels.state_update(state, x[:, 0], steps, rates, B, C, D=zeros, dt_bias=zeros)
    return y[:, None], state


def scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, state: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """Returns y, which is shaped like x, and the last state."""
    if x.device.type == KERNEL_DEVICE and x.dtype != torch.float64 and (kernels := _kernels()):
        y, state = with_kernels(kernels, x, dt, A, B, C, state)
    elif x.shape[1] == 1:
        y, state = step(x, dt, A, B, C, state)
    else:
        return chunked(x, dt, A, B, C, D, state, chunk)
    return torch.addcmul(y, x, D[:, None].to(x.dtype)), state
