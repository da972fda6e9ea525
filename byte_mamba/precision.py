"""The number format that inference multiplies in. Each Triptych folder has this same file.

bfloat16 and int8 work on copies of the linear layers' weights, so the model saves and trains as before. The copies are
made on first use, and dropped when the model is trained, moved or written to. Only `set_precision("float32")` changes
the model's own tensors: it converts narrower weights to float32, and they are saved that way afterwards.
"""

import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

PRECISIONS = ("auto", "float32", "bfloat16", "int8")
SMALLEST_WEIGHT = 2**16  # a layer with fewer weights gains nothing from a lower format, so it stays exact
SHORT_ROW = 2048  # MKL reads a matrix with rows up to this long faster as the left factor, and others as the right
POINTWISE = ([1, 1], [0, 0], [1, 1], 1)  # a convolution's stride, padding, dilation and groups
Kernel = Callable[[Tensor, Tensor | None], Tensor]


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16 itself. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def _cpu() -> dict[str, Any]:
    """The CPU's name and instruction sets. It is empty on a torch that is too old to say."""
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def _multiplies_as_convolution() -> bool:
    """With plain AVX2, oneDNN repacks a linear layer's weight at every call, but not a 1 x 1 convolution's.

    With AVX-512 it repacks the convolution's for a few rows, which can be a thousand times slower.
    """
    cpu = _cpu()
    return bool(cpu.get("avx2")) and not cpu.get("avx512_f") and not cpu.get("avx_vnni")


class Int8Kernel:
    """A linear layer in 8-bit integers.

    Each output channel has its own scale, and so has each token, so no answer depends on the rest of its batch.
    """

    def __init__(self, weight: Tensor) -> None:
        self.is_convolution = _multiplies_as_convolution()
        # A CPU without VNNI adds pairs of products in 16 bits, which weights of the full 8 bits could overflow.
        largest = 127 if torch.cpu._is_vnni_supported() else 63
        weight = weight.float()
        self.scales = weight.abs().amax(1).clamp(min=1e-30) / largest
        rounded = (weight / self.scales[:, None]).round_()
        self.row_sums = rounded.sum(1) * self.scales
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        levels = rounded.to(torch.int8).contiguous()
        if not self.is_convolution:
            self.packed = torch.ops.onednn.qlinear_prepack(levels, None)
        else:
            image_shape = [1, weight.shape[1], 1, 64]
            self.packed = torch.ops.onednn.qconv_prepack(
                levels[..., None, None], self.scales, 1.0, 0, *POINTWISE, image_shape
            )

    def _multiply(self, levels: Tensor) -> Tensor:
        """Tokens x inputs in uint8, to tokens x outputs in float32."""
        factors = (1.0, 0, self.packed, self.scales, self.zero_points, None)
        unscaled: tuple[Any, ...] = (1.0, 0, torch.float32, "none", [], "")
        if not self.is_convolution:
            return torch.ops.onednn.qlinear_pointwise(levels, *factors, *unscaled)
        image = levels.contiguous()[None, None].permute(0, 3, 1, 2)  # one pixel high, with the channels last
        return torch.ops.onednn.qconv_pointwise(image, *factors, *POINTWISE, *unscaled)[0, :, 0].T

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).float()
        # Each token's values become 256 levels, where a value is about `low + level * step`.
        low = rows.amin(1, keepdim=True).clamp_(max=0)
        step = (rows.amax(1, keepdim=True).clamp_(min=1e-30) - low) / 255
        # The cast rounds down, hence the 0.5. It goes by way of int16, since torch's cast straight to uint8 is slow.
        levels = (rows * step.reciprocal()).add_(0.5 - low / step).to(torch.int16).to(torch.uint8)
        y = self._multiply(levels).mul_(step).addcmul_(low, self.row_sums)
        return (y if bias is None else y.add_(bias)).to(x.dtype).view(*x.shape[:-1], len(self.scales))


def _bfloat16_kernel(weight: Tensor) -> Kernel:
    narrow = weight.to(torch.bfloat16)
    return lambda x, bias: F.linear(x, narrow, bias)  # autocast converts the input and the bias


def _one_row(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on one input row, as a batch of products with blocks of the weight's rows.

    On AMD's CPUs, MKL computes one matrix-vector product on a single thread, but shares a batch among all threads.
    """
    blocks = weight.unflatten(0, (math.gcd(len(weight), 64), -1))
    rows = x.reshape(1, -1).expand(len(blocks), -1, -1)
    is_short = weight.shape[1] <= SHORT_ROW and weight.is_contiguous()
    y = (torch.bmm(blocks, rows.mT) if is_short else torch.bmm(rows, blocks.mT)).view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


class _Kernels(TorchFunctionMode):
    """Reroutes `F.linear` in the calling thread, which leaves the modules as other libraries expect to find them."""

    def __init__(self, precision: str = "float32") -> None:
        super().__init__()
        self.precision = precision
        self.copies: dict[tuple[Any, ...], tuple[Tensor, int, Kernel]] = {}

    def __reduce__(self) -> Any:
        return _Kernels, (self.precision,)  # oneDNN's tensors can be neither copied nor pickled

    def _kernel(self, weight: Tensor) -> Kernel:
        key, version = (
            (weight.data_ptr(), weight.shape, weight.stride()),
            0 if weight.is_inference() else weight._version,
        )
        if (copy := self.copies.get(key)) is None or copy[1] != version:
            kernel = Int8Kernel(weight) if self.precision == "int8" else _bfloat16_kernel(weight)
            copy = self.copies[key] = (weight.detach(), version, kernel)  # holding it keeps its address unique
        return copy[2]

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_stored = type(weight if weight._base is None else weight._base) is torch.nn.Parameter
        if weight.numel() < SMALLEST_WEIGHT or not input.numel() or not is_stored:
            return F.linear(input, weight, bias)
        if self.precision != "float32":
            return self._kernel(weight)(input, bias)
        if input.numel() == weight.shape[1]:
            return _one_row(input, weight, bias)
        if not weight.is_contiguous():
            return F.linear(input, weight, bias)
        return torch.ops.mkldnn._linear_pointwise(input.contiguous(), weight, bias, "none", [], "")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if function is F.linear else function)(*args, **kwargs or {})


@cache
def _reuse_freed_memory() -> None:
    """Allocates and frees one large tensor, after which glibc reuses freed memory for tensors up to that size.

    Until then it asks the system for new pages for each large tensor, which is slow. No allocator setting is made.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


class PrecisionMixin:
    """Gives a model `precision` and `set_precision`."""

    device: torch.device
    dtype: torch.dtype
    training: bool
    _kernels: _Kernels | None = None

    @property
    def precision(self) -> str:
        """The format in use: the one that was set, or else the weights' own."""
        return self._kernels.precision if self._kernels else str(self.dtype).removeprefix("torch.")

    def set_precision(self, precision: str) -> Self:
        """Takes effect in eval mode, where no gradient is recorded. `auto` picks by the hardware."""
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        if precision == "auto":
            int8_is_best = _has_onednn(self.device) and not torch.cpu._is_amx_tile_supported()
            precision = "int8" if int8_is_best else "bfloat16" if has_bfloat16(self.device) else "float32"
        if precision == "int8" and not _has_onednn(self.device):
            raise ValueError(f"int8 needs an x86 CPU, but the model is on {self.device} ({platform.machine()})")
        if precision == "float32":
            self.float()  # type: ignore[attr-defined]
        self._kernels = None if f"torch.{precision}" == str(self.dtype) else _Kernels(precision)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self._kernels:
            self._kernels.copies.clear()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    @contextmanager
    def _at_precision(self, brief: bool = False) -> Iterator[None]:
        """Runs the block's linear layers in the chosen format.

        `brief` says that the block does little work. In float32, rerouting would then cost more than it gains.
        """
        kernels, device = self._kernels, self.device
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
            if kernels:
                kernels.copies.clear()  # a fused optimiser changes weights without counting up their version
            kernels = None
        elif kernels is None and not brief and self.dtype == torch.float32 and _onednn_is_faster(device):
            kernels = _Kernels()
        elif kernels and kernels.precision == "int8" and not _has_onednn(device):
            raise ValueError(f"int8 needs an x86 CPU, but the model has moved to {device}; call set_precision again")
        if kernels:
            _reuse_freed_memory()
        narrow = kernels is not None and kernels.precision == "bfloat16"
        with kernels or nullcontext(), torch.autocast(device.type, torch.bfloat16) if narrow else nullcontext():
            yield


def _onednn_is_faster(device: torch.device) -> bool:
    """MKL, which torch uses for float32, takes a slow path on AMD's CPUs."""
    is_amd = _cpu().get("cpu_name", "").startswith("AMD")
    return (
        is_amd and _has_onednn(device) and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    )
