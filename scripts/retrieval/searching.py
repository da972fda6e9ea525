"""Searches an index with the model that made it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from triptych.dpr.configuration_dpr import DPRError
from triptych.dpr.inputs import Texts
from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.hub.checkpoints import Checkpoint
from triptych.retrieval.data.corpus import Passage
from triptych.retrieval.index.fingerprint import fingerprint, load_for_index, require_same_model
from triptych.retrieval.index.store import Store
from triptych.retrieval.index.vectors import Vectors, open_vectors

QUESTIONS_AT_ONCE = 256

logger = logging.getLogger(__name__)


class Hit(NamedTuple):
    score: float
    passage: Passage


class Index:
    """An index that `build_index` wrote, opened for searching.

    Several threads may share one. Every search sees the folder as the last finished writer left it, even if it was
    deleted and rebuilt in the meantime. An index records where its model is, so `model` is needed only if that moved.
    """

    def __init__(
        self,
        folder: PathLike,
        model: PathLike | Checkpoint[DPRModel] | None = None,
        *,
        precision: str | None = None,
        device: str | None = None,
    ) -> None:
        with closing(Store(Path(folder))) as store:
            settings = store.finished_settings()
        if model is None and Path(settings["model"]).is_absolute() and not Path(settings["model"]).is_dir():
            raise UserError(f"the model that made {folder} is no longer at {settings['model']}; name it with --model")
        if not isinstance(model, Checkpoint):
            model = load_for_index(model or settings["model"], folder, precision, device)
        self._checkpoint, self._fingerprint = model, fingerprint(model)
        require_same_model(folder, settings, self._fingerprint)
        self._folder, self._lock, self._is_closed = Path(folder).absolute(), threading.Lock(), False
        self._vectors: Vectors | None = None
        self._revision = ""  # of the store, when those vectors were read

    @contextmanager
    def _reading(self) -> Iterator[Store]:
        # The file is opened anew each time, because a connection that stayed open would go on reading a deleted one.
        # Threads take turns, because readers that always overlapped would keep a writer waiting for ever.
        with self._lock:
            if self._is_closed:
                raise UserError(f"this Index of {self._folder} is closed")
            with closing(Store(self._folder)) as store:
                store.hold_still()
                yield store

    def _nearest(self, queries: np.ndarray, k: int, probes: int | None) -> list[list[Hit]]:
        with self._reading() as store:
            settings = store.finished_settings()
            revision = store.revision(settings)
            if self._vectors is None or revision != self._revision:
                require_same_model(self._folder, settings, self._fingerprint)
                self._vectors = None  # frees the old ones before the new ones are read
                self._vectors = open_vectors(store, settings, self._checkpoint.model.config.metric)
                self._revision = revision
            nearest = self._vectors.search(queries, k, probes)
            return [
                [Hit(score, store.passage(row)) for score, row in zip(scores, rows)]
                for scores, rows in zip(nearest.scores.tolist(), nearest.rows.tolist())
            ]

    def search_all(self, questions: Texts, k: int = 10, probes: int | None = None) -> Iterator[list[Hit]]:
        """Each question's best `k` passages, best first. An empty question has no hits.

        `probes` is the number of lists that an approximate or compressed index reads. More is slower, and misses less.
        """
        if k < 1 or (probes is not None and probes < 1):
            raise UserError("-k and --probes must be 1 or more")
        model, tokenizer, _ = self._checkpoint
        with checking(refusal=DPRError):
            rows, cut = model.tokenize(questions, tokenizer, "question")
        (empty_question,) = model.tokenize("", tokenizer, "question").rows
        if cut:
            logger.warning("%d of %d questions were cut to %d tokens.", cut, len(rows), model.length_limit("question"))
        for start in range(0, len(rows), QUESTIONS_AT_ONCE):
            some = rows[start : start + QUESTIONS_AT_ONCE]
            with checking(refusal=DPRError):
                queries = model.encode_tokens(some, "question").numpy()
            for row, hits in zip(some, self._nearest(queries, k, probes)):
                yield [] if row == empty_question else hits

    def search(self, question: str, k: int = 10, probes: int | None = None) -> list[Hit]:
        return next(self.search_all([question], k, probes))

    def passages(self) -> list[Passage]:
        """All of them, in the order in which they were added."""
        with self._reading() as store:
            return list(store.passages())

    def close(self) -> None:
        """Frees the vectors' memory."""
        with self._lock:
            self._is_closed, self._vectors = True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
