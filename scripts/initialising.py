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
from triptych.hub.config_fields import configured
from triptych.hub.encoders import chosen_encoder
from triptych.hub.kinds import Checkpoint, ModelKind, ModelT
from triptych.hub.repository import is_generated
from triptych.options import CONFIG_DEFAULTS, ConfigOptions, RunOptions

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
    taken = replace(checkpoint.provenance, description=description, untrained=False, licence={"license": "unknown"})
    return checkpoint._replace(provenance=taken)


def _fill_source(kind: ModelKind[ModelT], weights: PathLike | None, overwrite: bool) -> Path:
    """Adds weights and a tokenizer for the folder's own config.json, and changes no tracked file.

    The folder is in the working directory, or in the clone that we run from. It is never the installed copy.
    """
    folder = Path(kind.folder) if Path(kind.folder, kind.modeling_file).is_file() else kind.source
    if folder == kind.source and not (folder.parent / "scripts" / Path(__file__).name).is_file():
        raise UserError(f"name a folder to write, as in `triptych init {kind.name} OUT`; only a clone needs none")
    if not overwrite and any(is_generated(path.name) for path in folder.iterdir()):
        raise UserError(f"{folder} is filled already; pass --overwrite to replace the weights and the tokenizer")
    config = kind.model_class.config_class.from_pretrained(folder)
    model = kind.model_class._from_config(config, dtype=config.dtype)
    checkpoint = Checkpoint(model, kind.release_tokenizer(), Provenance())
    if weights is not None:
        checkpoints.require_finite(kind, _with_weights(checkpoint, weights))
    with adding_files(folder, is_generated) as draft:
        model.save_pretrained(draft, max_shard_size=SHARD_SIZE)
        checkpoint.tokenizer.save_pretrained(draft)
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
    kind, encoder = KINDS[model], chosen_encoder(encoder, multilingual)
    if preset not in (None, *kind.presets):
        raise UserError(f"the preset for {model} must be one of {', '.join(kind.presets)}")
    if reader is not None and kind is not MIMIR:
        raise UserError("--reader is for `init mimir OUT`")
    set_seed(RunOptions(seed=seed).seed)  # which checks its range
    if out is None:
        has_own_layout = weights and kind.only_for_new_weights
        if preset not in (None, "release") or config != CONFIG_DEFAULTS or encoder or reader or has_own_layout:
            raise UserError("these flags change config.json, which a source folder keeps as it is; name OUT")
        return _fill_source(kind, weights, overwrite)
    check_output(out, overwrite)
    make = partial(kind.build, preset or ("release" if weights is not None and encoder is None else "small"), encoder)
    if kind is MIMIR:  # a file of weights has no reader, unless the user says so
        make = partial(make, reader=reader or (None if weights is None else "none"))
    if weights is not None:
        make = partial(make, **dict.fromkeys(kind.only_for_new_weights))
    checkpoint = configured(kind, config, make)
    if weights is not None:
        checkpoint = _with_weights(checkpoint, weights)
    with replacing_folder(out, COMMAND, overwrite) as draft:
        checkpoints.save(kind, checkpoint, draft, Path(out).resolve().name)
    return Path(out)
