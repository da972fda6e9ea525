"""The byte model as a model kind: what `init`, `export` and the loaders need to know about it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych import byte_mamba
from triptych.hub.kinds import Checkpoint, ModelKind
from triptych.options import BYTE_PRESETS

if TYPE_CHECKING:
    from torch import Tensor

    from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM


class ByteMambaKind(ModelKind["ByteMambaForCausalLM"]):
    name = "byte-mamba"
    model_type = "byte_mamba"
    class_name = "ByteMambaForCausalLM"
    package = byte_mamba
    presets = BYTE_PRESETS

    def sample_outputs(self, checkpoint: Checkpoint[ByteMambaForCausalLM]) -> list[Tensor]:
        model, tokenizer, _ = checkpoint
        ids = tokenizer("The parcel left the depot on time.", return_tensors="pt").input_ids
        return [model(ids.to(model.device)).logits]


BYTE_MAMBA = ByteMambaKind()
