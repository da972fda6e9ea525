"""DPR as a model kind: what `init`, `export` and the loaders need to know about it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triptych import dpr
from triptych.hub.kinds import ModelKind

if TYPE_CHECKING:
    from torch import Tensor

    from triptych.dpr.modeling_dpr import DPRModel
    from triptych.hub.kinds import Checkpoint


class DPRKind(ModelKind["DPRModel"]):
    name = "dpr"
    model_type = "dpr_dual"
    class_name = "DPRModel"
    package = dpr
    onnx_module = "triptych.retrieval.onnx_export"

    def sample_outputs(self, checkpoint: Checkpoint[DPRModel]) -> list[Tensor]:
        from triptych.dpr.modeling_dpr import pad

        model, tokenizer, _ = checkpoint
        ids, mask = pad(model.tokenize("Who makes honey?", tokenizer, "question").rows, 0, model.device)
        output = model(ids, mask, ctx_input_ids=ids[None], ctx_attention_mask=mask[None], return_dict=True)
        return [output.question_embeddings, output.ctx_embeddings, output.q2c_scores]


DPR = DPRKind()
