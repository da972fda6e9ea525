"""Turns DPR checkpoints of transformers, of Facebook and of Cerebras into our folders."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor
from transformers import BertConfig, DPRContextEncoder, DPRQuestionEncoder

from triptych.dpr.configuration_dpr import DPRConfig, DPRError
from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError, checking
from triptych.files.text import PathLike, read_json, read_lines
from triptych.files.writing import check_output, replacing_folder
from triptych.hub import checkpoints
from triptych.hub.cards import Provenance, as_text, part_credit, read_provenance
from triptych.hub.downloads import local_folder
from triptych.hub.encoders import encoder_fields, load_pretrained
from triptych.hub.kinds import Checkpoint
from triptych.hub.licences import combined
from triptych.retrieval.kind import DPR
from triptych.retrieval.presets import RELEASE_TOKENIZER

COMMAND = "dpr import"
# The towers of the Cerebras model zoo are BERT under other names.
WITHOUT_BERT_FORM = {"position_embed_helper": "ALiBi or relative positions", "linear_layer_for_glu": "a gated layer"}
CEREBRAS_TOWER = {
    "embedding_layer.word_embeddings": "embeddings.word_embeddings",
    "embedding_layer.position_embeddings.embed": "embeddings.position_embeddings",
    "embedding_layer.position_embeddings": "embeddings.position_embeddings",
    "embedding_layer.segment_embeddings": "embeddings.token_type_embeddings",
    "embed_ln_f": "embeddings.LayerNorm",
    "pooler.pooler.ffn.0.linear_layer": "pooler.dense",
}
CEREBRAS_LAYER = {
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


def _bert_config(folder: Path) -> dict[str, Any]:
    stated = read_json(folder / "config.json")
    kept = {name: value for name, value in stated.items() if name not in ("model_type", "projection_dim")}
    return encoder_fields(BertConfig(**kept))


def _as_published(fields: dict[str, Any], tensors: Mapping[str, Tensor]) -> Converted:
    """Adds what transformers' and Facebook's layouts share.

    Both put [SEP] between title and text. Both use the [CLS] state as it is, so a stored pooler is left out.
    """
    used = {name: t for name, t in tensors.items() if ".pooler." not in name and not name.endswith(".position_ids")}
    projection = used.get("question_encoder.encode_proj.weight")
    projection_dim = None if projection is None else len(projection)
    return fields | {"projection_dim": projection_dim, "title_format": "separator"}, used


def _from_transformers(questions: Path, passages: Path) -> Converted:
    tensors: dict[str, Tensor] = {}
    for tower, folder in ((DPRQuestionEncoder, questions), (DPRContextEncoder, passages)):
        with checking(f"no {tower.__name__} could be read; are the two folders swapped?", UserError):
            stored = load_pretrained(tower, folder, folder).state_dict()
        tensors |= {name.replace(".bert_model.", ".", 1): tensor for name, tensor in stored.items()}
    first, second = _bert_config(questions), _bert_config(passages)
    return _as_published({"encoder": first, "ctx_encoder": None if second == first else second}, tensors)


def _bert_name(name: str) -> str:
    for part, variant in WITHOUT_BERT_FORM.items():
        if part in name:
            raise UserError(f"{name} belongs to {variant}, which BERT does not have, so it cannot be imported")
    match = _NAME.fullmatch(name)
    if not match or match[3] not in (CEREBRAS_LAYER if match[2] else CEREBRAS_TOWER):
        raise UserError(f"{name} is not a tensor of Cerebras's DPR")
    tower, layer, module, parameter = match.groups()
    renamed = f"encoder.layer.{layer}.{CEREBRAS_LAYER[module]}" if layer else CEREBRAS_TOWER[module]
    return f"{tower}.{renamed}.{parameter}"


def _find(tree: object, key: str, depth: int = 6) -> Any:
    """The key's value, however deep the run's YAML nests it."""
    if not isinstance(tree, dict) or not depth:
        return None
    if tree.get(key) is not None:
        return tree[key]
    return next((found for child in tree.values() if (found := _find(child, key, depth - 1)) is not None), None)


def _cerebras_config(tensors: Mapping[str, Tensor], tower: str, settings: object, path: PathLike) -> dict[str, Any]:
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


def _from_cerebras(stored: Mapping[str, Tensor], params: PathLike) -> Converted:
    """`params` is the YAML file of the training run. It has the settings that the tensors' shapes do not show."""
    tensors = {_bert_name(name): tensor for name, tensor in stored.items()}
    run = yaml.safe_load("".join(read_lines(params)))
    pooling = _find(run, "pooler_type") or "cls"
    if pooling == "mean":
        tensors = {name: tensor for name, tensor in tensors.items() if ".pooler." not in name}
    fields = {
        "encoder": _cerebras_config(tensors, "question_encoder", _find(run, "q_encoder") or run, params),
        "use_biencoder": any(name.startswith("ctx_encoder.") for name in tensors),
        "pooler_type": "ffn_pooler" if any(".pooler." in name for name in tensors) else pooling,
        "pooler_activation": _find(run, "pooler_nonlinearity") or "gelu",
        "mutual_information": bool(_find(run, "mutual_information")),
        "softmax_temperature": float(_find(run, "softmax_temperature") or 1),
    }
    if fields["use_biencoder"]:
        passages = _cerebras_config(tensors, "ctx_encoder", _find(run, "ctx_encoder") or run, params)
        fields["ctx_encoder"] = None if passages == fields["encoder"] else passages
    return fields, tensors


def _from_file(path: PathLike, encoder: Path, params: PathLike | None) -> Converted:
    stored = checkpoints.read_tensors(path)
    if "model_dict" in stored:  # Facebook's towers are `question_model` and `ctx_model`
        tensors, settings = checkpoints.as_state_dict(stored["model_dict"], path), stored.get("encoder_params")
        length = settings.get("sequence_length") if isinstance(settings, Mapping) else None
        fields = {"encoder": _bert_config(encoder), "max_question_length": length, "max_passage_length": length}
        return _as_published(fields, {name.replace("_model.", "_encoder.", 1): own for name, own in tensors.items()})
    if "model" not in stored:
        raise UserError(f"{path} has neither Facebook's `model_dict` nor Cerebras's `model`")
    if params is None:
        raise UserError(f"{path} is a Cerebras checkpoint, which lacks its sizes; name the run's YAML with --params")
    return _from_cerebras(checkpoints.as_state_dict(stored["model"], path), params)


def import_checkpoint(
    source: PathLike,
    out: PathLike,
    *,
    context: PathLike | None = None,
    encoder: str | None = None,
    params: PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes a model folder at `out`, and returns its path.

    `source` is Facebook's or Cerebras's torch file, or the folder of transformers' question encoder. That folder needs
    the context encoder's as `context`, and a Cerebras file needs its run's YAML as `params`. A torch file has no
    tokenizer, so `encoder` names the BERT to take one from.
    """
    check_output(out, overwrite)
    if Path(source).suffix == ".mdl":
        raise UserError(f"{source} is Cerebras's HDF5; load it with their tools, and save it again with torch.save")
    if Path(source).is_file():
        vocabulary = local_folder(encoder or RELEASE_TOKENIZER, weights=False)
        fields, tensors = _from_file(source, vocabulary, params)
        provenance = Provenance(licence={"license": "unknown"})
    elif context is None:
        raise UserError(f"{source} is not a file; if it is transformers' question encoder, name the other as --context")
    else:
        questions, passages = (local_folder(name, torch_files=True) for name in (source, context))
        vocabulary = local_folder(encoder, weights=False) if encoder else questions
        fields, tensors = _from_transformers(questions, passages)
        first, second = read_provenance(questions, source), part_credit(passages, str(context))
        bases = (*first.base_models, *second["base_models"])
        provenance = replace(first, base_models=bases, licence=combined(first.licence, [second]))
    with checking(source, DPRError):
        model = DPRModel(DPRConfig(**fields))
    if model.config.use_biencoder and not any(name.startswith("ctx_encoder.") for name in tensors):
        raise UserError(f"{source} has no passage tower")
    checkpoints.load_strictly(model, tensors, source)
    tokenizer = checkpoints.load_tokenizer(vocabulary, model.config.encoder)
    if len(tokenizer) > model.config.encoder.vocab_size:
        raise UserError(f"the tokenizer has more tokens than {source} has vectors for; name its own with --encoder")
    provenance = replace(provenance, description=f"Imported from {as_text(Path(source).name)}, unchanged.")
    with replacing_folder(out, COMMAND, overwrite) as draft:
        checkpoints.save(DPR, Checkpoint(model, tokenizer, provenance), draft, Path(out).resolve().name)
    return Path(out)
