"""The towers as graphs to export: token ids and their mask in, pooled vectors out."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from triptych.dpr.text import pad
from triptych.hub.onnx_graphs import Graph

AXES: dict[str, Sequence[str]] = {"input_ids": ("texts", "tokens"), "attention_mask": ("texts", "tokens")}
TRACED = ["Who makes honey?", "Bees make it from the nectar of flowers."]
OTHERS = [[""], ["Why?", "Bees dance to show the way. " * 60, "Wasps make none."]]


class Tower(nn.Module):
    def __init__(self, model: Any, side: str) -> None:
        super().__init__()
        self.model, self.side = model, side

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        return (self.model.embed(self.side, *inputs),)


def graphs(model: Any, tokenizer: Any) -> list[Graph]:
    names = {"question": "question_encoder", "passage": "ctx_encoder"}
    found = []
    for side, name in (names if model.config.use_biencoder else {"passage": "model"}).items():
        rows = (model.tokenize(texts, tokenizer, side).rows for texts in (TRACED, *OTHERS))
        traced, *others = (pad(batch, tokenizer.pad_token_id or 0, model.device) for batch in rows)
        found.append(Graph(name, Tower(model, side), AXES, ["embeddings"], traced, others))
    return found
