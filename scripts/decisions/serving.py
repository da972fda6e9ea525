"""Answers the requests in a file."""

import logging
from collections.abc import Iterator
from itertools import islice
from statistics import mode
from typing import Any

from triptych.decisions.examples import Row, read_rows
from triptych.decisions.kind import MIMIR
from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT, PathLike, place
from triptych.hub import checkpoints
from triptych.hub.devices import place_model
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.options import FILE_DEFAULTS, FileOptions

ROWS_AT_ONCE = 256

logger = logging.getLogger(__name__)


def load_pipeline(name: PathLike, precision: str | None = None, *, to_calibrate: bool = False) -> DecisionPipeline:
    """Unless a precision is named, it is the one that most of the model's calibrations were fitted in."""
    model, tokenizer, _ = checkpoints.load(MIMIR, name)
    tasks = (model.config.tasks or {}).items()
    fitted = {task: saved["calibration"]["fitted_on"]["precision"] for task, saved in tasks if saved.get("calibration")}
    keep = fitted and not (to_calibrate and precision)
    place_model(model, None, precision, mode(fitted.values()) if keep else None)
    for task, made_with in fitted.items():
        if made_with != model.precision and not to_calibrate:
            logger.warning(
                "The task %r was calibrated in %s, so in %s its answers are uncalibrated; "
                "`triptych mimir calibrate --precision %s` changes that.", task, made_with, *[model.precision] * 2
            )  # fmt: skip
    return DecisionPipeline(model, tokenizer, device=model.device)


def _prepare(pipeline: DecisionPipeline, row: Row, path: PathLike) -> Any:
    if isinstance(row.request, ValueError):
        return row.request
    try:
        return pipeline.preprocess(row.request)
    except ValueError as error:
        return UserError(f"{place(path, row.line)}: {error}")


def decide(
    model: PathLike,
    requests: PathLike,
    *,
    task: str | None = None,
    max_evidence: int | None = 5,
    precision: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
) -> Iterator[dict[str, Any]]:
    """One result a request, in order. A bad row gives `{"id", "line", "error"}`, and the rest go on."""
    pipeline = load_pipeline(model, precision)
    tasks = pipeline.model.config.tasks or {}
    if task is not None and task not in tasks:
        raise UserError(f"this model has no task {task!r}; it has {', '.join(tasks) or 'none'}")
    rows = read_rows(requests, tasks, task, files, labelled=False)
    # A program on the other end of a pipe may wait for each answer before it asks again.
    while group := list(islice(rows, 1 if requests == STANDARD_INPUT else ROWS_AT_ONCE)):
        prepared = [_prepare(pipeline, row, requests) for row in group]
        good = [item for item in prepared if not isinstance(item, ValueError)]
        answers = iter(pipeline.postprocess(pipeline._forward(good), max_evidence))
        for row, item in zip(group, prepared):
            yield {"id": row.id, "line": row.line} | (
                {"error": str(item)} if isinstance(item, ValueError) else next(answers)
            )
