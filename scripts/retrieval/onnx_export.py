"""The towers as graphs to export: token ids and their mask in, pooled vectors out."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from triptych.dpr.configuration_dpr import Side
from triptych.dpr.modeling_dpr import DPRModel, pad
from triptych.hub.onnx_graphs import Graph

AXES: dict[str, Sequence[str]] = {"input_ids": ("texts", "tokens"), "attention_mask": ("texts", "tokens")}
# The graph is traced on the first batch, and compared with the model on the others, which have other shapes.
TRACED = ["Who makes honey?", "Bees make it from the nectar of flowers."]
OTHERS = [[""], ["Why?", "Bees dance to show the way. " * 60, "Wasps make none."]]


class Tower(nn.Module):
    def __init__(self, model: DPRModel, side: Side) -> None:
        super().__init__()
        self.model, self.side = model, side

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        return (self.model.embed(self.side, *inputs),)


def graphs(model: DPRModel, tokenizer: PreTrainedTokenizerBase) -> list[Graph]:
    names: dict[Side, str] = {"passage": "model"}
    if model.config.use_biencoder:
        names = {"question": "question_encoder", "passage": "ctx_encoder"}
    found = []
    for side, name in names.items():
        rows = (model.tokenize(texts, tokenizer, side).rows for texts in (TRACED, *OTHERS))
        traced, *others = (pad(batch, tokenizer.pad_token_id or 0, model.device) for batch in rows)
        found.append(Graph(name, Tower(model, side), AXES, ["embeddings"], traced, others))
    return found
