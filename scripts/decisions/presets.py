"""A new MIMIR model at a preset's sizes, on a pretrained encoder or a random one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers.normalizers import Lowercase
from transformers import PreTrainedTokenizerBase

from triptych import mimir
from triptych.decisions.folder.readers import add_reader
from triptych.errors import UserError, checking
from triptych.files.text import read_json
from triptych.hub.cards import Provenance
from triptych.hub.checkpoints import Checkpoint
from triptych.hub.encoders import (
    MULTILINGUAL_ENCODER,
    encoder_fields,
    load_encoder,
    offline_tokenizer,
    published_tokenizer,
)
from triptych.mimir.configuration_mimir import LAYOUT_FIELDS, MimirConfig
from triptych.mimir.modeling_mimir import MimirModel

SMALL_ENCODER = "ibm-granite/granite-embedding-small-english-r2"
ASKING_ENCODER = MULTILINGUAL_ENCODER  # with no labels it is as good in English; with labels it can cost 0.02
READER = "google/flan-t5-base+MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
NO_READER = "none"
FEWEST_TRAINED_LAYERS = 12  # with only the top six, the small encoder compares two texts poorly
RELEASE_TOKENIZER = "answerdotai/ModernBERT-base"
RELEASE = read_json(Path(str(mimir.__file__)).with_name("config.json"))
HEADS: dict[str, dict[str, int]] = {
    "tiny": {
        "width": 32, "head_size": 16, "feedforward_hidden": 64, "latents": 4, "slots": 2, "iterations": 2,
        "value_bins": 16, "histogram_bins": 32, "crossing_tokens": 0,
    },
    "small": {
        "width": 192, "head_size": 64, "feedforward_hidden": 384, "latents": 8, "slots": 4, "iterations": 2,
        "crossing_tokens": 0, "max_options": 100_000,
    },
    "release": {name: RELEASE[name] for name in (*LAYOUT_FIELDS, "crossing_options")},  # the rest are the defaults
}  # fmt: skip
TINY_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
STAND_IN_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
MATCH_TABLES = ("tasks", "options", "columns")
UNTRAINED = "**These weights are untrained**: {}, so its answers mean nothing until `triptych mimir train` has run."
BY_NAMES = "This model has learned no task. It answers `choice` and `rank` by the context's similarity to each option."
BY_READING = "This model has learned no task. It reads the question, and answers every type but `estimate`."


def release_tokenizer() -> PreTrainedTokenizerBase:
    return published_tokenizer(RELEASE_TOKENIZER)


def _new_model(fields: Mapping[str, object], tokenizer: PreTrainedTokenizerBase, tables: Sequence[str]) -> MimirModel:
    """`tables` are those of its match path, if it has one."""
    line_feed = tokenizer.encode("\n", add_special_tokens=False) or [0]  # the processor refuses a lack of one
    match = dict.fromkeys(tables, 1) | {"line_feed": line_feed[0]} if tables else None
    with checking():
        config = MimirConfig(**{"centred_estimates": bool(match), **fields}, match=match)
    return MimirModel(config)


def build(
    preset: str, encoder: str | None = None, *, match_path: bool | None = None, **overrides: int | None
) -> Checkpoint[MimirModel]:
    """By default only `small` has the match path. `overrides` replace fields of the config."""
    match_path = preset == "small" if match_path is None else match_path
    if encoder is None and preset != "small":
        return _on_random_encoder(preset, match_path, overrides)
    (source, tokenizer, provenance), _ = load_encoder(encoder or SMALL_ENCODER)
    fields = encoder_fields(source.config)
    if (model_type := fields.pop("model_type")) != "modernbert":
        raise UserError(f"MIMIR's encoder must be a ModernBERT, but {encoder} is a {model_type}")
    layers = fields["num_hidden_layers"]
    fields["trained_layers"] = max(min(layers, FEWEST_TRAINED_LAYERS), layers // 2)
    model = _new_model(fields | HEADS[preset] | overrides, tokenizer, MATCH_TABLES * match_path)
    model.encoder.load_state_dict(source.state_dict())
    description = UNTRAINED.format("the encoder is pretrained, but the decision head is new")
    provenance = replace(provenance, description=BY_NAMES if match_path else description, untrained=not match_path)
    return Checkpoint(model.eval(), tokenizer, provenance)


def build_for_asking(preset: str, encoder: str | None, reader: str | None, **fields: Any) -> Checkpoint[MimirModel]:
    """What `init` makes. By default only `small` has a reader, and naming one gives any preset the match path."""
    if preset == "small":
        encoder, reader = encoder or ASKING_ENCODER, reader or READER
    if reader in (None, NO_READER):
        return build(preset, encoder, **fields)
    checkpoint = build(preset, encoder, match_path=True, **fields)
    add_reader(checkpoint.model, str(reader))
    if checkpoint.provenance.untrained:
        return checkpoint
    return checkpoint._replace(provenance=replace(checkpoint.provenance, description=BY_READING))


def _token_fields(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    cls, sep = tokenizer.cls_token_id, tokenizer.sep_token_id
    special = {"cls_token_id": cls, "bos_token_id": cls, "sep_token_id": sep, "eos_token_id": sep}
    return special | {"pad_token_id": tokenizer.pad_token_id, "vocab_size": len(tokenizer)}


def _on_random_encoder(preset: str, match_path: bool, overrides: Mapping[str, int | None]) -> Checkpoint[MimirModel]:
    tokenizer = offline_tokenizer() if preset == "tiny" else release_tokenizer()
    encoder = TINY_ENCODER | _token_fields(tokenizer) | {"trained_layers": 2} if preset == "tiny" else {}
    model = _new_model({**HEADS[preset], **encoder, **overrides}, tokenizer, MATCH_TABLES * match_path)
    provenance = Provenance(UNTRAINED.format("the encoder and the decision head are random"), untrained=True)
    return Checkpoint(model.eval(), tokenizer, provenance)


def build_for_table(columns: Iterable[str]) -> Checkpoint[MimirModel]:
    """For rows with no running text. Its match path has trees, and nothing reads its encoder."""
    tokenizer = offline_tokenizer()
    tokenizer.backend_tokenizer.normalizer = Lowercase()
    tokenizer.add_tokens([f"{name}: " for name in columns])  # the rest of a line takes a token for each byte
    fields = HEADS["tiny"] | STAND_IN_ENCODER | _token_fields(tokenizer) | {"trained_layers": 1, "histogram_bins": 64}
    model = _new_model(fields, tokenizer, (*MATCH_TABLES, "trees", "nodes"))
    return Checkpoint(model.eval(), tokenizer, Provenance(""))
