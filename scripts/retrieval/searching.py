"""Searches an index with the model that made it, and changes it from Python."""

import logging
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from triptych.dpr.processing_dpr import DPRError, Texts, each_text, titled_text
from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.options import Placement
from triptych.retrieval.documents.passages import Passage, checked_text
from triptych.retrieval.index.encoders import LONGEST_WINDOW, Encoder
from triptych.retrieval.index.filters import Filter, Where
from triptych.retrieval.index.graph_cache import GRAPHS, open_encoder
from triptych.retrieval.index.keywords import TERMS
from triptych.retrieval.index.ranking import Hit, Ranker, Request, best_of_each_document
from triptych.retrieval.index.staging import try_to_relist
from triptych.retrieval.index.store import Store, is_index, reading
from triptych.retrieval.index.writer import IndexChange, check_index_output, embed_and_publish, updating
from triptych.retrieval.settings import INDEXING_DEFAULTS, RERANK_DEPTH, Indexing
from triptych.retrieval.user_cache import default_model

if TYPE_CHECKING:
    from triptych.retrieval.index.reranking import Reranker

QUESTIONS_AT_ONCE = 256  # by each process

Row = str | Mapping[str, object]

logger = logging.getLogger(__name__)


def model_name(model: PathLike) -> str:
    """How an index records its model: as a repo id, or as a path that works from any directory."""
    return str(Path(model).resolve() if Path(model).is_dir() else model)


def _reranker(name: PathLike | None, depth: int, device: str | None) -> "Reranker | None":
    if name is None:
        return None
    from triptych.retrieval.index.reranking import Reranker  # it needs torch, which a plain search does without

    return Reranker(name, depth, device)


class Index(AbstractContextManager["Index"]):
    """An index that `build_index` or `Index.create` wrote, opened for searching.

    Several threads may share one. Every search sees the folder as the last finished writer left it, even if it was
    deleted and rebuilt in the meantime. An index records where its model is, so `model` is needed only if that moved.
    `rerank` is a cross-encoder, which then orders the first `rerank_depth` hits of every search.
    """

    def __init__(
        self,
        folder: PathLike,
        model: PathLike | Encoder | None = None,
        *,
        precision: str | None = None,
        backend: str | None = None,
        device: str | None = None,
        rerank: PathLike | None = None,
        rerank_depth: int = RERANK_DEPTH,
    ) -> None:
        with reading(folder) as store:
            settings, recorded = store.settings, store.settings["model"]
        if model is None and Path(recorded).is_absolute() and not Path(recorded).is_dir():
            raise UserError(f"the model that made {folder} is no longer at {recorded}; name it with --model")
        if not isinstance(model, Encoder):
            wanted = Placement(device, precision, backend)
            model = open_encoder(model or recorded, wanted, Path(folder, GRAPHS), ["question"], Path(folder))
        store.require_model(model.facts.fingerprint)
        self.folder, self.encoder = Path(folder).absolute(), model
        self.hidden_files: tuple[str, ...] = ()  # the index holds these, but no search finds them
        self._ranker: Ranker | None = None
        self._reranker = _reranker(rerank, rerank_depth, device)
        self._reader_lock, self._writer_lock = threading.Lock(), threading.Lock()
        self._is_closed, self._on_close = False, ExitStack()
        if settings["hybrid"] and settings.get("terms") != TERMS:
            try_to_relist(self.folder)  # where that fails, the ranker lists the words for itself

    @classmethod
    def create(
        cls,
        model: PathLike | None = None,
        folder: PathLike | None = None,
        *,
        hybrid: bool = True,
        precision: str | None = None,
        backend: str | None = None,
        device: str | None = None,
        rerank: PathLike | None = None,
        rerank_depth: int = RERANK_DEPTH,
    ) -> Self:
        """An empty index, for `add` to fill. Without a `folder` it is temporary, and `close` deletes it.

        Without a `model`, it has the one that `triptych search` uses.
        """
        from triptych.retrieval.index.models import load_encoder

        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="triptych-")) if folder is None else folder
            if is_index(folder):
                raise UserError(f"{folder} is an index already; open it with Index(folder)")
            check_index_output(folder, overwrite=False)
            model = model or default_model()
            encoder = load_encoder(model, Placement(device, precision, backend))
            reranker = _reranker(rerank, rerank_depth, device)  # a wrong one is refused before anything is written
            with updating(folder, encoder, model_name(model), Indexing(hybrid=hybrid)) as store:
                embed_and_publish(store, encoder)
            index = cls(folder, encoder)
            index._reranker, index._on_close = reranker, stack.pop_all()
        return index

    @contextmanager
    def reading(self) -> Iterator[Store]:
        # The file is opened anew each time, because a connection that stayed open would go on reading a deleted one.
        # Threads take turns, because readers that always overlapped would keep a writer waiting for ever.
        with self._reader_lock:
            if self._is_closed:
                raise UserError(f"this Index of {self.folder} is closed")
            with reading(self.folder) as store:
                store.require_model(self.encoder.facts.fingerprint)
                yield store

    def _ranker_of(self, store: Store) -> Ranker:
        if self._ranker is None or self._ranker.revision != store.settings["revision"]:
            self._ranker = Ranker(store, self.encoder)
        return self._ranker

    def _prepare_for(self, questions: list[str], request: Request) -> None:
        """A folder's index embeds here what the questions need. Any other has all its vectors."""

    def results(self, questions: Texts, request: Request, reranker: "Reranker | None" = None) -> Iterator[list[Hit]]:
        """What `search_all` does with its arguments. `eval` and `mine` make requests of their own."""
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
        step = QUESTIONS_AT_ONCE * encoder.processes
        first_stage = request._replace(k=max(request.k, reranker.depth)) if reranker else request
        for start in range(0, len(rows), step):
            some, asked = rows[start : start + step], texts[start : start + step]
            queries = encoder.encode(some, "question")
            self._prepare_for(asked, request)
            with self.reading() as store:
                found = self._ranker_of(store).rank(store, asked, queries, first_stage)
            for row, question, hits in zip(some, asked, found):
                hits = [] if row == empty_question else hits
                hits = reranker.rerank(question, hits) if reranker else hits
                yield (best_of_each_document(hits) if request.by_document else hits)[: request.k]

    def search_all(
        self,
        questions: Texts,
        k: int = 10,
        probes: int | None = None,
        *,
        hybrid: bool | None = None,
        where: Where | None = None,
        path: str | Iterable[str] | None = None,
        by_document: bool = False,
        keyword_weight: float | None = None,
        truncate: bool = False,
    ) -> Iterator[list[Hit]]:
        """Each question's best `k` passages, best first. An empty question has no hits.

        probes: the number of lists that an approximate or compressed index reads. More is slower, and misses less.
        hybrid: whether keywords count as well as vectors. Left out, it is as the index has it.
        where: keeps the passages whose metadata has, for every key, that value or one of a list of values.
        path: keeps the passages whose file matches this glob, or one of several.
        by_document: of the passages that were cut from one row, keeps only the best.
        keyword_weight: a fixed share of a hybrid score for the keywords. Left out, it suits the question.
        truncate: cuts a question of more than 512 tokens, which is otherwise refused.
        """
        wanted = Filter.of(where, path, self.hidden_files)
        request = Request(k, probes, hybrid, wanted, by_document, keyword_weight, may_cut=truncate)
        return self.results(questions, request, self._reranker)

    def search(
        self,
        question: str,
        k: int = 10,
        probes: int | None = None,
        *,
        hybrid: bool | None = None,
        where: Where | None = None,
        path: str | Iterable[str] | None = None,
        keyword_weight: float | None = None,
    ) -> list[Hit]:
        return next(
            self.search_all([question], k, probes, hybrid=hybrid, where=where, path=path, keyword_weight=keyword_weight)
        )

    def add(self, documents: Row | Iterable[Row], indexing: Indexing = INDEXING_DEFAULTS) -> IndexChange:
        """Adds texts, or dicts that are like the objects of JSON Lines, or a DataFrame's rows.

        A document replaces the one with its id. Each call is one update of the index, so add many at a time.
        """
        from triptych.retrieval.documents.tables.rows import given_documents  # this takes long to import

        if hasattr(documents, "columns") and hasattr(documents, "to_dict"):  # a loop would give the columns' names
            documents = documents.to_dict("records")
        given = given_documents([documents] if isinstance(documents, str | Mapping) else documents, indexing)
        with self._writer_lock:
            with self.reading() as store:
                name = store.settings["model"]
            with updating(self.folder, self.encoder, name, indexing) as writer:
                writer.stage(given, indexing)
                return embed_and_publish(writer, self.encoder)

    def remove(self, ids: str | int | Iterable[str | int]) -> IndexChange:
        """Removes documents by their ids, or files by their paths. If the index lacks one, nothing is removed."""
        return self.add((), Indexing(remove=tuple(map(str, [ids] if isinstance(ids, str | int) else ids))))

    def passages(self) -> list[Passage]:
        """All of them, in the order in which they were added."""
        with self.reading() as store:
            return list(store.passages())

    def embedded(self) -> tuple[int, int]:
        """How many passages have their vectors, and how many there are."""
        with self.reading() as store:
            return store.count() - store.count_waiting(), store.count()

    def around(self, place: str, count: int = 1) -> list[Passage]:
        """A passage, with up to `count` of its document's on each side. `place` is its id, or FILE:LINE."""
        with self.reading() as store:
            found = store.passage_at(checked_text(place, "a place", "around"))
            if found is None or found.file in self.hidden_files:
                raise UserError(f"the index has no passage or file {place[:200]!r}")
            passages = store.passages_of(found.document)
        position = passages.index(found)
        return passages[max(0, position - count) : position + count + 1]

    def close(self) -> None:
        """Frees the vectors' memory."""
        with self._writer_lock, self._reader_lock:
            self._is_closed, self._ranker = True, None
            self._on_close.close()

    def __exit__(self, *_: object) -> None:
        self.close()
