"""An index's passages, their vectors, their keywords and its settings, in one SQLite file.

Any other file is derived from this one. This module reads it, and `staging` changes it.
"""

import json
import os
import sqlite3
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypedDict, cast
from urllib.parse import quote

import numpy as np

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index.migration import from_version_1

STORE_FILE = "passages.sqlite"
INDEX_VERSION = 2
BUSY_SECONDS = 600

Fingerprint = dict[str, object]


class IndexSettings(TypedDict, total=False):
    """The `settings` table, which is empty until the first writer has finished."""

    version: int
    model: str  # the folder or repo id where a search finds the model
    fingerprint: Fingerprint
    backend: str  # what computed the latest vectors
    kind: str
    hybrid: bool  # whether a search uses keywords too, unless it says otherwise
    terms: int  # the TERMS_VERSION of the keyword index, if there is one
    fitted_rows: int  # how many passages there were when the inverted lists were last fitted
    generation: int  # counts the changes, and numbers the FAISS file
    revision: str  # new with every change; unlike `generation`, it does not recur when the folder is rebuilt


class Store:
    """The index in `folder`, whose file must exist. `reading` and `staging.writing` open one."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / STORE_FILE
        # This mode never creates the file. Even a reader may have to roll back a killed writer's transaction, and
        # SQLite falls back to reading where it may not write.
        address = f"file:{quote(os.fsencode(self.path), safe='')}?mode=rw"
        self.connection = sqlite3.connect(address, timeout=BUSY_SECONDS, uri=True)
        self.execute = self.connection.execute
        self.settings = IndexSettings()

    def close(self) -> None:
        self.connection.close()

    def load_settings(self) -> None:
        try:
            settings = {name: json.loads(value) for name, value in self.execute("SELECT name, value FROM settings")}
        except sqlite3.DatabaseError as error:
            raise UserError(f"{self.path} cannot be read ({error}); `triptych dpr index` writes it") from None
        if (version := settings.get("version", INDEX_VERSION)) > INDEX_VERSION:
            raise UserError(f"{self.path} is of a newer version than this code reads; upgrade it")
        if version == 1:
            settings = from_version_1(self.connection, settings, self.path)
        self.settings = cast(IndexSettings, settings)

    def _passages(self, condition: str, *values: object) -> Iterator[Passage]:
        query = (
            "SELECT id, title, text, file, line, page, document, metadata FROM passages LEFT JOIN details USING (row)"
        )
        for *fields, metadata in self.execute(f"{query} WHERE {condition} ORDER BY row", values):
            fields.append(json.loads(metadata or "{}"))
            yield Passage(*fields)

    def passage(self, row: int) -> Passage:
        (passage,) = self._passages("row = ?", row)
        return passage

    def passages(self) -> Iterator[Passage]:
        return self._passages("live")

    def live_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The live passages' rows, in rising order, and their vectors."""
        rows, numbers = array("q"), bytearray()
        for row, vector in self.execute(
            "SELECT row, vector FROM passages JOIN vectors USING (row) WHERE live ORDER BY row"
        ):
            rows.append(row)
            numbers += vector
        return np.array(rows, np.int64), np.frombuffer(numbers, "<f4").reshape(len(rows), -1 if rows else 0)


def is_index(folder: PathLike) -> bool:
    return (Path(folder) / STORE_FILE).is_file()


@contextmanager
def reading(folder: PathLike, hold_still: bool = True) -> Iterator[Store]:
    """A finished index. With `hold_still`, writers wait for the block, so all that it reads belongs to one moment."""
    if not is_index(folder):
        raise UserError(f"{folder} is not an index: it has no {STORE_FILE}")
    with closing(Store(Path(folder))) as store:
        if hold_still:
            store.execute("BEGIN")
        store.load_settings()
        if not store.settings:
            raise UserError(f"{folder} is unfinished; repeat the `triptych dpr index` command to continue it")
        yield store
