"""Converts an encoder to tables of embeddings, and an ONNX graph on packed tokens, for a `PackedEncoder`.

The graph is written node by node, and not traced. That is quick, a second for a small encoder, so there is no converted
file to keep up to date. transformers' own layers are its reference, and a test holds it to them.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn
from transformers import PreTrainedModel

from triptych.errors import UserError
from triptych.mimir import extra_precision
from triptych.runtimes.nodes import PORTABLE_LEVEL, Nodes
from triptych.runtimes.packed_encoder import FULL, SLIDING, Layout, PackedEncoder, Parts

OPSET, IR_VERSION = 23, 11  # the first with RotaryEmbedding
ORT_DOMAIN = "com.microsoft"  # of the operators that only ONNX Runtime has
LARGEST_GRAPH = 2**31 - 2**26  # in bytes; protobuf's limit, less room for all but the linear layers' weights


class Activation(NamedTuple):
    operator: str
    attributes: dict[str, str]
    floor: float  # every output is above this


TANH_GELU = Activation("Gelu", {"approximate": "tanh"}, -0.171)
ACTIVATIONS = {
    "gelu": Activation("Gelu", {}, -0.171),
    "gelu_new": TANH_GELU,
    "gelu_pytorch_tanh": TANH_GELU,
    "relu": Activation("Relu", {}, -0.001),
    "silu": Activation("Silu", {}, -0.279),
}


class BertNames(NamedTuple):
    """Where an encoder of BERT's design keeps its parts. All but the first are paths from one layer."""

    layers: str = "encoder.layer"
    projections: Sequence[str] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"


BERT_FAMILY = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), BertNames()),
    "mpnet": BertNames(
        projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
    "distilbert": BertNames(
        "transformer.layer", ("attention.q_lin", "attention.k_lin", "attention.v_lin"), "attention.out_lin",
        "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm",
    ),
}  # fmt: skip
MODERNBERT = "modernbert"


def _activation_name(encoder: PreTrainedModel) -> str:
    field = {MODERNBERT: "hidden_activation", "distilbert": "activation"}.get(encoder.config_class.model_type)
    return getattr(encoder.config, field or "hidden_act")


def obstacle(encoder: PreTrainedModel, is_int8: bool) -> str | None:
    """Why it cannot be converted, if it cannot."""
    design = encoder.config_class.model_type  # MIMIR's encoder has MIMIR's config, so the class has to say
    if design not in (*BERT_FAMILY, MODERNBERT) or getattr(encoder.config, "is_decoder", False):
        return f"--backend runs encoders of the types {', '.join(BERT_FAMILY)} and {MODERNBERT}, not {design}"
    if (name := _activation_name(encoder)) not in ACTIVATIONS:
        return f"--backend knows the activations {', '.join(ACTIVATIONS)}, but this encoder has {name}"
    weights = sum(layer.weight.numel() for layer in encoder.modules() if isinstance(layer, nn.Linear))
    if weights * (1 if is_int8 else 4) >= LARGEST_GRAPH:
        return "--backend takes an encoder whose layers are under 2 GB; with --precision int8 they are smaller"
    return None


class Rounding(NamedTuple):
    """How the larger linear layers compute."""

    is_int8: bool
    is_portable: bool = False  # the graph is stored, so its weights must suit any CPU
    one_scale: bool = False  # the graph is for ONNX Runtime, and for one text at a time


class _Writer(Nodes):
    def __init__(self, encoder: PreTrainedModel, rounding: Rounding) -> None:
        super().__init__()
        self.encoder, self.rounding, self.activation = encoder, rounding, ACTIVATIONS[_activation_name(encoder)]
        self.width, self.heads = encoder.config.hidden_size, encoder.config.num_attention_heads
        self.inputs: dict[str, onnx.ValueInfoProto] = {}

    def given(self, name: str, element: int, *shape: int | None) -> str:
        """Declares an input. None is an axis of any length."""
        self.inputs[name] = helper.make_tensor_value_info(name, element, shape)
        return name

    def _product(
        self, x: str, layer: nn.Linear, weight: Tensor, bias: Tensor | None, floor: float | None = None
    ) -> str:
        """`weight` and `bias` were made from `layer`. If that is small, it stays exact, as with `set_precision`."""
        weight, bias = weight.float().cpu(), None if bias is None else bias.float().cpu()
        if self.rounding.is_int8 and layer.weight.numel() >= extra_precision.SMALLEST_WEIGHT:
            largest = PORTABLE_LEVEL if self.rounding.is_portable else None
            if not self.rounding.one_scale:
                return self.int8_product(x, weight, bias, largest, floor)
            # One operator finds and applies one scale for all tokens. In a batch, each text would depend on the others.
            levels, scales = extra_precision.round_weight(weight, largest)
            operands = (levels.T.contiguous(), scales, np.zeros(len(weight), np.int8))
            return self("DynamicQuantizeMatMul", x, *operands, *([] if bias is None else [bias]), domain=ORT_DOMAIN)
        y = self("MatMul", x, weight.T.contiguous())
        return y if bias is None else self("Add", y, bias)

    def linear(self, x: str, layer: nn.Linear, outputs: slice = slice(None), floor: float | None = None) -> str:
        bias = None if layer.bias is None else layer.bias[outputs]
        return self._product(x, layer, layer.weight[outputs], bias, floor)

    def project(self, x: str, *layers: nn.Linear) -> list[str]:
        """The queries, keys and values, from one product. Attention's scale is put into the queries' weights."""
        scale = torch.ones(3 * self.width, device=self.encoder.device)
        scale[: self.width] = (self.width // self.heads) ** -0.5
        weight = torch.cat([layer.weight for layer in layers]) * scale[:, None]
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]) * scale
        return self.several("Split", 3, self._product(x, layers[0], weight, bias), axis=1, num_outputs=3)

    def activate(self, x: str) -> str:
        operator, attributes, _ = self.activation
        return self("Mul", x, self("Sigmoid", x)) if operator == "Silu" else self(operator, x, **attributes)

    def norm(self, x: str, norm: nn.Module) -> str:
        if not isinstance(norm, nn.LayerNorm):  # ModernBERT's first layer has an Identity
            return x
        tensors: list[Tensor] = [tensor.float() for tensor in (norm.weight, norm.bias) if tensor is not None]
        return self("LayerNormalization", x, *tensors, epsilon=norm.eps)

    def attend(self, kind: str, query: str, key: str, value: str, bias_heads: int = 1) -> str:
        """N x E each gives (G x Q) x E."""
        queries, keys = (self.given(f"{kind}.{name}", TensorProto.INT64, None, None) for name in ("queries", "keys"))
        bias = self.given(f"{kind}.bias", TensorProto.FLOAT, None, bias_heads, None, None)

        def by_head(tokens: str, places: str, *axes: int) -> str:
            shape = np.array([0, 0, self.heads, self.width // self.heads])
            return self("Transpose", self("Reshape", self("Gather", tokens, places), shape), perm=axes)

        scores = self("MatMul", by_head(query, queries, 0, 2, 1, 3), by_head(key, keys, 0, 2, 3, 1))
        weights = self("Softmax", self("Add", scores, bias), axis=-1)
        mixed = self("Transpose", self("MatMul", weights, by_head(value, keys, 0, 2, 1, 3)), perm=(0, 2, 1, 3))
        return self("Reshape", mixed, np.array([-1, self.width]))

    def ungroup(self, kind: str, mixed: str, x: str, is_last: bool) -> tuple[str, str]:
        """Attention's result by token, and the states `x`. The last layer goes on with only the wanted tokens."""
        order = self.given(f"{kind}.order", TensorProto.INT64, None)
        if is_last:
            wanted = self.given("wanted", TensorProto.INT64, None)
            order, x = self("Gather", order, wanted), self("Gather", x, wanted)
        return self("Gather", mixed, order), x

    def bert(self, x: str, design: str) -> str:
        names = BERT_FAMILY[design]
        layers = attrgetter(names.layers)(self.encoder)
        x = self.norm(x, self.encoder.embeddings.LayerNorm)
        for layer in layers:
            output, attention_norm, up, down, output_norm = attrgetter(*names[2:])(layer)
            query, key, value = self.project(x, *attrgetter(*names.projections)(layer))
            mixed = self.attend(FULL, query, key, value, bias_heads=self.heads if design == "mpnet" else 1)
            mixed, x = self.ungroup(FULL, mixed, x, layer is layers[-1])
            x = self.norm(self("Add", self.linear(mixed, output), x), attention_norm)
            hidden = self.activate(self.linear(x, up))
            x = self.norm(self("Add", self.linear(hidden, down, floor=self.activation.floor), x), output_norm)
        return x

    def _rotation(self, kind: str) -> list[str]:
        """1 x N x (head size / 2) each: the tokens' cosines and sines."""
        device = self.encoder.device
        every_position = torch.arange(self.encoder.config.max_position_embeddings, device=device)[None]
        positions = self("Unsqueeze", self.given("positions", TensorProto.INT64, None), np.array([0]))
        tables = self.encoder.rotary_emb(torch.zeros((), device=device), every_position, kind)
        return [self("Gather", table[0].chunk(2, -1)[0].contiguous(), positions) for table in tables]

    def modernbert(self, x: str, injection_layer: int | None) -> str:
        encoder = self.encoder
        rotations = {kind: self._rotation(kind) for kind in dict.fromkeys(encoder.config.layer_types)}
        x = self.norm(x, encoder.embeddings.norm)
        for number, layer in enumerate(encoder.layers):
            if number == injection_layer:
                x = self("Add", x, self.given("added", TensorProto.FLOAT, None, self.width))
            kind = layer.attention_type
            *unrotated, value = self.project(self.norm(x, layer.attn_norm), layer.attn.Wqkv)
            query, key = (self._rotate(part, rotations[kind]) for part in unrotated)
            mixed, x = self.ungroup(kind, self.attend(kind, query, key, value), x, layer is encoder.layers[-1])
            x = self("Add", self.linear(mixed, layer.attn.Wo), x)
            normed, half = self.norm(x, layer.mlp_norm), layer.mlp.Wo.in_features
            halves = [self.linear(normed, layer.mlp.Wi, outputs) for outputs in (slice(half), slice(half, None))]
            hidden = self("Mul", self.activate(halves[0]), halves[1])
            x = self("Add", self.linear(hidden, layer.mlp.Wo), x)
        return self.norm(x, encoder.final_norm)

    def _rotate(self, x: str, rotation: Sequence[str]) -> str:
        one_row = self("Reshape", x, np.array([1, -1, self.width]))
        rotated = self("RotaryEmbedding", one_row, *rotation, num_heads=self.heads)
        return self("Reshape", rotated, np.array([-1, self.width]))


@torch.no_grad()
def encoder_parts(encoder: PreTrainedModel, rounding: Rounding, injection_layer: int | None = None) -> Parts:
    """The graph goes from the tokens' `embeddings` before their norm, N x E, to the last states of those `wanted`.

    With an `injection_layer`, the input `added` is added to the states before that layer.
    """
    if why := obstacle(encoder, rounding.is_int8):
        raise UserError(why)
    design, writer = encoder.config_class.model_type, _Writer(encoder, rounding)
    x = writer.given("embeddings", TensorProto.FLOAT, None, writer.width)
    x = writer.modernbert(x, injection_layer) if design == MODERNBERT else writer.bert(x, design)
    output = helper.make_tensor_value_info(x, TensorProto.FLOAT, [None, writer.width])
    graph = helper.make_graph(writer.nodes, design, list(writer.inputs.values()), [output], writer.constants)
    opsets = [helper.make_opsetid("", OPSET), *[helper.make_opsetid(ORT_DOMAIN, 1)] * rounding.one_scale]
    stored = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()
    layout, tables = _layout_and_tables(encoder, design)
    return Parts(stored, layout._replace(has_injection=injection_layer is not None), tables, rounding.one_scale)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def _layout_and_tables(encoder: PreTrainedModel, design: str) -> tuple[Layout, dict[str, np.ndarray]]:
    tables = {"words": as_array(encoder.get_input_embeddings().weight)}
    if design == MODERNBERT:
        window = encoder.config.local_attention // 2
        return Layout({kind: window if kind == SLIDING else None for kind in encoder.config.layer_types}), tables
    positions = encoder.embeddings.position_embeddings
    tables["positions"] = as_array(positions.weight)
    if hasattr(encoder.embeddings, "token_type_embeddings"):  # every token is of the first type
        tables["positions"] = tables["positions"] + as_array(encoder.embeddings.token_type_embeddings.weight)[0]
    if design == "mpnet":  # a negative distance indexes the table from its end
        longest_text = torch.empty(1, len(positions.weight), 0, device=encoder.device)
        bias = as_array(encoder.encoder.compute_position_bias(longest_text))[0]
        tables["distances"] = np.concatenate([bias[:, 0], bias[:, -1, :-1]], axis=1)
    return Layout({FULL: None}, positions.padding_idx), tables


def converted(
    encoder: PreTrainedModel, backend: str, precision: str, injection_layer: int | None = None
) -> PackedEncoder:
    """It computes with the weights that `encoder` has now."""
    parts = encoder_parts(encoder, Rounding(precision == "int8"), injection_layer)
    return PackedEncoder(parts, backend, precision, torch.get_num_threads())
