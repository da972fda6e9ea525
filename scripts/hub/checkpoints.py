"""Loads and saves model folders with the installed classes. No code from a checkpoint is ever run here."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.hub.cards import read_provenance, render_card
from triptych.hub.downloads import local_folder
from triptych.hub.kinds import Checkpoint, ModelKind, ModelT
from triptych.hub.licences import licence_texts, parts_of
from triptych.hub.repository import CARD, require_tokenizer, stated_model_type, weight_files

SHARD_SIZE = "2GB"

logger = logging.getLogger(__name__)


def load_tokenizer(folder: Path, config: PreTrainedConfig | None) -> PreTrainedTokenizerBase:
    require_tokenizer(folder, with_settings=False)
    with checking(f"{folder}: its tokenizer cannot be read", Exception):  # the tokenizers library raises a bare one
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def load(kind: ModelKind[ModelT], name: PathLike, *, to_train: bool = False, **overrides: object) -> Checkpoint[ModelT]:
    """On the CPU, and in float32 unless `dtype` says otherwise. Other `overrides` replace fields of the config.

    `devices.place_model` then readies it to answer. Unless it is `to_train`, untrained weights get a warning.
    """
    folder = local_folder(name)
    if (model_type := stated_model_type(folder)) != kind.model_type:
        raise UserError(f"{name} holds a model of type {model_type!r}, not a {kind.name} model")
    weight_files(folder)
    require_tokenizer(folder)
    # transformers' own error for a tensor of the wrong shape does not name it, so we ask for the list instead.
    settings = {"dtype": torch.float32, "ignore_mismatched_sizes": True} | overrides
    with checking(name, (ValueError, StrictDataclassError)):
        model, info = kind.model_class.from_pretrained(folder, output_loading_info=True, **settings)
    for tensor, stored, expected in sorted(info["mismatched_keys"]):
        raise UserError(f"{name}: {tensor} has shape {tuple(stored)}, but config.json makes it {tuple(expected)}")
    if to_train:  # the result may replace this folder, and Windows cannot rename one whose files are mapped
        detach_from_files(model)
    provenance = read_provenance(folder, name)
    if not to_train and (provenance.untrained or info["missing_keys"]):
        logger.warning("%s has untrained weights, so its results mean nothing yet.", name)
    return Checkpoint(model, load_tokenizer(folder, model.config), provenance)


def detach_from_files(model: PreTrainedModel) -> None:
    """transformers maps the weights from their files, so a copy over those would change the model, or crash it."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.clone())  # a buffer may be a view, whose base would keep the file mapped


def read_tensors(path: PathLike) -> Mapping[str, object]:
    """A safetensors file, or a torch file as far as it is a dictionary of tensors and plain data."""
    path = Path(path)
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    try:
        return load_file(path) if path.suffix == ".safetensors" else dict(torch.load(path, "cpu", weights_only=True))
    except SafetensorError as error:
        raise UserError(f"{path} is cut short or damaged ({error})") from None
    except Exception:  # torch raises a different error for each way in which a file is not its own
        raise UserError(
            f"{path} is damaged, is no state dict, or holds Python objects, and loading those could run code. "
            "Where you trust it, load it yourself and save only the tensors"
        ) from None


def as_state_dict(stored: object, source: object) -> dict[str, torch.Tensor]:
    """What was read from the file `source`, once it is known to hold nothing but named tensors."""
    if not isinstance(stored, Mapping) or not all(isinstance(tensor, torch.Tensor) for tensor in stored.values()):
        raise UserError(f"{source} is not a state dict, that is, a map from names to tensors")
    return dict(stored)


def load_strictly(model: PreTrainedModel, tensors: Mapping[str, object], source: object) -> None:
    """Every tensor must have its place in the model, and every place its tensor."""
    try:
        model.load_state_dict(as_state_dict(tensors, source), strict=True)
    except RuntimeError as error:
        faults = [line.strip()[:300] for line in str(error).splitlines()[1:4]]
        raise UserError(f"{source} does not fit the model: {' '.join(faults)}") from None


class NotFiniteError(UserError):
    """A model holds or gives NaN or infinity."""


@torch.no_grad()
def require_finite(kind: ModelKind[ModelT], checkpoint: Checkpoint[ModelT]) -> None:
    """Huge weights can be finite and still give NaN, so the model is run as well as looked at."""
    model = checkpoint.model
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise NotFiniteError(f"the model was not saved, because its tensor {name} is not finite")
    was_training = model.training
    outputs = kind.sample_outputs(checkpoint._replace(model=model.eval()))
    model.train(was_training)
    if not all(output.isfinite().all() for output in outputs):
        raise NotFiniteError("the model was not saved, because its outputs are not finite")


def save(kind: ModelKind[ModelT], checkpoint: Checkpoint[ModelT], folder: Path, name: str) -> None:
    """A complete repository: code, config, weights, tokenizer, card and licence. The card calls the model `name`."""
    model, tokenizer, provenance = checkpoint
    require_finite(kind, checkpoint)
    model.save_pretrained(folder, max_shard_size=SHARD_SIZE)
    tokenizer.save_pretrained(folder)
    parts = parts_of(vars(model.config))
    for file, text in (licence_texts(parts) | {CARD: render_card(kind.source, name, provenance, parts)}).items():
        (folder / file).write_text(text, encoding="utf-8", newline="\n")
    for path in provenance.licence_files:
        shutil.copyfile(path, folder / path.name)
