"""The number format that inference multiplies in. Each Triptych folder has this same file.

`set_precision` swaps the larger linear layers for those of fast_layers.py. They work on copies of their weights, so
the model saves and trains as before. Only `set_precision("float32")` changes the model's own tensors: it converts
narrower weights to float32, and they are saved that way afterwards.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Self, cast

import torch
from torch import nn

from .fast_layers import is_inferring, swap
from .hardware import cpu_has, has_bfloat16, has_onednn, mkl_is_slow, reuse_freed_memory
from .kernels import integer_kernel, onednn_float32_works, plain_integers

PRECISIONS = ("auto", "float32", "bfloat16", "int8")
SMALLEST_WEIGHT = 2**16  # a layer with fewer weights gains nothing from a lower format, so it stays exact


def _best_precision(device: torch.device) -> str:
    if has_onednn(device) and not cpu_has("amx_tile") and integer_kernel() is not plain_integers:
        return "int8"
    return "bfloat16" if has_bfloat16(device) else "float32"


def _is_large(layer: nn.Module) -> bool:
    """A quantising library gives a layer a weight of another type, and such a layer is left to it."""
    weight = getattr(layer, "weight", None) if isinstance(layer, nn.Linear | nn.Conv1d) else None
    return type(weight) is nn.Parameter and weight.numel() >= SMALLEST_WEIGHT


class PrecisionMixin:
    """Gives a model `set_precision`, and says how it computes."""

    device: torch.device
    dtype: torch.dtype
    _exact_layers: tuple[str, ...] = ()  # the beginnings of the names of layers that are never swapped
    _lower_precision: str | None = None

    @property
    def precision(self) -> str:
        """The format in use: the one that was set, or else the weights' own."""
        return self._lower_precision or str(self.dtype).removeprefix("torch.")

    @property
    def backend(self) -> str:
        """The library that computes the encoder. It is torch, unless a command has given the model a `runtime`."""
        return getattr(getattr(self, "runtime", None), "backend", "torch")

    def large_layers(self) -> list[nn.Module]:
        """The layers that a lower precision applies to."""
        layers = cast(nn.Module, self).named_modules()
        return [layer for name, layer in layers if _is_large(layer) and not name.startswith(self._exact_layers)]

    def set_precision(self, precision: str) -> Self:
        """Takes effect in eval mode, where no gradient is recorded. `auto` picks by the hardware."""
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        model = cast(nn.Module, self)
        precision = _best_precision(self.device) if precision == "auto" else precision
        if precision == "int8" and self.device.type != "cpu":
            raise ValueError(f"int8 needs a CPU, but the model is on {self.device}")
        if precision == "float32":
            model.float()
        swapped = self._lower_precision = None if f"torch.{precision}" == str(self.dtype) else precision
        if precision == "float32" and mkl_is_slow(self.device) and onednn_float32_works():
            swapped = precision
        large = set(self.large_layers())
        for layer in model.modules():
            swap(layer, swapped if layer in large else None)
        if swapped:
            reuse_freed_memory()
        return self

    def _at_precision(self) -> AbstractContextManager[object]:
        """In bfloat16, the products that are not a layer's, such as attention's, are narrowed inside this block too."""
        is_narrow = self._lower_precision == "bfloat16" and is_inferring(cast(nn.Module, self))
        return torch.autocast(self.device.type, torch.bfloat16) if is_narrow else nullcontext()
