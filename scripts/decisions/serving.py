"""Loads a model as a pipeline, and answers the requests in a file."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import mode
from typing import TypedDict, cast

import torch

from triptych.decisions.data.new_tasks import task_of_options
from triptych.decisions.data.reading import Roles, read_rows
from triptych.decisions.data.rows import BadRow, Row
from triptych.decisions.kind import MIMIR
from triptych.errors import UserError, checking
from triptych.files.text import STANDARD_INPUT, PathLike, read_json
from triptych.hub import checkpoints
from triptych.hub.devices import place_model
from triptych.hub.downloads import local_folder
from triptych.hub.repository import stated_model_type
from triptych.mimir.answers import Failure, Result
from triptych.mimir.migration import upgraded_tasks
from triptych.mimir.pipeline_mimir import REQUESTS_AT_ONCE, DecisionPipeline
from triptych.options import FILE_DEFAULTS, OPEN_PLACEMENT, TORCH, FileOptions, Placement

ASKED = "--options"  # the name of the task that `task_asked` makes
NARROW_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}

logger = logging.getLogger(__name__)


class Origin(TypedDict):
    id: object  # as the row gives it, or None
    line: int


class AnsweredRow(Origin, Result):
    pass


class FailedRow(Origin, Failure):
    pass


def _default_precision(stored_dtype: str, fitted_in: list[str], to_calibrate: bool) -> str | None:
    """The format that most calibrations were fitted in, if there are any.

    transformers loads narrow weights as they are stored. So that is how they are calibrated, or the calibration would
    not hold in `pipeline(...)`. An earlier float32 calibration, from before the weights were narrowed, is outvoted.
    """
    usual = mode(fitted_in) if fitted_in else None
    if stored_dtype in NARROW_DTYPES and usual != "int8" and (to_calibrate or stored_dtype in fitted_in):
        return stored_dtype
    return usual


def load_pipeline(
    name: PathLike, wanted: Placement = OPEN_PLACEMENT, *, to_calibrate: bool = False
) -> DecisionPipeline:
    """The model computes with the precision and the backend that it was calibrated with, unless others are wanted."""
    folder = local_folder(name)
    config = read_json(folder / "config.json") if stated_model_type(folder) == MIMIR.model_type else {}
    tasks, stored_dtype = upgraded_tasks(config.get("tasks") or {}), config.get("dtype") or "float32"
    fitted_on = [task["calibration"]["fitted_on"] for task in tasks.values() if "calibration" in task]
    usual = _default_precision(stored_dtype, [conditions["precision"] for conditions in fitted_on], to_calibrate)
    if to_calibrate and wanted.precision:
        usual = None  # `auto` too asks for a new choice
    precision = usual if usual and wanted.precision in (None, "auto") else wanted.precision
    backend = mode(
        [conditions["backend"] for conditions in fitted_on if conditions["precision"] == precision] or [TORCH]
    )
    dtype = NARROW_DTYPES.get(stored_dtype, torch.float32) if precision == stored_dtype else torch.float32
    if dtype != torch.float32:  # weights that stay as they are stored need no format to be set
        wanted, usual = wanted._replace(precision=None), None

    model, tokenizer, _ = checkpoints.load(MIMIR, name, dtype=dtype)
    placed = place_model(model, wanted, Placement(None, usual, backend))
    if placed.backend != TORCH:
        from triptych.decisions.folder.runtime import EncoderRuntime

        model.runtime = EncoderRuntime(model, str(placed.backend)).eval()
    pipeline = DecisionPipeline(model, tokenizer, device=model.device)
    for task in () if to_calibrate else tasks:
        with checking():
            if doubt := pipeline.calibration_doubt(task):
                logger.warning("%s", doubt)
    return pipeline


def task_asked(
    pipeline: DecisionPipeline, task: str | None, options: Sequence[str], question: str | None, type: str | None
) -> str | None:
    """The name of the task that the flags mean. With `options`, the pipeline gets a new one, in memory only."""
    if task is not None and task not in pipeline.tasks:
        raise UserError(f"this model has no task {task!r}; it has {', '.join(pipeline.tasks) or 'none'}")
    if not options:
        if question or type:
            raise UserError("--question and --type describe the task that --options makes, so they need --options")
        return task
    if task is not None:
        raise UserError("--task names a saved task, and --options makes a new one; give one of them")
    pipeline.model.config.tasks = pipeline.tasks | {ASKED: task_of_options(options, question, type)}
    return ASKED


def _origin(row: Row | BadRow) -> Origin:
    try:
        json.dumps(row.given.get("id"), allow_nan=False)
    except ValueError:  # pandas and Python write a missing id as NaN, which is not JSON
        return Origin(id=None, line=row.line)
    return Origin(id=row.given.get("id"), line=row.line)


def decide(
    model: PathLike,
    requests: PathLike,
    *,
    task: str | None = None,
    options: Sequence[str] = (),
    question: str | None = None,
    type: str | None = None,
    text: Sequence[str] = (),
    max_evidence: int | None = 5,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
) -> Iterator[AnsweredRow | FailedRow]:
    """One result a request, in order. A bad row gives `{"id", "line", "error"}`, and the rest go on."""
    if max_evidence is not None and max_evidence < 0:
        raise UserError(f"--evidence must be zero or more, not {max_evidence}")
    pipeline = load_pipeline(model, Placement(device, precision, backend))
    roles = Roles(task_asked(pipeline, task, options, question, type), text)
    rows = read_rows(requests, pipeline.layout, roles, files, labelled=False)
    # A program on the other end of a pipe may wait for each answer before it asks again.
    while group := list(islice(rows, 1 if requests == STANDARD_INPUT else REQUESTS_AT_ONCE)):
        answers = iter(pipeline.answer([row.prepared for row in group if isinstance(row, Row)], max_evidence))
        for row in group:
            result = next(answers) if isinstance(row, Row) else Failure(error=row.error)
            if isinstance(row, Row) and "error" in result:
                result = Failure(error=f"{row.where}: {result.get('error')}")
            yield cast(AnsweredRow | FailedRow, {**_origin(row), **result})
