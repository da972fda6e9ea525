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


def from_version_1(connection: sqlite3.Connection, settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """Gives the connection the tables that version 1 lacks, and returns the settings with those that it lacks.

    It has no keywords either. Any index may be without them, and says so by having no `terms`.
    """
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'details'").fetchone():  # a writer adds them
        connection.execute("CREATE TEMP TABLE details (row INTEGER PRIMARY KEY, page INTEGER, metadata TEXT)")
        connection.execute("CREATE TEMP TABLE fields (key TEXT, value TEXT, row INTEGER)")
    revision = f"{settings['generation']} {path.stat().st_mtime_ns}"
    return settings | {"hybrid": False, "backend": TORCH, "revision": revision}


def from_version_2(connection: sqlite3.Connection, settings: dict[str, Any]) -> dict[str, Any]:
    """Its fingerprint held the precision too, and its passages were truncated. It has no record of its folders."""
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'windows'").fetchone():
        connection.execute("CREATE TEMP TABLE windows (row INTEGER, vector BLOB)")
    whole = settings["fingerprint"]
    return settings | {
        "fingerprint": {name: value for name, value in whole.items() if name not in ("precision", "backend")},
        "salt": hashlib.blake2b(json.dumps(whole).encode(), digest_size=16).hexdigest(),
        "precision": whole["precision"],
        "keyword_weight": 0.5,
        "truncate": True,
    }


def from_version_3(connection: sqlite3.Connection) -> None:
    """All its passages have vectors."""
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'waiting'").fetchone():
        connection.execute("CREATE TEMP TABLE waiting (row INTEGER PRIMARY KEY, key INTEGER, is_late INTEGER)")


def version_1_id(document: Document) -> str | None:
    """The id that version 1 gave this row. An index keeps such an id until the row is indexed again."""
    row = document.row or {}
    given = next((row[key] for key in VERSION_1_IDS if key in row), None)
    title, text = row.get("title") or "", row.get("text", row.get("contents"))
    if given is not None:
        return str(given)
    return Passage("", title, text).content_id() if isinstance(title, str) and isinstance(text, str) else None
