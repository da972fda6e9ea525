"""The approximate and the compressed index, both from FAISS.

The vectors are clustered, and each cluster is a list. A search reads, or probes, only the lists whose centres are
nearest to the query. The compressed kind also stores each number in one byte.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Self

import faiss
import numpy as np

from triptych.errors import UserError
from triptych.files.writing import replacing_file
from triptych.retrieval.index.vectors import Allowed, Nearest, require_finite

VECTORS_A_LIST = 40  # the fewest that FAISS wants in order to place a list's centre
VECTORS_FOR_RANGES = 256  # with fewer than these, a sample does not show the range of each dimension
TARGET_RECALL = 0.97
TUNING_QUERIES = 500
TUNING_NEIGHBOURS = 10
ROWS_AT_ONCE = 2048

ReadVectors = Callable[[np.ndarray], np.ndarray]  # from rows of the store to their vectors
ReadWindows = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # to the rows and vectors of their further windows


def _sample(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(rows, min(count, len(rows)), replace=False))


class InvertedLists:
    """FAISS's id for a vector is its row in the store. A long passage has several, so `passages` counts the rows."""

    def __init__(self, index: faiss.IndexIVF, passages: int = 0) -> None:
        self.index, self.passages = index, passages

    @classmethod
    def fitted(cls, kind: str, metric: str, rows: np.ndarray, read: ReadVectors) -> Self:
        """Empty lists, whose centres and ranges suit the vectors of `rows`."""
        lists = max(1, min(round(4 * math.sqrt(len(rows))), len(rows) // VECTORS_A_LIST))
        sample = read(_sample(rows, max(VECTORS_A_LIST * lists, VECTORS_FOR_RANGES), seed=0))
        size, storage = sample.shape[1], "SQ8" if kind == "compressed" else "Flat"
        faiss_metric = faiss.METRIC_L2 if metric == "euclidean" else faiss.METRIC_INNER_PRODUCT
        index = faiss.index_factory(size, f"IVF{lists},{storage}", faiss_metric)
        index.by_residual = False
        index.cp.min_points_per_centroid = 1  # only silences a warning about tiny corpora
        index.train(sample)
        if kind == "compressed" and len(sample) < VECTORS_FOR_RANGES:
            largest = np.abs(sample).max()  # every dimension gets the range from minus this to plus this
            index.sq.train(np.array([[-largest] * size, [largest] * size], np.float32))
        return cls(index)

    # Python opens the files, because FAISS's own code cannot open a path that is not ASCII on Windows.
    @classmethod
    def read(cls, path: Path, passages: int = 0) -> Self:
        try:
            with path.open("rb") as file:
                return cls(faiss.read_index(faiss.PyCallbackIOReader(file.read)), passages)
        except (FileNotFoundError, RuntimeError):
            raise UserError(f"{path} is missing or damaged; `triptych dpr index` makes it again") from None

    def write(self, path: Path) -> None:
        with replacing_file(path) as draft, draft.open("wb") as file:
            faiss.write_index(self.index, faiss.PyCallbackIOWriter(lambda data: file.write(data)))

    def add(self, rows: np.ndarray, read: ReadVectors, read_windows: ReadWindows | None = None) -> None:
        for start in range(0, len(rows), ROWS_AT_ONCE):
            some = rows[start : start + ROWS_AT_ONCE]
            self.index.add_with_ids(read(some), some)
            owners, further = read_windows(some) if read_windows else (some[:0], some[:0])
            if len(owners):
                self.index.add_with_ids(further, owners)
        self.passages += len(rows)

    def _probe(self, queries: np.ndarray, k: int, probes: int, allowed: Allowed) -> tuple[np.ndarray, np.ndarray]:
        selector = None if allowed is None else faiss.IDSelectorBitmap(np.packbits(allowed, bitorder="little"))
        return self.index.search(queries, k, params=faiss.SearchParametersIVF(nprobe=probes, sel=selector))

    def _distinct(self, query: np.ndarray, k: int, probes: int, allowed: Allowed) -> tuple[np.ndarray, np.ndarray]:
        """Looks ever deeper, until the windows that it finds belong to k passages."""
        depth = k
        while True:
            depth = min(4 * depth, self.index.ntotal)
            is_all = depth == self.index.ntotal
            (scores,), (rows,) = self._probe(query[None], depth, self.index.nlist if is_all else probes, allowed)
            firsts = np.sort(np.unique(rows[rows >= 0], return_index=True)[1])[:k]
            if len(firsts) == k or is_all:
                return scores[firsts], rows[firsts]

    def search(self, queries: np.ndarray, k: int, probes: int | None = None, allowed: Allowed = None) -> Nearest:
        count = self.passages if allowed is None else int(np.count_nonzero(allowed))
        if not (k := min(k, count)):
            return Nearest(np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64))
        # Under a filter, more lists are read, so that about as many vectors are scored as without one.
        probes = min(math.ceil((probes or self.index.nprobe) * self.passages / count), self.index.nlist)
        scores, rows = self._probe(queries, k, probes, allowed)
        # FAISS fills up with -1 where the probed lists hold fewer than k vectors. Such a query gets all the lists.
        if (short := rows[:, -1] < 0).any():
            scores[short], rows[short] = self._probe(queries[short], k, self.index.nlist, allowed)
        require_finite(np.where(rows < 0, np.nan, scores))  # FAISS passes over a score that is NaN
        for number in range(len(queries) if self.index.ntotal > self.passages else 0):
            if len(np.unique(rows[number])) < k:
                scores[number], rows[number] = self._distinct(queries[number], k, probes, allowed)
        if self.index.metric_type == faiss.METRIC_L2:
            scores = -np.sqrt(scores)  # it gives squared distances
        return Nearest(scores, rows)

    def tune_probes(self, rows: np.ndarray, read: ReadVectors) -> None:
        """Sets how many lists a search reads: the fewest with which sample passages find most of their neighbours."""
        if self.index.nlist == 1:
            return
        queries, k = read(_sample(rows, TUNING_QUERIES, seed=1)), 1 + TUNING_NEIGHBOURS  # a passage finds itself first
        last_true_score = self.search(queries, k, self.index.nlist).scores[:, -1:]
        low, high = 1, self.index.nlist
        while low < high:
            probes = min((low + high) // 2, 2 * low)  # it rises by doubling, because reading many lists is slow
            recall = (self.search(queries, k, probes).scores[:, 1:] >= last_true_score).mean()
            low, high = (low, probes) if recall >= TARGET_RECALL else (probes + 1, high)
        self.index.nprobe = low
