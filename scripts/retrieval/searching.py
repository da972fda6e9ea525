"""Searches an index with the model that made it."""

import logging
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub.checkpoints import Checkpoint
from triptych.options import FileOptions
from triptych.retrieval.data.corpus import Passage
from triptych.retrieval.data.pairs import Dataset
from triptych.retrieval.index import vectors as vector_index
from triptych.retrieval.index.fingerprint import fingerprint, load_for_index, require_same_model
from triptych.retrieval.index.store import STORE_FILE, Store
from triptych.retrieval.index.writer import read_vector_file, write_index
from triptych.retrieval.settings import INDEXING_DEFAULTS

QUESTIONS_AT_ONCE = 256

logger = logging.getLogger(__name__)


class Hit(NamedTuple):
    score: float
    passage: Passage


class Index:
    """Thread-safe, and follows a writer's changes. `model` is needed only where the index's own has moved."""

    def __init__(
        self, folder: PathLike, model: PathLike | Checkpoint | None = None, *, precision: str | None = None
    ) -> None:
        self._folder, self._lock = Path(folder), threading.Lock()
        if not (self._folder / STORE_FILE).is_file():
            raise UserError(f"{folder} is not an index: it has no {STORE_FILE}")
        self._store = Store(self._folder)
        settings = self._store.settings()
        if "generation" not in settings:
            raise UserError(f"{folder} is unfinished; repeat the `triptych dpr index` command to continue it")
        if model is None and Path(settings["model"]).is_absolute() and not Path(settings["model"]).is_dir():
            raise UserError(f"the model that made {folder} is no longer at {settings['model']}; name it with --model")
        if not isinstance(model, Checkpoint):
            model = load_for_index(model or settings["model"], folder, precision)
        self._checkpoint = model
        self._fingerprint = fingerprint(self._checkpoint)
        require_same_model(self._folder, settings, self._fingerprint)
        self._generation, self._vectors = None, None

    def _nearest(self, queries: np.ndarray, k: int, probes: int | None) -> list[list[Hit]]:
        with self._lock, self._store.connection:
            self._store.execute("BEGIN")  # holds a writer's commit off, so rows and vectors stay those of one moment
            settings = self._store.settings()
            if settings["generation"] != self._generation:
                require_same_model(self._folder, settings, self._fingerprint)
                self._generation, self._vectors = settings["generation"], read_vector_file(self._folder, settings)
            scores, rows = (part.tolist() for part in vector_index.search(self._vectors, queries, k, probes))
            return [[Hit(score, self._store.passage(row)) for score, row in zip(*found)] for found in zip(scores, rows)]

    def search_all(self, questions: Sequence[str], k: int = 10, probes: int | None = None) -> Iterator[list[Hit]]:
        """Each question's best `k` passages, best first. More `probes` make an approximate index slower and truer."""
        if k < 1 or (probes is not None and probes < 1):
            raise UserError("-k and --probes must be 1 or more")
        model, tokenizer, _ = self._checkpoint
        rows, cut = model.tokenize(questions, tokenizer, "question")
        if cut:
            logger.warning("%d of %d questions were cut to %d tokens.", cut, len(rows), model.length_limit("question"))
        for start in range(0, len(rows), QUESTIONS_AT_ONCE):
            queries = model.encode_tokens(rows[start : start + QUESTIONS_AT_ONCE], "question").numpy()
            yield from self._nearest(queries, k, probes)

    def search(self, question: str, k: int = 10, probes: int | None = None) -> list[Hit]:
        return next(self.search_all([question], k, probes))

    def passages(self) -> list[Passage]:
        with self._lock:
            return list(self._store.passages())

    def close(self) -> None:
        self._store.connection.close()


@contextmanager
def index_for(checkpoint: Checkpoint, dataset: Dataset, folder: PathLike | None, files: FileOptions) -> Iterator[Index]:
    """The index in `folder`, or an exact one of the data set's corpus that lasts for the block."""
    with tempfile.TemporaryDirectory(prefix="triptych-index-") as scratch:
        if folder is None:
            write_index(checkpoint, "", dataset.documents(files), scratch, INDEXING_DEFAULTS, dataset.corpus)
        with closing(Index(folder or scratch, checkpoint)) as index:
            yield index
