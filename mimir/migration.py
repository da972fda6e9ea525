"""Brings the tasks in an earlier release's config.json into today's shape. No other code knows the earlier shapes."""

from copy import deepcopy
from typing import Any

from .tasks import Spelling, Tasks

RELATED_ROWS = "it counted related rows as independent"
UNKNOWN_ROUNDING = "it did not record how its CPU rounded"


def _upgrade_columns(layout: dict[str, Any]) -> None:
    """A model must read cells as it did in training. Up to 0.2.0, `5%` was 5. 0.1.0 stored no rules for dates."""
    dates = layout.pop("dates", {"version": 1, "first_year": None})
    spelling = Spelling(date_rules=dates["version"], first_year=dates["first_year"], scales_percent=False, columns={})
    layout.setdefault("spelling", spelling)


def _upgrade_calibration(fitted: dict[str, Any]) -> None:
    """Where the bound may be false, the threshold is taken away. The temperature and the prediction sets stay."""
    conditions = fitted["fitted_on"]
    if "arithmetic" in conditions or "withdrawn" in fitted:
        return
    conditions.setdefault("backend", "torch")
    conditions.setdefault("crossing_options", None)
    if not fitted.pop("independent_rows", False):  # 0.2.0 set this, and 0.1.0 did not
        fitted.update(threshold=None, withdrawn=RELATED_ROWS)
    elif conditions["precision"] != "float32":
        fitted.update(threshold=None, withdrawn=UNKNOWN_ROUNDING)
    else:
        conditions["arithmetic"] = "float32"


def upgraded_tasks(stored: dict[str, Any]) -> Tasks:
    """Today's tasks pass through unchanged. One config may hold both kinds, since `calibrate` edits it in place."""
    tasks = deepcopy(stored)
    for task in tasks.values():
        if "columns" in task:
            _upgrade_columns(task["columns"])
        if task.get("calibration"):
            _upgrade_calibration(task["calibration"])
    return tasks
