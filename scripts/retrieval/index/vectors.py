"""Finds the passages whose vectors score best for a question's, and has the exact way of doing so.

FAISS is imported only for the other kinds of index. On macOS its wheel and torch's each bring an OpenMP runtime, and
the two can crash a process that loads both.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch

from triptych.dpr.modeling_dpr import score_matrix
from triptych.errors import UserError
from triptych.retrieval.index.filters import Allowed
from triptych.retrieval.index.store import IndexSettings, Store

SCORES_AT_ONCE = 2**25
VECTOR_FILES = "vectors-*.faiss"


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


def vector_file(folder: Path, generation: int) -> Path:
    return folder / f"vectors-{generation}.faiss"


def require_possible(kind: str, metric: str) -> None:
    """Refuses a kind of index that cannot be made or searched here."""
    if kind != "exact" and metric == "manhattan":
        raise UserError(f"this model ranks by Manhattan distance, which a {kind} index cannot; use --kind exact")
    if kind != "exact" and find_spec("faiss") is None:
        raise UserError(f"an index of kind {kind} needs the package faiss-cpu; install it, or index with --kind exact")


def open_vectors(store: Store, settings: IndexSettings, metric: str) -> Vectors:
    """Reads the live passages' vectors into memory."""
    if settings["kind"] == "exact" or not settings["fitted_rows"]:  # an empty index has no lists
        return ExactVectors(*store.live_vectors(), metric)
    require_possible(settings["kind"], metric)
    from triptych.retrieval.index.inverted_lists import InvertedLists

    return InvertedLists.read(vector_file(store.folder, settings["generation"]))
