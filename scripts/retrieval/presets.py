"""A new DPR model, on a pretrained encoder or a random one."""

import logging
from dataclasses import replace
from typing import cast

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from triptych.dpr.configuration_dpr import DPRConfig, DPRError
from triptych.dpr.modeling_dpr import DPRModel, Pooler
from triptych.errors import UserError, checking
from triptych.hub.cards import Provenance
from triptych.hub.encoders import encoder_fields, load_encoder, offline_tokenizer, published_tokenizer
from triptych.hub.kinds import Checkpoint
from triptych.retrieval.sentence_folders import SETTINGS_FILES, TEMPERATURE_FOR_UNIT_VECTORS, Fields, stated_fields

SMALL_ENCODER = "ibm-granite/granite-embedding-small-english-r2"
RELEASE_TOKENIZER = "google-bert/bert-base-uncased"
TINY_ENCODER = {
    "model_type": "bert",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}

logger = logging.getLogger(__name__)


def release_tokenizer() -> PreTrainedTokenizerBase:
    return published_tokenizer(RELEASE_TOKENIZER)


def _new_model(fields: Fields, overrides: Fields) -> DPRModel:
    """Fields of the encoder replace single ones of its own, unless they describe an encoder of another type."""
    own, changes = (cast(Fields, one.get("encoder") or {}) for one in (fields, overrides))
    own = {"model_type": "bert"} | own
    encoder = changes if changes.get("model_type", own["model_type"]) != own["model_type"] else own | changes
    with checking(refusal=DPRError):
        return DPRModel(DPRConfig(**fields | overrides | {"encoder": encoder})).eval()


def _random(preset: str, overrides: Fields) -> Checkpoint[DPRModel]:
    tokenizer = offline_tokenizer() if preset == "tiny" else release_tokenizer()
    tiny: Fields = {
        "encoder": TINY_ENCODER | {"vocab_size": len(tokenizer)},
        "pooler_type": "mean",
        "normalize": True,
        "softmax_temperature": TEMPERATURE_FOR_UNIT_VECTORS,
    }
    model = _new_model(tiny if preset == "tiny" else {}, overrides)
    description = "**These weights are untrained**: they are random, until `triptych dpr train` has run."
    return Checkpoint(model, tokenizer, Provenance(description, untrained=True))


@torch.no_grad()
def _take_weights(tower: PreTrainedModel, source: PreTrainedModel, name: str, is_sentence_encoder: bool) -> bool:
    """Returns whether the tower is just the pretrained encoder, with no layer added or left out."""
    wanted, offered = tower.state_dict(), source.state_dict()
    # A plain BERT's pooler was pretrained. A sentence encoder has left its own behind, if it has one.
    offered = {key: one for key, one in offered.items() if not (is_sentence_encoder and key.startswith("pooler."))}
    for key, tensor in wanted.items():
        if key in offered and offered[key].shape == tensor.shape:
            tensor.copy_(offered[key])
        elif key == "pooler.dense.weight":
            torch.nn.init.eye_(tensor)  # so that training starts from the encoder's own vector, and not from noise
        elif not key.startswith(("pooler.", "encode_proj.", "token_vectors.")):
            raise UserError(f"{name} has no {key} of that size; --preset tiny or release starts from random weights")
    return wanted.keys() == offered.keys()


def add_pooler(model: DPRModel) -> None:
    """Turns a model's pooling into `ffn_pooler`, which starts from the identity as in `_take_weights`."""
    model.config.pooler_type = "ffn_pooler"
    for tower in {model.tower("question"), model.tower("passage")}:
        tower.pooler = Pooler(tower.config.hidden_size, model.config.pooler_activation)
        torch.nn.init.eye_(tower.pooler.dense.weight)
        torch.nn.init.zeros_(tower.pooler.dense.bias)


def _pretrained(name: str, overrides: Fields) -> Checkpoint[DPRModel]:
    (source, tokenizer, provenance), folder = load_encoder(name, needed=SETTINGS_FILES)
    stated = stated_fields(folder, name, tokenizer, source.config.hidden_size)
    model = _new_model({"encoder": encoder_fields(source.config), **stated}, overrides)
    is_unchanged = _take_weights(model.question_encoder, source, name, bool(stated))
    is_ready = is_unchanged and model.config.pooler_type == stated.get("pooler_type", "cls") and bool(stated)
    if model.ctx_encoder is not None:
        model.ctx_encoder.load_state_dict(model.question_encoder.state_dict())
    config = model.config
    is_cosine = config.normalize and config.similarity == "dot" and not config.truncate_dim
    scoring = "cosine" if is_cosine else config.similarity
    logger.info(
        "From %s: %s pooling, vectors of %d numbers, %s similarity, prefixes %r and %r.",
        name, config.pooler_type, config.embedding_size, scoring, config.question_prefix, config.passage_prefix,
    )  # fmt: skip
    description = (
        "The weights of a pretrained sentence encoder, unchanged: untrained on your data, but ready to retrieve."
        if is_ready
        else "**These weights are untrained** for retrieval: they are a pretrained encoder's."
    )
    return Checkpoint(model, tokenizer, replace(provenance, description=description, untrained=not is_ready))


def build(preset: str, encoder: str | None = None, /, **overrides: object) -> Checkpoint[DPRModel]:
    """`release` has two towers, as published, and the other presets have one. `overrides` are fields of the config."""
    fields = {"use_biencoder": preset == "release", **overrides}
    if encoder is None and preset != "small":
        return _random(preset, fields)
    return _pretrained(str(encoder or SMALL_ENCODER), fields)
