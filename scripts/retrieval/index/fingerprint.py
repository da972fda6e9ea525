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
from triptych.hub.devices import place_model
from triptych.retrieval.index.store import Fingerprint, IndexSettings, Store
from triptych.retrieval.kind import DPR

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
    return {
        "weights": _weights_digest(model.state_dict()),
        "vocabulary": hashlib.sha256(vocabulary.encode()).hexdigest(),
        "precision": model.precision,
        **{name: getattr(model.config, name) for name in VECTOR_FIELDS},
        **model.config.format_2_fields(),  # only those that are set, so that older models keep their fingerprints
    }


def require_same_model(folder: PathLike, settings: IndexSettings, given: Fingerprint) -> None:
    stored = settings["fingerprint"]
    changed = [name for name in stored | given if stored.get(name) != given.get(name)]
    if changed == ["precision"]:
        raise UserError(
            f"{folder} was made in {stored['precision']}, not {given['precision']}; "
            "leave --precision out, or index again with --overwrite"
        )
    if changed:
        raise UserError(
            f"{folder} was made by another model ({settings['model']}, as it was then; it differs in "
            f"{', '.join(changed)}). Use that model, or index again with --overwrite"
        )


def load_for_index(
    model: PathLike, folder: PathLike | None, precision: str | None, device: str | None
) -> Checkpoint[DPRModel]:
    """Loads the model. If `folder` holds an index, the model computes in its number format unless another is named."""
    checkpoint, made_with = checkpoints.load(DPR, model), None
    if folder is not None:
        # The caller is about to open or make the index, and reports what is wrong with it then.
        with suppress(UserError), closing(Store(Path(folder))) as store:
            made_with = str(store.finished_settings()["fingerprint"]["precision"])
    place_model(checkpoint.model, device, precision, made_with)
    return checkpoint
