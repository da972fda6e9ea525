"""Searches an index with the model that made it, and changes it from Python."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from triptych.dpr.processing_dpr import Texts
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.options import Placement
from triptych.retrieval.documents.passages import Passage, checked_text
from triptych.retrieval.index.backlog import Backlog
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.engine import SearchEngine
from triptych.retrieval.index.filters import Filter, Where
from triptych.retrieval.index.graph_cache import GRAPHS, open_encoder
from triptych.retrieval.index.ranking import Hit, Request
from triptych.retrieval.index.snapshots import copy_index
from triptych.retrieval.index.store import is_index, reading
from triptych.retrieval.index.writer import IndexChange, Source, check_index_output, write_index
from triptych.retrieval.settings import INDEXING_DEFAULTS, RERANK_DEPTH, Indexing
from triptych.retrieval.user_cache import default_model

if TYPE_CHECKING:
    from triptych.retrieval.index.reranking import Reranker

Row = str | Mapping[str, object]


def model_name(model: PathLike) -> str:
    """How an index records its model: as a repo id, or as a path that works from any directory."""
    return str(Path(model).resolve() if Path(model).is_dir() else model)


def _reranker(name: PathLike | None, depth: int, device: str | None) -> "Reranker | None":
    if name is None:
        return None
    from triptych.retrieval.index.reranking import Reranker  # it needs torch, which a plain search does without

    return Reranker(name, depth, device)


class Index:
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
            recorded = store.settings["model"]
        if model is None and Path(recorded).is_absolute() and not Path(recorded).is_dir():
            raise UserError(f"the model that made {folder} is no longer at {recorded}; name it with --model")
        if not isinstance(model, Encoder):
            wanted = Placement(device, precision, backend)
            model = open_encoder(model or recorded, wanted, Path(folder, GRAPHS), ["question"], Path(folder))
        self._engine, self._reranker = SearchEngine(folder, model), _reranker(rerank, rerank_depth, device)
        self.hidden_files: tuple[str, ...] = ()  # the index holds these, but no search finds them
        self.backlog: Backlog | None = None  # with one, a search first embeds the passages that it needs
        self._writer_lock, self._on_close = threading.Lock(), ExitStack()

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
            reranker = _reranker(rerank, rerank_depth, device)
            write_index(encoder, model_name(model), Source(), folder, Indexing(hybrid=hybrid))
            index = cls(folder, encoder)
            index._reranker, index._on_close = reranker, stack.pop_all()
        return index

    @classmethod
    def snapshot(
        cls, folder: PathLike, *, precision: str | None = None, backend: str | None = None, device: str | None = None
    ) -> Self:
        """A private copy of the index as it is now, in the temporary directory. Nothing done to `folder` affects it."""
        copy = Path(tempfile.mkdtemp(prefix="triptych-"))
        try:
            copy_index(Path(folder), copy)
            index = cls(copy, precision=precision, backend=backend, device=device)
        except BaseException as error:
            shutil.rmtree(copy)
            if isinstance(error, UserError):
                raise UserError(str(error).replace(str(copy), str(folder))) from None
            raise
        index._on_close.callback(weakref.finalize(index, shutil.rmtree, copy, ignore_errors=True))
        if checkpoint := index._engine.encoder.checkpoint:
            from triptych.hub.checkpoints import detach_from_files

            detach_from_files(checkpoint.model)
        return index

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
        return self._engine.results(questions, request, self._reranker, backlog=self.backlog)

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
        from triptych.retrieval.documents.tables.rows import (
            given_documents,  # the readers of tables take long to import
        )

        if hasattr(documents, "columns") and hasattr(documents, "to_dict"):  # a loop would give the columns' names
            documents = documents.to_dict("records")
        given = given_documents([documents] if isinstance(documents, str | Mapping) else documents, indexing)
        engine = self._engine
        with self._writer_lock:
            with engine.reading() as store:
                name = store.settings["model"]
            return write_index(engine.encoder, name, Source(given), engine.folder, indexing)

    def remove(self, ids: str | int | Iterable[str | int]) -> IndexChange:
        """Removes documents by their ids, or files by their paths. If the index lacks one, nothing is removed."""
        return self.add((), Indexing(remove=tuple(map(str, [ids] if isinstance(ids, str | int) else ids))))

    def passages(self) -> list[Passage]:
        """All of them, in the order in which they were added."""
        with self._engine.reading() as store:
            return list(store.passages())

    def embedded(self) -> tuple[int, int]:
        """How many passages have their vectors, and how many there are."""
        with self._engine.reading() as store:
            return store.count() - store.count_waiting(), store.count()

    def around(self, place: str, count: int = 1) -> list[Passage]:
        """A passage, with up to `count` of its document's on each side. `place` is its id, or FILE:LINE."""
        with self._engine.reading() as store:
            found = store.passage_at(checked_text(place, "a place", "around"))
            if found is None or found.file in self.hidden_files:
                raise UserError(f"the index has no passage or file {place[:200]!r}")
            passages = store.passages_of(found.document)
        position = passages.index(found)
        return passages[max(0, position - count) : position + count + 1]

    def close(self) -> None:
        """Frees the vectors' memory."""
        with self._writer_lock:
            self._engine.close()
            self._on_close.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
