"""An index's passages, their vectors, their keywords and its settings, in one SQLite file.

Any other file is derived from this one. This module reads it, and `staging` changes it.
"""

import json
import os
import sqlite3
from array import array
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, cast
from urllib.parse import quote

import numpy as np

from triptych.errors import UserError
from triptych.retrieval.documents.passages import Passage

STORE_FILE = "passages.sqlite"
# In version 1 an exact index had a FAISS file too, and there were no keywords, no metadata and no `revision`. A search
# by vectors needs none of those, so it opens both versions as they are. The next change makes an index version 2.
INDEX_VERSION = 2
BUSY_SECONDS = 600

Fingerprint = dict[str, object]


class IndexSettings(TypedDict, total=False):
    """The `settings` table, which is empty until the first writer has finished."""

    version: int
    model: str  # the folder or repo id where a search finds the model
    fingerprint: Fingerprint
    backend: str  # what computed the latest vectors; torch if it is absent
    kind: str
    hybrid: bool  # whether a search uses keywords too, unless it says otherwise
    terms: int  # the TERMS_VERSION of the keyword index, if there is one
    fitted_rows: int  # how many passages there were when the inverted lists were last fitted
    generation: int  # counts the changes, and numbers the FAISS file
    revision: str  # new with every change; unlike `generation`, it does not recur when the folder is rebuilt


def _passage(row: tuple[Any, ...]) -> Passage:
    *fields, document, page, metadata = row
    return Passage(*fields, document=document, page=page, metadata=metadata and json.loads(metadata))


class Store:
    """Reads the index in `folder`."""

    open_mode = "rw"  # never creates the file. Even a reader may have to roll back a killed writer's transaction

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / STORE_FILE
        if self.open_mode == "rw" and not self.path.is_file():
            raise UserError(f"{folder} is not an index: it has no {STORE_FILE}")
        address = f"file:{quote(os.fsencode(self.path), safe='')}?mode={self.open_mode}"
        self.connection = sqlite3.connect(address, timeout=BUSY_SECONDS, uri=True)
        self.execute = self.connection.execute

    def close(self) -> None:
        self.connection.close()

    def hold_still(self) -> None:
        """Makes writers wait until this store is closed, so that all that it reads belongs to one moment."""
        self.execute("BEGIN")

    def settings(self) -> IndexSettings:
        try:
            settings = {name: json.loads(value) for name, value in self.execute("SELECT name, value FROM settings")}
        except sqlite3.DatabaseError as error:
            raise UserError(f"{self.path} cannot be read ({error}); `triptych dpr index` writes it") from None
        if settings.get("version", INDEX_VERSION) > INDEX_VERSION:
            raise UserError(f"{self.path} is of a newer version than this code reads; upgrade it")
        return cast(IndexSettings, settings)

    def finished_settings(self) -> IndexSettings:
        if "generation" not in (settings := self.settings()):
            raise UserError(f"{self.folder} is unfinished; repeat the `triptych dpr index` command to continue it")
        return settings

    def revision(self, settings: IndexSettings) -> str:
        """Changes whenever the live passages do, even if the folder was deleted and made again."""
        return settings.get("revision") or f"{settings['generation']} {self.path.stat().st_mtime_ns}"

    @cached_property
    def has_details(self) -> bool:
        """Whether it can hold pages and metadata."""
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = 'details'").fetchone())

    def _passages(self, condition: str, *values: object) -> Iterator[Passage]:
        rest = (
            "page, metadata FROM passages LEFT JOIN details USING (row)"
            if self.has_details
            else "NULL, NULL FROM passages"
        )
        query = f"SELECT id, title, text, file, line, document, {rest} WHERE {condition} ORDER BY row"
        return map(_passage, self.execute(query, values))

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
