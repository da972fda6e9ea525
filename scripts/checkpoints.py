"""Loads and saves model folders with the installed classes. No code from a checkpoint is ever run here."""

import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers import AutoTokenizer

from triptych.cards import CARD, Provenance, read_provenance, render_card
from triptych.catalog import Kind, kind_of
from triptych.text_files import PathLike, read_json

SHARD_SIZE = "2GB"

logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    model: Any
    tokenizer: Any
    provenance: Provenance


def local_folder(name: PathLike, *, weights: bool = True, torch_files: bool = False) -> Path:
    """A folder as it is, or a Hub repository's download."""
    path = Path(name)
    if path.is_dir():
        return path
    if isinstance(name, Path) or path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError(f"{name} is not a folder")
    patterns = ["*.json", "*.txt", "*.model", CARD, "LICEN*", "NOTICE*", *(["model*.safetensors"] if weights else [])]
    patterns += ["pytorch_model.bin"] if torch_files else []
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*"]))


def folder_kind(folder: Path) -> Kind:
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} has no config.json, so it is not a model folder")
    return kind_of(read_json(folder / "config.json").get("model_type"), folder)


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would load, each checked to be whole."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() and index.exists():
        raise ValueError(f"{folder} has both model.safetensors and shards, and only the first would load; remove one")
    if not single.exists() and not index.exists():
        raise ValueError(f"{folder} has no model.safetensors; `triptych init` writes one")
    files = (
        [single]
        if single.exists()
        else [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    )
    for path in files:
        try:
            safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{path} is missing, cut short or damaged ({error})") from None
    return files


def load_tokenizer(folder: Path, config: Any) -> Any:
    # Given a folder with no vocabulary, transformers makes up an empty tokenizer and says nothing.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt", "vocab.json")):
        raise ValueError(f"{folder} has no tokenizer.json")
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def load(kind: Kind, name: PathLike, *, to_train: bool = False, **overrides: Any) -> Checkpoint:
    """In float32 unless `dtype` says otherwise, and on the accelerator if there is one, unless it is `to_train`."""
    folder = local_folder(name)
    if (found := folder_kind(folder)) != kind:
        raise ValueError(f"{name} holds a {found.name} model, not a {kind.name} one")
    weight_files(folder)
    settings = {"dtype": torch.float32, "ignore_mismatched_sizes": True} | overrides  # so as to name them below
    try:
        model, info = kind.model_class.from_pretrained(folder, output_loading_info=True, **settings)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    for tensor, stored, expected in sorted(info["mismatched_keys"]):
        raise ValueError(f"{name}: {tensor} has shape {tuple(stored)}, but config.json makes it {tuple(expected)}")
    provenance = read_provenance(folder, name)
    if not to_train:
        if provenance.untrained or info["missing_keys"]:
            logger.warning("%s has untrained weights, so its results mean nothing yet.", name)
        model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    return Checkpoint(model, load_tokenizer(folder, model.config), provenance)


def use_precision(model: Any, asked: str | None, made_with: str | None = None) -> None:
    """`made_with` is the format of a calibration or an index, which only a format asked for by name overrides."""
    if chosen := (made_with or asked if asked in (None, "auto") else asked):
        model.set_precision(chosen)


def read_tensors(path: PathLike) -> Any:
    """A safetensors file, or a torch file as far as it holds only tensors and plain data."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    try:
        return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or damaged ({error})") from None
    except Exception:  # torch raises a different error for each way in which a file is not its own
        raise ValueError(
            f"{path} is damaged, or holds Python objects besides tensors, and loading those could run code. "
            "Where you trust it, load it yourself and save only the tensors"
        ) from None


def load_strictly(model: Any, tensors: Any, source: object) -> None:
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise ValueError(f"{source} is not a state dict, that is, a map from names to tensors")
    try:
        model.load_state_dict(tensors, strict=True)
    except RuntimeError as error:
        faults = [line.strip()[:300] for line in str(error).splitlines()[1:4]]
        raise ValueError(f"{source} does not fit the model: {' '.join(faults)}") from None


def save(checkpoint: Checkpoint, folder: Path, name: str, **save_arguments: Any) -> None:
    """A complete repository: code, config, weights, tokenizer, card and licence."""
    model, tokenizer, provenance = checkpoint
    kind = kind_of(model.config.model_type, folder)
    model.save_pretrained(folder, max_shard_size=SHARD_SIZE, **save_arguments)
    tokenizer.save_pretrained(folder)
    (folder / CARD).write_text(render_card(kind.source, name, provenance), encoding="utf-8")
    for path in provenance.licence_files:
        shutil.copyfile(path, folder / path.name)
