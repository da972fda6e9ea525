"""The retriever at scale: training memory with gradient caching, and indexes of 100,000 lines from the books."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
from common import RUNS, arguments, record

from triptych.catalog import DPR
from triptych.hub import checkpoints
from triptych.initialising import initialise
from triptych.options import FILE_DEFAULTS
from triptych.retrieval.data.corpus import read_corpus
from triptych.retrieval.index.inverted_lists import InvertedLists
from triptych.retrieval.index.store import Store
from triptych.retrieval.index.vectors import Vectors, open_vectors
from triptych.retrieval.index.writer import write_index
from triptych.retrieval.indexing import build_index
from triptych.retrieval.settings import INDEX_KINDS, Indexing

PASSAGES = 100_000
QUERIES = 1000


def _peak_megabytes(*command: object) -> float:
    process = subprocess.Popen([sys.executable, "-m", "triptych", *map(str, command)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return usage.ru_maxrss / 1024


def memory(data: Path) -> dict[str, object]:
    """Peak resident memory over two steps, so that the optimiser's state is in it."""
    command = ("dpr", "train", data / "scifact", "--out", RUNS / "memory", "--max-steps", 2, "--batch-size")
    plain, cached = _peak_megabytes(*command, 16), _peak_megabytes(*command, 256, "--gradient-caching")
    return {"batch_16_mb": plain, "batch_256_cached_mb": cached, "ratio": cached / plain}


def _book_lines(data: Path) -> list[str]:
    books = (path.read_text(encoding="utf-8-sig") for path in sorted((data / "books").glob("*.txt")))
    lines = sorted({line.strip() for book in books for line in book.splitlines() if len(line.split()) >= 3})
    return [lines[index] for index in np.random.default_rng(0).permutation(len(lines))[: PASSAGES + QUERIES]]


def _search_one_by_one(vectors: Vectors, queries: np.ndarray) -> tuple[list[set[int]], float]:
    started = time.perf_counter()
    found = [set(vectors.search(query[None], 10).rows[0].tolist()) for query in queries]
    return found, 1000 * (time.perf_counter() - started) / len(queries)


def index(data: Path) -> dict[str, object]:
    """The queries are other lines of the same books. Indexing times leave out loading the model."""
    model, lines, folder = initialise("dpr", RUNS / "minilm"), _book_lines(data), RUNS / "lines-index"
    checkpoint, corpus = checkpoints.load(DPR, model), RUNS / "data/lines.jsonl"
    queries = checkpoint.model.encode_questions(lines[PASSAGES:], checkpoint.tokenizer).numpy()
    figures: dict[str, object] = {}
    for size in (PASSAGES // 10, PASSAGES):
        shutil.rmtree(folder, ignore_errors=True)
        corpus.write_text("".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(lines[:size])))
        started = time.perf_counter()
        write_index(checkpoint, str(model), read_corpus(corpus, FILE_DEFAULTS), folder, Indexing(kind="approximate"))
        figures[f"seconds_for_{size}"] = time.perf_counter() - started
    truth: list[set[int]] = []
    for kind in INDEX_KINDS:
        build_index(model, None, folder, indexing=Indexing(kind=kind))
        with closing(Store(folder)) as store:
            started = time.perf_counter()
            vectors = open_vectors(store, store.settings(), "dot")
            opening = time.perf_counter() - started
        found, milliseconds = _search_one_by_one(vectors, queries)
        truth = truth or found
        figures[kind] = {
            "recall@10": np.mean([len(one & other) for one, other in zip(found, truth)]) / 10,
            "ms_a_query": milliseconds,
            "seconds_to_open": opening,
            "vector_file_mb": sum(path.stat().st_size for path in folder.glob("*.faiss")) / 1e6,
            "probes_and_lists": [vectors.index.nprobe, vectors.index.nlist]
            if isinstance(vectors, InvertedLists)
            else None,
        }
    return figures | {"store_mb": store.path.stat().st_size / 1e6}


if __name__ == "__main__":
    benchmarks: dict[str, Callable[[Path], dict[str, object]]] = {f.__name__: f for f in (memory, index)}
    given = arguments(__doc__, list(benchmarks))
    for name in given.only:
        record(f"dpr-{name}", benchmarks[name](given.data))
