"""Turns a release folder of the `mimir-decisions` package into one of ours."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from triptych.decisions.kind import MIMIR
from triptych.errors import UserError, checking
from triptych.files.text import PathLike, read_json
from triptych.files.writing import check_output, replacing_folder
from triptych.hub import checkpoints
from triptych.hub.cards import as_text, read_provenance
from triptych.mimir.configuration_mimir import LAYOUT_FIELDS, MimirConfig
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.processing_mimir import MimirProcessor

COMMAND = "mimir import"
UNSTORED_SIZES = {"iterations": 4, "trained_layers": 14, "serving_step": 1}  # no file of a release states these

logger = logging.getLogger(__name__)


def _head_sizes(tensors: dict[str, torch.Tensor]) -> dict[str, int]:
    def shape(name: str) -> torch.Size:
        return tensors[f"head.{name}"].shape

    return {
        "width": shape("projection.weight")[0],
        "head_size": shape("reasoner.cell.gap.query_norm.weight")[0],
        "feedforward_hidden": shape("candidate_processor.feedforward.down.weight")[1],
        "latents": shape("state_memory.latents")[0],
        "slots": shape("reasoner.slots")[0],
        "value_bins": shape("typed_values.number_edges")[0] - 1,
        "histogram_bins": shape("readout.histogram.3.bias")[0],
    }


def _inside(release: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts or not (release / name).is_file():
        raise UserError(f"{release / 'config.json'} names {name}, which is not a file in that folder")
    return release / name


def _weights(release: Path, variants: dict[str, dict[str, str]], variant: str | None) -> Path:
    if variant is not None and variant not in variants:
        raise UserError(f"{release} has no variant {variant!r}; it has {', '.join(variants)}")
    names = {spec["weights"] for name, spec in variants.items() if variant in (None, name)}
    if len(names) != 1:
        raise UserError(f"{release} has several sets of weights; choose one with --variant: {', '.join(variants)}")
    return _inside(release, names.pop())


def _tokenizer(path: Path, special: dict[str, int]) -> PreTrainedTokenizerFast:
    with checking(f"{path} is not a tokenizer file", Exception):  # tokenizers raises nothing narrower
        backend = Tokenizer.from_file(str(path))
    if backend.encode("\n", add_special_tokens=False).ids != [special["newline"]]:
        raise UserError(f"{path} does not give a line feed the id {special['newline']} that the layout states")
    tokens = {
        f"{role}_token": backend.id_to_token(special[role]) for role in ("cls", "sep", "pad", "mask") if role in special
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)


def import_release(release: PathLike, out: PathLike, *, variant: str | None = None, overwrite: bool = False) -> Path:
    """Keeps the release's weights, layout, limits, tokenizer and licence. Its calibration is left behind."""
    release = Path(release)
    check_output(out, overwrite)
    stated = read_json(release / "config.json")
    with checking(f"{release} is not a mimir-decisions release, since it lacks an entry", KeyError):
        weights = _weights(release, stated["variants"], variant)
        tokenizer = _tokenizer(_inside(release, stated["tokenizer"]), stated["layout"]["special_tokens"])
        tensors = checkpoints.as_state_dict(checkpoints.read_tensors(weights), weights)
        fields = _head_sizes(tensors) | {name: stated["layout"][name] for name in LAYOUT_FIELDS}
        fields |= {f"max_{name}": stated["limits"][name] for name in ("options", "levels", "context_tokens")}
    dropped = ("model_type", "architectures", "dtype", "torch_dtype")
    encoder = {name: value for name, value in read_json(release / "encoder_config.json").items() if name not in dropped}
    fields |= UNSTORED_SIZES
    fields["trained_layers"] = min(fields["trained_layers"], encoder.get("num_hidden_layers", fields["trained_layers"]))
    with checking(release):
        config = MimirConfig(**encoder | fields)
        MimirProcessor(tokenizer, config)  # refuses a tokenizer that the layout cannot use
    model = MimirModel(config)
    checkpoints.load_strictly(model, tensors, weights)

    description = f"Imported from the mimir-decisions release {as_text(release.resolve().name)}, with no calibration."
    provenance = replace(read_provenance(release, release), description=description)
    if provenance.licence["license"] == "unknown" and provenance.licence_files:
        provenance = replace(provenance, licence={"license": "other"})
    with replacing_folder(out, COMMAND, overwrite) as draft:
        checkpoints.save(MIMIR, checkpoints.Checkpoint(model, tokenizer, provenance), draft, Path(out).resolve().name)
    logger.info("The release's licence still governs these weights. Calibrate them before you rely on them.")
    return Path(out)
