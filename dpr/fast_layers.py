"""The layers that `set_precision` swaps in, and that `print(model)` then shows. Each Triptych folder has this file.

A fast layer has the same parameters as the layer that it replaces, and computes as that one does whenever it trains.
For inference it keeps a copy of its weight in another format. The copy is made on first use, and is not saved.
"""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from .products import Product, Rounded, float32_product, int8_product, plain_product, round_weight

ALL = slice(None)


def is_inferring(module: nn.Module) -> bool:
    """Whether nothing is learning from the computation, or recording it."""
    return not (module.training or torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing())


def _plain(layer: nn.Module, columns: slice, with_bias: bool) -> Product:
    weight, bias = cast(Tensor, layer.weight).flatten(1), cast(Tensor | None, layer.bias)
    return plain_product(weight if columns == ALL else weight[:, columns], bias if with_bias else None)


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
            return plain_product(weight.to(torch.bfloat16), bias)  # autocast converts the input and the bias
        return (float32_product if weight.is_cpu and weight.dtype == torch.float32 else plain_product)(weight, bias)

    def product(self, columns: slice = ALL, with_bias: bool = True) -> Product:
        """The layer as a function, for the present mode. With `columns`, it takes only those of its inputs."""
        if not is_inferring(self):
            if self._copies is not None:  # a fused optimiser changes weights without counting up their version
                self._copies = None
            return _plain(self, columns, with_bias)
        if self.precision == "bfloat16" and not torch.is_autocast_enabled(self.weight.device.type):
            return _plain(self, columns, with_bias)  # it was called apart from its model
        copies, key = self.copies(), (columns.start, columns.stop, with_bias)
        if key not in copies.products:
            copies.products[key] = self._new_product(copies, columns, self.bias if with_bias else None)
        return copies.products[key]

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
