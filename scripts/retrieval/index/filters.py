"""Chooses the passages that a search may return, by their metadata and by their files' paths."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from triptych.errors import UserError
from triptych.files.text import Json
from triptych.retrieval.documents.listing.globs import Globs
from triptych.retrieval.documents.passages import checked_text
from triptych.retrieval.index.store import IS_LISTED, listed, rows_of

# `details` has what a passage carries besides the fields that its digest covers, so a change there embeds nothing.
# `fields` has the same metadata, in the form in which a filter looks it up.
SCHEMA = """
    CREATE TABLE IF NOT EXISTS details (row INTEGER PRIMARY KEY, page INTEGER, metadata TEXT);
    CREATE TABLE IF NOT EXISTS fields (key TEXT, value TEXT, row INTEGER, PRIMARY KEY (key, value, row)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS by_row ON fields (row);
    CREATE INDEX IF NOT EXISTS by_file ON passages (file, live) WHERE file NOT NULL;
"""
OWN_KEYS = ("id", "document", "title", "file")  # a passage's own fields, for keys that no metadata has
NAMED_KEYS = 20

Value = str | int | float | bool
Where = Mapping[str, Value | Iterable[Value]]


def _spelled(value: Value) -> str:
    """Values are compared as text, since a table's cell and a command line have no types."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value)


def _fields(value: Json, key: str = "") -> Iterator[tuple[str, str]]:
    """A list counts as each of its items. The keys of an object inside another are joined by a dot."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _fields(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, key)
    elif value is not None:
        yield key, _spelled(value)


def update(connection: sqlite3.Connection) -> None:
    """Stores the details of a change's passages, within the caller's transaction."""
    execute = connection.execute
    execute(
        "INSERT INTO revised SELECT row FROM kept LEFT JOIN details USING (row) "
        "WHERE kept.page IS NOT details.page OR kept.metadata IS NOT details.metadata"
    )
    for table in ("details", "fields"):
        execute(f"DELETE FROM {table} WHERE row IN (SELECT row FROM dropped UNION SELECT row FROM revised)")
    execute("INSERT INTO details SELECT row, page, metadata FROM kept WHERE row IN revised")
    revised = execute("SELECT row, metadata FROM kept WHERE row IN revised AND metadata IS NOT NULL")
    fields = ((key, value, row) for row, metadata in revised for key, value in _fields(json.loads(metadata)))
    connection.executemany("INSERT OR IGNORE INTO fields VALUES (?, ?, ?)", fields)


def _values(key: str, given: object) -> tuple[str, ...]:
    several = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else [given]
    values = [value.item() if isinstance(value, np.generic) else value for value in several]
    if not all(isinstance(value, Value) for value in values):
        raise UserError(f"where: {key} must be a text, a number, a boolean or a list of those, not {given!r:.60}")
    return tuple(checked_text(_spelled(value), "a value", "--where") for value in values)  # type: ignore[arg-type]


class Filter(NamedTuple):
    """A passage must have one of the values of every key, and its file must match one of the globs."""

    where: tuple[tuple[str, tuple[str, ...]], ...]
    globs: tuple[str, ...] | None
    without: tuple[str, ...] = ()  # files whose passages never pass

    @classmethod
    def of(cls, where: Where | None, path: str | Iterable[str] | None, without: tuple[str, ...] = ()) -> Self | None:
        if where is not None and not isinstance(where, Mapping):
            raise UserError(f"where must be a dict such as {{'team': 'billing'}}, not {where!r:.60}")
        if not where and path is None and not without:
            return None
        wanted = [(checked_text(key, "a key", "--where"), _values(key, given)) for key, given in (where or {}).items()]
        return cls(tuple(wanted), None if path is None else (path,) if isinstance(path, str) else tuple(path), without)


def _rows_where(connection: sqlite3.Connection, key: str, values: Iterable[str]) -> np.ndarray:
    if connection.execute("SELECT 1 FROM fields WHERE key = ?", (key,)).fetchone():
        return rows_of(connection, f"fields WHERE key = ? AND value {IS_LISTED}", key, listed(values))
    if key in OWN_KEYS:
        return rows_of(connection, f"passages WHERE live AND {key} {IS_LISTED}", listed(values))
    if key == "page":
        return rows_of(connection, f"details WHERE CAST(page AS TEXT) {IS_LISTED}", listed(values))
    known = [name for (name,) in connection.execute("SELECT DISTINCT key FROM fields LIMIT ?", (NAMED_KEYS,))]
    raise UserError(f"no passage has the key {key!r}; the keys include {', '.join([*known, *OWN_KEYS, 'page'])}")


def _rows_under(connection: sqlite3.Connection, patterns: tuple[str, ...]) -> np.ndarray:
    files = [file for (file,) in connection.execute("SELECT DISTINCT file FROM passages WHERE file NOT NULL AND live")]
    if not files:
        raise UserError("--path chooses among a folder's files, but this index holds only rows; use --where")
    globs = Globs(patterns)
    matching = listed(file for file in files if globs.matching(file))
    return rows_of(connection, f"passages WHERE live AND file {IS_LISTED}", matching)


def allowed_rows(connection: sqlite3.Connection, wanted: Filter) -> np.ndarray:
    """By row: whether it passes."""
    last = connection.execute("SELECT row FROM passages WHERE live ORDER BY row DESC LIMIT 1").fetchone()
    if last is None:  # an empty index has no keys, so it cannot tell a wrong one
        return np.zeros(1, bool)
    conditions = [_rows_where(connection, key, values) for key, values in wanted.where]
    if wanted.without:
        others = f"passages WHERE live AND ifnull(file, '') NOT {IS_LISTED}"
        conditions.append(rows_of(connection, others, listed(wanted.without)))
    if wanted.globs is not None:
        conditions.append(_rows_under(connection, wanted.globs))
    masks = np.zeros((len(conditions), last[0] + 1), bool)
    for mask, rows in zip(masks, conditions):
        mask[rows] = True
    return np.logical_and.reduce(masks)
