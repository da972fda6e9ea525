"""A new DPR model, on a pretrained encoder or a random one."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from triptych.dpr.configuration_dpr import DPRConfig
from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError
from triptych.files.text import read_json
from triptych.hub.cards import Provenance
from triptych.hub.checkpoints import Checkpoint
from triptych.hub.encoders import encoder_fields, load_encoder, offline_tokenizer, published_tokenizer

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RELEASE_TOKENIZER = "google-bert/bert-base-uncased"
TINY_ENCODER = {
    "model_type": "bert",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
TEMPERATURE_FOR_UNIT_VECTORS = 0.05
POOLING_FLAGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}
# The E5 family needs prefixes, but names them only in its cards' prose.
E5_NAME = re.compile(r"(^|/)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?/?$")

logger = logging.getLogger(__name__)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _pooler_type(pooling: dict[str, Any], name: str) -> str:
    flagged = [POOLING_FLAGS.get(key, key) for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    modes = pooling.get("pooling_mode", flagged)
    modes = [modes] if isinstance(modes, str) else modes
    if modes not in (["cls"], ["mean"]) or not pooling.get("include_prompt", True):
        raise UserError(
            f"{name} pools in a way that DPR cannot ({', '.join(modes)}); it has cls and mean over all tokens"
        )
    return modes[0]


def sentence_transformers_fields(folder: Path, name: str, tokenizer: Any) -> dict[str, Any]:
    """Pooling, normalisation, prefixes and the length limit, as far as the folder states them."""
    fields: dict[str, Any] = {}
    if not (folder / "modules.json").is_file():
        return fields
    for module in read_json(folder / "modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            fields["pooler_type"] = _pooler_type(read_json(folder / module["path"] / "config.json"), name)
        elif kind == "Normalize":
            fields |= {"normalize": True, "softmax_temperature": TEMPERATURE_FOR_UNIT_VECTORS}
        elif kind != "Transformer":
            raise UserError(f"{name} has a {kind} module, which DPR has no place for")
    text = _optional_json(folder / "sentence_bert_config.json")
    limit = text.get("max_seq_length") or min(tokenizer.model_max_length, 2**20)
    prompts = _optional_json(folder / "config_sentence_transformers.json").get("prompts") or {}
    if not any(prompts.values()) and E5_NAME.search(name):
        prompts = {"query": "query: ", "passage": "passage: "}
    return fields | {
        "max_question_length": limit,
        "max_passage_length": limit,
        "lower_case": text.get("do_lower_case", False),
        "question_prefix": prompts.get("query") or "",
        "passage_prefix": prompts.get("document") or prompts.get("passage") or prompts.get("corpus") or "",
    }


def release_tokenizer() -> Any:
    return published_tokenizer(RELEASE_TOKENIZER)


def build(preset: str, encoder: str | None = None, **overrides: Any) -> Checkpoint:
    """`release` has two towers, as published. The other presets have one."""
    fields: dict[str, Any] = {"use_biencoder": preset == "release"}
    if encoder is None and preset != "small":
        tokenizer = offline_tokenizer() if preset == "tiny" else release_tokenizer()
        if preset == "tiny":
            fields |= {
                "encoder": TINY_ENCODER | {"vocab_size": len(tokenizer)},
                "pooler_type": "mean",
                "normalize": True,
            }
            fields["softmax_temperature"] = TEMPERATURE_FOR_UNIT_VECTORS
        description = "**These weights are untrained**: they are random, until `triptych dpr train` has run."
        return Checkpoint(
            DPRModel(DPRConfig(**fields | overrides)).eval(), tokenizer, Provenance(description, untrained=True)
        )

    name = str(encoder or SMALL_ENCODER)
    (source, tokenizer, provenance), folder = load_encoder(name)
    stated = sentence_transformers_fields(folder, name, tokenizer)
    model = DPRModel(DPRConfig(**fields | {"encoder": encoder_fields(source.config)} | stated | overrides))
    tensors = {key: tensor for key, tensor in source.state_dict().items() if key in model.question_encoder.state_dict()}
    model.question_encoder.load_state_dict(tensors, strict=False)  # a pooler or projection that it lacks stays new
    if model.ctx_encoder is not None:
        model.ctx_encoder.load_state_dict(model.question_encoder.state_dict())
    config = model.config
    logger.info(
        "From %s: %s pooling, %s vectors, prefixes %r and %r.",
        name, config.pooler_type, "unit" if config.normalize else "raw", config.question_prefix, config.passage_prefix,
    )  # fmt: skip
    description = (
        "The weights of a pretrained sentence encoder, unchanged: untrained on your data, but ready to retrieve."
        if stated
        else "**These weights are untrained** for retrieval: they are a pretrained encoder's."
    )
    return Checkpoint(model.eval(), tokenizer, replace(provenance, description=description, untrained=not stated))
