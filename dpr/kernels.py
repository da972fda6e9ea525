"""torch's private matrix products, each beside a plain one with the same result. Each Triptych folder has this file.

A *kernel* takes a weight, outputs x inputs, and returns a function that multiplies rows by it. A private function may
change or go with any release of torch. So each kernel is checked against the plain one before its first use, and is
left out, with one warning, if it fails.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .hardware import cpu_has, has_onednn

Multiply = Callable[[Tensor], Tensor]
IntegerKernel = Callable[[Tensor, Tensor], Multiply]  # from int8 levels and each output's scale; takes rows in uint8
MIDDLING_ROWS = range(48, 256)
POINTWISE = ([1, 1], [0, 0], [1, 1], 1)  # a convolution's stride, padding, dilation and groups
AS_FLOAT32: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")  # oneDNN is only to convert a result


def plain_integers(levels: Tensor, scales: Tensor) -> Multiply:
    whole_numbers = levels.float()
    return lambda rows: F.linear(rows.float(), whole_numbers).mul_(scales)


def int_mm(levels: Tensor, scales: Tensor) -> Multiply:
    """It reads the levels where they lie, so it has nothing to prepare. Only AVX-512 with VNNI makes it quick."""
    by_input = levels.T
    return lambda rows: torch._int_mm(rows, by_input).float().mul_(scales)


def onednn_linear(levels: Tensor, scales: Tensor) -> Multiply:
    packed, zeros = torch.ops.onednn.qlinear_prepack(levels, None), torch.zeros(len(levels), dtype=torch.long)
    return lambda rows: torch.ops.onednn.qlinear_pointwise(rows, 1.0, 0, packed, scales, zeros, None, *AS_FLOAT32)


def onednn_convolution(levels: Tensor, scales: Tensor) -> Multiply:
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


def by_size(levels: Tensor, scales: Tensor) -> Multiply:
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
    if not has_onednn(torch.device("cpu")):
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


@cache
def onednn_float32_works() -> bool:
    return _agrees(onednn_float32.__name__, lambda rows, weight: onednn_float32(rows, weight, None))
