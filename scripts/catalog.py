"""The three model kinds, for the commands that serve all of them."""

from pathlib import Path
from typing import Any

from triptych.byte_lm.kind import BYTE_MAMBA
from triptych.decisions.kind import MIMIR
from triptych.errors import UserError
from triptych.hub.kinds import ModelKind
from triptych.hub.repository import stated_model_type
from triptych.retrieval.kind import DPR

KINDS: dict[str, ModelKind[Any]] = {kind.name: kind for kind in (MIMIR, DPR, BYTE_MAMBA)}


def folder_kind(folder: Path) -> ModelKind[Any]:
    """The kind of the model in a folder, by its config.json."""
    model_type = stated_model_type(folder)
    for kind in KINDS.values():
        if kind.model_type == model_type:
            return kind
    known = ", ".join(kind.model_type for kind in KINDS.values())
    raise UserError(f"{folder} holds a model of type {model_type!r}, which is none of ours ({known})")
