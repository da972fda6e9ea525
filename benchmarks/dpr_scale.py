"""The retriever at scale: training memory with gradient caching, and indexes of 100,000 lines from the books."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from common import RUNS, arguments, record
from dpr_hybrid import minilm

from triptych.options import FILE_DEFAULTS
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.index.inverted_lists import InvertedLists
from triptych.retrieval.index.kinds import open_vectors
from triptych.retrieval.index.models import load_encoder
from triptych.retrieval.index.store import reading
from triptych.retrieval.index.vectors import ExactVectors
from triptych.retrieval.index.writer import embed_and_publish, updating
from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import INDEX_KINDS, Indexing

PASSAGES = 100_000
QUERIES = 1000
SHELVES = 100  # a made-up field. An Index remembers fewer filters than this


def _peak_megabytes(*command: object) -> float:
    process = subprocess.Popen([sys.executable, "-m", "triptych", *map(str, command)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return usage.ru_maxrss / 1024


def memory(data: Path) -> dict[str, object]:
    """Peak resident memory over two steps, so that the optimiser's state is in it."""
    command = (
        "dpr",
        "train",
        data / "scifact",
        "--from",
        minilm(),
        "--holdout",
        0,
        "--out",
        RUNS / "memory",
        "--overwrite",
        "--max-steps",
        2,
        "--batch-size",
    )
    plain, cached = _peak_megabytes(*command, 16), _peak_megabytes(*command, 256, "--gradient-caching")
    return {"batch_16_mb": plain, "batch_256_cached_mb": cached, "ratio": cached / plain}


@dataclass
class Lines:
    """Lines of the books, in a random order: first the passages, and then the queries."""

    data: Path
    passages: int

    @cached_property
    def rows(self) -> list[dict[str, str]]:
        paths = sorted((self.data / "books").glob("*.txt"))
        books = {line.strip(): path.stem for path in paths for line in path.read_text("utf-8-sig").splitlines()}
        lines = sorted(line for line in books if len(line.split()) >= 3)
        order = np.random.default_rng(0).permutation(len(lines))[: self.passages + min(QUERIES, self.passages)]
        return [
            {"id": str(number), "text": lines[place], "book": books[lines[place]], "shelf": str(number % SHELVES)}
            for number, place in enumerate(order)
        ]

    @property
    def queries(self) -> list[dict[str, str]]:
        return self.rows[self.passages :]

    def corpus(self, size: int) -> Path:
        path = RUNS / f"data/lines-{size}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in self.rows[:size]))
        return path

    def index(self, kind: str) -> Path:
        """Only the first call embeds anything, and not even that one after the part `indexing`."""
        folder = _folder(self.passages)
        build_index(minilm(), self.corpus(self.passages), folder, indexing=Indexing(kind=kind))
        return folder


def _folder(size: int) -> Path:
    return RUNS / f"lines-{size}-index"


def _build(model: Path, corpus: Path, folder: Path) -> dict[str, float]:
    shutil.rmtree(folder, ignore_errors=True)
    encoder, settings = load_encoder(model), Indexing(kind="approximate")
    started = time.perf_counter()
    with updating(folder, encoder, str(model), settings) as store:
        store.stage(Corpus(corpus, FILE_DEFAULTS))
        embed_and_publish(store, encoder)
    seconds = time.perf_counter() - started
    # Unlike ru_maxrss, this peak does not include the parent process's.
    kilobytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return {"seconds": seconds, "peak_mb": kilobytes * 1024 / 1e6, "vector_file_mb": _vector_file_megabytes(folder)}


def _vector_file_megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.faiss")) / 1e6


def indexing(lines: Lines) -> dict[str, object]:
    """A tenth of the lines and then all of them, each in a new process. The times leave out loading the model."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        tenth, whole = (
            pool.submit(_build, minilm(), lines.corpus(size), _folder(size)).result()
            for size in (lines.passages // 10, lines.passages)
        )
    return {"tenth": tenth, "whole": whole, "times_as_long": whole["seconds"] / tenth["seconds"]}


def _search_one_by_one(vectors: ExactVectors | InvertedLists, queries: np.ndarray) -> tuple[list[set[int]], float]:
    started = time.perf_counter()
    found = [set(vectors.search(query[None], 10).rows[0].tolist()) for query in queries]
    return found, 1000 * (time.perf_counter() - started) / len(queries)


def index(lines: Lines) -> dict[str, object]:
    """The vector search alone, in each kind of index."""
    encoder = load_encoder(minilm())
    queries = encoder.embed([row["text"] for row in lines.queries], "question")
    figures: dict[str, object] = {}
    truth: list[set[int]] = []
    for kind in INDEX_KINDS:
        folder = lines.index(kind)
        with reading(folder) as store:
            started = time.perf_counter()
            vectors = open_vectors(store, "dot")
            opening = time.perf_counter() - started
        found, milliseconds = _search_one_by_one(vectors, queries)
        truth = truth or found
        figures[kind] = {
            "recall@10": np.mean([len(one & other) for one, other in zip(found, truth)]) / 10,
            "ms_a_query": milliseconds,
            "seconds_to_open": opening,
            "vector_file_mb": _vector_file_megabytes(folder),
            "probes_and_lists": [vectors.index.nprobe, vectors.index.nlist]
            if isinstance(vectors, InvertedLists)
            else None,
        }
    return figures | {"store_mb": store.path.stat().st_size / 1e6}


def hybrid(lines: Lines) -> dict[str, object]:
    """Whole calls of `Index.search`, the encoding included. The searches take turns, so all meet the same noise.

    The filter by book has few values, which an `Index` remembers. The filter by shelf is new to it every time.
    """
    figures: dict[str, object] = {}
    for kind in INDEX_KINDS:
        seconds: dict[str, float] = defaultdict(float)
        with Index(lines.index(kind)) as by_book, Index(_folder(lines.passages)) as by_shelf:
            for opened in (by_book, by_shelf):
                opened.search("this one reads the vectors", hybrid=True)
            for row in lines.queries:
                for name, search in (
                    ("plain", partial(by_book.search, hybrid=False)),
                    ("hybrid_by_book", partial(by_book.search, hybrid=True, where={"book": row["book"]})),
                    ("hybrid_by_shelf", partial(by_shelf.search, hybrid=True, where={"shelf": row["shelf"]})),
                ):
                    started = time.perf_counter()
                    search(row["text"])
                    seconds[name] += time.perf_counter() - started
        figures[kind] = {
            name: {"ms_a_query": 1000 * total / len(lines.queries), "times_plain": total / seconds["plain"]}
            for name, total in seconds.items()
        }
    return figures


if __name__ == "__main__":
    benchmarks = {f.__name__: f for f in (indexing, index, hybrid)}
    given = arguments(__doc__, ["memory", *benchmarks], passages=f"how many lines to index (default: {PASSAGES})")
    lines = Lines(given.data, int(given.passages or PASSAGES))
    for name in given.only:
        figures = memory(given.data) if name == "memory" else {"passages": lines.passages} | benchmarks[name](lines)
        record(f"dpr-{name}", figures)
