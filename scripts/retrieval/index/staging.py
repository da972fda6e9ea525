"""Makes one change to an index's SQLite file, in three stages.

A writer first stores the new passages, marked as not yet live. It then embeds them, a batch at a time. Last, one
transaction makes them live, lists their keywords and metadata, and deletes the passages that they replace. So a reader
sees the index either before a change or after it, and the vectors of a writer that was killed are there for its rerun.
"""

import errno
import hashlib
import json
import logging
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from triptych.errors import UserError
from triptych.files.locks import only_writer
from triptych.retrieval.documents.passages import Document, Passage
from triptych.retrieval.index import filters, keywords
from triptych.retrieval.index.migration import version_1_id
from triptych.retrieval.index.store import INDEX_VERSION, STORE_FILE, Fingerprint, IndexSettings, Store, is_index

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
    -- id, the rows that hold the given documents' passages, those of them whose details are new, and the rows that it
    -- will delete.
    CREATE TEMP TABLE named (document TEXT PRIMARY KEY, digest BLOB);
    CREATE TEMP TABLE former (row INTEGER PRIMARY KEY);
    CREATE TEMP TABLE kept (row INTEGER PRIMARY KEY, page INTEGER, metadata TEXT);
    CREATE TEMP TABLE revised (row INTEGER PRIMARY KEY);
    CREATE TEMP TABLE dropped (row INTEGER PRIMARY KEY);
"""
_STAYING = "row NOT IN dropped"
# This order decides which passages share a batch, and which ones the inverted lists are fitted to. With another, the
# same corpus would give an approximate or int8 index that ranks a little differently.
_BY_DOCUMENT = "document, digest"

logger = logging.getLogger(__name__)


def _digest(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=16).digest()


class StoreWriter(Store):
    """Makes one change to the index in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.connection.executescript(f"BEGIN; {_SCHEMA} {keywords.SCHEMA} {filters.SCHEMA} COMMIT;")
        self.load_settings()

    def _rows(self, condition: str, order: str = "row") -> np.ndarray:
        query = f"SELECT row FROM passages WHERE {condition} ORDER BY {order}"
        return np.fromiter((row for (row,) in self.execute(query)), np.int64)

    def _inherit_vectors(self, document: str, new: dict[int, Passage]) -> None:
        """A passage that only has another id or line than before, as after an edit above it, keeps its vector."""
        query = "SELECT title, text, row FROM passages WHERE document = ? AND live"
        old = {(title, text): row for title, text, row in self.execute(query, (document,))}
        moves = [(row, old[key]) for row, passage in new.items() if (key := (passage.title, passage.text)) in old]
        self.connection.executemany("INSERT INTO vectors SELECT ?, vector FROM vectors WHERE row = ?", moves)

    def _stage_document(self, document: Document, model: str, is_same_model: bool) -> bool:
        """Returns whether the document only repeats an earlier one of this change."""
        stored = [(one.id, one.title, one.text, one.file, one.line) for one in document.passages]
        digests = [_digest([model, *fields]) for fields in stored]
        whole = hashlib.blake2b(b"".join(digests), digest_size=16).digest()
        earlier = self.execute("SELECT digest FROM named WHERE document = ?", (document.id,)).fetchone()
        if earlier and earlier[0] != whole:
            raise UserError(
                f"{document.where}: the id {document.id!r} belongs to an earlier, different document; "
                "--id-column names another column of ids, or `none`"
            )
        self.execute("REPLACE INTO named VALUES (?, ?)", (document.id, whole))
        if (former := version_1_id(document)) not in (None, document.id):
            # The text must agree too, since that id may now be another document's.
            self.execute(
                "REPLACE INTO former SELECT row FROM passages WHERE document = ? AND text = ?",
                (former, document.passages[0].text),
            )
        new = {}
        for passage, fields, digest in zip(document.passages, stored, digests):
            key = (document.id, digest)
            put = self.execute("INSERT OR IGNORE INTO passages VALUES (NULL, ?, ?, 0, ?, ?, ?, ?, ?)", (*key, *fields))
            if put.rowcount and put.lastrowid:
                new[put.lastrowid] = passage
            self.execute(
                "INSERT OR IGNORE INTO kept SELECT row, ?, ? FROM passages WHERE document = ? AND digest = ?",
                (passage.page, json.dumps(passage.metadata) if passage.metadata else None, *key),
            )
        if new and is_same_model:
            self._inherit_vectors(document.id, new)
        return earlier is not None

    def stage(self, documents: Iterable[Document], remove: Sequence[str], sync: bool, fingerprint: Fingerprint) -> None:
        """Stores the new passages as not yet live, and works out which rows the change will delete.

        With `sync` those are all rows but the given documents'. `remove` has documents' ids and files' paths.
        """
        model, repeats, first_repeat = _digest(fingerprint).hex(), 0, ""
        is_same_model, unwanted = self.settings.get("fingerprint") == fingerprint, set(remove)
        with self.connection:
            for name in remove:
                query = "REPLACE INTO named SELECT document, NULL FROM passages WHERE live AND "
                if not self.execute(query + "(document = ?1 OR file = ?1)", (name,)).rowcount:
                    raise UserError(f"the index has no document {name!r} to remove")
            for number, document in enumerate(documents, 1):
                names = {document.id, *(passage.file for passage in document.passages[:1])}
                if unwanted.isdisjoint(names) and self._stage_document(document, model, is_same_model):
                    repeats, first_repeat = repeats + 1, first_repeat or document.where
                if number % DOCUMENTS_AT_ONCE == 0:
                    self.connection.commit()  # a long transaction would lock readers out
            # A row that is neither live nor kept was left by a writer that did not finish.
            self.execute(
                "INSERT INTO dropped SELECT row FROM passages WHERE row NOT IN (SELECT row FROM kept) "
                "AND (? OR NOT live OR document IN (SELECT document FROM named) OR row IN former)",
                (sync,),
            )
        if repeats:
            logger.warning(
                "%d rows repeat an earlier row's id, title and text, and are stored once, with the earlier row's "
                "metadata. The first is %s.",
                repeats,
                first_repeat,
            )

    def spare(self, is_unread: Callable[[str], bool]) -> int:
        """Keeps what `sync` would delete only because its file could not be read. Returns how many passages."""
        query = "SELECT row, file FROM passages WHERE live AND row IN dropped AND file NOT NULL "
        leaving = self.execute(query + "AND document NOT IN (SELECT document FROM named)")
        spared = [(row,) for row, file in leaving if is_unread(file)]
        with self.connection:
            self.connection.executemany("DELETE FROM dropped WHERE row = ?", spared)
        return len(spared)

    def passages(self) -> Iterator[Passage]:
        """Those that will be live once the change is published. The new ones lack their details until then."""
        return self._passages(_STAYING)

    def unembedded(self) -> np.ndarray:
        return self._rows(f"{_STAYING} AND row NOT IN (SELECT row FROM vectors)", _BY_DOCUMENT)

    def added(self) -> np.ndarray:
        return self._rows(f"{_STAYING} AND NOT live")

    def removed(self) -> np.ndarray:
        return self._rows("live AND row IN dropped")

    def staying(self) -> np.ndarray:
        return self._rows(_STAYING, _BY_DOCUMENT)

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
            filters.update(self.connection)
            if "terms" in settings:
                keywords.update(self.connection, anew=settings["terms"] != self.settings.get("terms"))
            rows = [(name, json.dumps(value)) for name, value in stamped.items()]
            self.connection.executemany("REPLACE INTO settings VALUES (?, ?)", rows)


@contextmanager
def writing(folder: Path) -> Iterator[StoreWriter]:
    """The only writer. Its failures name its file: on a full disk, SQLite itself says only "disk I/O error"."""
    if not is_index(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / STORE_FILE).touch()  # SQLite would make it with mode 644 at most, whatever the umask
    try:
        with only_writer(folder / STORE_FILE), closing(StoreWriter(folder)) as store:
            yield store
    except (sqlite3.IntegrityError, sqlite3.ProgrammingError):  # these would be faults of ours
        raise
    except sqlite3.DatabaseError as error:
        raise OSError(errno.EIO, str(error), str(folder / STORE_FILE)) from error
