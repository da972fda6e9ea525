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
from triptych.retrieval.folder_index import PATIENCE_SECONDS, FolderIndex
from triptych.retrieval.index.encoders import SIDES, Encoder
from triptych.retrieval.index.freshness import Naming, Survey
from triptych.retrieval.index.graph_cache import GRAPHS, open_encoder
from triptych.retrieval.index.store import INDEX_VERSION, STORE_FILE, Damaged, IndexSettings, is_index, reading
from triptych.retrieval.index.vector_cache import forget_vectors
from triptych.retrieval.index.writer import write_index
from triptych.retrieval.searching import Hit, model_name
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
    return in_turn(partial(_remove, index))


def _remove(index: Path) -> bool:
    if not index.exists():
        return False
    with only_writer(index / STORE_FILE):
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
    folder: Path,
    model: PathLike | None,
    multilingual: bool | None,
    wanted: Placement,
    chosen: FolderFiles,
    files: FileOptions,
) -> tuple[Encoder, list[str]]:
    """Returns the index's encoder, and those of its files that a search must not find."""
    index, here, indexing = index_of(folder), folder.resolve().as_posix(), Indexing(**asdict(chosen))
    stored, known = IndexSettings(), {}  # both stay empty until the first build has finished
    if is_index(index):
        with reading(index, may_be_unfinished=True) as store:
            stored, known = store.settings, store.files() if store.settings else {}
    listing = Listing(folder, chosen.include, chosen.exclude, ignore=chosen.ignore)
    if not stored and not listing.files:
        report_left_out(listing.left_out)
        raise UserError(f"{folder} has no file that can be read")
    name = _model(model, multilingual, stored)
    make_private(index)
    if not is_index(index):
        (index / STORE_FILE).touch(0o600)  # SQLite's other files take this one's mode
    is_default = Path(name).parent == default_model_folder(False).parent  # all folders then share its graphs
    encoder = open_encoder(name, wanted, Path(name + GRAPHS) if is_default else index / GRAPHS, SIDES)

    def update(how: Indexing) -> None:
        from triptych.retrieval.index.sources import FolderSource  # the readers take long to import

        write_index(encoder, name, FolderSource(listing, files, is_routine=True), index, how, defers=True)

    survey = Survey(listing, Naming(here, here), known, indexing, files, retry=False)
    if stored.get("fingerprint") != encoder.facts.fingerprint:
        why = " again, with another model" if stored else ""
        logger.info("Indexing %d files in %s%s. Later searches read only what changes.", len(listing.files), here, why)
        in_turn(partial(update, replace(indexing, overwrite=bool(stored))))
    elif survey.to_read or survey.gone or (name, INDEX_VERSION) != (stored["model"], stored["version"]):
        try:
            in_turn(partial(update, indexing), PATIENCE_SECONDS)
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
        encoder, hidden = _refresh(folder, model, multilingual, wanted, chosen, files)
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
