"""The machine's limits: how fast it multiplies matrices, and how fast it reads memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import time_calls
from torch import nn

from triptych.dpr.extra_precision import float32_kernel, has_bfloat16, integer_kernel

SIDE = 2048  # of the square matrices
TRIES = 20
PROBE_SHAPE = (2**17, 2**12)  # 2 GiB, far more than any cache


def _least_seconds(work: Callable[[], object], tries: int) -> float:
    return min(time_calls(lambda _: work(), range(1 + tries))["seconds"])


def matmul_peaks() -> dict[str, float]:
    """Operations a second in each format: the best try of the fastest kernel, on large matrices."""
    exact, levels = torch.randn(SIDE, SIDE), torch.randint(64, (SIDE, SIDE), dtype=torch.int8)
    ways: dict[str, list[Callable[[], object]]] = {
        "float32": [partial(F.linear, exact, exact), partial(float32_kernel, exact, exact, None)],
        "int8": [partial(integer_kernel(levels, torch.ones(SIDE)), levels.view(torch.uint8))],
    }
    if has_bfloat16(torch.device("cpu")):
        ways["bfloat16"] = [partial(F.linear, exact.bfloat16(), exact.bfloat16())]
    return {name: 2 * SIDE**3 / min(_least_seconds(way, TRIES) for way in own) for name, own in ways.items()}


def operations_a_token(encoder: nn.Module) -> int:
    """In the encoder's linear layers. Attention's products are not counted, so a share of the peak is a lower bound."""
    return 2 * sum(layer.weight.numel() for layer in encoder.modules() if isinstance(layer, nn.Linear))


def with_shares(figures: dict[str, Any], operations: float) -> dict[str, Any]:
    """Adds each contestant's share of the peak in its format, which ends its name. `operations` is for a mean call."""
    peaks = matmul_peaks()
    for name, own in figures.items():
        own["share_of_peak"] = round(operations / own["seconds"] / peaks[name.split()[-1]], 2)
    return figures | {"peak_giga_operations": {name: round(peak / 1e9) for name, peak in peaks.items()}}


def bandwidth_probe() -> Callable[[], float]:
    """A function that measures bytes a second, by the fastest of three ways to read a matrix once."""
    matrix, vector = torch.ones(PROBE_SHAPE), torch.ones(PROBE_SHAPE[1])
    reads = (matrix.sum, partial(torch.mv, matrix, vector), partial(float32_kernel, vector[None], matrix, None))
    return lambda: matrix.nbytes / min(_least_seconds(read, 3) for read in reads)
