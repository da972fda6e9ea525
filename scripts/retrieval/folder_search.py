"""`triptych search`: keeps a folder's index in the user's cache, and brings it up to date before each search."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from triptych.errors import UserError
from triptych.files.cache import make_private
from triptych.files.locks import Busy, only_writer
from triptych.files.progress import progress
from triptych.files.text import PathLike
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.retrieval.documents.listing.folders import Listing, report_left_out
from triptych.retrieval.index.encoders import SIDES, Encoder
from triptych.retrieval.index.freshness import Naming, Survey, stage_folder
from triptych.retrieval.index.graph_cache import GRAPHS, open_encoder
from triptych.retrieval.index.ranking import Request
from triptych.retrieval.index.staging import writing
from triptych.retrieval.index.store import INDEX_VERSION, STORE_FILE, Damaged, IndexSettings, is_index, reading
from triptych.retrieval.index.vector_cache import VectorCache, forget_vectors, key_of
from triptych.retrieval.index.writer import updating
from triptych.retrieval.searching import Hit, Index, model_name
from triptych.retrieval.settings import FOLDER_DEFAULTS, RERANK_DEPTH, FolderFiles, Indexing
from triptych.retrieval.user_cache import default_model, default_model_folder, index_of

SHARE_SECONDS = 1.0  # how long a search spends on embedding, unless its own candidates take longer
SHARE_STEP = 8  # in passages
KEYS_AT_ONCE = 2**14
PATIENCE_SECONDS = 2  # how long a search waits for another writer

ResultT = TypeVar("ResultT")

logger = logging.getLogger(__name__)


class FolderIndex(Index):
    """It is published before its passages have vectors, and embeds them bit by bit.

    Vectors are computed with no lock held, and stored in a short write. So other commands can use the index meanwhile.
    """

    @cached_property
    def _cache(self) -> VectorCache:
        return VectorCache(key_of(self.encoder.facts.fingerprint, self.encoder.placement.precision), self.folder.name)

    def _count_waiting(self) -> int:
        with self.reading() as store:
            return store.count_waiting()

    def _store(self, vectors: Mapping[int, bytes], patience: float) -> int:
        if not vectors:
            return 0
        with only_writer(self.folder / STORE_FILE, patience), writing(self.folder) as store:
            store.require_model(self.encoder.facts.fingerprint)
            return store.put_awaited(vectors, self.encoder.facts.size)

    def _take_cached(self, patience: float) -> int:
        """Returns how many passages are still without vectors."""
        with self.reading() as store:
            keys = store.waiting_keys()
        for start in range(0, len(keys), KEYS_AT_ONCE):
            self._store(self._cache.get(keys[start : start + KEYS_AT_ONCE]), patience)
        return len(keys) and self._count_waiting()

    def _embed(self, encoder: Encoder, count: int, patience: float, rows: Sequence[int] | None = None) -> int:
        """Embeds the next `count` waiting passages, or those among `rows`. Returns how many gained their vectors."""
        with self.reading() as store:
            passages = store.waiting(count, rows)
        computed = encoder.embed_windows(passages.values())
        vectors = {key: own.astype("<f4").tobytes() for key, own in zip(passages, computed)}
        with self.reading():  # which fails if the folder was forgotten meanwhile
            self._cache.put(vectors)
        return self._store(vectors, patience)

    def _prepare_for(self, questions: list[str], request: Request) -> None:
        """Embeds the keywords' best passages, and then others for a bounded time."""
        with suppress(Busy):  # the vectors are then in the cache, for the next search
            if not self._take_cached(PATIENCE_SECONDS):
                return
            with self.reading() as store:
                rows = [row for text in questions for row in self._ranker_of(store).candidates(store, text, request)]
            deadline = time.monotonic() + SHARE_SECONDS
            self._embed(self.encoder, len(rows), PATIENCE_SECONDS, rows)
            while time.monotonic() < deadline and self._embed(self.encoder, SHARE_STEP, PATIENCE_SECONDS):
                pass

    def embed_all(self, in_background: bool = False) -> None:
        """In the background it takes short steps, and does not stop to load a faster backend."""
        count = self._take_cached(math.inf)
        encoder = self.encoder if in_background else self.encoder.for_passages(count)
        with progress("Embedding", count, "passages") as advance:
            while self._count_waiting():
                advance(self._embed(encoder, SHARE_STEP if in_background else encoder.batch_size, math.inf))


def forget(folder: PathLike = ".") -> bool:
    """Removes the folder's index and the vectors that only it used, even if the folder is gone.

    Returns whether there was an index.
    """
    index = index_of(Path(folder))
    forget_vectors(index.name)
    return _remove(index)


def _remove(index: Path) -> bool:
    if not index.exists():
        return False
    with only_writer(index / STORE_FILE, math.inf):
        (index / STORE_FILE).unlink(missing_ok=True)
    shutil.rmtree(index)
    return True


def _model(given: PathLike | None, multilingual: bool | None, stored: IndexSettings) -> str:
    if given is not None and multilingual is not None:
        raise UserError("--model names the model, so it does not go with --multilingual")
    if given is not None:
        return model_name(given)
    if multilingual is None and stored:
        name = stored["model"]
        if name not in (str(default_model_folder(False)), str(default_model_folder(True))):
            if Path(name).is_absolute() and not Path(name).is_dir():
                raise UserError(f"this folder's model is no longer at {name}; name it with --model, or pass --forget")
            return name
        multilingual = name == str(default_model_folder(True))
    return str(default_model(bool(multilingual)))


def _refresh(
    listing: Listing, model: PathLike | None, multilingual: bool | None, wanted: Placement, files: FileOptions
) -> tuple[Encoder, list[str]]:
    """Returns the index's encoder, and those of its files that a search must not find."""
    index, here = index_of(listing.folder), listing.folder.resolve().as_posix()
    stored, known = IndexSettings(), {}  # both stay empty until the first build has finished
    if is_index(index):
        with reading(index, may_be_unfinished=True) as store:
            stored, known = store.settings, store.files() if store.settings else {}
    if not stored and not listing.files:
        report_left_out(listing.left_out)
        raise UserError(f"{listing.folder} has no file that can be read")
    name = _model(model, multilingual, stored)
    make_private(index)
    if not is_index(index):
        (index / STORE_FILE).touch(0o600)  # SQLite's other files take this one's mode
    is_default = Path(name).parent == default_model_folder(False).parent  # all folders then share its graphs
    encoder = open_encoder(name, wanted, Path(name + GRAPHS) if is_default else index / GRAPHS, SIDES)

    def update(how: Indexing, patience: float) -> None:
        with only_writer(index / STORE_FILE, patience), updating(index, encoder, name, how) as writer:
            stage_folder(writer, listing, how, files, is_routine=True)
            writer.publish(defers=True)

    survey = Survey(listing, Naming(here, here), known, Indexing(), files)
    if stored.get("fingerprint") != encoder.facts.fingerprint:
        why = " again, with another model" if stored else ""
        logger.info("Indexing %d files in %s%s. Later searches read only what changes.", len(listing.files), here, why)
        update(Indexing(overwrite=bool(stored)), math.inf)
    elif survey.to_read or survey.gone or (name, INDEX_VERSION) != (stored["model"], stored["version"]):
        try:
            update(Indexing(), PATIENCE_SECONDS)
        except Busy:
            logger.warning("Another command is updating the index, so files that have changed are not searched yet.")
            return encoder, [*survey.passed_over, *survey.gone, *survey.to_read]
    else:
        report_left_out(item for item in (*listing.left_out, *survey.left_out) if item.failed)
    return encoder, survey.passed_over


def mending(folder: PathLike, work: Callable[[], ResultT]) -> ResultT:
    """If the work finds the folder's index damaged, that is removed, and the work is done again."""
    try:
        return work()
    except Damaged:
        logger.warning("The index of %s is damaged, so it is made again.", folder)
        _remove(index_of(Path(folder)))
        return work()


def open_folder(
    folder: PathLike = ".",
    model: PathLike | None = None,
    *,
    multilingual: bool | None = None,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    rerank: PathLike | None = None,
    rerank_depth: int = RERANK_DEPTH,
    chosen: FolderFiles = FOLDER_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
    embed_all: bool = True,
) -> FolderIndex:
    """An index of what is in the folder now. Only files that have changed since the last call are read.

    The index keeps its model, until `model` or `multilingual` names another. At first that is the default one.
    Without `embed_all` it returns once the keywords are listed, and each search embeds the passages that it needs,
    and some others.
    """
    folder, wanted = Path(folder), Placement(device, precision, backend)
    if not folder.is_dir():
        cause = " is a file; name its folder, and the file with --path" if folder.exists() else ": no such folder"
        raise UserError(f"{folder}{cause}")

    def opened() -> FolderIndex:
        encoder, hidden = _refresh(Listing(folder, chosen), model, multilingual, wanted, files)
        index = FolderIndex(index_of(folder), encoder, device=device, rerank=rerank, rerank_depth=rerank_depth)
        index.hidden_files = tuple(hidden)
        if embed_all:
            index.embed_all()
        return index

    return mending(folder, opened)


def merged(results: Mapping[str, list[Hit]], k: int) -> list[tuple[str, Hit]]:
    """The best `k` of several indexes' hits, each with its index's name.

    Every index gives its best passage a high score. So an index's scores are lowered by as much as its strongest hit
    falls short of the strongest of all. A passage that two folders share is listed once.
    """
    best = {name: max((hit.strength for hit in hits), default=0.0) for name, hits in results.items()}
    lag = {name: max(best.values()) - own for name, own in best.items()}
    pairs = [(name, hit.with_score(hit.score - lag[name])) for name, hits in results.items() for hit in hits]
    pairs.sort(key=lambda pair: -pair[1].score)
    owners = {(hit.passage.line, hit.passage.text): name for name, hit in reversed(pairs)}
    return [(name, hit) for name, hit in pairs if owners[hit.passage.line, hit.passage.text] == name][:k]
