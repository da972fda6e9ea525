"""Chooses the rows that training keeps back to calibrate on, and remembers which rows a model was trained on.

The error bound is about future rows, so the held-out rows must be a fair sample of them, in which a text has the same
share as in the file. They are therefore drawn one by one, at random, whatever their text. That leaves the question of
what becomes of a drawn row's copies, the other rows with the same text.

- A text with a few copies is mostly an accident of how the file was put together. A model that had learned it by heart
  would look better than it is, so its other copies are kept out of training too.
- A text with many copies will come up again, and the model should learn it. Its other copies stay in training.

With groups, whole groups are drawn, and calibration takes one row of each.
"""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from triptych.decisions.examples import Example
from triptych.errors import UserError
from triptych.files.text import read_json
from triptych.files.writing import write_json

DEFAULT_SHARE = 0.1
LARGEST_DEFAULT_SHARE = 0.25
FEW_ROWS_AN_OPTION = 15
FREQUENT_COPIES = 10  # from here on, a tenth of the file is expected to hold a copy of the text
TRAINED_ROWS = "trained_rows.json"  # never published, since its digests tell whether a given row was in the data
TRAINED_ROWS_VERSION = 1

logger = logging.getLogger(__name__)


class Split(NamedTuple):
    training: list[Example]
    held_out: list[Example]
    is_fair_sample: bool = True


def read_trained_rows(folder: Path) -> set[str] | None:
    if not (folder / TRAINED_ROWS).is_file():
        return None
    stored = read_json(folder / TRAINED_ROWS)
    if stored["version"] > TRAINED_ROWS_VERSION:
        raise UserError(f"{folder / TRAINED_ROWS} is of a newer version than this code reads; upgrade it")
    return set(stored["digests"])


def write_trained_rows(folder: Path, digests: Iterable[str]) -> None:
    write_json(folder / TRAINED_ROWS, {"version": TRAINED_ROWS_VERSION, "digests": sorted(digests)})


def _wanted_rows(rows: int, share: float | None, needed: int) -> int:
    if share is not None:
        return round(share * rows)
    return 0 if needed > LARGEST_DEFAULT_SHARE * rows else max(needed, round(DEFAULT_SHARE * rows))


def _in_drawing_order(units: dict[tuple[object, ...], list[Example]], seed: int) -> list[list[Example]]:
    """Shuffled by a hash of each unit's key. If the rows have times, the latest come first."""
    order = [units[key] for key in sorted(units, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())]
    return sorted(order, key=lambda unit: min(example.time or 0 for example in unit), reverse=True)


def _units(examples: Sequence[Example]) -> dict[tuple[object, ...], list[Example]]:
    """What can be drawn: each group, and each row outside any group."""
    units: dict[tuple[object, ...], list[Example]] = defaultdict(list)
    earlier_copies = Counter[str]()
    for example in examples:
        if example.group:
            units["group", example.group].append(example)
        else:
            units["row", example.digest, earlier_copies[example.digest]].append(example)
            earlier_copies[example.digest] += 1
    return units


def _remaining(examples: Sequence[Example], removed: set[int]) -> list[Example]:
    if len(removed) == len(examples):
        raise UserError("the calibration split leaves no rows to train on; lower --holdout, or use a finer --group")
    return [example for example in examples if id(example) not in removed]


def split(
    examples: Sequence[Example],
    share: float | None,
    needed: int,
    seed: int,
    already_trained: set[str],
    quiet: bool = False,
) -> Split:
    """Holds out `share` of each task's rows. With None, that is a tenth, or more to get the `needed` draws.

    `already_trained` are the digests of the rows that the starting model was trained on.
    """
    copies: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        copies[example.digest].append(example)
    frequent = {digest for digest, rows in copies.items() if len(rows) >= FREQUENT_COPIES}

    rows = Counter(example.task for example in examples)
    rows_lacking = {task: _wanted_rows(count, share, needed) for task, count in rows.items()}
    # How many draws would use up a task's rows: one for each group, each rare text, and each copy of a frequent text.
    separate = {(e.task, e.group or (id(e) if e.digest in frequent else e.digest)) for e in examples}
    possible = Counter(task for task, _ in separate)
    draws_lacking = {
        task: needed if share is None and needed <= LARGEST_DEFAULT_SHARE * possible[task] else 0 for task in rows
    }
    for task in rows:
        if share is None and not rows_lacking[task]:
            logger.warning(
                "The task %r stays uncalibrated: calibration needs %d held-out rows, which by default takes a file of "
                "%d, and it has %d. Pass --holdout, or run `triptych mimir calibrate` on new rows.",
                task, needed, math.ceil(needed / LARGEST_DEFAULT_SHARE), rows[task],
            )  # fmt: skip

    held_out: list[Example] = []
    removed: set[int] = set()
    known_copies_drawn = Counter[str]()
    for unit in _in_drawing_order(_units(examples), seed):
        first, tasks = unit[0], {example.task for example in unit}
        known = [example.digest for example in unit if example.digest in already_trained]
        if all(rows_lacking[task] <= 0 and draws_lacking[task] <= 0 for task in tasks) or not frequent >= set(known):
            continue
        if len(known) == len(unit):
            # An earlier run learned this frequent text. Calibration needs it in the sample, but counts only new rows.
            known_copies_drawn[first.digest] += 1
            if 2 * known_copies_drawn[first.digest] <= len(copies[first.digest]):
                held_out += unit
                removed.update(map(id, unit))
            continue
        held_out += unit
        is_rare_text = not first.group and first.digest not in frequent
        for example in [copy for copy in copies[first.digest] if not copy.group] if is_rare_text else unit:
            if id(example) not in removed:
                removed.add(id(example))
                rows_lacking[example.task] -= 1
        for task in tasks:
            draws_lacking[task] -= 1

    if not quiet and (unused := len(removed) - len(held_out)):
        logger.info("%d copies of held-out rows are kept out of training too.", unused)
    if not quiet and (repeated := sum(example.digest in frequent and not example.group for example in held_out)):
        logger.info(
            "%d held-out rows have a text that is frequent in the file, and that the model is trained on too. If such "
            "copies were made, and will not come up again, name the text's column with --group.", repeated,
        )  # fmt: skip
    return Split(_remaining(examples, removed), held_out)


def split_sparing_rare_classes(
    examples: Sequence[Example], share: float | None, needed: int, seed: int, already_trained: set[str]
) -> Split:
    """As `split`, but by default a choice with only a few rows for each option keeps them all to learn from.

    Holding some out would cost much accuracy, and so weak a model would seldom pass calibration.
    """
    rows = Counter(example.task for example in examples)
    scarce = {
        example.task
        for example in examples
        if example.decision["type"] == "choice"
        and rows[example.task] < FEW_ROWS_AN_OPTION * len(example.record.candidates)
    }
    if share is not None or not scarce:
        return split(examples, share, needed, seed, already_trained)
    for task in sorted(map(str, scarce)):
        logger.warning(
            "The task %r stays uncalibrated: with under %d rows an option, all are needed to learn from. Pass "
            "--holdout, or run `triptych mimir calibrate` on new rows.", task, FEW_ROWS_AN_OPTION,
        )  # fmt: skip
    others = [example for example in examples if example.task not in scarce]
    parts = split(others, share, needed, seed, already_trained) if others else Split([], [])
    return parts._replace(training=parts.training + [example for example in examples if example.task in scarce])


def split_as_first_release(
    examples: Sequence[Example], share: float | None, needed: int, seed: int, already_trained: set[str]
) -> Split:
    """Only for resuming that release's runs. It kept all copies of a text on one side, however frequent."""
    units: dict[tuple[object, ...], list[Example]] = defaultdict(list)
    for example in examples:
        units[("group", example.group) if example.group else ("row", example.digest)].append(example)
    lacking = {task: _wanted_rows(rows, share, needed) for task, rows in Counter(e.task for e in examples).items()}
    held_out: list[Example] = []
    for unit in _in_drawing_order(units, seed):
        if any(lacking[e.task] > 0 for e in unit) and not any(e.digest in already_trained for e in unit):
            held_out += unit
            for example in unit:
                lacking[example.task] -= 1
    has_copies = any(len(unit) > 1 and not unit[0].group for unit in units.values())
    return Split(_remaining(examples, set(map(id, held_out))), held_out, is_fair_sample=not has_copies)
