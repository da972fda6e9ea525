"""The three kinds of FAISS index, all by dot product and with the store's row numbers as ids."""

import math
from collections.abc import Callable
from typing import Any

import faiss
import numpy as np

VECTORS_A_LIST = 40  # the fewest that FAISS wants, to place a list's centre
VECTORS_FOR_RANGES = 256  # fewer don't show each dimension's range
TARGET_RECALL = 0.97
TUNING_QUERIES = 500
ROWS_AT_ONCE = 16_384

ReadVectors = Callable[[np.ndarray], np.ndarray]


def _sample(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(rows, min(count, len(rows)), replace=False))


def new_index(kind: str, size: int, rows: np.ndarray, read: ReadVectors) -> Any:
    """Empty, but fitted to the vectors of `rows`."""
    if kind == "exact" or not len(rows):
        return faiss.index_factory(size, "IDMap,Flat", faiss.METRIC_INNER_PRODUCT)
    lists = max(1, min(round(4 * math.sqrt(len(rows))), len(rows) // VECTORS_A_LIST))
    index = faiss.index_factory(
        size, f"IVF{lists},{'SQ8' if kind == 'compressed' else 'Flat'}", faiss.METRIC_INNER_PRODUCT
    )
    index.by_residual = False
    index.cp.min_points_per_centroid = 1  # only silences a warning about tiny corpora
    sample = read(_sample(rows, max(VECTORS_A_LIST * lists, VECTORS_FOR_RANGES), seed=0))
    index.train(sample)
    if kind == "compressed" and len(sample) < VECTORS_FOR_RANGES:
        index.sq.train(np.abs(sample).max() * np.array([[-1], [1]], np.float32).repeat(size, axis=1))
    return index


def add(index: Any, rows: np.ndarray, read: ReadVectors) -> None:
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some = rows[start : start + ROWS_AT_ONCE]
        index.add_with_ids(read(some), some)


def search(index: Any, queries: np.ndarray, k: int, probes: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Scores and rows, queries x min(k, size). A query whose lists hold fewer than that is given all lists."""
    k = min(k, index.ntotal)
    if not k:
        return np.empty((len(queries), 0)), np.empty((len(queries), 0), np.int64)
    if not hasattr(index, "nlist"):
        return index.search(queries, k)
    scores, rows = index.search(queries, k, params=faiss.SearchParametersIVF(nprobe=probes or index.nprobe))
    if (short := rows[:, -1] < 0).any():
        scores[short], rows[short] = index.search(
            queries[short], k, params=faiss.SearchParametersIVF(nprobe=index.nlist)
        )
    return scores, rows


def tune_probes(index: Any, rows: np.ndarray, read: ReadVectors) -> None:
    """Sets how many lists a search reads: the fewest that find most of sample passages' ten nearest others."""
    if not hasattr(index, "nlist"):
        return
    queries = read(_sample(rows, TUNING_QUERIES, seed=1))
    needed = search(index, queries, 11, index.nlist)[0][:, -1:]
    low, high = 1, index.nlist
    while low < high:
        probes = min((low + high) // 2, 2 * low)  # from below, since reading many lists is slow
        recall = (search(index, queries, 11, probes)[0][:, 1:] >= needed).mean()
        low, high = (low, probes) if recall >= TARGET_RECALL else (probes + 1, high)
    index.nprobe = low
