"""Calibrates a saved model on labelled rows, and stores the result in its config.json."""

import json
import logging
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

from triptych.decisions.data import reading
from triptych.decisions.data.held_data import Data, as_file
from triptych.decisions.data.new_tasks import assign_tasks
from triptych.decisions.data.rows import Row, by_task
from triptych.decisions.folder.task_card import refresh_card
from triptych.decisions.kind import MIMIR
from triptych.decisions.measuring import guarantees
from triptych.decisions.measuring.class_bounds import check_recalls
from triptych.decisions.measuring.task_calibration import calibrate_tasks
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import GUARANTEE_DEFAULTS, Guarantee
from triptych.errors import UserError
from triptych.files.locks import only_writer
from triptych.files.text import PathLike, read_json
from triptych.files.writing import write_json, write_text
from triptych.hub.downloads import local_folder
from triptych.hub.repository import code_files
from triptych.mimir.configuration_mimir import MimirConfig
from triptych.mimir.pipeline_tasks import Calibration, Tasks
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.trainer.trained_rows import read_trained_rows

logger = logging.getLogger(__name__)


def _group_as_in_training(rows: Sequence[Row], tasks: Tasks) -> None:
    for name, members in by_task(rows).items():
        if "group" not in (task := tasks[name]):
            continue
        if any(row.value_at(task["group"]) is not None for row in members):
            logger.info("The rows of %r are grouped by %s, as in training.", name, task["group"])
            reading.set_groups(members, task["group"])
        else:
            logger.warning(
                "The task %r was trained with --group %s, which these rows lack. The error bound holds only if they "
                "are unrelated; otherwise pass --group.", name, task["group"],
            )  # fmt: skip


def _check_overlap(rows: Sequence[Row], trained: Set[str], data: PathLike, guarantee: Guarantee) -> None:
    """Says which rows are no independent evidence, or may not be."""
    new = [row for row in rows if row.digest not in trained]
    if not new:
        needed = guarantees.rows_needed(guarantee.risk, guarantee.coverage)
        raise UserError(f"the model was trained on every row of {data}; calibration needs at least {needed} new rows")
    if len(new) < len(rows):
        logger.info(
            "Left out %d rows that the model was trained on. Their texts may come up again, so the threshold must also "
            "pass with them put back.", len(rows) - len(new),
        )  # fmt: skip
    ungrouped = [row.digest for row in new if not row.group]
    if repeats := len(ungrouped) - len(set(ungrouped)):
        logger.info(
            "%d rows repeat another's text, and each counts as a new occurrence. If they are mere copies, name the "
            "text's column with --group.", repeats,
        )  # fmt: skip


def store_calibrations(folder: Path, tasks: Tasks, names: Iterable[str]) -> None:
    """Edits config.json and changes nothing else in it, so that the folder's own code can still read it."""
    config = read_json(folder / "config.json")
    stored = config.get("tasks") or {}
    for name in names:
        stored.setdefault(name, tasks[name])["calibration"] = tasks[name]["calibration"]
    write_json(folder / "config.json", config | {"tasks": stored})


def _code(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in code_files(folder, MIMIR.modeling_file)}


def _renew_code(folder: Path, overwrite: bool) -> None:
    """Code that is not today's may be an earlier release's, or the user may have edited it."""
    if not any(folder.glob("modeling_*.py")) or (old := _code(folder)) == (new := _code(MIMIR.source)):
        return None
    if not overwrite:
        return logger.warning(
            "The code in %s is not today's. It is left as it is, since you may have edited it, and transformers' "
            "`pipeline` goes on using it. Code from before 0.4.0 cannot guard a rare class, and where that is "
            "needed it decides nothing. --overwrite replaces it.", folder,
        )  # fmt: skip
    for name in sorted(new, key=old.__contains__):  # new files first, since the others import them
        write_text(folder / name, new[name])
    pipelines = json.loads(MimirConfig().to_json_string())["custom_pipelines"]
    write_json(folder / "config.json", read_json(folder / "config.json") | {"custom_pipelines": pipelines})
    for name in old.keys() - new.keys():
        (folder / name).unlink()


def calibrate(
    folder: PathLike,
    data: Data,
    *,
    task: str | None = None,
    label: str | None = None,
    group: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    overwrite: bool = False,
    guarantee: Guarantee = GUARANTEE_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> dict[str, Calibration]:
    """Calibrates the tasks in `data`, stores that in the folder's config.json, and returns the calibrations.

    Rows with the same value in the column or key `group` count as one. By default it is the one that training used.
    With `overwrite`, the folder's code is replaced by today's.
    """
    folder, data = local_folder(Path(folder)), as_file(data)
    with only_writer(folder):
        pipeline = load_pipeline(folder, Placement(device, precision, backend), to_calibrate=True)
        groups = [group] if group else [saved["group"] for saved in pipeline.tasks.values() if "group" in saved]
        roles = reading.Roles(task, label=label, others=groups, labelled=True)
        read = reading.read_rows(data, pipeline.layout, roles, files)
        rows = reading.labelled(read, data, to_measure=True)
        tasks = pipeline.model.config.tasks = assign_tasks(rows, pipeline.tasks, task)
        rows = reading.answerable(rows, tasks, data)
        check_recalls(guarantee, rows)
        if group:
            reading.set_groups(rows, group)
        else:
            _group_as_in_training(rows, tasks)
        trained = read_trained_rows(folder)
        if trained is None:
            logger.warning("%s has no record of its training rows; the guarantee needs rows that it never saw.", folder)
        _check_overlap(rows, trained or set(), data, guarantee)
        fitted, refusals = calibrate_tasks(pipeline, rows, guarantee, trained or set())
        if not fitted:
            raise UserError("; ".join(refusals))
        for refusal in refusals:
            logger.warning("Note: %s.", refusal)
        store_calibrations(folder, tasks, fitted)
        refresh_card(folder, tasks, pipeline.conditions())
        _renew_code(folder, overwrite)
    return fitted
