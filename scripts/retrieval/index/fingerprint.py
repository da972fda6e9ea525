"""Ties an index to the model that made it. Vectors of two different models cannot be compared."""

import hashlib
import json
from contextlib import suppress

from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.devices import place_model
from triptych.hub.kinds import Checkpoint
from triptych.mimir.fingerprint import weights_digest
from triptych.options import OPEN_PLACEMENT, TORCH, Placement
from triptych.retrieval.index.store import Fingerprint, IndexSettings, reading
from triptych.retrieval.kind import DPR

# An index stores the fingerprint, and a digest of it with every passage. So these names and their order are part of
# its format, and so is the way in which the weights are digested.
VECTOR_FIELDS = (
    "pooler_type", "pooler_activation", "normalize", "question_prefix", "passage_prefix", "max_question_length",
    "max_passage_length", "title_format", "lower_case",
)  # fmt: skip
# These are part of it only where a model has another value than this one.
OPTIONAL_FIELDS = {"truncate_dim": None, "similarity": "dot", "token_vector_size": None, "token_vector_weight": 1.0}


def fingerprint(checkpoint: Checkpoint[DPRModel]) -> Fingerprint:
    """Everything that the vectors depend on. It reads every weight, which takes about a second a gigabyte."""
    model, tokenizer, _ = checkpoint
    vocabulary = json.dumps(sorted(tokenizer.get_vocab().items()))
    # Each backend rounds in its own way. In float32 they agree, so there one may search or update another's index.
    rounds_by_itself = model.backend != TORCH and model.precision != "float32"
    return {
        "weights": weights_digest(model),
        "vocabulary": hashlib.sha256(vocabulary.encode()).hexdigest(),
        "precision": model.precision,
        **{name: getattr(model.config, name) for name in VECTOR_FIELDS},
        **{name: value for name, usual in OPTIONAL_FIELDS.items() if (value := getattr(model.config, name)) != usual},
        **({"backend": model.backend} if rounds_by_itself else {}),
    }


def require_same_model(folder: PathLike, settings: IndexSettings, given: Fingerprint) -> None:
    stored = settings["fingerprint"]
    changed = [name for name in stored | given if stored.get(name) != given.get(name)]
    if changed in (["precision"], ["precision", "backend"]):
        raise UserError(
            f"{folder} was made in {stored['precision']}, not {given['precision']}; "
            "leave --precision out, or index again with --overwrite"
        )
    if changed == ["backend"]:
        raise UserError(
            f"{folder} was made with {stored.get('backend', TORCH)}, which rounds {stored['precision']} "
            f"differently from {given.get('backend', TORCH)}; leave --backend out, or index again with --overwrite"
        )
    if changed:
        raise UserError(
            f"{folder} was made by another model ({settings['model']}, as it was then; it differs in "
            f"{', '.join(changed)}). Use that model, or index again with --overwrite"
        )


def load_for_index(model: PathLike, folder: PathLike | None, wanted: Placement) -> Checkpoint[DPRModel]:
    """Loads the model. If `folder` holds an index, its precision and its backend apply unless others are `wanted`."""
    checkpoint, made = checkpoints.load(DPR, model), OPEN_PLACEMENT
    if folder is not None:
        # The caller is about to open or make the index, and reports what is wrong with it then.
        with suppress(UserError), reading(folder) as store:
            made = Placement(None, str(store.settings["fingerprint"]["precision"]), store.settings["backend"])
    if (backend := place_model(checkpoint.model, wanted, made).backend or TORCH) != TORCH:
        from triptych.retrieval.runtime import TowerRuntime

        checkpoint.model.runtime = TowerRuntime(checkpoint.model, backend).eval()
    return checkpoint
