"""The three models, as the commands that serve all of them see each one."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Kind:
    name: str  # on the command line
    model_type: str
    folder: str
    class_name: str
    package: str  # holds `building.py`, `commands.py` and `demo.py`

    @property
    def source(self) -> Path:
        return Path(str(import_module(f"triptych.{self.folder}").__file__)).resolve().parent

    @property
    def model_class(self) -> Any:
        return getattr(import_module(f"triptych.{self.folder}.modeling_{self.folder}"), self.class_name)

    def module(self, name: str) -> Any:
        return import_module(f"triptych.{self.package}.{name}")


MIMIR = Kind("mimir", "mimir", "mimir", "MimirModel", "decisions")
DPR = Kind("dpr", "dpr_dual", "dpr", "DPRModel", "retrieval")
BYTE_MAMBA = Kind("byte-mamba", "byte_mamba", "byte_mamba", "ByteMambaForCausalLM", "byte_lm")
KINDS = {kind.name: kind for kind in (MIMIR, DPR, BYTE_MAMBA)}
PRESETS = ("tiny", "small", "release")


def kind_of(model_type: Any, where: object) -> Kind:
    for kind in KINDS.values():
        if kind.model_type == model_type:
            return kind
    known = ", ".join(kind.model_type for kind in KINDS.values())
    raise ValueError(f"{where} holds a model of type {model_type!r}, which is none of ours ({known})")
