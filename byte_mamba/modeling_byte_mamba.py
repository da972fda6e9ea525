"""A language model over raw bytes: three nested levels of Mamba-2, each of which runs only when a pool closes.

This file has the whole published network. Our additions are in the `extra_` files, which run only if the config or a
call asks for them.

Training, scoring and `generate` share one path: `_advance` takes a state and any number of bytes.

The controller makes the pools depend on the decoder, which itself depends on the pools. So in eval mode `_advance`
guesses the controller's output, runs all bytes in parallel, and repeats that until the pools stop changing. Everything
before the first changed decision is already final, so the loop ends, and its result is that of byte-by-byte decoding.

In shapes, B is the batch, T the bytes of a row, and D the model's width.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from .configuration_byte_mamba import LEVELS, ByteMambaConfig, require_filled
from .generation_byte_mamba import CACHE_KEYWORDS, ByteGenerationMixin, ByteMambaCache, as_byte_cache, map_tensors

# Every file is named here, and none is run by it. transformers copies the files that an entry file names, and after a
# download was interrupted, it looks no further than those.
if TYPE_CHECKING:
    from .extra_heads import ByteMambaForTokenClassification  # noqa: F401
    from .extra_light import LightDecoder, Ngrams
    from .extra_lines import LineReader  # noqa: F401
    from .extra_precision import FastLinear

# ---- Rows of different lengths ----
# Inside the network a row's real items come first and its padding after, and `counts` says how many are real.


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
        self.mask = mask = None if mask is None or mask.all() else mask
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


# ---- Small layers ----


def is_plain(layer: nn.Module, kind: type[nn.Module] = nn.Module) -> bool:
    """Whether `layer` is a `kind` of torch's or ours, with nothing added. Only then may a fast path read its weights.

    An adapter or a quantiser replaces the layer or its weight. Hooks on all modules at once are for profilers, and do
    not count.
    """
    own, packages = getattr(layer, "plain_class", type(layer)), ("torch.nn.modules", __name__.rpartition(".")[0])
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    is_stock = issubclass(own, kind) and own.__module__.rpartition(".")[0] in packages
    is_wrapped = any(hooks) or "forward" in vars(layer) or layer._compiled_call_impl is not None
    return is_stock and not is_wrapped and all(type(one) is nn.Parameter for one in layer.parameters(recurse=False))


def product_of(layer: nn.Module, columns: slice = slice(None), with_bias: bool = True) -> Callable[[Tensor], Tensor]:
    """A linear layer as a function, at its precision. With `columns`, it takes only those of its inputs."""
    if hasattr(layer, "plain_class"):  # set_precision has swapped it
        return cast("FastLinear", layer).product(columns, with_bias)
    linear = cast(nn.Linear, layer)
    return partial(F.linear, weight=linear.weight[:, columns], bias=linear.bias if with_bias else None)


class QuietLinear(nn.Linear):
    """A linear layer whose weights start small.

    It ends a residual branch, which should add little at first, or a head, which should start undecided.
    """


class FeedForward(nn.Module):
    def __init__(
        self, config: ByteMambaConfig, width: int, hidden: int | None = None, outputs: int | None = None
    ) -> None:
        super().__init__()
        hidden = hidden or config.ffn_expand * width
        self.norm = nn.LayerNorm(width, config.norm_eps)
        self.up = nn.Linear(width, hidden)
        self.down = QuietLinear(hidden, outputs or width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(x))))


# ---- The recurrence ----
# Mamba-2's recurrence, `h = exp(dt A) h + dt x B` and `y = h C + D x`, in plain PyTorch or with mamba-ssm's kernels.
#
#     x: batch x L x H x P    dt: batch x L x H    A, D: H    B, C: batch x L x N    state: batch x H x P x N
#
# The state is h. Where dt is 0 it stays as it is, which is how padding is skipped. dt, A and h are float32 or wider.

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


def _decay(log: Tensor) -> Tensor:
    return log.clamp(LOWEST_LOG_DECAY, 0).exp_()


def _carry(state: Tensor, kept: Tensor, added: Tensor, chunks: Iterable[int]) -> Tensor:
    """Takes the state through the chunks. Each chunk's `added` is replaced by the state with which it is entered."""
    for chunk in chunks:
        after = (state * kept[:, :, chunk]).add_(added[:, :, chunk])
        added[:, :, chunk], state = state, after
    return state


class _ChunkedScan(torch.autograd.Function):
    """The recurrence in chunks of Q positions. The backward pass is written out, which halves its time.

    Within a chunk, every output is a weighted sum of the chunk's earlier inputs, which is one matrix product. Only the
    state has to be carried from chunk to chunk in a loop. Each tensor's shape starts with batch x H x chunks, where B
    and C have 1 for H. `log` is the log of the decay since the chunk's start.
    """

    @staticmethod
    def forward(context: BackwardCFunction, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, dt, log, B, C, D, state = inputs
        # Q x Q: how much of each input reaches each output. The decays, dt and D all go into small tensors like this
        # one, which saves passes over x, the largest.
        fading = _decay(log[..., None] - log[..., None, :]).mul_(dt[..., None, :]).to(x.dtype)
        mixing = fading * (C @ B.mT).tril_()
        own_weights = mixing.diagonal(dim1=-2, dim2=-1).clone()
        mixing.diagonal(dim1=-2, dim2=-1).add_(D[:, None, None])
        until_end, since_start = (
            part[..., None].to(x.dtype) for part in (dt * _decay(log[..., -1:] - log), _decay(log))
        )
        writing, reading, kept = B * until_end, C * since_start, _decay(log[..., -1:, None])
        entering = writing.mT @ x  # N x P: what each chunk adds to the state, until `_carry` has run
        state = _carry(state.mT.contiguous(), kept, entering, range(x.shape[2]))
        y = mixing @ x
        y.flatten(0, 2).baddbmm_(reading.flatten(0, 2), entering.flatten(0, 2))
        small = (dt, B, C, own_weights, until_end, since_start, kept)
        context.save_for_backward(x, fading, mixing, writing, reading, entering, *small)
        return y, state.mT.contiguous()

    @staticmethod
    @once_differentiable
    def backward(context: BackwardCFunction, to_y: Tensor, to_state: Tensor) -> tuple[Tensor, ...]:
        """Each `to_x` is the gradient with respect to x."""
        x, fading, mixing, writing, reading, entering, *small = cast(tuple[Tensor, ...], context.saved_tensors)
        dt, B, C, own_weights, until_end, since_start, kept = small
        to_y = to_y.contiguous()
        to_added = reading.mT @ to_y
        to_state = _carry(to_state.mT.contiguous(), kept, to_added, reversed(range(x.shape[2])))
        to_x = mixing.mT @ to_y
        to_x.flatten(0, 2).baddbmm_(writing.flatten(0, 2), to_added.flatten(0, 2))
        to_mixing, to_writing, to_reading = to_y @ x.mT, x @ to_added.mT, to_y @ entering.mT
        to_products = (to_mixing * fading).sum(1, keepdim=True).tril_()
        to_own = wide(to_mixing.diagonal(dim1=-2, dim2=-1)).clone()
        # The gradient with respect to a factor's log is the whole product times that product's gradient.
        to_mixing.mul_(mixing).diagonal(dim1=-2, dim2=-1).zero_()
        written = wide((to_writing * writing).sum(-1))
        as_input = written + to_mixing.sum(-2)
        to_log = wide(to_mixing.sum(-1)) + (to_reading * reading).sum(-1) - as_input
        to_log[..., -1] += written.sum(-1) + to_added.mul_(entering).sum((-2, -1)) * kept[..., 0, 0]
        to_dt = (as_input + to_own * own_weights) / dt.clamp(min=math.exp(LOWEST_LOG_DECAY))
        to_B = to_products.mT @ C + to_writing.mul_(until_end).sum(1, keepdim=True)
        to_C = to_products @ B + to_reading.mul_(since_start).sum(1, keepdim=True)
        return to_x, to_dt, to_log, to_B, to_C, to_own.sum((0, 2, 3)), to_state.mT


def chunked(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, state: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """The recurrence for many positions."""
    length = x.shape[1]
    chunks = math.ceil(length / chunk)
    chunk = math.ceil(length / chunks)  # evened out, so that the last chunk needs little padding

    def split(tensor: Tensor) -> Tensor:
        if spare := chunks * chunk - length:
            tensor = F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, spare))
        return tensor.transpose(1, 2).contiguous().unflatten(2, (chunks, chunk))

    x, dt, B, C = map(split, (x, dt, B[:, :, None], C[:, :, None]))
    with torch.autocast(x.device.type, enabled=False):
        y, state = _ChunkedScan.apply(x, dt, (dt * A[:, None, None]).cumsum(-1), B, C, D, state)
    y = y.flatten(2, 3).transpose(1, 2)
    return y if chunks * chunk == length else y[:, :length], state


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


# ---- The Mamba-2 mixer ----
# The Mamba-2 mixer: a short convolution, a recurrence, and a gated norm.
#
# It has H heads of P numbers each, and each of those numbers has a state of N.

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


def _emulates_bfloat16() -> bool:
    from .extra_precision import has_bfloat16

    return not has_bfloat16(torch.device("cpu"))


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
        if inputs.dtype == torch.bfloat16 and inputs.is_cpu and _emulates_bfloat16():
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


# ---- Closing a pool ----
# A pool closes when its close head is sure enough, but never below the level's least length, and always at its
# greatest. The fine level has two more rules. The *midpoint bonus* lowers the threshold a little, most of all for a
# pool of half the greatest length. The *quota* limits how many of the latest pools may be short: while it is used up,
# no pool closes until it is long enough not to count as short.
#
# Each decision depends on the ones before it and costs little, so the rules run in Python, on the CPU. All that they
# need comes there in one transfer.


class CloseRule:
    def __init__(self, config: ByteMambaConfig, level: int) -> None:
        self.least, self.most = config.min_pool[level], config.max_pool[level]
        is_fine = level == 0
        self.history_length = config.quota_window - 1 if is_fine else 0
        self.quota_limit, self.quota_length = config.quota_limit, config.quota_length if is_fine else 0
        lengths = np.arange(self.most + 1)
        midpoint = 1 - np.abs(2 * lengths - self.most - 1) / max(1, self.most - 1)
        needed = config.close_threshold - is_fine * config.midpoint_weight * midpoint
        # For each length, the probability that closes a pool. It is rounded as the heads' probabilities are.
        self.needed: list[float] = needed.astype(np.float32).tolist()

    @torch.compiler.disable
    def decide(self, logits: Tensor, counts: Tensor, open_lengths: Tensor, history: Tensor) -> Tensor:
        """B x T, true after each item that closes a pool.

        `open_lengths` counts the items that each row's pool has already. `history` marks which of the pools before it
        were short.
        """
        columns = (counts[:, None], open_lengths[:, None], logits.float().sigmoid(), history)
        table = torch.cat([column.float() for column in columns], dim=1).cpu().numpy()
        closes = np.zeros(logits.shape, dtype=bool)
        for marks, row in zip(closes, table):
            closer = Closer(self, int(row[1]), row[2 + len(marks) :])
            for item, probability in enumerate(row[2 : 2 + int(row[0])].tolist()):
                if (needed := closer.next_item()) <= 0 or probability >= needed:
                    marks[item] = True
                    closer.close()
        return torch.from_numpy(closes).to(logits.device)

    def record(self, history: Tensor, lengths: Tensor, pools: Tensor) -> Tensor:
        """The history once each row has closed `pools` more pools, whose lengths lead its row of `lengths`."""
        joined = torch.cat([history, lengths < self.quota_length], dim=1)
        return joined.gather(1, pools[:, None] + torch.arange(self.history_length, device=pools.device))


class Closer:
    """Follows one row through the rules, an item at a time."""

    def __init__(self, rule: CloseRule, length: int, history: np.ndarray) -> None:
        self.rule, self.length = rule, length
        self.was_short = bytearray(history.astype(bool))
        self.short_pools = int(np.count_nonzero(history))

    def next_item(self) -> float:
        """The probability from which the pool closes after this item: 0 if it has to, and infinity if it may not."""
        rule = self.rule
        self.length += 1
        if self.length >= rule.most:
            return 0.0
        is_barred = self.length < rule.quota_length and self.short_pools >= rule.quota_limit
        return math.inf if is_barred or self.length < rule.least else rule.needed[self.length]

    def close(self) -> int:
        """Returns the pool's length."""
        length, self.length = self.length, 0
        self.was_short.append(length < self.rule.quota_length)
        self.short_pools += self.was_short[-1] - self.was_short.pop(0)
        return length


# ---- Levels ----
# A level: it groups its items into pools, and runs its blocks once for each pool that closes.
#
# The fine level's items are the bytes' local contexts. What a level's blocks make of a closed pool is that pool's
# *readout*, and the readouts are the items of the level above.

NO_WEIGHT = -1e30  # the softmax logit of padding and of an empty pool; minus infinity would give NaN gradients
POOLS_A_SHAPE = 4  # training pads the pools to a multiple of this, because oneDNN compiles a kernel for each new shape


class OpenPool(NamedTuple):
    """A summary of the items in a pool that has not closed yet.

    It joins the pool's softmax as if it were a single item: their weighted mean, with their total weight.
    """

    length: Tensor  # B
    first: Tensor  # B x D: the first item
    mean: Tensor  # B x D
    log_weight: Tensor  # B


class LevelState(NamedTuple):
    pool: OpenPool
    mixers: tuple[MixerState, ...]  # one for each block
    readout: Tensor  # B x D: the latest one
    history: Tensor  # B x pools: which of the latest pools were short, for the quota


class Scored(NamedTuple):
    """A level's items, and what its two heads make of each. None of this depends on where the level closes."""

    items: Tensor  # B x T x D
    counts: Tensor  # B
    bytes: Tensor  # B x T: the byte at which the level decides about each item
    close_logits: Tensor  # B x T: above 0 where the head would close the pool after the item
    weight_logits: Tensor  # B x T: a softmax within each pool makes these the items' weights


class Pooled(NamedTuple):
    readouts: Tensor  # B x pools x D: one for each pool that closed
    counts: Tensor  # B: how many closed
    ends: Tensor  # B x pools: the position of each one's last item
    state: LevelState


class Block(GradientCheckpointingLayer):
    def __init__(self, config: ByteMambaConfig, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, config.norm_eps)
        self.mixer = Mamba2(config, width)
        self.feedforward = FeedForward(config, width)

    def forward(self, x: Tensor, counts: Tensor | None, state: MixerState | None) -> tuple[Tensor, MixerState]:
        mixed, after = self.mixer(self.norm(x), counts, state)
        x = x + mixed
        return x + self.feedforward(x), after


def run_blocks(
    blocks: Iterable[nn.Module], x: Tensor, counts: Tensor | None, states: Iterable[MixerState | None]
) -> tuple[Tensor, tuple[MixerState, ...]]:
    after = []
    for block, state in zip(blocks, states):
        x, state = block(x, counts, state)
        after.append(state)
    return x, tuple(after)


class Level(nn.Module):
    def __init__(self, config: ByteMambaConfig, level: int) -> None:
        super().__init__()
        self.item_size, width = [config.hidden_size, *config.used_level_sizes][level : level + 2]
        self.rule = CloseRule(config, level)
        # The close head is trained as an ordinary classifier, which says yes from a probability of 0.5. Added to its
        # logit, this offset turns that 0.5 into `close_threshold`.
        self.close_offset = math.log(config.close_threshold / (1 - config.close_threshold))
        self.close_head = FeedForward(config, self.item_size, config.head_size or self.item_size, outputs=1)
        self.weight_head = FeedForward(config, self.item_size, config.head_size or self.item_size, outputs=1)
        self.pool_up = nn.Linear(3 * self.item_size, width)
        self.pool_down = nn.Linear(width, width)
        self.pool_norm = nn.LayerNorm(width, config.norm_eps)
        self.lengths = nn.Embedding(config.max_pool[level] + 1, width)
        self.start = nn.Parameter(torch.empty(width))  # what the blocks read before the first pool
        self.blocks = nn.ModuleList(Block(config, width) for _ in range(config.blocks[level]))
        self.readout_norm = nn.LayerNorm(width, config.norm_eps)

    def first_state(self) -> LevelState:
        """The state of a batch of one row that has read only the start vector."""
        x, mixers = run_blocks(self.blocks, self.start[None, None], None, [None] * len(self.blocks))
        zeros = wide(self.start.new_zeros(1, self.item_size))
        pool = OpenPool(zeros.new_zeros(1, dtype=torch.long), zeros, zeros, zeros.new_full((1,), NO_WEIGHT))
        history = zeros.new_zeros(1, self.rule.history_length, dtype=torch.bool)
        return LevelState(pool, mixers, self.readout_norm(x)[:, 0], history)

    def score(self, items: Tensor, counts: Tensor, at_bytes: Tensor) -> Scored:
        # The close head reads detached items, so that its loss trains nothing but the head.
        close_logits = wide(self.close_head(items.detach())[..., 0])
        return Scored(items, counts, at_bytes, close_logits, wide(self.weight_head(items)[..., 0]))

    def decide(self, scored: Scored, control: Tensor, state: LevelState) -> Tensor:
        """B x T, true after each item that closes a pool. `control` is what the controller adds at each byte."""
        logits = scored.close_logits.detach() + self.close_offset + control.gather(1, scored.bytes)
        return self.rule.decide(logits, scored.counts, state.pool.length, state.history)

    @staticmethod
    def _weighted_means(scored: Scored, closes: Tensor, pool: OpenPool, slots: int) -> tuple[Tensor, Tensor]:
        """Each pool's softmax-weighted mean, B x slots x D, and the log of its total weight, B x slots.

        A slot is a pool's number in its row. The pool that is left open takes the slot after the closed ones.
        """
        batch, length, width = scored.items.shape
        own_logits = scored.weight_logits.masked_fill(~valid_items(scored.counts, length), NO_WEIGHT)
        own_slots = marks_before(closes)[:, :-1]
        # The pool that was open before these items goes in front of them, as one more item of slot 0.
        logits = torch.cat([pool.log_weight[:, None], own_logits], dim=1)
        items = torch.cat([pool.mean[:, None], wide(scored.items)], dim=1)
        slot = prepend(0, own_slots)

        peaks = logits.new_full((batch, slots), NO_WEIGHT).scatter_reduce(1, slot, logits.detach(), "amax")
        weights = (logits - peaks.gather(1, slot)).exp()
        # A pool's heaviest item weighs 1, so the clamp changes only the slots that have no items.
        totals = torch.zeros_like(peaks).scatter_add(1, slot, weights).clamp(min=1)
        slot_in_batch = (slot + slots * torch.arange(batch, device=slot.device)[:, None]).flatten()
        weighted = (items * weights[..., None]).flatten(0, 1)
        sums = items.new_zeros(batch * slots, width).index_add(0, slot_in_batch, weighted)
        return sums.view(batch, slots, width) / totals[..., None], peaks + totals.log()

    def forward(self, scored: Scored, closes: Tensor, state: LevelState, are_given: bool = False) -> Pooled:
        """`are_given` says that the closes are the caller's, and so may break the rules."""
        items, pool, counts = scored.items, state.pool, closes.sum(1)
        pools = int(counts.max())
        if self.training:  # at least one pool, real or padding, because FSDP needs every parameter in every step
            pools = min(closes.shape[1], POOLS_A_SHAPE * max(1, math.ceil(pools / POOLS_A_SHAPE)))
        means, log_weights = self._weighted_means(scored, closes, pool, pools + 1)
        ends = marked_first(closes)[:, :pools]
        # The first pool's start is negative if it began before these items.
        starts = torch.cat([-pool.length[:, None], ends + 1], dim=1)
        began_earlier = (starts < 0)[..., None]
        firsts = torch.where(began_earlier, pool.first[:, None], take(items, starts.clamp(0, items.shape[1] - 1)))
        open_slot = counts[:, None]
        still_open = OpenPool(
            length=scored.counts - starts.gather(1, open_slot)[:, 0],
            first=take_one(firsts, counts),
            mean=take_one(means, counts),
            log_weight=log_weights.gather(1, open_slot)[:, 0],
        )
        if not pools:
            return Pooled(state.readout[:, None][:, :0], counts, ends, state._replace(pool=still_open))

        lengths = (ends + 1 - starts[:, :-1]) * valid_items(counts, pools)
        if are_given and lengths.max() > self.rule.most:
            raise ValueError(f"closes leaves a pool of {int(lengths.max())} items, but max_pool is {self.rule.most}")
        summary = torch.cat([means[:, :-1], firsts[:, :-1], take(items, ends)], dim=-1).to(items.dtype)
        vectors = self.pool_norm(self.pool_down(F.gelu(self.pool_up(summary))).to(items.dtype)) + self.lengths(lengths)
        vectors, mixers = run_blocks(self.blocks, vectors, counts, state.mixers)
        readouts = self.readout_norm(vectors)
        latest = take_one(torch.cat([state.readout[:, None], readouts], dim=1), counts)
        history = self.rule.record(state.history, lengths, counts)
        return Pooled(readouts, counts, ends, LevelState(still_open, mixers, latest, history))


# ---- The decoder ----
# The decoder: it joins five vectors for each byte, and turns them into the vector that predicts the next byte.
#
# The five are the byte's local context, the latest fine readout, the fine readout that the byte before read, and the
# latest readouts of the second and third level. The first layer is `Linear(LayerNorm(the five, joined))`.
#
# Four of the five change only when a pool closes, so running that layer at every byte would repeat most of its work.
# Instead its weight is cut into five blocks of columns. A vector times its block is that vector's *share* of the
# output. A readout's share is computed once, for all the bytes that read it, and the norm is applied to the sum of the
# shares. That reads the two layers' weights directly, so if either has an adapter or a hook, they are called at every
# byte. A model with fewer levels joins fewer vectors.

CONTEXT, FINE, PREVIOUS_FINE, SECOND, THIRD = range(5)
LEVEL_SLOTS = (FINE, SECOND, THIRD)


class Readouts(NamedTuple):
    """What the levels offer the decoder for a piece of T bytes. Each sequence has one entry a level."""

    used_fine: Tensor  # B x D: the fine readout that the byte before the piece read
    latest: Sequence[Tensor]  # B x D: the level's latest readout before the piece
    new: Sequence[Tensor]  # B x pools x D: the readouts of the pools that close in the piece
    closes: Sequence[Tensor]  # B x items: true after each of the level's items that closes a pool
    are_read_at_close: bool  # whether a pool can be read from the byte that closes it, or only from the next

    def indices(self) -> list[Tensor]:
        """For each level, B x T: which readout each byte reads, where 0 is `latest`, and 1 the first of `new`."""
        indices: list[Tensor] = []
        for closed in map(marks_before, self.closes):
            # The pools that the level below has closed by a byte are the items that this level has seen by then.
            first = closed[:, 1:] if self.are_read_at_close else closed[:, :-1]
            indices.append(closed.gather(1, indices[-1]) if indices else first)
        return indices

    def by_byte(self) -> list[Tensor]:
        """For each level, B x T x D: the readout that each byte reads."""
        tables = (torch.cat([latest[:, None], new], dim=1) for latest, new in zip(self.latest, self.new))
        return list(map(take, tables, self.indices()))


class Share(NamedTuple):
    """What each of N vectors adds to the first layer."""

    output: Tensor  # B x N x 4D: to the layer's output, before the norm has centred and scaled it
    moments: Tensor  # B x N x 2: to the sum and the sum of squares, from which the norm gets its mean and variance

    def at(self, index: Tensor) -> "Share":
        return Share(take(self.output, index), take(self.moments, index))

    def between(self, start: int, end: int | None) -> "Share":
        return Share(self.output[:, start:end], self.moments[:, start:end])

    def plus(self, other: "Share") -> "Share":
        return Share(self.output + other.output, self.moments + other.moments)

    def then(self, other: "Share") -> "Share":
        return Share(torch.cat([self.output, other.output], dim=1), torch.cat([self.moments, other.moments], dim=1))


class Memo(NamedTuple):
    """The shares that the next byte will need. They are kept only to save time, and can be computed again."""

    latest: tuple[Share, ...]  # of each level's latest readout
    previous_fine: Share  # of two vectors: the fine readout that the last byte read, and the latest one
    constants: Tensor  # B x 2 x 4D: the first layer applied to the norm's weight, and to the norm's bias


class Decoder(nn.Module):
    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        self.width, self.shares = config.hidden_size, 2 + config.levels_used
        self.norm = nn.LayerNorm(self.shares * self.width, config.norm_eps)
        self.up = nn.Linear(self.shares * self.width, config.decoder_expand * self.width)
        self.down = nn.Linear(config.decoder_expand * self.width, self.width)

    @property
    def uses_shares(self) -> bool:
        return is_plain(self.up, nn.Linear) and is_plain(self.norm, nn.LayerNorm)

    def share(self, slot: int, vectors: Tensor) -> Share:
        """`slot` says which of the five the vectors are."""
        columns = slice(slot * self.width, (slot + 1) * self.width)
        exact = wide(vectors)
        moments = torch.stack([exact.sum(-1), exact.square().sum(-1)], dim=-1)
        return Share(product_of(self.up, columns, with_bias=False)(vectors * self.norm.weight[columns]), moments)

    def memo(self, used_fine: Tensor, *latest: Tensor) -> Memo:
        scale, bias = product_of(self.up, with_bias=False)(torch.stack([self.norm.weight, self.norm.bias]))
        return Memo(
            tuple(self.share(slot, readout[:, None]) for slot, readout in zip(LEVEL_SLOTS, latest)),
            self.share(PREVIOUS_FINE, torch.stack([used_fine, latest[0]], dim=1)),
            torch.stack([scale, bias + self.up.bias.to(bias.dtype)]).expand(len(used_fine), -1, -1),
        )

    def normalised(self, total: Share, constants: Tensor) -> Tensor:
        """The first layer's output, from the sum of the five shares."""
        mean, mean_square = (total.moments / (self.shares * self.width)).split(1, dim=-1)
        scale = ((mean_square - mean.square()).clamp(min=0) + self.norm.eps).rsqrt().to(total.output.dtype)
        # As a matrix product, this has a backward pass that makes no tensor of the output's size.
        centred = torch.baddbmm(total.output, -mean.to(scale.dtype), constants[:, :1].to(scale.dtype))
        return torch.addcmul(constants[:, 1:], centred, scale)

    def second_layer(self, first_layer: Tensor) -> Tensor:
        return F.gelu(self.down(F.gelu(first_layer)))

    def _first_layer_by_shares(
        self, context: Share, readouts: Readouts, memo: Memo, fine_at: Tensor, last_used: Tensor
    ) -> tuple[Tensor, Memo]:
        def extended(known: Share, slot: int, new: Tensor) -> Share:
            return known.then(self.share(slot, new)) if new.shape[1] else known

        tables = list(map(extended, memo.latest, LEVEL_SLOTS, readouts.new))
        previous = extended(memo.previous_fine, PREVIOUS_FINE, readouts.new[0])

        # A stretch is the run of bytes between two fine closes, and all its bytes read the same latest readouts.
        # Their sum is built from the top down, so that no addition is done more often than its terms change.
        closed, stretches = list(map(marks_before, readouts.closes)), tables[-1]
        for level in reversed(range(len(tables) - 1)):
            stretches = tables[level].plus(stretches.at(closed[level + 1]))
        # The byte before a stretch's first byte read the fine readout before; for the later bytes it read their own.
        for_first_bytes = stretches.plus(previous.between(0, -1))
        for_later_bytes = stretches.plus(previous.between(1, None))
        is_later_byte = ~prepend(True, readouts.closes[0])[:, :-1]
        entry = fine_at[:, :-1] + is_later_byte * stretches.output.shape[1]
        total = context.plus(for_first_bytes.then(for_later_bytes).at(entry))

        latest = tuple(table.at(counts[:, -1:]) for table, counts in zip(tables, closed))
        after = Memo(latest, previous.at(torch.cat([last_used, fine_at[:, -1:] + 1], dim=1)), memo.constants)
        return self.normalised(total, memo.constants), after

    def hardness(self, entropy: Tensor, level: int) -> Tensor:
        """For `pooling_losses`. A pool is first read at the byte after it."""
        return entropy[:, 1:]

    def forward(
        self, context: Share | Tensor, readouts: Readouts, counts: Tensor, state: "State"
    ) -> tuple[Tensor, "State"]:
        """Returns B x T x D. If `uses_shares`, pass the local contexts' share in place of the contexts."""
        # A byte reads the readout of the last pool that closed before it: 0 is the one from before the piece.
        fine_at = marks_before(readouts.closes[0])
        # In this table a byte's readout is one place further on. A row without real bytes keeps its `used_fine`.
        fine_table = torch.cat([readouts.used_fine[:, None], readouts.latest[0][:, None], readouts.new[0]], dim=1)
        used_after_so_many_bytes = prepend(0, fine_at + 1)
        last_used = used_after_so_many_bytes.gather(1, counts[:, None])

        if isinstance(context, Share):
            first, memo = self._first_layer_by_shares(context, readouts, cast(Memo, state.memo), fine_at, last_used)
        else:
            fine, *upper = readouts.by_byte()
            previous_fine = torch.cat([readouts.used_fine[:, None], fine[:, :-1]], dim=1)
            first, memo = self.up(self.norm(torch.cat([context, fine, previous_fine, *upper], dim=-1))), None
        return self.second_layer(first), state._replace(used_fine=take_one(fine_table, last_used[:, 0]), memo=memo)


# ---- The controller ----
# The controller: it reads the decoder's output at one byte, and nudges the close decisions at the next.
#
# For each level it scores three actions. Hold leaves the decision alone, refresh makes a close likelier, and compress
# makes it less likely. The functions take the layer as an argument, because an adapter library may replace it.

ACTIONS = 3
HOLD, REFRESH, COMPRESS = range(ACTIONS)


class Controller(nn.Linear):
    """Its weights start at zero, where the three actions are equally likely and nothing is nudged."""


def action_logits(controller: nn.Module, hidden: Tensor) -> Tensor:
    """B x T x D gives B x T x levels x actions. The input is detached, so that their loss trains only this layer."""
    return wide(controller(hidden.detach())).unflatten(-1, (LEVELS, ACTIONS))


def nudges(controller: nn.Module, hidden: Tensor, gain: float) -> Tensor:
    """B x T x D gives B x T x levels: what is added to the close logits at the byte after each."""
    actions = action_logits(controller, hidden).detach().softmax(-1)
    return gain * (actions[..., REFRESH] - actions[..., COMPRESS])


# ---- The state ----
# It is all that the model remembers of the bytes so far, and its size does not depend on how many there were.


class State(NamedTuple):
    """Every tensor in it has the batch as its first dimension."""

    position: Tensor  # B: how many real bytes the row has read
    embeddings: Tensor  # B x (context_conv_width - 1) x D: the local convolution's latest inputs
    levels: tuple[LevelState, ...]
    used_fine: Tensor  # B x D: the fine readout that the last byte read
    control: Tensor  # B x levels: what the controller adds to the close logits at the next byte
    memo: Memo | None  # the decoder's saved work; None if it has to be done again, as after the weights have changed
    ids: Tensor | None = None  # the latest ids, which the next bytes' n-grams begin with; None without n-grams
    byte_mixers: tuple[MixerState, ...] = ()  # one for each of the light decoder's blocks


# ---- The local context ----
# It is one vector for each byte, made from that byte and the few before it.


class PositionTable(nn.Embedding):
    """Its rows start near zero, so that those which training seldom reaches add no noise."""


class LocalContext(nn.Module):
    ngrams: "Ngrams | None"

    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__()
        self.period, self.conv_width = config.position_period, config.context_conv_width
        self.bytes = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = None if config.light_context else PositionTable(config.position_period, config.hidden_size)
        self.conv = nn.Conv1d(config.hidden_size, config.hidden_size, config.context_conv_width, bias=False)
        self.ngrams = None
        if config.ngram_lengths:
            from .extra_light import Ngrams

            self.ngrams = Ngrams(config)
        self.feedforward = None if config.light_context else FeedForward(config, config.hidden_size)

    def convolve(self, inputs: Tensor) -> Tensor:
        """B x (conv_width - 1 + T) x D gives B x T x D."""
        if not is_plain(self.conv, nn.Conv1d):
            return self.conv(inputs.mT).mT
        # Written as a linear layer, it is quicker than conv1d, most of all for a single byte.
        length = inputs.shape[1] - self.conv_width + 1
        windows = torch.stack([inputs[:, shift : shift + length] for shift in range(self.conv_width)], dim=-1)
        return F.linear(windows.flatten(2), self.conv.weight.flatten(1))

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


# ---- Losses ----
# The three losses: for the next byte, for the close heads, and for the controller.
#
# The last two learn from the model's own uncertainty, with no rule about spaces. A pool that closes after byte t can be
# read from byte t + 1. So it should close where the prediction made at t + 1 is hard, which in English is just before a
# space. The losses' inputs are detached, so they never change how bytes are predicted from given pools.

IGNORED_LABEL = -100
COMPRESS_SHARE = 0.25  # the controller is taught to compress at this share of the items, the easiest ones


def next_ids(labels: Tensor, mask: Tensor | None) -> Tensor:
    """Each position's target, which is the label after it. Padding is no target, and nor is a row's first real byte."""
    targets = labels[:, 1:]
    if mask is not None:
        follows_a_real_byte = mask.cumsum(1)[:, :-1] > 0
        targets = targets.masked_fill(~(mask[:, 1:] & follows_a_real_byte), IGNORED_LABEL)
    return F.pad(targets, (0, 1), value=IGNORED_LABEL)


def quantile_of(values: Tensor, share: float) -> Tensor:
    return values.kthvalue(max(1, round(share * len(values)))).values


def pooling_losses(
    hardness: Sequence[Tensor], levels: Sequence[Scored], close_rates: Sequence[float], action_logits: Tensor | None
) -> dict[str, Tensor]:
    """The close loss and, given the controller's B x T x levels x actions, the controller loss.

    `hardness` has, for each level and byte, how hard the first prediction is that could read a pool closed there. Where
    the last bytes have no such prediction yet, it is shorter than T.
    """
    # Where there is nothing to learn from, a loss is an empty sum. That is zero, but gives the layer a gradient, which
    # distributed training requires.
    close_losses, controller_losses = [], [] if action_logits is None else [action_logits[:, :0].sum()]
    for number, (by_byte, level, rate) in enumerate(zip(hardness, levels, close_rates)):
        is_known = level.bytes < levels[0].counts[:, None] - (levels[0].bytes.shape[1] - by_byte.shape[1])
        valid = valid_items(level.counts, level.bytes.shape[1]) & is_known
        rows, at, logits = valid.nonzero()[:, 0], level.bytes[valid], level.close_logits[valid]
        if not len(at):
            close_losses.append(logits.sum())
            continue
        hard = by_byte[rows, at]
        should_close = hard > quantile_of(hard, 1 - rate)
        # Closes are the rarer class, so they weigh more. Otherwise a head that is unsure would never say more than one
        # half, and every pool would run to its greatest length.
        balance = logits.new_tensor((1 - rate) / rate).sqrt()
        close_losses.append(F.binary_cross_entropy_with_logits(logits, should_close.to(logits), pos_weight=balance))
        if action_logits is not None:
            action = torch.where(hard < quantile_of(hard, COMPRESS_SHARE), COMPRESS, HOLD)
            action = torch.where(should_close, REFRESH, action)
            # The decision at a byte is nudged by the scores of the byte before, so a row's first byte teaches nothing.
            each_action_loss = F.cross_entropy(action_logits[rows, at - 1, number], action, reduction="none")
            controller_losses.append((each_action_loss * (at > 0)).mean())
    losses = {"close_loss": close_losses, "controller_loss": controller_losses}
    return {name: torch.stack(parts).sum() / len(levels) for name, parts in losses.items() if parts}


# ---- The model ----

# Eval mode reads its input in pieces of this size. That bounds the memory, and the work that a changed pool repeats.
PIECE_BYTES = 1024
QUIET_SCALE = 0.2  # the size of a QuietLinear's first weights, against another layer's


@dataclass
class ByteMambaOutput(ModelOutput):
    loss: Tensor | None = None  # lm_loss, plus close_loss and controller_loss in training mode
    logits: Tensor | None = None  # B x T x vocabulary
    cache: ByteMambaCache | None = None
    closes: Tensor | None = None  # B x T x levels: true where a pool closed after the byte
    lm_loss: Tensor | None = None  # the cross-entropy of the next byte, in nats
    close_loss: Tensor | None = None
    controller_loss: Tensor | None = None
    last_hidden_state: Tensor | None = None  # B x T x D: the decoder's output, which `lm_head` reads
    # Each B x T x width: the local context, the readout that each byte reads from each level, the decoder's output.
    hidden_states: tuple[Tensor, ...] | None = None

    @property
    def past_key_values(self) -> ByteMambaCache | None:
        return self.cache

    cache_params = past_key_values

    def get(self, key: str, default: object = None) -> object:
        """transformers 5.17's classifier-free guidance asks for the cache in this way, under its older name."""
        return super().get("cache" if key in CACHE_KEYWORDS else key, default)


@dataclass
class ByteMambaModelOutput(ByteMambaOutput):
    """The same fields, but `last_hidden_state` is the first after the loss, where transformers' tools look for it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("last_hidden_state", "loss"):
            if name in self:
                self.move_to_end(name, last=False)


class Pass(NamedTuple):
    """One parallel pass over a piece of the input, under a guess at the controller's output."""

    hidden: Tensor  # B x T x D: the decoder's output
    scored: list[Scored]  # by level, up to the highest that has items
    readouts: Readouts
    state: State

    def closes_by_byte(self) -> Tensor:
        """B x T x levels."""
        counts = self.hidden.new_zeros(LEVELS, *self.hidden.shape[:2], dtype=torch.uint8)
        for number, (scored, closes) in enumerate(zip(self.scored, self.readouts.closes)):
            counts[number].scatter_add_(1, scored.bytes, closes.to(torch.uint8))  # a padding item adds nothing
        return counts.permute(1, 2, 0).bool()


class Reading(NamedTuple):
    """The results for a whole input, with each row's real bytes first."""

    hidden: Tensor
    closes: Tensor
    hidden_states: list[Tensor]  # empty unless they were asked for
    last_pass: Pass  # over the last piece, which in training is the only one


def _check_shapes(batch: int, length: int, mask: Tensor | None, closes: Tensor | None) -> None:
    if mask is not None and (mask.dim() != 2 or len(mask) != batch or mask.shape[1] < length):
        raise ValueError(f"attention_mask must be {batch} x {length} like the input, but has shape {tuple(mask.shape)}")
    if mask is not None and (mask > 1).any():  # some collators number the texts of a packed row in this way
        raise ValueError("attention_mask must hold only 0 and 1, since the byte model cannot keep packed texts apart")
    if closes is not None and (closes.shape != (batch, length, LEVELS) or (closes[..., 1:] > closes[..., :-1]).any()):
        raise ValueError(f"closes must be B x T x {LEVELS}, and close a level only where the one below closes")


class ByteMambaPreTrainedModel(PreTrainedModel):
    """The whole network. The classes that the `Auto` classes load are at the end of this file."""

    if TYPE_CHECKING:  # transformers evaluates a model's annotations, and the additions are not imported
        decoder: Decoder | LightDecoder

    config_class = ByteMambaConfig
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False
    _exact_layers = ("lm_head",)  # the beginnings of the names of layers that set_precision leaves alone
    _lower_precision: str | None = None
    _output_class = ByteMambaOutput
    _new_tensors: tuple[str, ...] = ()  # the beginnings of the names of those that a checkpoint may lack
    _no_split_modules = ["Block"]

    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__(config)
        config.check()
        self.context = LocalContext(config)
        self.levels = cast(Sequence[Level], nn.ModuleList(Level(config, level) for level in range(config.levels_used)))
        if config.light_decoder:
            from .extra_light import LightDecoder

            self.decoder = LightDecoder(config)
        else:
            self.decoder = Decoder(config)
        self.lm_head = QuietLinear(config.hidden_size, config.vocab_size, bias=False)
        self.controller = None if config.light_decoder else Controller(config.hidden_size, LEVELS * ACTIONS)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.context.bytes

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.context.bytes = embeddings

    def _set_gradient_checkpointing(
        self, enable: bool = True, gradient_checkpointing_func: Callable[..., object] = checkpoint, **kwargs: Any
    ) -> None:
        # The reentrant kind does not see tensors inside tuples, so it would drop the gradient of a block's state.
        not_reentrant = partial(gradient_checkpointing_func, use_reentrant=False)
        super()._set_gradient_checkpointing(enable, not_reentrant, **kwargs)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Conv1d):
            scale = 0.0 if isinstance(module, Controller) else QUIET_SCALE if isinstance(module, QuietLinear) else 1.0
            inputs = module.weight[0].numel()
            bound = scale * (3 / inputs) ** 0.5  # at a scale of 1, the output has the input's variance
            init.uniform_(module.weight, -bound, bound)
        elif getattr(module, "starts_at_zero", False):
            init.zeros_(module.weight)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=0.01 if isinstance(module, PositionTable) else 0.5)
        elif isinstance(module, nn.LayerNorm | GatedNorm):
            init.ones_(module.weight)
        elif isinstance(module, Level):
            init.normal_(module.start)
        elif isinstance(module, Mamba2):
            module.init_own_parameters()
        if isinstance(bias := getattr(module, "bias", None), Tensor):
            init.zeros_(bias)

    @classmethod
    def from_pretrained(
        cls, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Self | tuple[Self, dict[str, Any]]:
        """As in transformers, but weights that don't match the config are an error, and the model takes one device."""
        if kwargs.get("device_map") in ("auto", "balanced", "balanced_low_0"):
            kwargs["device_map"] = "sequential"  # which fills the first GPU before it uses another
        require_filled(args[0] if args and "state_dict" not in kwargs else None)
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        places = {str(place) for place in (getattr(model, "hf_device_map", None) or {}).values()}
        if len(places) > 1 or "disk" in places:
            raise ValueError(
                f"the byte model must be on a single device, but device_map puts it on {', '.join(sorted(places))}; "
                "name one that it fits on, as in device_map='cpu'"
            )
        faults = {"missing_keys": "the checkpoint lacks", "unexpected_keys": "the config has no place for"}
        for kind, fault in faults.items():
            if names := sorted(name for name in info[kind] if not name.startswith(cls._new_tensors)):
                saved_from = "".join(f". It was saved from a {name}" for name in model.config.architectures or ())
                raise ValueError(f"{fault} {len(names)} tensors: {', '.join(names[:5])}{saved_from}")
        return (model, info) if output_loading_info else model

    @property
    def precision(self) -> str:
        """The number format in use: the one that was set, or else the weights' own."""
        return self._lower_precision or str(self.dtype).removeprefix("torch.")

    def set_precision(self, precision: str) -> Self:
        """`float32`, `bfloat16`, `int8`, or `auto` to pick by the hardware. It acts in eval mode, without gradients."""
        from .extra_precision import set_precision

        set_precision(self, precision)
        return self

    def _at_precision(self) -> AbstractContextManager[object]:
        """In bfloat16, the products that are not a layer's are narrowed inside this block too."""
        if self._lower_precision != "bfloat16":
            return nullcontext()
        from .extra_precision import is_inferring

        return torch.autocast(self.device.type, torch.bfloat16) if is_inferring(self) else nullcontext()

    def _first_state(self, batch: int) -> State:
        levels = tuple(level.first_state() for level in self.levels)
        fine = levels[0].readout if levels else self.decoder.norm.bias.new_zeros(1, 0)
        ngrams, byte_blocks = self.context.ngrams, getattr(self.decoder, "blocks", ())
        one_row = State(
            position=fine.new_zeros(1, dtype=torch.long),
            embeddings=fine.new_zeros(1, self.config.context_conv_width - 1, self.config.hidden_size),
            levels=levels,
            used_fine=fine,
            control=wide(fine.new_zeros(1, LEVELS)),
            memo=None,
            ids=None if ngrams is None else fine.new_zeros(1, ngrams.history, dtype=torch.long),
            byte_mixers=tuple(block.mixer.empty_state(1, fine) for block in byte_blocks),
        )
        return map_tensors(lambda tensor: tensor.expand(batch, *tensor.shape[1:]), one_row)

    def _starting_state(self, batch: int, cached: State | None, restart: Tensor | None) -> State:
        if cached is None:
            state = self._first_state(batch)
        elif len(cached.position) != batch:
            raise ValueError(f"the cache holds {len(cached.position)} rows, but the input has {batch}")
        elif restart is None:
            state = cached
        else:

            def by_row(fresh: Tensor, old: Tensor) -> Tensor:
                return torch.where(restart.view(-1, *[1] * (fresh.dim() - 1)), fresh, old)

            state = map_tensors(by_row, self._first_state(batch), cached)
        if state.memo is None and isinstance(self.decoder, Decoder) and self.decoder.uses_shares:
            return state._replace(memo=self.decoder.memo(state.used_fine, *(level.readout for level in state.levels)))
        return state

    def _pass(self, context: Share | Tensor, fine: Scored, state: State, control: Tensor, given: Tensor | None) -> Pass:
        """`control` is the guess at the controller's output, and `given` the caller's own closes, if there are any."""
        scored, states = [fine], list(state.levels)
        closes: list[Tensor] = []
        new_readouts = []
        for number, (level, before) in enumerate(zip(self.levels, state.levels)):
            if number >= len(scored):  # no pool closed below, so this level has no items
                closes.append(closes[0][:, :0])
                new_readouts.append(before.readout[:, None][:, :0])
                continue
            own = scored[number]
            if given is None:
                closes.append(level.decide(own, control[..., number], before))
            else:
                closes.append(given[..., number].gather(1, own.bytes) & valid_items(own.counts, own.bytes.shape[1]))
            readouts, counts, ends, states[number] = level(own, closes[number], before, given is not None)
            new_readouts.append(readouts)
            if number + 1 < len(self.levels) and readouts.shape[1]:
                scored.append(self.levels[number + 1].score(readouts, counts, own.bytes.gather(1, ends)))
        latest = [level.readout for level in state.levels]
        offered = Readouts(state.used_fine, latest, new_readouts, closes, are_read_at_close=self.config.light_decoder)
        hidden, after = self.decoder(context, offered, fine.counts, state._replace(levels=tuple(states)))
        return Pass(hidden, scored, offered, after)

    def _first_change(self, done: Pass, state: State, control: Tensor, settled: Tensor) -> Tensor:
        """For each row, the first byte after `settled` at which `control` would change a decision of `done`, or T."""
        length = done.hidden.shape[1]
        first = torch.full_like(settled, length)
        for number, scored in enumerate(done.scored):
            again = self.levels[number].decide(scored, control[..., number], state.levels[number])
            changed = (again != done.readouts.closes[number]) & (scored.bytes > settled[:, None])
            first = torch.minimum(first, torch.where(changed, scored.bytes, length).amin(1))
        return first

    def _advance(self, inputs: Tensor, counts: Tensor, state: State, given: Tensor | None) -> Pass:
        """Reads one piece, in which each row's first `counts` bytes are real."""
        length, gain = inputs.shape[1], self.config.controller_gain
        local, state = self.context(inputs, counts, state)
        at = torch.arange(length, device=counts.device).expand(len(counts), -1)
        none = local[..., :0]  # a flat model has no heads
        fine = self.levels[0].score(local, counts, at) if self.levels else Scored(local, counts, at, none, none)
        # The control at the first byte is known. The first guess for all the others is zero.
        control = F.pad(state.control[:, None], (0, 0, 0, length))
        if self.controller is None or not isinstance(self.decoder, Decoder):
            return self._pass(local, fine, state, control, given)
        context = self.decoder.share(CONTEXT, local) if self.decoder.uses_shares else local
        one_pass_is_enough = length == 1 or given is not None or self.training or gain == 0
        settled = torch.zeros_like(counts)  # this only grows, so rounding cannot keep the loop going
        while True:
            done = self._pass(context, fine, state, control, given)
            control = torch.cat([state.control[:, None], nudges(self.controller, done.hidden, gain)], dim=1)
            if one_pass_is_enough or ((settled := self._first_change(done, state, control, settled)) == length).all():
                return done._replace(state=done.state._replace(control=take_one(control, counts)))

    def _read(
        self, inputs: Tensor, packing: Packing, state: State, closes: Tensor | None = None, keep_hidden: bool = False
    ) -> Reading:
        length = inputs.shape[1]
        inputs, given = packing.pack(inputs), None if closes is None else packing.pack(closes.bool())
        size = length if self.training else PIECE_BYTES
        results = []
        for start in range(0, length, size):
            piece = slice(start, start + size)
            counts = (packing.counts - start).clamp(0, min(size, length - start))
            with self._at_precision():
                done = self._advance(inputs[:, piece], counts, state, None if given is None else given[:, piece])
            state = done.state
            results.append([done.hidden.to(self.dtype), done.closes_by_byte()])
            results[-1] += [done.scored[0].items, *done.readouts.by_byte(), done.hidden] if keep_hidden else []
        # A single piece is not copied, so that its hidden states are the ones that gradients pass through.
        hidden, closes, *states = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1) for parts in zip(*results))
        return Reading(hidden, closes, states, done)

    def _state_after(self, state: State | None, inputs: Tensor, mask: Tensor) -> State:
        return self._read(inputs, Packing(mask, inputs), self._starting_state(len(mask), state, None)).last_pass.state

    def score_lines(self, lines: Iterable[str | bytes], digits_alike: bool = False) -> list[Tensor]:
        """For each line, read alone: the surprise in bits of each of its bytes, and then of its end.

        With `digits_alike`, a digit is surprising only where no digit was expected.
        """
        from .extra_lines import LineReader

        if isinstance(lines, str | bytes):
            raise TypeError("score_lines takes a list of lines, or an open file")
        encoded = (line.encode("utf-8", "surrogateescape") if isinstance(line, str) else line for line in lines)
        return LineReader(self, digits_alike).alone([line.removesuffix(b"\n").removesuffix(b"\r") for line in encoded])

    def _predict(
        self, reading: Reading, packing: Packing, labels: Tensor | None, are_shifted: bool
    ) -> dict[str, Tensor]:
        """The output's logits and losses, by name."""
        packed = wide(self.lm_head(reading.hidden))
        logits, done = packing.unpack(packed), reading.last_pass
        if labels is None:
            return {"logits": logits}
        targets = labels if are_shifted else next_ids(labels, packing.mask)
        log_probs = packed.log_softmax(-1)
        losses = {"lm_loss": F.nll_loss(packing.unpack(log_probs).flatten(0, 1), targets.flatten())}
        if self.training and self.levels:
            entropy = -log_probs.detach().exp().mul_(log_probs.detach()).sum(-1)
            hardness = [self.decoder.hardness(entropy, level) for level in range(len(done.scored))]
            actions = None if self.controller is None else action_logits(self.controller, done.hidden)
            losses |= pooling_losses(hardness, done.scored, self.config.close_rates, actions)
        return losses | {"loss": torch.stack(list(losses.values())).sum(), "logits": logits}

    def _checked_inputs(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        """Whichever of the two was given."""
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("pass either input_ids or inputs_embeds, and not both")
        name, width = ("inputs_embeds", (self.config.hidden_size,)) if input_ids is None else ("input_ids", ())
        if inputs.dim() < 2 or inputs.shape[2:] != width or not inputs.numel():
            shape = " x ".join(["B", "T", *map(str, width)])
            raise ValueError(f"{name} must be {shape} and not empty, but has shape {tuple(inputs.shape)}")
        if input_ids is not None and (input_ids.min() < 0 or input_ids.max() >= self.config.vocab_size):
            raise ValueError(f"input_ids must be from 0 to {self.config.vocab_size - 1}")
        return inputs

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        closes: Tensor | None = None,
        restart: Tensor | None = None,
        cache: ByteMambaCache | None = None,
        past_key_values: ByteMambaCache | None = None,
        cache_params: ByteMambaCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Tensor | None,
    ) -> ByteMambaOutput | tuple[object, ...]:
        """Predicts the byte after each byte.

        input_ids: B x T.
        attention_mask: B x T, and 0 at padding, which may be anywhere. A padded position repeats the logits of the last
            real byte before it in this call. Extra columns on the left stand for the cache's bytes, and are ignored.
        labels: B x T, usually a copy of input_ids; they are shifted here. A label of -100 is left out of the loss.
        shift_labels: B x T, in place of labels: the id that follows each position.
        inputs_embeds: B x T x D, in place of input_ids. The positions' embeddings are added here.
        closes: B x T x levels, as in the output: pools to use in place of the model's own.
        restart: B, true for the rows that should forget what the cache holds.
        cache: the cache that an earlier call returned. past_key_values and cache_params are other names for it.
        """
        # It is not a named parameter, because Trainer would then give no eval loss for a batch that lacks it.
        shift_labels = kwargs.pop("shift_labels", None)
        if unknown := [name for name, value in kwargs.items() if value is not None]:
            remedy = ". It cannot keep packed texts apart, so give each its own row, without packing or padding_free"
            is_packed = {"position_ids", "seq_idx", "cu_seq_lens_q"} & set(unknown)
            raise TypeError(f"the byte model's forward takes no {', '.join(unknown)}{remedy if is_packed else ''}")
        if output_attentions:
            raise ValueError("the byte model has no attention to output; the output's `closes` shows its pools")
        inputs = self._checked_inputs(input_ids, inputs_embeds)
        batch, length = inputs.shape[:2]
        _check_shapes(batch, length, attention_mask, closes)
        packing = Packing(None if attention_mask is None else attention_mask[:, -length:].bool(), inputs)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training

        cache = as_byte_cache(cache) or as_byte_cache(past_key_values) or as_byte_cache(cache_params)
        if cache is None and use_cache:
            cache = ByteMambaCache()
        state = self._starting_state(batch, cache.state if cache else None, restart)
        reading = self._read(inputs, packing, state, closes, output_hidden_states)
        if cache is not None:
            cache.state, cache.length = reading.last_pass.state, cache.length + length
            if cache.is_recording:
                mask = valid_items(packing.counts, length) if packing.mask is None else packing.mask
                # A deep copy of the cache shares a lambda, but would copy the model behind a method.
                cache.record(self.context.embed(inputs), mask, lambda *kept: self._state_after(*kept))

        targets = labels if shift_labels is None else shift_labels
        targets = None if targets is None else targets.to(reading.hidden.device)
        output = self._output_class(
            cache=cache,
            closes=packing.unpack_marks(reading.closes),
            last_hidden_state=packing.unpack(reading.hidden),
            hidden_states=tuple(map(packing.unpack, reading.hidden_states)) or None,
            **self._predict(reading, packing, targets, shift_labels is not None),
        )
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class ByteMambaForCausalLM(ByteMambaPreTrainedModel, ByteGenerationMixin):
    """The network, with `generate`."""


class ByteMambaModel(ByteMambaForCausalLM):
    """What `AutoModel` loads. It differs only in its first output, which the feature-extraction pipeline returns."""

    _output_class = ByteMambaModelOutput


ByteMambaForCausalLM.register_for_auto_class("AutoModelForCausalLM")
ByteMambaModel.register_for_auto_class("AutoModel")
