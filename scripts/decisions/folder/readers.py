"""Puts a pretrained reader into a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, PreTrainedModel

from triptych.errors import UserError
from triptych.hub.cards import part_credit
from triptych.hub.checkpoints import load_tokenizer
from triptych.hub.downloads import local_folder
from triptych.hub.encoders import load_pretrained
from triptych.hub.repository import stated_model_type
from triptych.mimir.extra_reader import Judge, Reader
from triptych.mimir.modeling_mimir import MimirModel

NETWORK_FIELDS = (
    "vocab_size", "d_model", "d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads", "feed_forward_proj",
    "relative_attention_num_buckets", "relative_attention_max_distance", "layer_norm_epsilon", "decoder_start_token_id",
)  # fmt: skip
JUDGE_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_labels",
    "hidden_act", "layer_norm_eps", "max_position_embeddings", "max_relative_positions", "norm_rel_ebd", "pos_att_type",
    "position_biased_input", "position_buckets", "relative_attention", "share_att_key", "pooler_hidden_size",
)  # fmt: skip


def _load_part(
    auto_class: Any, name: str, model_types: Sequence[str]
) -> tuple[PreTrainedModel, Tensor, dict[str, Any]]:
    """A pretrained model, its tokenizer as bytes, and the settings that a reader and a judge both have."""
    folder = local_folder(name, torch_files=True)
    if (model_type := stated_model_type(folder)) not in model_types:
        raise UserError(f"the reader must be a T5 or an mT5, and its judge a DeBERTa-v3, but {name} is a {model_type}")
    source = load_pretrained(auto_class, folder, name)
    tokenizer = load_tokenizer(folder, source.config)
    stored = torch.frombuffer(bytearray(tokenizer.backend_tokenizer.to_str(), "utf-8"), dtype=torch.uint8)
    settings = part_credit(folder, name) | {"unknown_id": tokenizer.unk_token_id, "tokenizer_bytes": len(stored)}
    return source, stored, settings


def _load_judge(name: str) -> Judge:
    source, stored, settings = _load_part(AutoModelForSequenceClassification, name, ["deberta-v2"])
    config, labels = source.config, {label.lower(): index for index, label in source.config.id2label.items()}
    if "entailment" not in labels or config.position_biased_input or not getattr(config, "share_att_key", False):
        raise UserError(f"the judge must be a DeBERTa-v3 with an output called entailment, which {name} is not")
    network = {field: getattr(config, field) for field in JUDGE_FIELDS}
    with torch.device("meta"):
        judge = Judge(settings | {"network": network, "entailment": labels["entailment"]})
    judge.network, judge.tokenizer_json = source, stored
    return judge


def add_reader(model: MimirModel, name: str) -> None:
    """`name` is a T5 checkpoint that was tuned on instructions. A judge's name may follow it, after a `+`."""
    if model.match is None:
        raise UserError("a reader needs a model with the match path, such as a new one of the preset `small`")
    name, _, judge_name = (name, "", "") if Path(name).is_dir() else name.partition("+")
    source, stored, settings = _load_part(AutoModelForSeq2SeqLM, name, ["t5", "mt5"])
    # The first T5 scales its decoder's output, since its embeddings double as its output layer. Later ones do neither.
    is_scaled = getattr(source.config, "scale_decoder_outputs", False)
    settings |= {
        "network": {field: getattr(source.config, field, 0) for field in NETWORK_FIELDS},
        "output_scale": source.config.d_model**-0.5 if is_scaled else 1.0,
        "blends": {},
        "judge": None,
    }
    with torch.device("meta"):
        reader = Reader(settings)
    tensors = {key: value for key, value in source.state_dict().items() if key.startswith(("encoder.", "decoder."))}
    tensors = {key: value for key, value in tensors.items() if ".embed_tokens." not in key}
    own = {"embeddings.weight": source.shared.weight, "output.weight": source.lm_head.weight.clone()}
    reader.load_state_dict(tensors | own | {"tokenizer_json": stored}, assign=True)
    if judge_name:
        reader.judge = _load_judge(judge_name)
        settings["judge"] = reader.judge.settings
    model.set_reader(reader)
    if model.precision == "float32":
        model.set_precision("float32")  # which has quicker kernels on some CPUs
