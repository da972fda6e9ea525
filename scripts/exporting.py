"""Writes a model's networks as ONNX with every size dynamic, and checks them in ONNX Runtime at other sizes."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from triptych import checkpoints
from triptych.cards import CARD
from triptych.outputs import check_output, replacing_folder
from triptych.text_files import PathLike

COMMAND = "export"
PACKAGES = ("onnx", "onnxscript", "onnxruntime")
TOLERANCE = 1e-3  # of an output's largest value, or of 1 if that is more


class Graph(NamedTuple):
    """What a model's package offers for export, in its `graphs.py`."""

    name: str
    network: nn.Module  # takes `*inputs`, and gives a tuple
    axes: dict[str, Sequence[str]]  # each input's name, and its axes' names
    outputs: Sequence[str]
    traced: Sequence[Tensor]  # no axis may be 0 or 1 long, or torch takes it for a constant
    others: Sequence[Sequence[Tensor]]


def _write(graph: Graph, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # about the exporter's own internals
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
def _largest_difference(graph: Graph, path: Path) -> float:
    import onnxruntime

    session, largest = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), 0.0
    for inputs in graph.others:
        results = session.run(list(graph.outputs), {name: tensor.numpy() for name, tensor in zip(graph.axes, inputs)})
        for name, result, expected in zip(graph.outputs, results, map(Tensor.numpy, graph.network(*inputs))):
            difference = np.abs(result - expected).max(initial=0) if result.shape == expected.shape else np.inf
            if not difference <= TOLERANCE * np.abs(expected).max(initial=1):
                raise ValueError(f"{path.name} does not give the model's {name}: they differ by {difference:.2g}")
            largest = max(largest, float(difference))
    return largest


def export(model: PathLike, out: PathLike, *, overwrite: bool = False) -> dict[str, float]:
    """Returns each ONNX file's name, and its largest difference from the model. All is float32."""
    if not all(map(find_spec, PACKAGES)):
        raise ValueError(f"export needs the onnx extra: pip install {' '.join(PACKAGES)}")
    check_output(out, COMMAND, overwrite)
    folder = checkpoints.local_folder(model)
    if folder.resolve() == Path(out).resolve():
        raise ValueError(f"{out} holds the model itself; export to another folder")
    kind = checkpoints.folder_kind(folder)
    if not find_spec(f"triptych.{kind.package}.graphs"):
        raise ValueError(f"{model} holds a {kind.name} model, which has no ONNX form")
    network, tokenizer, provenance = checkpoints.load(kind, folder)
    differences = {}
    with replacing_folder(out, COMMAND, overwrite) as draft:
        for graph in kind.module("graphs").graphs(network.cpu(), tokenizer):
            path = draft / f"{graph.name}.onnx"
            _write(graph, path)
            differences[path.name] = _largest_difference(graph, path)
        tokenizer.save_pretrained(draft)
        network.config.save_pretrained(draft)
        for path in filter(Path.is_file, (folder / CARD, *provenance.licence_files)):
            (draft / path.name).write_bytes(path.read_bytes())
    return differences
