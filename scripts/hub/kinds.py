"""What the commands that serve all three models need to know about each one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from triptych.options import PRESETS

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from triptych.hub.cards import Provenance

ModelT = TypeVar("ModelT", bound="PreTrainedModel")


class Checkpoint(NamedTuple, Generic[ModelT]):
    """A model folder's contents, in memory."""

    model: ModelT
    tokenizer: PreTrainedTokenizerBase
    provenance: Provenance


class ModelKind(ABC, Generic[ModelT]):
    """Each model's package has one subclass, in its `kind.py`.

    The parser lists the kinds, and `--help` has to answer at once. So the methods import torch, and the file does not.
    """

    name: str  # on the command line
    model_type: str  # in config.json
    class_name: str  # in the modelling file
    package: ModuleType  # the model folder, as it is installed
    presets: tuple[str, ...] = PRESETS
    only_for_new_weights: tuple[str, ...] = ()  # config fields that `init --weights` leaves unset
    onnx_module: str | None = None  # its `graphs(model, tokenizer)` gives the networks that `export` writes
    learned_fields: tuple[str, ...] = ()  # config fields that describe weights, so that `--set` cannot give them

    @property
    def source(self) -> Path:
        """The folder with the model's code, its release-size config, and the card that new cards are made from."""
        return Path(str(self.package.__file__)).resolve().parent

    @property
    def folder(self) -> str:
        """That folder's name in a clone."""
        return self.package.__name__.rpartition(".")[2]

    @property
    def modeling_file(self) -> str:
        return f"modeling_{self.folder}.py"

    @property
    def model_class(self) -> type[ModelT]:
        return getattr(import_module(f".modeling_{self.folder}", self.package.__name__), self.class_name)

    def build(self, preset: str, encoder: str | None, /, **fields: Any) -> Checkpoint[ModelT]:
        """A new model at a preset's sizes, from the `presets.py` beside `kind.py`. `fields` go into its config."""
        return import_module("..presets", self.__module__).build(preset, encoder, **fields)

    def release_tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer that goes with the source folder's config."""
        return import_module("..presets", self.__module__).release_tokenizer()

    @abstractmethod
    def sample_outputs(self, checkpoint: Checkpoint[ModelT]) -> list[Tensor]:
        """The model's outputs for a short fixed input. A model is saved only if they are all finite."""
