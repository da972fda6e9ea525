"""Writes a network as ONNX with int8 products in place of the layers that `set_precision("int8")` would swap.

Those layers are traced as placeholders, so that they can be told from the network's other matrix products.
"""

from functools import partial
from pathlib import Path

import onnx
import torch
from onnx import helper
from torch import Tensor
from transformers import PreTrainedModel

from triptych.hub.onnx_graphs import Graph, trace
from triptych.mimir.extra_precision import large_layers
from triptych.runtimes.nodes import PORTABLE_LEVEL, Nodes

DOMAIN = "triptych"


def _placeholder(number: int, outputs: int, x: Tensor) -> Tensor:
    shape = (*x.shape[:-1], outputs)
    return torch.onnx.ops.symbolic(f"{DOMAIN}::Linear", (x,), {"layer": number}, dtype=x.dtype, shape=shape, version=1)


def write_int8_graph(graph: Graph, network: PreTrainedModel, path: Path) -> None:
    layers = large_layers(network)
    for number, layer in enumerate(layers):
        vars(layer)["forward"] = partial(_placeholder, number, layer.out_features)
    try:
        model = trace(graph).model_proto
    finally:
        for layer in layers:
            del vars(layer)["forward"]

    nodes = Nodes(prefix="int8_")
    for node in model.graph.node:
        if node.domain == DOMAIN:
            layer = layers[helper.get_node_attr_value(node, "layer")]
            result = nodes.int8_product(node.input[0], layer.weight, layer.bias, PORTABLE_LEVEL)
            node = helper.make_node("Identity", [result], node.output)
        nodes.nodes.append(node)
    opsets = [opset for opset in model.opset_import if opset.domain != DOMAIN]
    old = model.graph
    new = helper.make_graph(nodes.nodes, old.name, old.input, old.output, [*old.initializer, *nodes.constants])
    onnx.save(helper.make_model(new, opset_imports=opsets, ir_version=model.ir_version), path)
