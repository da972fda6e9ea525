"""A retriever for a process that runs long, and embeds other people's texts."""

from collections.abc import Sequence

import numpy as np

from triptych.dpr.processing_dpr import Side
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.options import OPEN_PLACEMENT, TORCH, Placement
from triptych.retrieval.index.encoders import SIDES, Rows
from triptych.retrieval.index.models import placed_encoder
from triptych.retrieval.kind import DPR


class Embedder:
    """It needs its folder only while it loads.

    Callers store its vectors, and compare them with later ones from other machines. So it computes in float32, as
    `model.encode` does, unless the `placement` asks for something faster.
    """

    def __init__(self, model: PathLike, placement: Placement = OPEN_PLACEMENT) -> None:
        checkpoint = checkpoints.load(DPR, model)
        checkpoints.detach_from_files(checkpoint.model)
        if placement.precision is None and placement.backend is None:
            placement = Placement(placement.device, "float32", TORCH)
        self._encoder = placed_encoder(checkpoint, placement)
        self.size = self._encoder.facts.size
        for side in SIDES:  # this finds damaged weights, and converts the towers if the backend needs that
            self.embed([self.tokenize("A trial.", side)], side)

    def tokenize(self, text: str, side: Side, truncate: bool = False) -> Sequence[int]:
        (row,), cut = self._encoder.tokenize([text], side)
        if cut and not truncate:
            limit = self._encoder.facts.limits[side]
            raise UserError(f'a {side} may have {limit:,} tokens; split this one, or send "truncate": true')
        return row

    def embed(self, rows: Rows, side: Side) -> np.ndarray:
        return self._encoder.encode(rows, side)
