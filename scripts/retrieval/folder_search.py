"""`triptych search`: keeps a folder's index in the user's cache, and brings it up to date before each search."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from triptych.errors import UserError
from triptych.files.cache import in_turn, make_private
from triptych.files.locks import Busy, only_writer
from triptych.files.text import PathLike
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.retrieval.documents.listing.folders import Listing, report_left_out
from triptych.retrieval.index.backlog import PATIENCE_SECONDS, SHARE_SECONDS, Backlog
from triptych.retrieval.index.encoders import SIDES, Encoder
from triptych.retrieval.index.freshness import Naming, Survey
from triptych.retrieval.index.graph_cache import GRAPHS, open_encoder
from triptych.retrieval.index.store import (
    INDEX_VERSION,
    STORE_FILE,
    Damaged,
    IndexSettings,
    KnownFile,
    is_index,
    reading,
)
from triptych.retrieval.index.vector_cache import forget_vectors
from triptych.retrieval.index.writer import write_index
from triptych.retrieval.searching import Hit, Index, model_name
from triptych.retrieval.settings import FOLDER_DEFAULTS, RERANK_DEPTH, FolderFiles, Indexing
from triptych.retrieval.user_cache import default_model, default_model_folder, index_of

ResultT = TypeVar("ResultT")

logger = logging.getLogger(__name__)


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
    with only_writer(index / STORE_FILE):
        (index / STORE_FILE).unlink(missing_ok=True)
    shutil.rmtree(index)
    return True


def _stored(index: Path) -> tuple[IndexSettings, Mapping[str, KnownFile]]:
    """Both are empty until the first build has finished."""
    if is_index(index):
        with reading(index, may_be_unfinished=True) as store:
            if store.settings:
                return store.settings, store.files()
    return {}, {}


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


def _encoder(model: str, wanted: Placement, index: Path) -> Encoder:
    """All the folders that are searched with a default model share its graphs."""
    is_default = Path(model).parent == default_model_folder(False).parent
    return open_encoder(model, wanted, Path(model + GRAPHS) if is_default else index / GRAPHS, SIDES)


def _update(
    encoder: Encoder, model: str, listing: Listing, index: Path, indexing: Indexing, files: FileOptions
) -> None:
    from triptych.retrieval.index.sources import FolderSource  # the readers take long to import

    write_index(encoder, model, FolderSource(listing, files, is_routine=True), index, indexing, defers=True)


def _refresh(
    folder: Path,
    model: PathLike | None,
    multilingual: bool | None,
    wanted: Placement,
    chosen: FolderFiles,
    files: FileOptions,
) -> tuple[Encoder, list[str]]:
    """Returns the index's encoder, and those of its files that a search must not find."""
    index, here, indexing = index_of(folder), folder.resolve().as_posix(), Indexing(**asdict(chosen))
    stored, known = _stored(index)
    listing = Listing(folder, chosen.include, chosen.exclude, ignore=chosen.ignore)
    if not stored and not listing.files:
        report_left_out(listing.left_out)
        raise UserError(f"{folder} has no file that can be read")
    name = _model(model, multilingual, stored)
    make_private(index)
    if not is_index(index):
        (index / STORE_FILE).touch(0o600)  # SQLite's other files take this one's mode
    encoder = _encoder(name, wanted, index)
    survey = Survey(listing, Naming(here, here), known, indexing, files, retry=False)
    if stored.get("fingerprint") != encoder.facts.fingerprint:
        why = " again, with another model" if stored else ""
        logger.info("Indexing %d files in %s%s. Later searches read only what changes.", len(listing.files), here, why)
        in_turn(partial(_update, encoder, name, listing, index, replace(indexing, overwrite=bool(stored)), files))
    elif survey.to_read or survey.gone or (name, INDEX_VERSION) != (stored["model"], stored["version"]):
        try:
            in_turn(partial(_update, encoder, name, listing, index, indexing, files), PATIENCE_SECONDS)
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
    share_seconds: float = SHARE_SECONDS,
) -> Index:
    """An index of what is in the folder now. Only files that have changed since the last call are read.

    The index keeps its model, until `model` or `multilingual` names another. At first that is the default one.
    Without `embed_all` it returns once the keywords are listed, and each search embeds the passages that it needs,
    and others for `share_seconds`.
    """
    folder, wanted = Path(folder), Placement(device, precision, backend)
    if not folder.is_dir():
        cause = " is a file; name its folder, and the file with --path" if folder.exists() else ": no such folder"
        raise UserError(f"{folder}{cause}")

    def opened() -> Index:
        encoder, hidden = _refresh(folder, model, multilingual, wanted, chosen, files)
        index = Index(index_of(folder), encoder, device=device, rerank=rerank, rerank_depth=rerank_depth)
        index.hidden_files = tuple(hidden)
        index.backlog = backlog = Backlog(index_of(folder), encoder, share_seconds)
        if embed_all:
            backlog.embed_all()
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
