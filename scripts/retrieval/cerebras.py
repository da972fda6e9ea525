"""Reads the DPR checkpoints of the Cerebras model zoo, whose towers are BERT under other names."""

import re
from collections.abc import Mapping
from typing import Any

import yaml
from torch import Tensor

from triptych.errors import UserError
from triptych.files.text import PathLike, read_lines

WITHOUT_BERT_FORM = {"position_embed_helper": "ALiBi or relative positions", "linear_layer_for_glu": "a gated layer"}
TOWER_NAMES = {
    "embedding_layer.word_embeddings": "embeddings.word_embeddings",
    "embedding_layer.position_embeddings.embed": "embeddings.position_embeddings",
    "embedding_layer.position_embeddings": "embeddings.position_embeddings",
    "embedding_layer.segment_embeddings": "embeddings.token_type_embeddings",
    "embed_ln_f": "embeddings.LayerNorm",
    "pooler.pooler.ffn.0.linear_layer": "pooler.dense",
}
LAYER_NAMES = {
    "self_attn.proj_q_dense_layer": "attention.self.query",
    "self_attn.proj_k_dense_layer": "attention.self.key",
    "self_attn.proj_v_dense_layer": "attention.self.value",
    "self_attn.proj_output_dense_layer": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "ffn.ffn.0.linear_layer": "intermediate.dense",
    "ffn.ffn.1.linear_layer": "output.dense",
    "norm2": "output.LayerNorm",
}
_NAME = re.compile(r"(?:model\.)?(question_encoder|ctx_encoder)\.(?:transformer_encoder\.layers\.(\d+)\.)?(.+)\.(\w+)")

Converted = tuple[dict[str, Any], dict[str, Tensor]]  # a checkpoint in our terms: fields for DPRConfig, and tensors


def bert_name(name: str) -> str:
    for part, variant in WITHOUT_BERT_FORM.items():
        if part in name:
            raise UserError(f"{name} belongs to {variant}, which BERT does not have, so it cannot be imported")
    match = _NAME.fullmatch(name)
    if not match or match[3] not in (LAYER_NAMES if match[2] else TOWER_NAMES):
        raise UserError(f"{name} is not a tensor of Cerebras's DPR")
    tower, layer, module, parameter = match.groups()
    renamed = f"encoder.layer.{layer}.{LAYER_NAMES[module]}" if layer else TOWER_NAMES[module]
    return f"{tower}.{renamed}.{parameter}"


def _find(tree: object, key: str, depth: int = 6) -> Any:
    """The key's value, however deep the run's YAML nests it."""
    if not isinstance(tree, dict) or not depth:
        return None
    if tree.get(key) is not None:
        return tree[key]
    return next((found for child in tree.values() if (found := _find(child, key, depth - 1)) is not None), None)


def _bert_config(tensors: Mapping[str, Tensor], tower: str, settings: object, path: PathLike) -> dict[str, Any]:
    def shape(module: str) -> tuple[int, ...]:
        if f"{tower}.{module}.weight" not in tensors:
            raise UserError(f"the checkpoint has nothing for {tower}.{module}.weight")
        return tuple(tensors[f"{tower}.{module}.weight"].shape)

    if _find(settings, "num_heads") is None:
        raise UserError(f"{path} does not state num_heads, which cannot be worked out from the tensors")
    return {
        "model_type": "bert",
        "vocab_size": shape("embeddings.word_embeddings")[0],
        "hidden_size": shape("embeddings.word_embeddings")[1],
        "max_position_embeddings": shape("embeddings.position_embeddings")[0],
        "type_vocab_size": shape("embeddings.token_type_embeddings")[0],
        "intermediate_size": shape("encoder.layer.0.intermediate.dense")[0],
        "num_hidden_layers": sum(name.startswith(tower) and name.endswith("query.weight") for name in tensors),
        "num_attention_heads": _find(settings, "num_heads"),
        "layer_norm_eps": float(_find(settings, "layer_norm_epsilon") or 1e-5),  # YAML reads 1e-5 as text
        "hidden_act": _find(settings, "encoder_nonlinearity") or "gelu",
    }


def convert(stored: Mapping[str, Tensor], params: PathLike) -> Converted:
    """`params` is the YAML file of the training run. It has the settings that the tensors' shapes do not show."""
    tensors = {bert_name(name): tensor for name, tensor in stored.items()}
    run = yaml.safe_load("".join(read_lines(params)))
    pooling = _find(run, "pooler_type") or "cls"
    if pooling == "mean":
        tensors = {name: tensor for name, tensor in tensors.items() if ".pooler." not in name}
    fields = {
        "encoder": _bert_config(tensors, "question_encoder", _find(run, "q_encoder") or run, params),
        "use_biencoder": any(name.startswith("ctx_encoder.") for name in tensors),
        "pooler_type": "ffn_pooler" if any(".pooler." in name for name in tensors) else pooling,
        "pooler_activation": _find(run, "pooler_nonlinearity") or "gelu",
        "mutual_information": bool(_find(run, "mutual_information")),
        "softmax_temperature": float(_find(run, "softmax_temperature") or 1),
    }
    if fields["use_biencoder"]:
        passages = _bert_config(tensors, "ctx_encoder", _find(run, "ctx_encoder") or run, params)
        fields["ctx_encoder"] = None if passages == fields["encoder"] else passages
    return fields, tensors
