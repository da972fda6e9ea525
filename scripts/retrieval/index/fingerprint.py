"""Ties an index to the model that made it."""

import hashlib
import json
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.checkpoints import Checkpoint
from triptych.hub.devices import place_model
from triptych.mimir.fingerprint import weights_digest
from triptych.retrieval.index.store import STORE_FILE, Store
from triptych.retrieval.kind import DPR

# An index's fingerprint is made from exactly these, so the list is part of its format.
VECTOR_FIELDS = (
    "pooler_type", "pooler_activation", "normalize", "question_prefix", "passage_prefix", "max_question_length",
    "max_passage_length", "title_format", "lower_case",
)  # fmt: skip


def fingerprint(checkpoint: Checkpoint) -> dict[str, Any]:
    """All that the vectors depend on."""
    vocabulary = json.dumps(sorted(checkpoint.tokenizer.get_vocab().items()))
    return {
        "weights": weights_digest(checkpoint.model),
        "vocabulary": hashlib.sha256(vocabulary.encode()).hexdigest(),
        "precision": checkpoint.model.precision,
        **{name: getattr(checkpoint.model.config, name) for name in VECTOR_FIELDS},
    }


def require_same_model(folder: Path, settings: dict[str, Any], given: dict[str, Any]) -> None:
    changed = [name for name, value in settings["fingerprint"].items() if given[name] != value]
    if changed == ["precision"]:
        raise UserError(
            f"{folder} was made in {settings['fingerprint']['precision']}, not {given['precision']}; "
            "leave --precision out, or index again with --overwrite"
        )
    if changed:
        raise UserError(
            f"{folder} was made by another model ({settings['model']}, as it was then; it differs in "
            f"{', '.join(changed)}). Use that model, or index again with --overwrite"
        )


def load_for_index(model: PathLike, folder: PathLike | None, precision: str | None) -> Checkpoint:
    """The model, in the index's number format unless another is named."""
    checkpoint, made_with = checkpoints.load(DPR, model), None
    if folder is not None and (Path(folder) / STORE_FILE).is_file():
        with closing((store := Store(Path(folder))).connection), suppress(ValueError):  # whoever opens it reports that
            made_with = store.settings().get("fingerprint", {}).get("precision")
    place_model(checkpoint.model, None, precision, made_with)
    return checkpoint
