"""Ties an index to the model that made it. Vectors of two different models cannot be compared."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

import torch

from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.checkpoints import Checkpoint
from triptych.retrieval.index.store import Fingerprint, IndexSettings, Store
from triptych.retrieval.kind import DPR
from triptych.runtimes.backends import TORCH, Made, place_for_backend

# An index stores the fingerprint, and a digest of it with every passage. So these names and their order are part of
# its format, and so is the way in which the weights are digested.
VECTOR_FIELDS = (
    "pooler_type", "pooler_activation", "normalize", "question_prefix", "passage_prefix", "max_question_length",
    "max_passage_length", "title_format", "lower_case",
)  # fmt: skip


def _weights_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fingerprint(checkpoint: Checkpoint[DPRModel]) -> Fingerprint:
    """Everything that the vectors depend on. It reads every weight, which takes about a second a gigabyte."""
    model, tokenizer, _ = checkpoint
    vocabulary = json.dumps(sorted(tokenizer.get_vocab().items()))
    # Each backend rounds in its own way. In float32 they agree, so there one may search or update another's index.
    rounds_by_itself = model.backend != TORCH and model.precision != "float32"
    return {
        "weights": _weights_digest(model.state_dict()),
        "vocabulary": hashlib.sha256(vocabulary.encode()).hexdigest(),
        "precision": model.precision,
        **{name: getattr(model.config, name) for name in VECTOR_FIELDS},
        **model.config.format_2_fields(),  # only those that are set, so that older models keep their fingerprints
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


def load_for_index(
    model: PathLike, folder: PathLike | None, precision: str | None, device: str | None, backend: str | None = None
) -> Checkpoint[DPRModel]:
    """Loads the model. If `folder` holds an index, its precision and its backend apply unless others are named."""
    checkpoint, made = checkpoints.load(DPR, model), Made()
    if folder is not None:
        # The caller is about to open or make the index, and reports what is wrong with it then.
        with suppress(UserError), closing(Store(Path(folder))) as store:
            settings = store.finished_settings()
            made = Made(str(settings["fingerprint"]["precision"]), settings.get("backend"))
    if (backend := place_for_backend(checkpoint.model, device, precision, backend, made)) != TORCH:
        from triptych.retrieval.runtime import TowerRuntime

        checkpoint.model.runtime = TowerRuntime(checkpoint.model, backend).eval()
    return checkpoint
