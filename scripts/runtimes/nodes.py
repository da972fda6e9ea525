"""Writes ONNX nodes, and among them the int8 product that `--backend` and `export` share."""

from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from triptych.mimir.extra_precision import round_weight

Operand = str | np.ndarray | np.generic | Tensor  # a value's name in the graph, or a constant
PORTABLE_LEVEL = 63  # a file may run anywhere, and on an x86 CPU without VNNI a larger weight could overflow
LEAST_SIZE = np.float32(1e-12)  # so that a token of zeros is not divided by zero


class Nodes:
    """Collects a graph's nodes and constants. Calling it adds one operator, and gives the name of its result."""

    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (f"{prefix}{number}" for number in count())
        self._rounded: dict[tuple[str, float | None], tuple[str, str]] = {}

    def _named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        array = operand.detach().cpu().numpy() if isinstance(operand, Tensor) else np.asarray(operand)
        self.constants.append(numpy_helper.from_array(array, next(self._names)))
        return self.constants[-1].name

    def several(self, operator: str, results: int, *operands: Operand, **attributes: Any) -> list[str]:
        names = [next(self._names) for _ in range(results)]
        self.nodes.append(helper.make_node(operator, list(map(self._named, operands)), names, names[0], **attributes))
        return names

    def __call__(self, operator: str, *operands: Operand, **attributes: object) -> str:
        return self.several(operator, 1, *operands, **attributes)[0]

    def _rounded_tokens(self, x: str, floor: float | None) -> tuple[str, str]:
        """Each token divided by its size and rounded, and that size. Layers that read the same input share them."""
        if (x, floor) not in self._rounded:
            last_axis = np.array([-1])
            if floor is None:
                shifted, size = x, self("Add", self("ReduceMax", self("Abs", x), last_axis), LEAST_SIZE)
                levels = (np.float32(1 / 127), np.uint8(128))  # the size of one, and the one that stands for zero
            else:
                shifted = self("Sub", x, np.float32(floor))
                size, levels = self("ReduceMax", shifted, last_axis), (np.float32(1 / 255), np.uint8(0))
            whole_numbers = self("QuantizeLinear", self("Div", shifted, size), *levels)
            self._rounded[x, floor] = self("DequantizeLinear", whole_numbers, *levels), size
        return self._rounded[x, floor]

    def int8_product(
        self, x: str, weight: Tensor, bias: Tensor | None, largest: int | None = None, floor: float | None = None
    ) -> str:
        """A linear layer, in which each token and each output channel has its own scale.

        A token is divided by its size, so that one fixed scale fits them all. Both runtimes then see a product between
        QuantizeLinear and DequantizeLinear, which they compute in integers. `largest` is as for `round_weight`.
        `floor` is a number that every input is above. If there is one, no levels are spent on what lies under it.
        """
        (levels, scales), (tokens, size) = round_weight(weight, largest), self._rounded_tokens(x, floor)
        if floor is not None:
            bias = floor * (levels.sum(1) * scales) + (0 if bias is None else bias)
        levels, zeros = levels.T.contiguous(), np.zeros(len(weight), np.int8)
        y = self("Mul", self("MatMul", tokens, self("DequantizeLinear", levels, scales, zeros, axis=1)), size)
        return y if bias is None else self("Add", y, bias)
