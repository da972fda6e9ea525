"""An index's passages, their vectors and its settings, in one SQLite file. Any other file is derived from this one.

A writer works in three stages. It first stores the new passages, marked as not yet live. It then embeds them, a batch
at a time. Last, one transaction makes them live and deletes the passages that they replace. So a reader sees the index
either before a change or after it, and the vectors of a writer that was killed are still there for its rerun.
"""

import errno
import hashlib
import json
import logging
import os
import sqlite3
import uuid
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypedDict, cast
from urllib.parse import quote

import numpy as np

from triptych.errors import UserError
from triptych.retrieval.data.corpus import Document, Passage

STORE_FILE = "passages.sqlite"
# In version 1 an exact index had a FAISS file too, and there was no `revision`. Readers need neither, so they open
# both versions as they are. The next change makes an index version 2.
INDEX_VERSION = 2
BUSY_SECONDS = 600
DOCUMENTS_AT_ONCE = 8192

# A passage's `digest` covers its content and the model, so a passage with a known digest needs no new vector.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE IF NOT EXISTS passages (
        row INTEGER PRIMARY KEY AUTOINCREMENT, document TEXT, digest BLOB, live INTEGER,
        id TEXT, title TEXT, text TEXT, file TEXT, line INTEGER);
    CREATE UNIQUE INDEX IF NOT EXISTS by_document ON passages (document, digest);
    CREATE TABLE IF NOT EXISTS vectors (row INTEGER PRIMARY KEY, vector BLOB);

    -- One writer's change: the documents that it gives or removes, the rows that hold a given document under a former
    -- id, the rows that hold the given documents' passages, and the rows that it will delete.
    CREATE TEMP TABLE named (document TEXT PRIMARY KEY, digest BLOB);
    CREATE TEMP TABLE former (row INTEGER PRIMARY KEY);
    CREATE TEMP TABLE kept (row INTEGER PRIMARY KEY);
    CREATE TEMP TABLE dropped (row INTEGER PRIMARY KEY);
"""
_PASSAGE = "id, title, text, file, line"
_STAYING = "row NOT IN dropped"

Fingerprint = dict[str, object]

logger = logging.getLogger(__name__)


class IndexSettings(TypedDict, total=False):
    """The `settings` table, which is empty until the first writer has finished."""

    version: int
    model: str  # the folder or repo id where a search finds the model
    fingerprint: Fingerprint
    kind: str
    fitted_rows: int  # how many passages there were when the inverted lists were last fitted
    generation: int  # counts the changes, and numbers the FAISS file
    revision: str  # new with every change; unlike `generation`, it does not recur when the folder is rebuilt


def _digest(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=16).digest()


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

    def passage(self, row: int) -> Passage:
        return Passage(*self.execute(f"SELECT {_PASSAGE} FROM passages WHERE row = ?", (row,)).fetchone())

    def _passages(self, condition: str) -> Iterator[Passage]:
        query = f"SELECT {_PASSAGE} FROM passages WHERE {condition} ORDER BY row"
        return (Passage(*row) for row in self.execute(query))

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


class StoreWriter(Store):
    """Makes one change to the index in `folder`. The caller must hold the folder's lock."""

    open_mode = "rwc"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.connection.executescript(_SCHEMA)

    def _rows(self, condition: str) -> np.ndarray:
        return np.fromiter((row for (row,) in self.execute(f"SELECT row FROM passages WHERE {condition}")), np.int64)

    def _stage_document(self, document: Document, model: str) -> bool:
        """Returns whether the document only repeats an earlier one of this change."""
        digests = [_digest([model, *passage]) for passage in document.passages]
        whole = hashlib.blake2b(b"".join(digests), digest_size=16).digest()
        earlier = self.execute("SELECT digest FROM named WHERE document = ?", (document.id,)).fetchone()
        if earlier and earlier[0] != whole:
            raise UserError(
                f"{document.where}: the id {document.id!r} belongs to an earlier, different document; "
                "--id-column names another column of ids, or `none`"
            )
        self.execute("REPLACE INTO named VALUES (?, ?)", (document.id, whole))
        if document.former_id is not None:  # the text must agree too, since that id may now be another document's
            self.execute(
                "REPLACE INTO former SELECT row FROM passages WHERE document = ? AND text = ?",
                (document.former_id, document.passages[0].text),
            )
        for passage, digest in zip(document.passages, digests):
            key = (document.id, digest)
            self.execute("INSERT OR IGNORE INTO passages VALUES (NULL, ?, ?, 0, ?, ?, ?, ?, ?)", (*key, *passage))
            self.execute("INSERT OR IGNORE INTO kept SELECT row FROM passages WHERE document = ? AND digest = ?", key)
        return earlier is not None

    def stage(self, documents: Iterable[Document], remove: Sequence[str], sync: bool, fingerprint: Fingerprint) -> None:
        """Stores the new passages as not yet live, and works out which rows the change will delete.

        With `sync` those are all rows but the given documents'.
        """
        model, repeats, first_repeat = _digest(fingerprint).hex(), 0, ""
        with self.connection:
            for name in remove:
                if not self.execute("SELECT 1 FROM passages WHERE document = ? AND live", (name,)).fetchone():
                    raise UserError(f"the index has no document {name!r} to remove")
            for number, document in enumerate(documents, 1):
                if document.id not in remove and self._stage_document(document, model):
                    repeats, first_repeat = repeats + 1, first_repeat or document.where
                if number % DOCUMENTS_AT_ONCE == 0:
                    self.connection.commit()  # a long transaction would lock readers out
            self.connection.executemany("REPLACE INTO named VALUES (?, NULL)", [(name,) for name in remove])
            # A row that is neither live nor kept was left by a writer that did not finish.
            self.execute(
                "INSERT INTO dropped SELECT row FROM passages WHERE row NOT IN kept "
                "AND (? OR NOT live OR document IN (SELECT document FROM named) OR row IN former)",
                (sync,),
            )
        if repeats:
            logger.warning(
                "%d rows repeat an earlier row's id, title and text, and are stored once. The first is %s.",
                repeats,
                first_repeat,
            )

    def passages(self) -> Iterator[Passage]:
        """Those that will be live once the change is published."""
        return self._passages(_STAYING)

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

    def publish(self, settings: IndexSettings) -> None:
        """Makes the change visible, in one transaction."""
        stamped = {**settings, "version": INDEX_VERSION, "revision": uuid.uuid4().hex}
        with self.connection:
            for table in ("passages", "vectors"):
                self.execute(f"DELETE FROM {table} WHERE row IN dropped")
            self.execute("UPDATE passages SET live = 1 WHERE NOT live")
            rows = [(name, json.dumps(value)) for name, value in stamped.items()]
            self.connection.executemany("REPLACE INTO settings VALUES (?, ?)", rows)


@contextmanager
def writing(folder: Path) -> Iterator[StoreWriter]:
    """A writer whose failures name its file. On a full disk, SQLite itself says only "disk I/O error"."""
    try:
        with closing(StoreWriter(folder)) as store:
            yield store
    except (sqlite3.IntegrityError, sqlite3.ProgrammingError):  # these would be faults of ours
        raise
    except sqlite3.DatabaseError as error:
        raise OSError(errno.EIO, str(error), str(folder / STORE_FILE)) from error
