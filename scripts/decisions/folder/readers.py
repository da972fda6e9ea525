"""Puts a pretrained reader into a model."""

from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM

from triptych.errors import UserError
from triptych.hub.cards import as_text, data_name, read_provenance
from triptych.hub.checkpoints import load_tokenizer
from triptych.hub.downloads import local_folder
from triptych.hub.encoders import load_pretrained
from triptych.hub.repository import stated_model_type
from triptych.mimir.extra_reader import Reader
from triptych.mimir.modeling_mimir import MimirModel

NETWORK_FIELDS = (
    "vocab_size", "d_model", "d_kv", "d_ff", "num_layers", "num_decoder_layers", "num_heads", "feed_forward_proj",
    "relative_attention_num_buckets", "relative_attention_max_distance", "layer_norm_epsilon", "decoder_start_token_id",
)  # fmt: skip


def add_reader(model: MimirModel, name: str) -> None:
    """`name` is a T5 checkpoint that was tuned on instructions, such as any of FLAN-T5's."""
    if model.match is None:
        raise UserError("a reader needs a model with the match path, such as a new one of the preset `small`")
    folder = local_folder(name, torch_files=True)
    if (model_type := stated_model_type(folder)) not in ("t5", "mt5"):
        raise UserError(f"the reader must be a T5 or an mT5, but {name} is a {model_type}")
    source = load_pretrained(AutoModelForSeq2SeqLM, folder, name)
    tokenizer = load_tokenizer(folder, source.config)
    stored = torch.frombuffer(bytearray(tokenizer.backend_tokenizer.to_str(), "utf-8"), dtype=torch.uint8)
    # The first T5 scales its decoder's output, since its embeddings double as its output layer. Later ones do neither.
    is_scaled = getattr(source.config, "scale_decoder_outputs", False)
    licence = read_provenance(folder, name).licence
    settings = {
        "name": data_name(name) if Path(name).is_dir() else name,  # a local path is not for publishing
        "licence": licence.get("license_name", licence["license"]),
        "network": {field: getattr(source.config, field, 0) for field in NETWORK_FIELDS},
        "output_scale": source.config.d_model**-0.5 if is_scaled else 1.0,
        "unknown_id": tokenizer.unk_token_id,
        "tokenizer_bytes": len(stored),
        "blends": {},
    }
    with torch.device("meta"):
        reader = Reader(settings)
    tensors = {key: value for key, value in source.state_dict().items() if key.startswith(("encoder.", "decoder."))}
    tensors = {key: value for key, value in tensors.items() if ".embed_tokens." not in key}
    own = {"embeddings.weight": source.shared.weight, "output.weight": source.lm_head.weight.clone()}
    reader.load_state_dict(tensors | own | {"tokenizer_json": stored}, assign=True)
    model.set_reader(reader)
    if model.precision == "float32":
        model.set_precision("float32")  # which has quicker kernels on some CPUs


def credit(model: MimirModel) -> str:
    """The card's sentence about the reader, if there is one."""
    if model.reader is None:
        return ""
    name, licence = (as_text(model.reader.settings[key]) for key in ("name", "licence"))
    return f" Its reader is {name}, unchanged, whose licence is {licence}."
