"""MIMIR as a model kind: what `init`, `export` and the loaders need to know about it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from triptych import mimir
from triptych.hub.kinds import Checkpoint, ModelKind

if TYPE_CHECKING:
    from torch import Tensor

    from triptych.mimir.modeling_mimir import MimirModel


class MimirKind(ModelKind["MimirModel"]):
    name = "mimir"
    model_type = "mimir"
    class_name = "MimirModel"
    package = mimir
    onnx_module = "triptych.decisions.folder.onnx_export"
    only_for_new_weights = ("crossing_options",)
    learned_fields = ("tasks", "match", "reader")

    def build(
        self, preset: str, encoder: str | None, /, reader: str | None = None, **fields: Any
    ) -> Checkpoint[MimirModel]:
        from triptych.decisions.presets import build_for_asking

        return build_for_asking(preset, encoder, reader, **fields)

    def sample_outputs(self, checkpoint: Checkpoint[MimirModel]) -> list[Tensor]:
        model, tokenizer, _ = checkpoint
        from triptych.mimir.processing_mimir import MimirProcessor

        request = {"context": {"kg": 2.5, "note": "late"}, "decision": {"type": "yes_no", "question": "Heavy?"}}
        return list(model(**MimirProcessor(tokenizer, model.config)([request]).to(model.device)).values())


MIMIR = MimirKind()
