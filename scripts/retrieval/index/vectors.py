"""What a search by vectors returns, and the exact way of making one."""

from typing import NamedTuple

import numpy as np

from triptych.errors import UserError

SCORES_AT_ONCE = 2**25
DISTANCES_AT_ONCE = 2**14  # for each query. SciPy copies the vectors to float64

Allowed = np.ndarray | None  # by row: whether a search may return it


class Nearest(NamedTuple):
    """Both are queries x k, best first. If fewer than k passages can be returned, they are that much narrower."""

    scores: np.ndarray
    rows: np.ndarray  # the passages' rows in the store


def require_finite(scores: np.ndarray) -> None:
    if not np.isfinite(scores).all():
        raise UserError("a score is not finite; the model's vectors are too large, or the index is damaged")


def score_matrix(queries: np.ndarray, vectors: np.ndarray, metric: str) -> np.ndarray:
    """Queries x vectors. A higher score is always better, so a distance is negated."""
    if metric == "dot":
        with np.errstate(all="ignore"):
            return queries @ vectors.T
    from scipy.spatial.distance import cdist

    name, starts = "cityblock" if metric == "manhattan" else metric, range(0, len(vectors), DISTANCES_AT_ONCE)
    return -np.hstack([np.float32(cdist(queries, vectors[at : at + DISTANCES_AT_ONCE], name)) for at in starts])


class ExactVectors:
    """Scores every passage, with the model's `metric`. `windows` are the rows and vectors of further windows."""

    def __init__(
        self, rows: np.ndarray, vectors: np.ndarray, windows: tuple[np.ndarray, np.ndarray], metric: str
    ) -> None:
        self.rows, self.vectors, self.metric, self.windows = rows, vectors, metric, windows[1]
        long_rows, self.starts = np.unique(windows[0], return_index=True)
        self.long = np.searchsorted(rows, long_rows)

    def _scores(self, queries: np.ndarray) -> np.ndarray:
        scores = score_matrix(queries, self.vectors, self.metric)
        if len(self.long):
            further = np.maximum.reduceat(score_matrix(queries, self.windows, self.metric), self.starts, axis=1)
            scores[:, self.long] = np.maximum(scores[:, self.long], further)
        return scores

    def search(self, queries: np.ndarray, k: int, probes: int | None = None, allowed: Allowed = None) -> Nearest:
        places = slice(None) if allowed is None else np.flatnonzero(allowed[self.rows])
        rows = self.rows[places]
        k = min(k, len(rows))
        found = Nearest(np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64))
        if not k:
            return found
        step = max(1, SCORES_AT_ONCE // (len(self.rows) + len(self.windows)))
        for start in range(0, len(queries), step):
            block = self._scores(queries[start : start + step])
            require_finite(block)
            for number, scores in enumerate(block[:, places], start):
                # All that tie with the k-th best are sorted too, so that a tie always goes to the newer passage.
                contenders = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
                best = contenders[np.argsort(scores[contenders], kind="stable")[::-1][:k]]
                found.scores[number], found.rows[number] = scores[best], rows[best]
        return found
