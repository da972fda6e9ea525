"""Takes questions to hits: encodes them, ranks the passages, and reranks. `Index`, `eval` and `mine` all use it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from triptych.dpr.configuration_dpr import DPRError
from triptych.dpr.inputs import Texts, each_text, titled_text
from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.hub.kinds import Checkpoint
from triptych.retrieval.index.fingerprint import fingerprint, require_same_model
from triptych.retrieval.index.ranking import Hit, Ranker, Request, best_of_each_document
from triptych.retrieval.index.reranking import Reranker
from triptych.retrieval.index.sharing import ALONE, Team
from triptych.retrieval.index.store import Store, reading

QUESTIONS_AT_ONCE = 256

logger = logging.getLogger(__name__)


class SearchEngine:
    """Follows the index in `folder` through its updates. Several threads may share one."""

    def __init__(self, folder: PathLike, checkpoint: Checkpoint[DPRModel]) -> None:
        self.folder, self.checkpoint, self.fingerprint = Path(folder).absolute(), checkpoint, fingerprint(checkpoint)
        self._lock, self._is_closed = threading.Lock(), False
        self._ranker: Ranker | None = None
        with self.reading() as store:
            require_same_model(folder, store.settings, self.fingerprint)

    @contextmanager
    def reading(self) -> Iterator[Store]:
        # The file is opened anew each time, because a connection that stayed open would go on reading a deleted one.
        # Threads take turns, because readers that always overlapped would keep a writer waiting for ever.
        with self._lock:
            if self._is_closed:
                raise UserError(f"this Index of {self.folder} is closed")
            with reading(self.folder) as store:
                yield store

    def _rank(self, questions: list[str], queries: np.ndarray, request: Request) -> list[list[Hit]]:
        with self.reading() as store:
            if self._ranker is None or store.settings["revision"] != self._ranker.revision:
                require_same_model(self.folder, store.settings, self.fingerprint)
                self._ranker = None  # frees the old vectors before the new ones are read
                self._ranker = Ranker(store, self.checkpoint.model.config.metric)
            return self._ranker.rank(store, questions, queries, request)

    def results(
        self, questions: Texts, request: Request, reranker: Reranker | None = None, team: Team = ALONE
    ) -> Iterator[list[Hit]]:
        """Each question's hits, best first. An empty question has none."""
        if request.k < 1 or (request.probes is not None and request.probes < 1):
            raise UserError("-k and --probes must be 1 or more")
        model, tokenizer, _ = self.checkpoint
        with checking(refusal=DPRError):
            items = list(each_text(questions, "question"))
            rows, cut = model.tokenize(items, tokenizer, "question")
        texts = [" ".join(titled_text(item, "question", 0)).strip() for item in items]
        (empty_question,) = model.tokenize("", tokenizer, "question").rows
        if cut:
            logger.warning("%d of %d questions were cut to %d tokens.", cut, len(rows), model.length_limit("question"))
        step = QUESTIONS_AT_ONCE * team.size
        first_stage = request._replace(k=max(request.k, reranker.depth)) if reranker else request
        for start in range(0, len(rows), step):
            some, asked = rows[start : start + step], texts[start : start + step]
            queries = team.encode(self.checkpoint, some, "question")
            for row, question, hits in zip(some, asked, self._rank(asked, queries, first_stage)):
                hits = [] if row == empty_question else hits
                hits = reranker.rerank(question, hits) if reranker else hits
                yield (best_of_each_document(hits) if request.by_document else hits)[: request.k]

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._ranker = True, None
