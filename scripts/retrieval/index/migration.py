"""Opens an index of an earlier version as one of today's. No other module knows the difference.

Nothing is written, so a read-only index opens too. The next update stores it in today's version.
"""

import hashlib
import json
import sqlite3
from pathlib import Path
from typing import Any

from triptych.options import TORCH
from triptych.retrieval.documents.passages import Document, Passage

VERSION_1_IDS = ("_id", "id", "docid", "qid", "query_id")  # the only columns that it took a row's id from
# The tables that were added since. A connection gets an empty temporary one for each that its file lacks.
_LATER_TABLES = {
    "details": "row INTEGER PRIMARY KEY, page INTEGER, metadata TEXT",
    "fields": "key TEXT, value TEXT, row INTEGER",
    "windows": "row INTEGER, vector BLOB",
    "waiting": "row INTEGER PRIMARY KEY, key INTEGER, is_late INTEGER",
}


def as_of_today(connection: sqlite3.Connection, settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns the settings with those that their version lacks."""
    for name in _LATER_TABLES.keys() - {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}:
        connection.execute(f"CREATE TEMP TABLE {name} ({_LATER_TABLES[name]})")
    if settings["version"] == 1:  # it has no keywords. Any index may be without them, and then has no `terms`
        revision = f"{settings['generation']} {path.stat().st_mtime_ns}"
        settings = settings | {"hybrid": False, "backend": TORCH, "revision": revision}
    if settings["version"] <= 2:  # its fingerprint held the precision too, and its passages were truncated
        whole = settings["fingerprint"]
        settings = settings | {
            "fingerprint": {name: value for name, value in whole.items() if name not in ("precision", "backend")},
            "salt": hashlib.blake2b(json.dumps(whole).encode(), digest_size=16).hexdigest(),
            "precision": whole["precision"],
            "keyword_weight": 0.5,
            "truncate": True,
        }
    return settings


def version_1_id(document: Document) -> str | None:
    """The id that version 1 gave this row. An index keeps such an id until the row is indexed again."""
    row = document.row or {}
    given = next((row[key] for key in VERSION_1_IDS if key in row), None)
    title, text = row.get("title") or "", row.get("text", row.get("contents"))
    if given is not None:
        return str(given)
    return Passage("", title, text).content_id() if isinstance(title, str) and isinstance(text, str) else None
