"""Takes questions to hits: encodes them, ranks the passages, and reranks. `Index`, `eval` and `mine` all use it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from triptych.dpr.processing_dpr import DPRError, Texts, each_text, titled_text
from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.retrieval.index.backlog import Backlog
from triptych.retrieval.index.encoders import ALONE, Encoder, Team
from triptych.retrieval.index.fingerprint import require_same_model
from triptych.retrieval.index.keywords import TERMS
from triptych.retrieval.index.ranking import Hit, Ranker, Request, best_of_each_document
from triptych.retrieval.index.staging import try_to_relist
from triptych.retrieval.index.store import Store, reading
from triptych.retrieval.index.windows import LONGEST_WINDOW

if TYPE_CHECKING:
    from triptych.retrieval.index.reranking import Reranker

QUESTIONS_AT_ONCE = 256

logger = logging.getLogger(__name__)


class SearchEngine:
    """Follows the index in `folder` through its updates. Several threads may share one."""

    def __init__(self, folder: PathLike, encoder: Encoder) -> None:
        self.folder, self.encoder = Path(folder).absolute(), encoder
        self._lock, self._is_closed = threading.Lock(), False
        self._ranker: Ranker | None = None
        self._relisted: str | None = None  # the last revision whose words it has tried to list again
        with self.reading() as store:
            self._require_own_model(store)

    def _require_own_model(self, store: Store) -> None:
        stored = store.settings
        require_same_model(self.folder, stored["model"], stored["fingerprint"], self.encoder.facts.fingerprint)

    @contextmanager
    def reading(self) -> Iterator[Store]:
        # The file is opened anew each time, because a connection that stayed open would go on reading a deleted one.
        # Threads take turns, because readers that always overlapped would keep a writer waiting for ever.
        with self._lock:
            if self._is_closed:
                raise UserError(f"this Index of {self.folder} is closed")
            with reading(self.folder) as store:
                yield store

    @contextmanager
    def _ranking(self, request: Request) -> Iterator[tuple[Ranker, Store]]:
        with self.reading() as store:
            settings = store.settings
            is_stale = request.is_hybrid(settings) and settings.get("terms") != TERMS
            if not is_stale or self._relisted == settings["revision"]:
                if self._ranker is None or settings["revision"] != self._ranker.revision:
                    self._require_own_model(store)
                    self._ranker = Ranker(store, self.encoder)
                yield self._ranker, store
                return
        try_to_relist(self.folder)  # where that fails, the ranker lists the words for itself
        self._relisted = settings["revision"]
        with self._ranking(request) as both:
            yield both

    def _rank(
        self, questions: list[str], queries: np.ndarray, request: Request, backlog: Backlog | None
    ) -> list[list[Hit]]:
        if backlog is not None and backlog.count():
            with self._ranking(request) as (ranker, store):
                candidates = [row for question in questions for row in ranker.candidates(store, question, request)]
            backlog.embed_share(candidates)
        with self._ranking(request) as (ranker, store):
            return ranker.rank(store, questions, queries, request)

    def results(
        self,
        questions: Texts,
        request: Request,
        reranker: "Reranker | None" = None,
        team: Team = ALONE,
        backlog: Backlog | None = None,
    ) -> Iterator[list[Hit]]:
        """Each question's hits, best first. An empty question has none."""
        if request.k < 1 or (request.probes is not None and request.probes < 1):
            raise UserError("-k and --probes must be 1 or more")
        encoder = self.encoder
        with checking(refusal=DPRError):
            items = list(each_text(questions, "question"))
        limit = min(encoder.facts.limits["question"], LONGEST_WINDOW)
        if not request.may_cut and encoder.tokenize(items, "question", LONGEST_WINDOW).cut:
            raise UserError(f"a question may have {LONGEST_WINDOW} tokens, or about 350 words; shorten this one")
        rows, cut = encoder.tokenize(items, "question", limit)
        texts = [" ".join(titled_text(item, "question", 0)).strip() for item in items]
        (empty_question,) = encoder.tokenize("", "question").rows
        if cut:
            logger.warning("%d of %d questions were cut to %d tokens.", cut, len(rows), limit)
        step = QUESTIONS_AT_ONCE * team.size
        first_stage = request._replace(k=max(request.k, reranker.depth)) if reranker else request
        for start in range(0, len(rows), step):
            some, asked = rows[start : start + step], texts[start : start + step]
            queries = team.encode(encoder, some, "question")
            for row, question, hits in zip(some, asked, self._rank(asked, queries, first_stage, backlog)):
                hits = [] if row == empty_question else hits
                hits = reranker.rerank(question, hits) if reranker else hits
                yield (best_of_each_document(hits) if request.by_document else hits)[: request.k]

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._ranker = True, None
