"""Chooses the rows that training keeps back to calibrate on.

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
from collections.abc import Sequence

from triptych.decisions.data.rows import Row, by_task
from triptych.errors import UserError

DEFAULT_SHARE = 0.1
LARGEST_DEFAULT_SHARE = 1 / 3
LEAST_OF_WANTED = 0.6
FEW_ROWS_AN_OPTION = 15
FREQUENT_COPIES = 10  # from here on, a tenth of the file is expected to hold a copy of the text

logger = logging.getLogger(__name__)


def _default_draws(available: int, wanted: int) -> int:
    """As many as calibration wants, within a third of the file. Zero if that leaves it too few to pass."""
    draws = min(wanted, int(LARGEST_DEFAULT_SHARE * available))
    return draws if draws >= LEAST_OF_WANTED * wanted else 0


def _wanted_rows(task: str, rows: Sequence[Row], share: float | None, wanted: int) -> int:
    """With a few rows an option, holding some out costs much accuracy, and so weak a model would seldom pass."""
    if share is not None:
        return round(share * len(rows))
    options = max(len(row.record.candidates) for row in rows) * (rows[0].decision["type"] == "choice")
    fewest = max(FEW_ROWS_AN_OPTION * options, math.ceil(LEAST_OF_WANTED * wanted) / LARGEST_DEFAULT_SHARE)
    if len(rows) >= fewest:
        return max(_default_draws(len(rows), wanted), round(DEFAULT_SHARE * len(rows)))
    logger.warning(
        "The task %r stays uncalibrated: by default, rows are kept back for that from a file of %d, and it has %d. "
        "Pass --holdout, or run `triptych mimir calibrate` on new rows.", task, fewest, len(rows),
    )  # fmt: skip
    return 0


def _units(rows: Sequence[Row], seed: int) -> list[list[Row]]:
    """Each group, and each row outside any group, in the order of drawing: shuffled, but the latest first."""
    units: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    earlier_copies = Counter[str]()
    for row in rows:
        if row.group:
            units["group", row.group].append(row)
        else:
            units["row", row.digest, earlier_copies[row.digest]].append(row)
            earlier_copies[row.digest] += 1
    shuffled = [units[key] for key in sorted(units, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())]
    return sorted(shuffled, key=lambda unit: min(row.time or 0 for row in unit), reverse=True)


def split(
    rows: Sequence[Row], share: float | None, wanted: int, seed: int, already_trained: set[str], quiet: bool = False
) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and those held out: `share` of each task's, or else a tenth, or the `wanted` draws.

    `already_trained` are the digests of the rows that the starting model was trained on.
    """
    copies: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        copies[row.digest].append(row)
    frequent = {digest for digest, alike in copies.items() if len(alike) >= FREQUENT_COPIES}

    rows_lacking = {task: _wanted_rows(task, members, share, wanted) for task, members in by_task(rows).items()}
    # How many draws would use up a task's rows: one for each group, each rare text, and each copy of a frequent text.
    separate = {(str(row.task), row.group or (id(row) if row.digest in frequent else row.digest)) for row in rows}
    possible = Counter(task for task, _ in separate if share is None and rows_lacking[task])
    draws_lacking = {task: _default_draws(possible[task], wanted) for task in rows_lacking}

    held_out: list[Row] = []
    removed: set[int] = set()
    known_copies_drawn = Counter[str]()
    for unit in _units(rows, seed):
        first, tasks = unit[0], {str(row.task) for row in unit}
        known = [row.digest for row in unit if row.digest in already_trained]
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
        for row in [copy for copy in copies[first.digest] if not copy.group] if is_rare_text else unit:
            if id(row) not in removed:
                removed.add(id(row))
                rows_lacking[str(row.task)] -= 1
        for task in tasks:
            draws_lacking[task] -= 1

    if not quiet and (unused := len(removed) - len(held_out)):
        logger.info("%d copies of held-out rows are kept out of training too.", unused)
    if not quiet and (repeated := sum(row.digest in frequent and not row.group for row in held_out)):
        logger.info(
            "%d held-out rows have a text that is frequent in the file, and that the model is trained on too. If such "
            "copies were made, and will not come up again, name the text's column with --group.", repeated,
        )  # fmt: skip
    if len(removed) == len(rows):
        raise UserError("the calibration split leaves no rows to train on; lower --holdout, or use a finer --group")
    return [row for row in rows if id(row) not in removed], held_out
