"""Writes a network as ONNX with every size dynamic, and checks the file in ONNX Runtime at other sizes."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from triptych.errors import UserError

TOLERANCE = 1e-3  # of an output's largest value, or of 1 if that is more


class Graph(NamedTuple):
    """One network to export, as a model's package describes it in its `onnx_export.py`."""

    name: str  # of the file, without `.onnx`
    network: nn.Module  # takes `*inputs`, and gives a tuple
    axes: dict[str, Sequence[str]]  # each input's name, and its axes' names
    outputs: Sequence[str]
    traced: Sequence[Tensor]  # inputs to trace with; torch would take an axis of length 0 or 1 for a constant
    others: Sequence[Sequence[Tensor]]  # inputs of other sizes, to check the file with


def write_graph(graph: Graph, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # they are about the exporter's own internals
        torch.onnx.export(
            graph.network.eval(),
            tuple(graph.traced),
            path,
            input_names=list(graph.axes),
            output_names=list(graph.outputs),
            dynamic_shapes=(tuple(dict(enumerate(names)) for names in graph.axes.values()),),
            dynamo=True,
            verbose=False,
        )


@torch.no_grad()
def largest_difference(graph: Graph, path: Path) -> float:
    """Between the file's outputs and the network's. One past the tolerance is an error."""
    import onnxruntime

    session, largest = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), 0.0
    for inputs in graph.others:
        results = session.run(list(graph.outputs), {name: tensor.numpy() for name, tensor in zip(graph.axes, inputs)})
        for name, result, expected in zip(graph.outputs, results, map(Tensor.numpy, graph.network(*inputs))):
            difference = np.abs(result - expected).max(initial=0) if result.shape == expected.shape else np.inf
            if not difference <= TOLERANCE * np.abs(expected).max(initial=1):  # NaN fails too
                raise UserError(f"{path.name} does not give the model's {name}: they differ by {difference:.2g}")
            largest = max(largest, float(difference))
    return largest
