"""The number format that inference multiplies in. Each Triptych folder has this same file.

`set_precision` swaps the larger linear layers for *fast layers*. One has the same parameters as the layer that it
replaces, and trains as that one does. For inference it keeps a copy of its weight in another format, which is made on
first use and is not saved. Only `set_precision("float32")` changes the model's own tensors: it widens narrower ones.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .products import (
    Product,
    Rounded,
    cpu_has,
    fastest_precision,
    float32_product,
    float32_product_is_faster,
    has_bfloat16,
    int8_product,
    largest_level,
    round_weight,
)

PRECISIONS = ("auto", "float32", "bfloat16", "int8")
SMALLEST_WEIGHT = 2**16  # a layer with fewer weights gains nothing from a lower format, so it stays exact
ALL = slice(None)


def is_inferring(module: nn.Module) -> bool:
    """Whether nothing is learning from the computation, or recording it."""
    return not (module.training or torch.is_grad_enabled() or torch.compiler.is_exporting() or torch.jit.is_tracing())


def _plain(layer: nn.Module, columns: slice, with_bias: bool) -> Product:
    weight, bias = cast(Tensor, layer.weight).flatten(1), cast(Tensor | None, layer.bias)
    return partial(F.linear, weight=weight if columns == ALL else weight[:, columns], bias=bias if with_bias else None)


class Copies:
    """What has been made from one state of a layer's tensors."""

    def __init__(self, weight: Tensor, stamp: tuple[int, ...]) -> None:
        self.weight, self.stamp = weight.detach().flatten(1), stamp  # holding the weight keeps its address unique
        self.rounded: Rounded | None = None
        self.products: dict[tuple[int | None, int | None, bool], Product] = {}


class FastLayer(nn.Module):
    weight: Tensor
    bias: Tensor | None
    precision: str
    plain_class: type[nn.Module]  # what the layer was before
    _copies: Copies | None = None

    def copies(self) -> Copies:
        weight, bias = self.weight, self.bias
        stamp = (weight.data_ptr(), 0 if weight.is_inference() else weight._version, id(bias))
        if (copies := self._copies) is None or copies.stamp != stamp:
            copies = self._copies = Copies(weight, stamp)
        return copies

    def _new_product(self, copies: Copies, columns: slice, bias: Tensor | None) -> Product:
        weight = copies.weight[:, columns]
        if self.precision == "int8":
            if not weight.is_cpu:
                raise ValueError(f"int8 needs a CPU, but the model is now on {weight.device}; call set_precision again")
            copies.rounded = copies.rounded or round_weight(copies.weight)
            return int8_product(copies.rounded if columns == ALL else copies.rounded.columns(columns), bias)
        if self.precision == "bfloat16":
            weight = weight.to(torch.bfloat16)  # autocast converts the input and the bias
        is_float32 = weight.is_cpu and weight.dtype == torch.float32
        return float32_product(weight, bias) if is_float32 else partial(F.linear, weight=weight, bias=bias)

    def product(self, columns: slice = ALL, with_bias: bool = True) -> Product:
        """The layer as a function, for the present mode. With `columns`, it takes only those of its inputs."""
        if not is_inferring(self):
            if self._copies is not None:  # a fused optimiser changes weights without counting up their version
                self._copies = None
            return _plain(self, columns, with_bias)
        if torch.compiler.is_compiling() and self.precision == "int8":
            return partial(self._outside_the_graph, columns, with_bias)
        if torch.compiler.is_compiling():  # the compiler has its own kernels, and follows autocast
            return _plain(self, columns, with_bias)
        if self.precision == "bfloat16" and not torch.is_autocast_enabled(self.weight.device.type):
            return _plain(self, columns, with_bias)  # it was called apart from its model
        copies, key = self.copies(), (columns.start, columns.stop, with_bias)
        if key not in copies.products:
            copies.products[key] = self._new_product(copies, columns, self.bias if with_bias else None)
        return copies.products[key]

    @torch.compiler.disable
    def _outside_the_graph(self, columns: slice, with_bias: bool, x: Tensor) -> Tensor:
        """A compiled model has to round as it did before, and the compiler cannot follow the int8 kernels."""
        return self.product(columns, with_bias)(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._copies = None
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_copies": None}  # oneDNN's tensors can be neither copied nor pickled

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.precision}"


class FastLinear(FastLayer, nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return self.product()(input) if input.numel() else super().forward(input)


class FastConv1d(FastLayer, nn.Conv1d):
    """Its `product` takes a window of inputs, flattened as the weight is. Calling it is a plain convolution."""


def product_of(layer: nn.Module, columns: slice = ALL, with_bias: bool = True) -> Product:
    """As `FastLayer.product`, whether or not the layer has been swapped."""
    return layer.product(columns, with_bias) if isinstance(layer, FastLayer) else _plain(layer, columns, with_bias)


def plain_class(layer: nn.Module) -> type[nn.Module]:
    return layer.plain_class if isinstance(layer, FastLayer) else type(layer)


def swap(layer: nn.Module, precision: str | None) -> None:
    """Makes a layer fast, or with None plain again, if it is of a kind that can be.

    Only its class changes, as with torch's parametrizations. So its hooks stay, and so does every reference to it.
    """
    original = plain_class(layer)
    if isinstance(layer, FastLayer):
        layer.__class__ = original  # type: ignore[assignment]
        for name in ("precision", "plain_class", "_copies"):
            vars(layer).pop(name, None)
    is_dense_convolution = original is nn.Conv1d and layer.groups == 1
    if precision is not None and (original.forward is nn.Linear.forward or is_dense_convolution):
        layer.__class__ = FastConv1d if is_dense_convolution else FastLinear
        vars(layer).update(precision=precision, plain_class=original)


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

    @property
    def arithmetic(self) -> str:
        """Names all that decides how the model rounds, here and now, such as `int8 on torch, weights to 63`.

        Where two names are equal, results differ only by the order of sums. So float32 has one name everywhere.
        """
        device, name = self.device, self.precision
        if name != "float32":
            name += f" on {self.backend}"
        if self.precision == "int8":
            name += f", weights to {largest_level()}"
        # Autocast narrows other operators on each kind of device, and OpenVINO narrows only where the CPU can.
        if self.precision == "bfloat16" or (self.precision == "int8" and self.backend == "openvino"):
            name += f", {device.type} {'with' if has_bfloat16(device) else 'without'} bfloat16"
        if torch.is_autocast_enabled(device.type):
            name += f", autocast to {torch.get_autocast_dtype(device.type)}"
        # `torch.set_float32_matmul_precision` allows a narrower format, which only some hardware then uses.
        allowed = (torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul.fp32_precision
        is_used = {"bf16": has_bfloat16(device), "tf32": device.type == "cuda" or cpu_has("amx_fp16")}
        return f"{name}, float32 products in {allowed}" if is_used.get(allowed) else name

    def large_layers(self) -> list[nn.Module]:
        """The layers that a lower precision applies to."""
        layers = cast(nn.Module, self).named_modules()
        return [layer for name, layer in layers if _is_large(layer) and not name.startswith(self._exact_layers)]

    def set_precision(self, precision: str) -> Self:
        """Takes effect in eval mode, where no gradient is recorded. `auto` picks by the hardware."""
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        model = cast(nn.Module, self)
        precision = fastest_precision(self.device) if precision == "auto" else precision
        if precision == "int8" and self.device.type != "cpu":
            raise ValueError(f"int8 needs a CPU, but the model is on {self.device}")
        if precision == "float32":
            model.float()
        swapped = self._lower_precision = None if f"torch.{precision}" == str(self.dtype) else precision
        if precision == "float32" and torch.backends.mkldnn.enabled and float32_product_is_faster(self.device):
            swapped = precision
        large = set(self.large_layers())
        for layer in model.modules():
            swap(layer, swapped if layer in large else None)
        if swapped:
            # glibc asks the system for new pages for each large tensor, which is slow, until one as large was freed.
            torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        return self

    def _at_precision(self) -> AbstractContextManager[object]:
        """In bfloat16, the products that are not a layer's, such as attention's, are narrowed inside this block too."""
        is_narrow = self._lower_precision == "bfloat16" and is_inferring(cast(nn.Module, self))
        return torch.autocast(self.device.type, torch.bfloat16) if is_narrow else nullcontext()
