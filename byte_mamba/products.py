"""What a linear layer computes in each number format, on this machine. Each Triptych folder has this same file.

A *product* is a function from a layer's input to its output, made once from its weight and its bias. The quick ones
rest on *kernels*: private functions of torch, which may change or go with any release. So each kernel is checked
before its first use, and gives way to a plain one, with one warning, if it fails.
"""

import math
import platform
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]
IntegerKernel = Callable[[Tensor, Tensor], Product]  # from int8 levels and each output's scale; takes rows in uint8
CPU = torch.device("cpu")
ROUNDED_AT_ONCE = 2**18  # so many weights stay in the CPU's cache through all the steps of rounding
SHORT_ROW = 2048  # MKL reads a matrix with rows up to this long faster as the left factor, and others as the right
LEAST_WORK = 2**20  # with fewer multiplications than this, torch's own float32 product is as quick as any
MIDDLING_ROWS = range(48, 256)
POINTWISE = ([1, 1], [0, 0], [1, 1], 1)  # a convolution's stride, padding, dilation and groups
AS_FLOAT32: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")  # oneDNN is only to convert a result


def cpu_features() -> dict[str, object]:
    """The CPU's name and instruction sets. A folder may meet a torch that is too old to tell, and then uses none."""
    return getattr(torch.cpu, "get_capabilities", dict)()


def cpu_has(feature: str) -> bool:
    return bool(cpu_features().get(feature))


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16 itself. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (cpu_has("avx512_bf16") or cpu_has("amx_tile"))


def has_onednn(device: torch.device) -> bool:
    """oneDNN is the library behind the quick int8 products, on x86 CPUs."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def largest_level() -> int:
    """Of a weight in int8. An x86 CPU without VNNI adds pairs of products in 16 bits, which 127 could overflow."""
    return 127 if cpu_has("avx512_vnni") or not has_onednn(CPU) else 63


def plain_integers(levels: Tensor, scales: Tensor) -> Product:
    whole_numbers = levels.float()
    return lambda rows: F.linear(rows.float(), whole_numbers).mul_(scales)


def int_mm(levels: Tensor, scales: Tensor) -> Product:
    """It reads the levels where they lie, so it has nothing to prepare. Only AVX-512 with VNNI makes it quick."""
    by_input = levels.T
    return lambda rows: torch._int_mm(rows, by_input).float().mul_(scales)


def onednn_linear(levels: Tensor, scales: Tensor) -> Product:
    packed, zeros = torch.ops.onednn.qlinear_prepack(levels, None), torch.zeros(len(levels), dtype=torch.long)
    return lambda rows: torch.ops.onednn.qlinear_pointwise(rows, 1.0, 0, packed, scales, zeros, None, *AS_FLOAT32)


def onednn_convolution(levels: Tensor, scales: Tensor) -> Product:
    """With plain AVX2, oneDNN repacks a linear layer's weight at every call, but not a 1 x 1 convolution's.

    With AVX-512 it repacks the convolution's for a few rows, which can be a thousand times slower.
    """
    image_shape, zeros = [1, levels.shape[1], 1, 64], torch.zeros(len(levels), dtype=torch.long)
    packed = torch.ops.onednn.qconv_prepack(levels[..., None, None], scales, 1.0, 0, *POINTWISE, image_shape)

    def multiply(rows: Tensor) -> Tensor:
        image = rows[None, None].permute(0, 3, 1, 2)  # one pixel high, with the channels last
        result = torch.ops.onednn.qconv_pointwise(image, 1.0, 0, packed, scales, zeros, None, *POINTWISE, *AS_FLOAT32)
        return result[0, :, 0].T

    return multiply


def by_size(levels: Tensor, scales: Tensor) -> Product:
    """`int_mm` rearranges the weight at every call with several rows. That counts only for a middling number of them.

    With fewer, reading the weight takes most of the time anyway, and with more, the arithmetic does.
    """
    unprepared, prepared = int_mm(levels, scales), cache(partial(onednn_linear, levels, scales))
    return lambda rows: (prepared() if len(rows) in MIDDLING_ROWS else unprepared)(rows)


def onednn_float32(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for contiguous tensors."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _agrees(name: str, compute: Callable[[Tensor, Tensor], Tensor]) -> bool:
    """Tries a product of small whole numbers, which every kernel has to get exactly right."""
    numbers = torch.arange(24 * 40, device="cpu").view(24, 40)
    rows, weight = (numbers[:3] * 37 % 256).float(), (numbers * 11 % 127 - 63).float()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if torch.equal(compute(rows, weight), rows @ weight.T):
                return True
        fault = "it gave a wrong result"
    except Exception as error:  # there is no telling how a later torch will refuse
        fault = str(error).partition("\n")[0]
    warnings.warn(
        f"The {name} kernel does not work in torch {torch.__version__} ({fault}). A slower one gives the same results.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False


def _fastest_first() -> list[IntegerKernel]:
    if not has_onednn(CPU):
        return []
    if cpu_has("avx512_vnni") and not cpu_has("amx_tile"):
        return [int_mm, onednn_linear]
    is_plain_avx2 = cpu_has("avx2") and not cpu_has("avx512_f") and not cpu_has("avx_vnni")
    return [onednn_convolution if is_plain_avx2 else onednn_linear]


@cache
def integer_kernel() -> IntegerKernel:
    """The fastest on this CPU that passes its check."""

    def passes(kernel: IntegerKernel) -> bool:
        def compute(rows: Tensor, weight: Tensor) -> Tensor:
            return kernel(weight.to(torch.int8), weight.new_full((len(weight),), 0.5))(rows.to(torch.uint8)) * 2

        return _agrees(kernel.__name__, compute)

    working = list(filter(passes, _fastest_first()))
    return by_size if working == [int_mm, onednn_linear] else next(iter(working), plain_integers)


def fastest_precision(device: torch.device) -> str:
    if has_onednn(device) and not cpu_has("amx_tile") and integer_kernel() is not plain_integers:
        return "int8"
    return "bfloat16" if has_bfloat16(device) else "float32"


@cache
def float32_product_is_faster(device: torch.device) -> bool:
    """MKL, which torch uses for float32, takes a slow path on AMD's CPUs."""
    is_slow = str(cpu_features().get("cpu_name")).startswith("AMD") and has_onednn(device)
    return is_slow and _agrees(onednn_float32.__name__, partial(onednn_float32, bias=None))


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
