"""Keeps passages' vectors in the user's cache, by model and content, so that no folder embeds what another has.

It holds no text. It is only ever a saving: if it cannot be read or written, the vectors are computed again.
"""

import hashlib
import json
import logging
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from triptych.files.cache import cache_part, make_private
from triptych.retrieval.index.store import DAMAGE, IS_LISTED, listed

MOST_BYTES = 2**29  # about 250,000 passages of the default model. Past it, those that were last used longest ago go

_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS vectors (key INTEGER PRIMARY KEY, checksum INTEGER, numbers BLOB);
    CREATE TABLE IF NOT EXISTS uses (key INTEGER, user TEXT, time REAL, PRIMARY KEY (key, user)) WITHOUT ROWID;
"""

logger = logging.getLogger(__name__)


def key_of(*values: object) -> int:
    """A digest that fits one of SQLite's integers."""
    return int.from_bytes(hashlib.blake2b(json.dumps(values).encode(), digest_size=8).digest(), signed=True)


@contextmanager
def _transaction() -> Iterator[sqlite3.Connection]:
    """An error of SQLite's ends the block, and is not raised."""
    path = cache_part("vectors") / "vectors-1.sqlite"  # the number is the format's version
    make_private(path.parent)
    path.touch(0o600)
    try:
        with closing(sqlite3.connect(path, timeout=10)) as connection, connection:
            with suppress(sqlite3.DatabaseError):  # the block then fails too
                connection.executescript(_SCHEMA)
            yield connection
    except sqlite3.DatabaseError as error:
        logger.debug("The cache of vectors failed: %s", error)
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in DAMAGE:
            path.unlink(missing_ok=True)


class VectorCache:
    """The vectors of one `model`, which is any digest of it, on behalf of the index named `user`."""

    def __init__(self, model: int, user: str) -> None:
        self._model, self._user = model, user

    def _note_uses(self, connection: sqlite3.Connection, keys: Iterable[int]) -> None:
        uses = ((key ^ self._model, self._user, time.time()) for key in keys)
        connection.executemany("REPLACE INTO uses VALUES (?, ?, ?)", uses)

    def get(self, keys: Iterable[int]) -> dict[int, bytes]:
        found, wanted = {}, listed(key ^ self._model for key in keys)
        with _transaction() as connection:
            rows = connection.execute(f"SELECT * FROM vectors WHERE key {IS_LISTED}", (wanted,))
            found = {key ^ self._model: numbers for key, checksum, numbers in rows if zlib.crc32(numbers) == checksum}
            self._note_uses(connection, found)
        return found

    def put(self, vectors: Mapping[int, bytes]) -> None:
        with _transaction() as connection:
            rows = ((key ^ self._model, zlib.crc32(numbers), numbers) for key, numbers in vectors.items())
            connection.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", rows)
            self._note_uses(connection, vectors)
            (size,) = connection.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
            if size > MOST_BYTES:
                oldest = "SELECT key FROM uses GROUP BY key ORDER BY max(time) LIMIT (SELECT count(*) / 8 FROM vectors)"
                connection.execute(f"DELETE FROM vectors WHERE key IN ({oldest})")
                connection.execute("DELETE FROM uses WHERE key NOT IN (SELECT key FROM vectors)")


def forget_vectors(user: str) -> None:
    """Removes the vectors that no other index has used."""
    with _transaction() as connection:
        if connection.execute("DELETE FROM uses WHERE user = ?", (user,)).rowcount:
            connection.execute("DELETE FROM vectors WHERE key NOT IN (SELECT key FROM uses)")
