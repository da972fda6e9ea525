"""Digests of the rows that a model was trained on, so that figures can leave those rows out."""

from collections.abc import Iterable
from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import read_json
from triptych.files.writing import write_json

TRAINED_ROWS = "trained_rows.json"  # never published, since its digests tell whether a given row was in the data
TRAINED_ROWS_VERSION = 1


def read_trained_rows(folder: Path) -> set[str] | None:
    if not (folder / TRAINED_ROWS).is_file():
        return None
    stored = read_json(folder / TRAINED_ROWS)
    if not isinstance(stored, dict) or stored.get("version") != TRAINED_ROWS_VERSION or "digests" not in stored:
        raise UserError(f"{folder / TRAINED_ROWS} is damaged, or of a newer version than this code reads")
    return set(stored["digests"])


def write_trained_rows(folder: Path, digests: Iterable[str]) -> None:
    write_json(folder / TRAINED_ROWS, {"version": TRAINED_ROWS_VERSION, "digests": sorted(digests)})
