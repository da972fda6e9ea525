"""An index's passages, their vectors, their keywords and its settings, in one SQLite file.

Any other file is derived from this one. This module reads it, and `staging` changes it.
"""

import json
import os
import re
import sqlite3
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast
from urllib.parse import quote

import numpy as np

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index.migration import as_of_today

STORE_FILE = "passages.sqlite"
INDEX_VERSION = 4
BUSY_SECONDS = 600
# Rows are never reused, so all that a writer has staged comes after the last live one. This spares reading the texts.
LAST_LIVE = "ifnull((SELECT row FROM passages WHERE live ORDER BY row DESC LIMIT 1), 0)"
IS_LIVE = f"row <= {LAST_LIVE}"
IS_LISTED = "IN (SELECT value FROM json_each(?))"  # its parameter comes from `listed`
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def listed(values: Iterable[object]) -> str:
    return json.dumps(list(values), ensure_ascii=False)


def numbers_in(joined: str | None) -> np.ndarray:
    """Reads what `group_concat` made of whole numbers. That spares Python a tuple for each of them."""
    return np.fromstring(joined or "", np.int64, sep=",")


def rows_of(connection: sqlite3.Connection, source: str, *values: object) -> np.ndarray:
    """`source` is what follows FROM in the query."""
    return numbers_in(connection.execute(f"SELECT group_concat(row) FROM {source}", values).fetchone()[0])


class Damaged(UserError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({cause}); `triptych dpr index` with --overwrite makes it again")


class KnownFile(NamedTuple):
    """A file as it was when the index last read it."""

    stamp: str | None  # changes with the file. It is None if the index has no record of the file's folder
    reason: str | None = None  # why it was not read wholly
    failed: bool = False


class IndexSettings(TypedDict, total=False):
    """The `settings` table, which is empty until the first writer has finished."""

    version: int
    model: str  # the folder or repo id where a search finds the model
    fingerprint: dict[str, Any]
    salt: str  # goes into each passage's digest. It changes when all the passages need new vectors
    precision: str  # what the latest vectors were computed in
    backend: str  # and with
    truncate: bool  # whether only the start of a long passage is embedded
    root: str  # the folder that files are named from, if there is one
    root_from_index: str
    kind: str
    hybrid: bool  # whether a search uses keywords too, unless it says otherwise
    keyword_weight: float | None  # None: by each question's evidence
    terms: str  # the `keywords.TERMS` of the keyword index, if there is one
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
        if not self.execute("SELECT 1 FROM sqlite_master WHERE name = 'settings'").fetchone():
            return
        settings = {name: json.loads(value) for name, value in self.execute("SELECT name, value FROM settings")}
        if (version := settings.get("version", INDEX_VERSION)) > INDEX_VERSION:
            raise UserError(f"{self.path} is of a newer version than this code reads; upgrade it")
        if version < INDEX_VERSION:
            settings = as_of_today(self.connection, settings, self.path)
        self.settings = cast(IndexSettings, settings)

    def require_model(self, fingerprint: dict[str, Any]) -> None:
        """Vectors of two different models cannot be compared."""
        model, stored = self.settings["model"], self.settings["fingerprint"]
        if changed := [name for name in stored | fingerprint if stored.get(name) != fingerprint.get(name)]:
            raise UserError(
                f"{self.folder} was made by another model ({model}, as it was then; it differs in "
                f"{', '.join(changed)}). Use that model, or index again with --overwrite"
            )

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

    def passage_at(self, place: str) -> Passage | None:
        """The one with this id. For FILE or FILE:LINE, the one that holds that line, or else the file's first."""
        name, _, line = place.rpartition(":")
        name, number = (name, int(line)) if re.fullmatch("[0-9]{1,9}", line) else (place, 1)
        in_file = self._passages("live AND file = ?", name)
        by_line = sorted(in_file, key=lambda passage: (passage.line or 1, -passage.number))
        before = [passage for passage in by_line if (passage.line or 1) <= number]
        return next(chain(self._passages("live AND id = ?", place), reversed(before), by_line), None)

    def passages_of(self, document: str) -> list[Passage]:
        """In the order in which the file or the row has them."""
        return sorted(self._passages("live AND document = ?", document), key=lambda passage: passage.number)

    def count(self) -> int:
        query = f"SELECT (SELECT count(*) FROM passages) - count(*) FROM passages WHERE row > {LAST_LIVE}"
        return self.execute(query).fetchone()[0]

    def count_waiting(self) -> int:
        """The live passages that have no vectors yet."""
        return self.execute("SELECT count(*) FROM waiting").fetchone()[0]

    def waiting_keys(self) -> list[int]:
        return [key for (key,) in self.execute("SELECT DISTINCT key FROM waiting")]

    def waiting(self, count: int, rows: Sequence[int] | None = None) -> dict[int, Passage]:
        """The next passages to embed, or those among `rows`, by the key of their content."""
        among = "" if rows is None else f"WHERE row IN ({', '.join(map(str, rows))})"
        found = self.execute(f"SELECT key, row FROM waiting {among} ORDER BY is_late, row LIMIT ?", (count,))
        return {key: self.passage(row) for key, row in found.fetchall()}

    def files(self) -> dict[str, KnownFile]:
        return {name: KnownFile(*known) for name, *known in self.execute("SELECT * FROM files")}

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        """Those of the first windows, in the order of `rows`."""
        numbers = bytearray()
        for row in rows.tolist():
            numbers += self.execute("SELECT vector FROM vectors WHERE row = ?", (row,)).fetchone()[0]
        return np.frombuffer(numbers, "<f4").reshape(len(rows), -1)

    def _vectors(self, table: str, condition: str, *values: object) -> tuple[np.ndarray, np.ndarray]:
        rows, numbers = array("q"), bytearray()
        for row, vector in self.execute(f"SELECT row, vector FROM {table} WHERE {condition} ORDER BY row", values):
            rows.append(row)
            numbers += vector
        return np.array(rows, np.int64), np.frombuffer(numbers, "<f4").reshape(len(rows), -1 if rows else 0)

    def live_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The live passages' rows, in rising order, and the vectors of their first windows."""
        return self._vectors("vectors", IS_LIVE)

    def windows(self, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The same for the further windows of `rows`, or of all live passages. A row recurs for each."""
        chosen = (IS_LIVE,) if rows is None else (f"row {IS_LISTED}", listed(rows.tolist()))
        return self._vectors("windows", *chosen)


def is_index(folder: PathLike) -> bool:
    return (Path(folder) / STORE_FILE).is_file()


@contextmanager
def naming_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in DAMAGE:
            raise Damaged(folder / STORE_FILE, error) from None
        raise


@contextmanager
def reading(folder: PathLike, hold_still: bool = True, may_be_unfinished: bool = False) -> Iterator[Store]:
    """With `hold_still`, all that the block reads belongs to one moment, and a writer cannot begin or end within it."""
    if not is_index(folder):
        raise UserError(f"{folder} is not an index: it has no {STORE_FILE}")
    with naming_damage(Path(folder)), closing(Store(Path(folder))) as store:
        if hold_still:
            store.execute("BEGIN")
        store.load_settings()
        if not store.settings and not may_be_unfinished:
            raise UserError(f"{folder} is unfinished; repeat the `triptych dpr index` command to continue it")
        yield store
