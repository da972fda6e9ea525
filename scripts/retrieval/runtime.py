"""DPR's towers in ONNX Runtime or OpenVINO. What follows the pooling is small, and stays in torch."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.dpr.batching import batches_by_length
from triptych.dpr.configuration_dpr import Side
from triptych.dpr.modeling_dpr import BATCH_TOKENS, DPRModel
from triptych.dpr.tokenizing import pad
from triptych.dpr.towers import joined, pool, sum_of_tokens
from triptych.runtimes.backends import Runtime
from triptych.runtimes.encoder import Row, RuntimeEncoder
from triptych.runtimes.encoder_graphs import design_of


def _mean(states: np.ndarray) -> np.ndarray:
    return states.sum(0) / max(1, len(states))


class TowerRuntime(Runtime):
    """A tower is converted when it is first used, since a search needs only one of them."""

    def __init__(self, model: DPRModel, backend: str) -> None:
        super().__init__(backend, model.precision)
        for side in ("question", "passage"):
            design_of(model.tower(side))  # which refuses a design that it cannot run, before any work is done
        self._encoders: dict[bool, RuntimeEncoder] = {}
        self._lock = threading.Lock()

    def forward(self, model: DPRModel, rows: Sequence[Sequence[int]], side: Side) -> Tensor:
        tower, config = model.tower(side), model.config
        with self._lock:
            if (is_first := tower is model.question_encoder) not in self._encoders:
                self._encoders[is_first] = RuntimeEncoder(tower, self.backend, self.precision)
        wanted = slice(None) if config.pooler_type == "mean" else slice(1)
        pooled = torch.from_numpy(np.stack(self._encoders[is_first]([Row(ids, wanted) for ids in rows], _mean)))
        # To `pool`, each text now is one token, which is its own mean and its own first.
        vectors = pool(tower, config, pooled[:, None].to(model.dtype), torch.ones(len(rows), 1))
        if not config.token_vector_size:
            return vectors
        summed = torch.empty(len(rows), config.token_vector_size)
        for group in batches_by_length(list(map(len, rows)), BATCH_TOKENS):
            summed[group] = sum_of_tokens(tower.token_vectors, *pad([rows[index] for index in group], 0, model.device))
        return joined(vectors, summed, config)
