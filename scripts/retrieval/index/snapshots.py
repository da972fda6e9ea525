"""Copies an index as it is at one moment, while others may be writing to it."""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from triptych.files.text import PathLike
from triptych.retrieval.index.graph_cache import GRAPHS
from triptych.retrieval.index.kinds import lists_file
from triptych.retrieval.index.store import STORE_FILE, Damaged, reading


def revision_of(folder: PathLike) -> str:
    """It changes whenever a writer finishes."""
    with reading(folder) as store:
        return store.settings["revision"]


def copy_index(folder: Path, target: Path) -> None:
    with reading(folder) as store, closing(sqlite3.connect(target / STORE_FILE)) as copy:
        store.connection.backup(copy)
        if (finding := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise Damaged(store.path, finding)
        if (lists := lists_file(folder, store.settings["generation"])).exists():
            shutil.copy(lists, target)
    with suppress(OSError):  # graphs that are missing are made again
        shutil.copytree(folder / GRAPHS, target / GRAPHS)
