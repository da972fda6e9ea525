"""`triptych init`: writes a complete, loadable repository for one of the three models."""

if __name__ == "__main__":
    from clone import run_command

    run_command("init")

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import set_seed

from triptych.catalog import KINDS, MIMIR
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import adding_files, check_output, replacing_folder
from triptych.hub import checkpoints
from triptych.hub.cards import Provenance, as_text
from triptych.hub.checkpoints import SHARD_SIZE
from triptych.hub.config_fields import chosen_fields, configured
from triptych.hub.encoders import chosen_encoder
from triptych.hub.kinds import Checkpoint, ModelKind, ModelT
from triptych.hub.repository import is_generated
from triptych.options import CONFIG_DEFAULTS, ConfigOptions

COMMAND = "init"

logger = logging.getLogger(__name__)


def _with_weights(checkpoint: Checkpoint[ModelT], weights: PathLike) -> Checkpoint[ModelT]:
    checkpoints.load_strictly(checkpoint.model, checkpoints.read_tensors(weights), weights)
    logger.warning(
        "The tensors of %s fit. Nothing can check the rest: the tokenizer and the text layout in config.json "
        "must be the ones that those weights were trained on.",
        weights,
    )
    description = f"Taken from {as_text(Path(weights).name)}. They need the text layout that they were trained on."
    provenance = replace(
        checkpoint.provenance, description=description, untrained=False, licence={"license": "unknown"}
    )
    return checkpoint._replace(provenance=provenance)


def _source_folder(kind: ModelKind[ModelT]) -> Path:
    """The model's folder in the working directory, or in the clone that we run from. Never the installed copy."""
    if Path(kind.folder, kind.modeling_file).is_file():
        return Path(kind.folder)
    if (kind.source.parent / "scripts" / Path(__file__).name).is_file():
        return kind.source
    raise UserError(f"name a folder to write, as in `triptych init {kind.name} OUT`; only a clone can go without one")


def _fill_source(kind: ModelKind[ModelT], encoder: str | None, weights: PathLike | None, overwrite: bool) -> Path:
    """Adds weights and a tokenizer for the folder's own config.json, and changes no tracked file."""
    folder = _source_folder(kind)
    present = sorted(path for path in folder.iterdir() if is_generated(path.name))
    if present and not overwrite:
        raise UserError(f"{present[0]} exists already; pass --overwrite to replace the weights and the tokenizer")
    if encoder is not None:
        raise UserError("--encoder brings its own sizes and licence, so it needs a folder of its own: name OUT")
    config = kind.model_class.config_class.from_pretrained(folder)
    model = kind.model_class._from_config(config, dtype=config.dtype)
    checkpoint = Checkpoint(model, kind.release_tokenizer(), Provenance())
    if weights is not None:
        checkpoints.require_finite(kind, _with_weights(checkpoint, weights))
    with adding_files(folder, outdated=present) as draft:
        model.save_pretrained(draft, max_shard_size=SHARD_SIZE)
        checkpoint.tokenizer.save_pretrained(draft)
        for path in draft.iterdir():
            if not is_generated(path.name):
                path.unlink()
    return folder


def initialise(
    model: str,
    out: PathLike | None = None,
    *,
    preset: str | None = None,
    encoder: str | None = None,
    multilingual: bool = False,
    reader: str | None = None,
    weights: PathLike | None = None,
    config: ConfigOptions = CONFIG_DEFAULTS,
    seed: int = 0,
    overwrite: bool = False,
) -> Path:
    """Returns the folder. Without `out`, that is the model's source folder in a clone.

    The default preset is `small`. With `weights` and no `encoder`, it is `release`.
    """
    if model not in KINDS:
        raise UserError(f"the model must be one of {', '.join(KINDS)}")
    if preset not in (None, *KINDS[model].presets):
        raise UserError(f"the preset for {model} must be one of {', '.join(KINDS[model].presets)}")
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed must be from 0 to {2**32 - 1}, not {seed}")
    if reader is not None and (model != MIMIR.name or out is None):
        raise UserError("--reader is for `init mimir OUT`")
    encoder = chosen_encoder(encoder, multilingual)
    set_seed(seed)
    if out is None:
        if preset not in (None, "release") or config != CONFIG_DEFAULTS:
            raise UserError("a source folder keeps its config.json; name OUT to use --preset, --config or --set")
        return _fill_source(KINDS[model], encoder, weights, overwrite)
    check_output(out, overwrite)
    preset = preset or ("release" if weights is not None and encoder is None else "small")
    kind, make = KINDS[model], partial(KINDS[model].build, preset, encoder)
    if kind is MIMIR:  # a file of weights has no reader, unless the user says so
        make = partial(make, reader=reader or (None if weights is None else "none"))
    checkpoint = configured(kind, config, make)
    if weights is not None:
        checkpoint.model.config.update(dict.fromkeys(kind.only_for_new_weights - chosen_fields(kind, config).keys()))
        checkpoint = _with_weights(checkpoint, weights)
    with replacing_folder(out, COMMAND, overwrite) as draft:
        checkpoints.save(kind, checkpoint, draft, Path(out).resolve().name)
    return Path(out)
