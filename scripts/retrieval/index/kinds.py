"""Opens, writes and copies the vectors of each kind of index.

FAISS is imported only for the approximate and the compressed kind. On macOS its wheel and torch's each bring an OpenMP
runtime, and the two can crash a process that loads both.
"""

import shutil
import sqlite3
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from triptych.errors import UserError
from triptych.retrieval.index.graph_cache import GRAPHS
from triptych.retrieval.index.staging import StoreWriter
from triptych.retrieval.index.store import STORE_FILE, Damaged, IndexSettings, Store, reading
from triptych.retrieval.index.vectors import ExactVectors

if TYPE_CHECKING:
    from triptych.retrieval.index.inverted_lists import InvertedLists

REFIT_FACTOR = 2  # inverted lists are fitted again once the index has grown or shrunk by this factor

Vectors: TypeAlias = "ExactVectors | InvertedLists"


def lists_file(folder: Path, generation: int | str) -> Path:
    return folder / f"vectors-{generation}.faiss"


def require_possible(kind: str, metric: str) -> None:
    """Refuses a kind of index that cannot be made or searched here."""
    if kind != "exact" and metric == "manhattan":
        raise UserError(f"this model ranks by Manhattan distance, which a {kind} index cannot; use --kind exact")
    if kind != "exact" and find_spec("faiss") is None:
        raise UserError(f"an index of kind {kind} needs the package faiss-cpu; install it, or index with --kind exact")


def open_vectors(store: Store, metric: str) -> Vectors:
    """Reads the live passages' vectors into memory."""
    if store.settings["kind"] == "exact" or not store.settings["fitted_rows"]:  # an empty index has no lists
        return ExactVectors(*store.live_vectors(), store.windows(), metric)
    require_possible(store.settings["kind"], metric)
    from triptych.retrieval.index.inverted_lists import InvertedLists

    return InvertedLists.read(lists_file(store.folder, store.settings["generation"]), store.count())


def write_lists(store: StoreWriter, metric: str) -> int:
    """Writes the FAISS file of the new generation. Returns the number of passages that its lists were fitted to."""
    from triptych.retrieval.index.inverted_lists import InvertedLists

    old, new, rows = store.settings, store.new, store.staying()
    fitted, old_file = old.get("fitted_rows", 0), lists_file(store.folder, old.get("generation", 0))
    is_alike, lists = new["kind"] == old.get("kind") and new["salt"] == old["salt"], None
    if is_alike and fitted / REFIT_FACTOR < len(rows) < fitted * REFIT_FACTOR:
        with suppress(UserError):  # lists that are missing or damaged are fitted again
            lists = InvertedLists.read(old_file)
    if lists is not None:
        lists.index.remove_ids(store.removed())
        lists.add(store.added(), store.vectors, store.windows)
    else:
        lists, fitted = InvertedLists.fitted(new["kind"], metric, rows, store.vectors), len(rows)
        lists.add(rows, store.vectors, store.windows)
        lists.tune_probes(rows, store.vectors)
    # Each generation has a new name, so it is given the mode of the last one before anything is written to it.
    path = lists_file(store.folder, new["generation"])
    path.touch()
    shutil.copymode(old_file if old_file.exists() else store.path, path)
    lists.write(path)
    return fitted


def remove_unused_lists(folder: Path, settings: IndexSettings) -> None:
    """Only a generation that the index has reached is ours. A file such as `vectors-backup.faiss` is the user's."""
    last_unused = settings["generation"] - bool(settings["fitted_rows"])
    for path in folder.glob(lists_file(folder, "*").name):
        number = path.stem.removeprefix("vectors-")
        if number.isdecimal() and 0 < int(number) <= last_unused:
            path.unlink()


def copy_index(folder: Path, target: Path) -> None:
    """As it is at one moment, while others may be writing to it."""
    with reading(folder) as store, closing(sqlite3.connect(target / STORE_FILE)) as copy:
        store.connection.backup(copy)
        if (finding := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise Damaged(store.path, finding)
        if (lists := lists_file(folder, store.settings["generation"])).exists():
            shutil.copy(lists, target)
    with suppress(OSError):  # graphs that are missing are made again
        shutil.copytree(folder / GRAPHS, target / GRAPHS)
