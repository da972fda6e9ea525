"""Ties an index to the model that made it. Vectors of two different models cannot be compared.

Those of one model can, in whichever precision and with whichever backend they were computed.
"""

from collections.abc import Mapping
from typing import Any

from triptych.errors import UserError
from triptych.files.text import PathLike

# A digest of the `weights` and one of the `vocabulary`, and the config's fields that the vectors depend on.
Fingerprint = dict[str, Any]

VECTOR_FIELDS = (
    "pooler_type", "pooler_activation", "normalize", "question_prefix", "passage_prefix", "max_question_length",
    "max_passage_length", "title_format", "lower_case",
)  # fmt: skip
# These are part of it only where a model has another value than this one.
OPTIONAL_FIELDS = {"truncate_dim": None, "similarity": "dot", "token_vector_size": None, "token_vector_weight": 1.0}


def field_of(fingerprint: Fingerprint, name: str) -> Any:
    return fingerprint[name] if name in fingerprint else OPTIONAL_FIELDS[name]


def require_same_model(folder: PathLike, settings: Mapping[str, Any], given: Fingerprint) -> None:
    model, stored = settings["model"], settings["fingerprint"]
    if changed := [name for name in stored | given if stored.get(name) != given.get(name)]:
        raise UserError(
            f"{folder} was made by another model ({model}, as it was then; it differs in "
            f"{', '.join(changed)}). Use that model, or index again with --overwrite"
        )
