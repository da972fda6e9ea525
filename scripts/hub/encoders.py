"""The encoders and tokenizers that MIMIR and DPR start from."""

from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.hub.cards import read_provenance
from triptych.hub.checkpoints import load_tokenizer
from triptych.hub.downloads import local_folder
from triptych.hub.kinds import Checkpoint
from triptych.hub.repository import stated_model_type

MULTILINGUAL_ENCODER = "ibm-granite/granite-embedding-97m-multilingual-r2"


def chosen_encoder(encoder: str | None, multilingual: bool) -> str | None:
    if encoder is not None and multilingual:
        raise UserError("--multilingual chooses the encoder, so it does not go with --encoder")
    return MULTILINGUAL_ENCODER if multilingual else encoder


def load_pretrained(auto_class: Any, folder: Path, name: PathLike) -> PreTrainedModel:
    """A built-in transformers model in float32, with all of its weights."""
    try:
        with checking(name, (ValueError, SafetensorError)):
            # With `weights_only`, an older pytorch_model.bin can give tensors, but can run no code.
            model, info = auto_class.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, weights_only=True, output_loading_info=True
            )
    except UnpicklingError:
        raise UserError(f"{name}: pytorch_model.bin is damaged, or holds Python objects that could run code") from None
    if missing := sorted(key for key in info["missing_keys"] if not key.startswith("pooler.")):
        raise UserError(f"{name} lacks {len(missing)} of its tensors, such as {missing[0]}")
    return model


def load_encoder(name: PathLike, needed: Sequence[str] = ()) -> tuple[Checkpoint[PreTrainedModel], Path]:
    """A built-in transformers encoder with all of its weights, and the folder that it lies in.

    `needed` are the other files that the caller reads there, as `local_folder` describes.
    """
    folder = local_folder(name, torch_files=True, needed=needed)
    stated_model_type(folder)  # names a missing config.json
    model = load_pretrained(AutoModel, folder, name)
    tokenizer = load_tokenizer(folder, model.config)
    if tokenizer.pad_token_id is None and not (folder / "tokenizer_config.json").is_file():
        raise UserError(f"{name} has no tokenizer_config.json, which names its special tokens")
    return Checkpoint(model, tokenizer, read_provenance(folder, name)), folder


def encoder_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """An encoder's config without what describes only the checkpoint that it came from."""
    dropped = ("architectures", "auto_map", "dtype", "transformers_version", "_name_or_path", "gradient_checkpointing")
    return {name: value for name, value in config.to_dict().items() if name not in dropped}


def published_tokenizer(name: str) -> PreTrainedTokenizerBase:
    return load_tokenizer(local_folder(name, weights=False), None)


def byte_tokenizer(tokens: Sequence[str], single: str, pair: str, **settings: Any) -> PreTrainedTokenizerBase:
    """A BPE tokenizer without merges, so each byte is a token. `single` and `pair` say where the special ones go."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    added = [(token, tokens.index(token)) for token in single.split() if token != "$A"]
    backend.post_processor = processors.TemplateProcessing(single, pair, added)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def offline_tokenizer() -> PreTrainedTokenizerBase:
    """With BERT's special tokens: what the tiny presets use, since it needs no download."""
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokens = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    return byte_tokenizer(tokens, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", **special)
