"""Keeps the rows that train a model apart from those that calibrate it."""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from triptych.decisions.examples import Example
from triptych.errors import UserError
from triptych.files.text import read_json
from triptych.files.writing import write_json

DEFAULT_SHARE = 0.1
LARGEST_DEFAULT_SHARE = 0.25
TRAINED_ROWS = "trained_rows.json"  # stays local: its digests would tell whether a given row was in the data
TRAINED_ROWS_VERSION = 1

logger = logging.getLogger(__name__)


def read_trained_rows(folder: Path) -> set[str] | None:
    if not (folder / TRAINED_ROWS).is_file():
        return None
    stored = read_json(folder / TRAINED_ROWS)
    if stored["version"] > TRAINED_ROWS_VERSION:
        raise UserError(f"{folder / TRAINED_ROWS} is of a newer version than this code reads; upgrade it")
    return set(stored["digests"])


def write_trained_rows(folder: Path, digests: Iterable[str]) -> None:
    write_json(folder / TRAINED_ROWS, {"version": TRAINED_ROWS_VERSION, "digests": sorted(digests)})


def _wanted(task: str | None, rows: int, share: float | None, needed: int) -> int:
    if share is not None:
        return round(share * rows)
    if needed > LARGEST_DEFAULT_SHARE * rows:
        logger.warning(
            "The task %r stays uncalibrated: calibration needs %d held-out rows, which by default takes a file of "
            "%d, and it has %d. Pass --holdout, or run `triptych mimir calibrate` on new rows.",
            task, needed, math.ceil(needed / LARGEST_DEFAULT_SHARE), rows,
        )  # fmt: skip
        return 0
    return max(needed, round(DEFAULT_SHARE * rows))


def split(
    examples: Sequence[Example], share: float | None, needed: int, seed: int, already_trained: set[str]
) -> tuple[list[Example], list[Example]]:
    """Training rows and held-out rows. A group stays on one side, and so do equal rows outside any group."""
    units: dict[tuple[str, str], list[Example]] = defaultdict(list)
    for example in examples:
        units[("group", example.group) if example.group else ("row", example.digest)].append(example)
    order = sorted(units, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())
    if examples[0].time is not None:
        order.sort(key=lambda key: min(example.time for example in units[key]), reverse=True)
    lacking = {task: _wanted(task, rows, share, needed) for task, rows in Counter(e.task for e in examples).items()}
    held_out: list[Example] = []
    for key in order:
        unit = units[key]
        if any(lacking[e.task] > 0 for e in unit) and not any(e.digest in already_trained for e in unit):
            held_out += unit
            for example in unit:
                lacking[example.task] -= 1
    held = set(map(id, held_out))
    training = [example for example in examples if id(example) not in held]
    if not training:
        raise UserError("the calibration split leaves no rows to train on; lower --holdout, or use a finer --group")
    return training, held_out
