"""An index's passages and their vectors, in SQLite. It is the truth; the FAISS file is derived from it.

A writer stages passages as not yet live, embeds them a batch at a time, and makes them live in one transaction.
So a reader sees the index before a change or after it, and a killed writer's vectors are there for its rerun.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from triptych.errors import UserError
from triptych.retrieval.data.corpus import Document, Passage

STORE_FILE = "passages.sqlite"
INDEX_VERSION = 1
BUSY_SECONDS = 600
ROWS_AT_ONCE = 8192
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE IF NOT EXISTS passages (
        row INTEGER PRIMARY KEY AUTOINCREMENT, document TEXT, digest BLOB, live INTEGER,
        id TEXT, title TEXT, text TEXT, file TEXT, line INTEGER);
    CREATE UNIQUE INDEX IF NOT EXISTS by_document ON passages (document, digest);
    CREATE TABLE IF NOT EXISTS vectors (row INTEGER PRIMARY KEY, vector BLOB);
    CREATE TEMP TABLE named (document TEXT PRIMARY KEY, digest BLOB);
    CREATE TEMP TABLE kept (row INTEGER PRIMARY KEY);
    CREATE TEMP TABLE dropped (row INTEGER PRIMARY KEY);
"""
_PASSAGE = "id, title, text, file, line"
_STAYING = "row NOT IN dropped"


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=16).digest()


class Store:
    def __init__(self, folder: Path) -> None:
        self.path = folder / STORE_FILE
        self.connection = sqlite3.connect(self.path, timeout=BUSY_SECONDS, check_same_thread=False)
        self.execute = self.connection.execute

    def settings(self) -> dict[str, Any]:
        try:
            settings = {name: json.loads(value) for name, value in self.execute("SELECT name, value FROM settings")}
        except sqlite3.DatabaseError as error:
            raise UserError(f"{self.path} cannot be read ({error}); `triptych dpr index` writes it") from None
        if settings.get("version", INDEX_VERSION) > INDEX_VERSION:
            raise UserError(f"{self.path} is of a newer version than this code reads; upgrade it")
        return settings

    def passage(self, row: int) -> Passage:
        return Passage(*self.execute(f"SELECT {_PASSAGE} FROM passages WHERE row = ?", (row,)).fetchone())

    def passages(self) -> Iterator[Passage]:
        return (Passage(*row) for row in self.execute(f"SELECT {_PASSAGE} FROM passages WHERE live ORDER BY row"))


class StoreWriter(Store):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.connection.executescript(_SCHEMA)

    def _rows(self, condition: str) -> np.ndarray:
        return np.fromiter((row for (row,) in self.execute(f"SELECT row FROM passages WHERE {condition}")), np.int64)

    def _stage_document(self, document: Document, model: str) -> None:
        digests = [_digest([model, *passage]) for passage in document.passages]
        whole = hashlib.blake2b(b"".join(digests), digest_size=16).digest()
        earlier = self.execute("SELECT digest FROM named WHERE document = ?", (document.id,)).fetchone()
        if earlier and earlier[0] != whole:
            raise UserError(f"{document.where}: the id {document.id!r} belongs to an earlier, different document")
        self.execute("REPLACE INTO named VALUES (?, ?)", (document.id, whole))
        for passage, digest in zip(document.passages, digests):
            key = (document.id, digest)
            self.execute("INSERT OR IGNORE INTO passages VALUES (NULL, ?, ?, 0, ?, ?, ?, ?, ?)", (*key, *passage))
            self.execute("INSERT OR IGNORE INTO kept SELECT row FROM passages WHERE document = ? AND digest = ?", key)

    def stage(self, documents: Iterable[Document], remove: Sequence[str], sync: bool, fingerprint: Any) -> None:
        """Works out what the change adds and drops. Under another model, the same text is another passage."""
        model = _digest(fingerprint).hex()
        with self.connection:
            for name in remove:
                if not self.execute("SELECT 1 FROM passages WHERE document = ? AND live", (name,)).fetchone():
                    raise UserError(f"the index has no document {name!r} to remove")
            for number, document in enumerate(documents, 1):
                if document.id not in remove:
                    self._stage_document(document, model)
                if number % ROWS_AT_ONCE == 0:
                    self.connection.commit()  # a long transaction would lock readers out
            self.connection.executemany("REPLACE INTO named VALUES (?, NULL)", [(name,) for name in remove])
            self.execute(
                "INSERT INTO dropped SELECT row FROM passages WHERE row NOT IN kept "
                "AND (? OR NOT live OR document IN (SELECT document FROM named))",
                (sync,),
            )

    def unembedded(self) -> np.ndarray:
        return self._rows(f"{_STAYING} AND row NOT IN (SELECT row FROM vectors)")

    def added(self) -> np.ndarray:
        return self._rows(f"{_STAYING} AND NOT live")

    def removed(self) -> np.ndarray:
        return self._rows("live AND row IN dropped")

    def staying(self) -> np.ndarray:
        return self._rows(_STAYING)

    def put_vectors(self, rows: np.ndarray, vectors: np.ndarray) -> None:
        with self.connection:
            blobs = (vector.tobytes() for vector in vectors.astype("<f4"))
            self.connection.executemany("INSERT INTO vectors VALUES (?, ?)", zip(rows.tolist(), blobs))

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        query = "SELECT vector FROM vectors WHERE row = ?"
        return np.stack([np.frombuffer(self.execute(query, (row,)).fetchone()[0], "<f4") for row in rows.tolist()])

    def publish(self, settings: dict[str, Any]) -> None:
        with self.connection:
            for table in ("passages", "vectors"):
                self.execute(f"DELETE FROM {table} WHERE row IN dropped")
            self.execute("UPDATE passages SET live = 1 WHERE NOT live")
            rows = [(name, json.dumps(value)) for name, value in (settings | {"version": INDEX_VERSION}).items()]
            self.connection.executemany("REPLACE INTO settings VALUES (?, ?)", rows)
