"""What a search by vectors returns, and the exact way of making one."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from triptych.dpr.modeling_dpr import score_matrix
from triptych.errors import UserError
from triptych.retrieval.index.filters import Allowed

SCORES_AT_ONCE = 2**25


class Nearest(NamedTuple):
    """Both are queries x k, best first. If fewer than k passages can be returned, they are that much narrower."""

    scores: np.ndarray
    rows: np.ndarray  # the passages' rows in the store


class Vectors(Protocol):
    def search(
        self, queries: np.ndarray, k: int, probes: int | None = None, allowed: Allowed | None = None
    ) -> Nearest: ...


def require_finite(scores: np.ndarray) -> None:
    if not np.isfinite(scores).all():
        raise UserError("a score is not finite; the model's vectors are too large, or the index is damaged")


class ExactVectors:
    """Scores every passage, with the model's `metric`."""

    def __init__(self, rows: np.ndarray, vectors: np.ndarray, metric: str) -> None:
        self.rows, self.vectors, self.metric = rows, torch.from_numpy(vectors), metric

    def search(self, queries: np.ndarray, k: int, probes: int | None = None, allowed: Allowed | None = None) -> Nearest:
        places = slice(None) if allowed is None else np.flatnonzero(allowed.mask[self.rows])
        rows = self.rows[places]
        k = min(k, len(rows))
        found = Nearest(np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64))
        if not k:
            return found
        step = max(1, SCORES_AT_ONCE // len(self.rows))
        for start in range(0, len(queries), step):
            block = score_matrix(torch.from_numpy(queries[start : start + step]), self.vectors, self.metric).numpy()
            require_finite(block)
            for number, scores in enumerate(block[:, places], start):
                # All that tie with the k-th best are sorted too, so that a tie always goes to the newer passage.
                contenders = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
                best = contenders[np.argsort(scores[contenders], kind="stable")[::-1][:k]]
                found.scores[number], found.rows[number] = scores[best], rows[best]
        return found
