"""Writes a network as ONNX with every size dynamic, and checks the file in ONNX Runtime at other sizes."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from triptych.errors import UserError
from triptych.hub.onnx_runtime import onnx_runtime

TOLERANCE = 1e-3  # of an output's largest value, or of 1 if that is more
INT8_TOLERANCE = 0.35  # of its length as a vector, or of 1. Rounding moves MiniLM's vector of an empty text by 0.21


class Graph(NamedTuple):
    """One network to export, as a model's package describes it in its `onnx_export.py`."""

    name: str  # of the file, without `.onnx`
    network: nn.Module  # takes `*inputs`, and gives a tuple
    axes: dict[str, Sequence[str]]  # each input's name, and its axes' names
    outputs: Sequence[str]
    traced: Sequence[Tensor]  # inputs to trace with; torch would take an axis of length 0 or 1 for a constant
    others: Sequence[Sequence[Tensor]]  # inputs of other sizes, to check the file with
    jumpy: Sequence[str] = ()  # outputs that rounding can change wholly, since they follow from a near tie


def trace(graph: Graph) -> "torch.onnx.ONNXProgram":
    from onnxscript.optimizer import fold_constants, remove_unused_nodes  # an optional extra

    with warnings.catch_warnings(action="ignore"):  # they are about the exporter's own internals
        program = torch.onnx.export(
            graph.network.eval(),
            tuple(graph.traced),
            input_names=list(graph.axes),
            output_names=list(graph.outputs),
            dynamic_shapes=(tuple(dict(enumerate(names)) for names in graph.axes.values()),),
            dynamo=True,
            verbose=False,
            optimize=False,  # trying every pattern on every node is slow, and a runtime does that anyway
        )
    assert program is not None
    fold_constants(program.model)
    remove_unused_nodes(program.model)
    return program


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0))


@torch.no_grad()
def largest_difference(graph: Graph, path: Path, is_int8: bool = False) -> float:
    """Between the file's outputs and the network's in float32. One past the tolerance is an error."""
    session, largest = onnx_runtime().InferenceSession(path, providers=["CPUExecutionProvider"]), 0.0
    size, tolerance = (np.linalg.norm, INT8_TOLERANCE) if is_int8 else (_peak, TOLERANCE)
    for inputs in graph.others:
        results = session.run(list(graph.outputs), {name: tensor.numpy() for name, tensor in zip(graph.axes, inputs)})
        for name, result, expected in zip(graph.outputs, results, map(Tensor.numpy, graph.network(*inputs))):
            if is_int8 and name in graph.jumpy:
                continue
            misfit = result - expected if result.shape == expected.shape else np.array([np.inf])
            if not size(misfit) <= tolerance * max(1.0, float(size(expected))):  # NaN fails too
                raise UserError(f"{path.name} does not give the model's {name}: they differ by {_peak(misfit):.2g}")
            largest = max(largest, _peak(misfit))
    return largest
