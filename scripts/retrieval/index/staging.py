"""Makes one change to an index's SQLite file, in three stages.

A writer first stores the new passages, marked as not yet live. It then embeds them, a batch at a time. Last, one
transaction makes them live, lists their keywords and metadata, and deletes the passages that they replace. So a reader
sees the index either before a change or after it, and the vectors of a writer that was killed are there for its rerun.

While it works, the file has a write-ahead log, so that no reader waits for it. At rest it has none, since a file with
one cannot be opened in a read-only folder.
"""

import errno
import hashlib
import json
import logging
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from triptych.errors import UserError
from triptych.files.locks import only_writer
from triptych.retrieval.documents.passages import Document, Passage
from triptych.retrieval.index import filters, keywords
from triptych.retrieval.index.file_roles import CODE, role_of
from triptych.retrieval.index.migration import version_1_id
from triptych.retrieval.index.store import (
    INDEX_VERSION,
    IS_LISTED,
    STORE_FILE,
    Damaged,
    IndexSettings,
    KnownFile,
    Store,
    is_index,
    listed,
    naming_damage,
)
from triptych.retrieval.index.vector_cache import key_of
from triptych.retrieval.settings import INDEXING_DEFAULTS, Indexing

PASSAGES_A_COMMIT = 8192
SCRUBBED_SINCE_VERSION = 4  # an earlier index may hold traces of deleted text
CLOSING_SECONDS = 2  # how long a writer waits for a moment with no reader, in which to remove the log

# A passage's `digest` covers its content and the index's salt, so a passage with a known digest needs no new vector.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE IF NOT EXISTS passages (
        row INTEGER PRIMARY KEY AUTOINCREMENT, document TEXT, digest BLOB, live INTEGER,
        id TEXT, title TEXT, text TEXT, file TEXT, line INTEGER);
    CREATE UNIQUE INDEX IF NOT EXISTS by_document ON passages (document, digest);
    CREATE TABLE IF NOT EXISTS vectors (row INTEGER PRIMARY KEY, vector BLOB);
    -- The vectors of a long passage's windows, after the first.
    CREATE TABLE IF NOT EXISTS windows (row INTEGER, vector BLOB);
    CREATE INDEX IF NOT EXISTS by_passage ON windows (row);
    -- The live passages that have no vectors yet, each with a digest of its content. `FolderIndex` embeds them.
    CREATE TABLE IF NOT EXISTS waiting (row INTEGER PRIMARY KEY, key INTEGER, is_late INTEGER);
    CREATE INDEX IF NOT EXISTS by_key ON waiting (key);
    CREATE INDEX IF NOT EXISTS by_turn ON waiting (is_late);
    CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, stamp TEXT, reason TEXT, failed INTEGER) WITHOUT ROWID;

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


def digest_of(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=16).digest()


class StoreWriter(Store):
    """Makes one change to the index in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.new = IndexSettings(salt="")  # the settings that it will publish. The salt is set before any staging
        self.read_files: dict[str, KnownFile] = {}  # the records that it will write, and those that it will delete
        self.forgotten_files: set[str] = set()
        self.left_out: Sequence[tuple[str, str, bool]] = ()  # a `LeftOut` for each file that it did not read wholly

    def begin(self) -> None:
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA secure_delete = ON")  # or the text of a deleted file would linger in free pages
        self.connection.executescript(f"BEGIN; {_SCHEMA} {keywords.SCHEMA} {filters.SCHEMA} COMMIT;")
        self.load_settings()

    def close(self) -> None:
        """If readers never pause, the log stays until the next writer ends."""
        with suppress(sqlite3.Error):
            self.connection.rollback()
            self.execute("PRAGMA busy_timeout = 0")
        deadline = time.monotonic() + CLOSING_SECONDS
        while time.monotonic() < deadline:
            try:
                self.execute("PRAGMA main.wal_checkpoint(TRUNCATE)")  # this copies the log without locking readers out
                self.execute("PRAGMA main.journal_mode = DELETE")
                break
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    break
                time.sleep(0.01)
        super().close()

    def files(self) -> dict[str, KnownFile]:
        """Also those that the index has passages of, but no record."""
        held = self.execute("SELECT DISTINCT file FROM passages WHERE file NOT NULL AND live")
        return {name: KnownFile(None) for (name,) in held} | super().files()

    def _rows(self, condition: str, order: str = "row") -> np.ndarray:
        query = f"SELECT row FROM passages WHERE {condition} ORDER BY {order}"
        return np.fromiter((row for (row,) in self.execute(query)), np.int64)

    def _inherit_vectors(self, document: str, new: dict[int, Passage]) -> None:
        """A passage that only has another id or line than before, as after an edit above it, keeps its vector."""
        query = "SELECT title, text, row FROM passages WHERE document = ? AND live"
        old = {(title, text): row for title, text, row in self.execute(query, (document,))}
        moves = [(row, old[key]) for row, passage in new.items() if (key := (passage.title, passage.text)) in old]
        for table in ("vectors", "windows"):
            self.connection.executemany(f"INSERT INTO {table} SELECT ?, vector FROM {table} WHERE row = ?", moves)

    def _stage_document(self, document: Document) -> bool:
        """Returns whether the document only repeats an earlier one of this change."""
        stored = [(one.id, one.title, one.text, one.file, one.line) for one in document.passages]
        digests = [digest_of([self.new["salt"], *fields]) for fields in stored]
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
        if new and self.new["salt"] == self.settings.get("salt"):
            self._inherit_vectors(document.id, new)
        return earlier is not None

    def stage(self, documents: Iterable[Document], indexing: Indexing = INDEXING_DEFAULTS) -> None:
        """Stores the new passages as not yet live, and works out which rows the change will delete."""
        repeats, first_repeat, uncommitted, unwanted = 0, "", 0, set(indexing.remove)
        with self.connection:
            for name in indexing.remove:
                query = "REPLACE INTO named SELECT document, NULL FROM passages WHERE live AND "
                if not self.execute(query + "(document = ?1 OR file = ?1)", (name,)).rowcount:
                    raise UserError(f"the index has no document {name!r} to remove")
            for document in documents:
                names = {document.id, *(passage.file for passage in document.passages[:1])}
                if unwanted.isdisjoint(names) and self._stage_document(document):
                    repeats, first_repeat = repeats + 1, first_repeat or document.where
                if (uncommitted := uncommitted + len(document.passages)) >= PASSAGES_A_COMMIT:
                    uncommitted = 0
                    self.connection.commit()  # or the log would grow as large as the whole change
            # A row that is neither live nor kept was left by a writer that did not finish.
            self.execute(
                "INSERT INTO dropped SELECT row FROM passages WHERE row NOT IN (SELECT row FROM kept) "
                "AND (? OR NOT live OR document IN (SELECT document FROM named) OR row IN former)",
                (indexing.replaces_all,),
            )
        if indexing.replaces_all:
            self.forgotten_files.update(super().files())
        if repeats:
            logger.warning(
                "%d rows repeat an earlier row's id, title and text, and are stored once, with the earlier row's "
                "metadata. The first is %s.",
                repeats,
                first_repeat,
            )

    def drop_files(self, names: Iterable[str]) -> None:
        """The change will delete the passages of these files, but for those that it has staged."""
        query = f"REPLACE INTO dropped SELECT row FROM passages WHERE file {IS_LISTED}"
        with self.connection:
            self.execute(f"{query} AND row NOT IN (SELECT row FROM kept)", (listed(names),))

    def spare(self, names: Sequence[str]) -> int:
        """Keeps what the index has of these files, unless the change names it. Returns how many passages those are."""
        self.forgotten_files.difference_update(names)
        theirs = f"FROM passages WHERE file {IS_LISTED} AND live AND document NOT IN (SELECT document FROM named)"
        with self.connection:
            self.execute(f"DELETE FROM dropped WHERE row IN (SELECT row {theirs})", (listed(names),))
        return self.execute(f"SELECT count(*) {theirs}", (listed(names),)).fetchone()[0]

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

    def count_staying(self) -> int:
        return self.execute("SELECT (SELECT count(*) FROM passages) - (SELECT count(*) FROM dropped)").fetchone()[0]

    def put_vectors(self, rows: Sequence[int], vectors: Iterable[np.ndarray]) -> None:
        """Each row has one vector for each of its passage's windows."""
        with self.connection:
            for row, own in zip(rows, vectors):
                for number, vector in enumerate(own.astype("<f4")):
                    table = "windows" if number else "vectors"
                    self.execute(f"INSERT INTO {table} VALUES (?, ?)", (row, vector.tobytes()))
            self.execute(f"DELETE FROM waiting WHERE row {IS_LISTED}", (listed(rows),))

    def put_awaited(self, vectors: Mapping[int, bytes], size: int) -> int:
        """Gives each waiting passage the vectors under its key. Returns how many passages those were."""
        found = dict(self.execute(f"SELECT row, key FROM waiting WHERE key {IS_LISTED}", (listed(vectors),)))
        self.put_settings({})  # a new revision, in the same transaction
        self.put_vectors(list(found), (np.frombuffer(vectors[key], "<f4").reshape(-1, size) for key in found.values()))
        return len(found)

    def put_settings(self, settings: Mapping[str, object]) -> None:
        rows = [(name, json.dumps(value)) for name, value in {**settings, "revision": os.urandom(16).hex()}.items()]
        self.connection.executemany("REPLACE INTO settings VALUES (?, ?)", rows)

    def _publish_files(self) -> None:
        """A file that loses a passage in any other way than by being read is read again next time."""
        self.execute("UPDATE files SET stamp = '' WHERE name IN (SELECT file FROM passages WHERE row IN dropped)")
        self.execute(f"DELETE FROM files WHERE name {IS_LISTED}", (listed(self.forgotten_files),))
        records = ((name, *known) for name, known in self.read_files.items())
        self.connection.executemany("REPLACE INTO files VALUES (?, ?, ?, ?)", records)
        removed = "SELECT file FROM passages JOIN named USING (document) WHERE named.digest IS NULL"
        self.execute(f"UPDATE files SET stamp = '' WHERE name IN ({removed})")

    def _defer(self) -> None:
        """Within a repository, the code itself is embedded first."""
        self.connection.create_function("key_of", 2, key_of)
        self.connection.create_function("is_late", 1, cache(lambda file: role_of(file or "") is not CODE))
        new = "FROM passages WHERE NOT live AND row NOT IN (SELECT row FROM vectors)"
        self.execute(f"INSERT INTO waiting SELECT row, key_of(title, text), is_late(file) {new}")

    def publish(self, defers: bool = False) -> None:
        """Makes the change visible, in one transaction, and leaves nothing behind of what it deletes.

        With `defers`, the new passages may lack their vectors, and are left for a `FolderIndex` to embed.
        """
        is_unscrubbed = self.settings.get("version", INDEX_VERSION) < SCRUBBED_SINCE_VERSION
        query = "SELECT document FROM passages WHERE row IN dropped AND document NOT IN (SELECT document FROM named"
        loses_document = self.execute(f"{query} WHERE digest NOT NULL) LIMIT 1").fetchall()
        with self.connection:
            self._publish_files()
            for table in ("passages", "vectors", "windows", "waiting"):
                self.execute(f"DELETE FROM {table} WHERE row IN dropped")
            if defers:
                self._defer()
            self.execute("UPDATE passages SET live = 1 WHERE NOT live")
            filters.update(self.connection)
            if "terms" in self.new:
                keywords.update(self.connection, anew=self.new["terms"] != self.settings.get("terms"))
            if is_unscrubbed or self.execute("SELECT 1 FROM dropped LIMIT 1").fetchall():
                # FTS5 only marks a passage's words as deleted, until it merges its lists.
                self.execute("INSERT INTO keywords (keywords) VALUES ('optimize')")
            self.put_settings({**self.new, "version": INDEX_VERSION})
        if is_unscrubbed or loses_document:
            # `secure_delete` wipes a row, but not the copy that may have stayed behind when it once moved to another
            # page. Rewriting the whole file is too slow to do after every edit.
            self.execute("VACUUM")


def _remove_if_damaged(folder: Path) -> None:
    try:
        with naming_damage(folder), closing(Store(folder)) as store:
            if store.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                return
    except Damaged:
        pass
    logger.warning("%s was damaged, so nothing of it is used again.", folder / STORE_FILE)
    for suffix in ("-wal", "-shm", "-journal"):
        (folder / (STORE_FILE + suffix)).unlink(missing_ok=True)
    os.truncate(folder / STORE_FILE, 0)  # the file keeps its permissions


@contextmanager
def writing(folder: Path, replace_damaged: bool = False) -> Iterator[StoreWriter]:
    """The only writer. Its failures name its file: on a full disk, SQLite itself says only "disk I/O error"."""
    if not is_index(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / STORE_FILE).touch()  # SQLite would make it with mode 644 at most, whatever the umask
    try:
        with only_writer(folder / STORE_FILE), naming_damage(folder):
            if replace_damaged:
                _remove_if_damaged(folder)
            with closing(StoreWriter(folder)) as store:
                store.begin()
                yield store
    except (sqlite3.IntegrityError, sqlite3.ProgrammingError):  # these would be faults of ours
        raise
    except sqlite3.DatabaseError as error:
        raise OSError(errno.EIO, str(error), str(folder / STORE_FILE)) from error


def try_to_relist(folder: Path) -> None:
    """Lists the passages' words anew, unless the index is read-only or another writer has it."""
    with suppress(UserError, OSError), writing(folder) as store, store.connection:
        logger.info("Listing the words of %s, since it has none that match today's questions.", folder)
        keywords.update(store.connection, anew=True)
        store.put_settings({"terms": keywords.TERMS})
