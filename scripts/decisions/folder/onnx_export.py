"""MIMIR as a graph to export: the 21 named inputs, and the seven outputs, or nine with the match path."""

import logging

from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from triptych.errors import UserError
from triptych.hub.onnx_graphs import Graph
from triptych.mimir.modeling_mimir import AXES, MimirModel
from triptych.mimir.pipeline_answers import READOUTS
from triptych.mimir.processing_mimir import MimirProcessor

STATE = {"kg": 2.5, "sent": "2026-03-04", "stops": 7}
CHOICE = {"type": "choice", "question": "Which team?", "options": ["billing", "delivery", "account"]}
RATING = {"type": "rate", "question": "How late was it?", "levels": ["not", "a bit", "quite", "very late", "lost"]}
ESTIMATE = {"type": "estimate", "question": "Cost?", "low": 0, "high": 50}
LONG_TEXT = "The parcel left the depot on time. " * 100  # past a chunk, and past the attention window
# Pairs of a context and a decision. The first batch is traced, and the others check the graph at other sizes.
TRACED: list[tuple[object, object]] = [(STATE, CHOICE), (LONG_TEXT, RATING)]
OTHERS: list[list[tuple[object, object]]] = [
    [("Hello", ESTIMATE)],  # one record and chunk, no option and no typed value
    [(LONG_TEXT * 2, CHOICE), ({"kg": 9}, {"type": "yes_no", "question": "Heavy?"}), ("", ESTIMATE)],
    [(STATE | {"due": "2026-04-01"}, RATING)],
]

logger = logging.getLogger(__name__)


class Network(nn.Module):
    def __init__(self, model: MimirModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.model(*inputs, return_dict=False)


def graphs(model: MimirModel, tokenizer: PreTrainedTokenizerBase) -> list[Graph]:
    if model.reader is not None:
        if model.reader.settings["blends"]:
            raise UserError("a task needs its reader, which has no ONNX form; train the model with --reader none")
        logger.warning("The graph computes what `forward` does. The reader, which only the pipelines use, is left out.")
        model.set_reader(None)
    processor = MimirProcessor(tokenizer, model.config)
    traced, *others = (processor.collate([processor.record(*pair) for pair in batch]) for batch in [TRACED, *OTHERS])
    outputs = [*READOUTS, "workspace", *(["match_vector", "scope_margin"] if model.match else [])]
    jumpy = ["evidence"] if model.match else []  # the match path's evidence is for the best option
    return [Graph("model", Network(model), dict(AXES), outputs, traced, others, jumpy)]
