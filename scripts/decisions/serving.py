"""Loads a model as a pipeline, and answers the requests in a file."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import mode
from typing import TypedDict, cast

import torch

from triptych.decisions.data.new_tasks import task_of_question
from triptych.decisions.data.reading import Roles, read_rows
from triptych.decisions.data.rows import BadRow, Row
from triptych.decisions.folder.cache import kept_on_disk
from triptych.decisions.kind import MIMIR
from triptych.decisions.measuring.drift import Drift
from triptych.decisions.settings import Question
from triptych.errors import UserError, checking
from triptych.files.text import STANDARD_INPUT, PathLike, read_json
from triptych.hub import checkpoints
from triptych.hub.devices import place_model
from triptych.hub.downloads import local_folder
from triptych.hub.repository import stated_model_type
from triptych.mimir.configuration_mimir import upgraded_tasks
from triptych.mimir.pipeline_answers import Failure, Result
from triptych.mimir.pipeline_mimir import REQUESTS_AT_ONCE, DecisionPipeline
from triptych.mimir.pipeline_tasks import matching_task
from triptych.mimir.processing_requests import default_question
from triptych.options import FILE_DEFAULTS, OPEN_PLACEMENT, TORCH, FileOptions, Placement

ASKED = "the question"  # the name of the task that `roles_asked` makes
READ_AT_ONCE = 64  # the reader is slow enough that a person would otherwise wait long for the first answers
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
    name: PathLike, wanted: Placement = OPEN_PLACEMENT, *, to_calibrate: bool = False, uses_disk: bool = True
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
    pipeline = DecisionPipeline(model, tokenizer, device=model.device, option_store=kept_on_disk if uses_disk else None)
    for task in () if to_calibrate else tasks:
        with checking():
            if doubt := pipeline.calibration_doubt(task):
                logger.warning("%s", doubt)
    return pipeline


def roles_asked(pipeline: DecisionPipeline, task: str | None, asked: Question, files: FileOptions) -> Roles:
    """What the flags say about a file's rows. A question that is no saved task becomes one, in memory only."""
    if task is not None and task not in pipeline.tasks:
        raise UserError(f"this model has no task {task!r}; it has {', '.join(pipeline.tasks) or 'none'}")
    if task is not None and asked.is_asked:
        raise UserError("--task names a saved task, and --question or --options makes a new one; give one of them")
    if asked.is_asked:
        new = task_of_question(asked, default_question(pipeline.model.config), files)
        task = matching_task(new["decision"], pipeline.tasks, None)
        if task is None or pipeline.tasks[task]["varying"]:
            task, pipeline.model.config.tasks = ASKED, pipeline.tasks | {ASKED: new}
    return Roles(task, asked.text)


def _origin(row: Row | BadRow) -> Origin:
    try:
        json.dumps(row.given.get("id"), allow_nan=False)
    except ValueError:  # pandas and Python write a missing id as NaN, which is not JSON
        return Origin(id=None, line=row.line)
    return Origin(id=row.given.get("id"), line=row.line)


def answered_rows(
    model: PathLike,
    path: PathLike,
    task: str | None,
    asked: Question,
    max_evidence: int | None,
    placement: Placement,
    files: FileOptions,
) -> Iterator[tuple[Row | BadRow, AnsweredRow | FailedRow]]:
    if max_evidence is not None and max_evidence < 0:
        raise UserError(f"--evidence must be zero or more, not {max_evidence}")
    pipeline = load_pipeline(model, placement)
    rows = read_rows(path, pipeline.layout, roles_asked(pipeline, task, asked, files), files, labelled=False)
    # A program on the other end of a pipe may wait for each answer before it asks again.
    at_once = 1 if path == STANDARD_INPUT else REQUESTS_AT_ONCE if pipeline.model.reader is None else READ_AT_ONCE
    drifts: dict[str, Drift] = {}
    while group := list(islice(rows, at_once)):
        answers = iter(pipeline.answer([row.prepared for row in group if isinstance(row, Row)], max_evidence))
        for row in group:
            result = next(answers) if isinstance(row, Row) else Failure(error=row.error)
            if isinstance(row, Row) and "error" in result:
                result = Failure(error=f"{row.where}: {result.get('error')}")
            elif isinstance(row, Row) and row.task is not None:
                if row.task not in drifts:
                    drifts[row.task] = Drift(pipeline.tasks[row.task], pipeline.calibration(row.task))
                drifts[row.task].add(cast(Result, result))
            yield row, cast(AnsweredRow | FailedRow, {**_origin(row), **result})
    for name, drift in drifts.items():
        if change := drift.describe(name):
            logger.warning("%s", change)


def decide(
    model: PathLike,
    requests: PathLike,
    *,
    task: str | None = None,
    options: Sequence[str] = (),
    options_file: PathLike | None = None,
    levels: Sequence[str] = (),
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
    asked = Question(question=question, options=options, options_file=options_file, levels=levels, type=type, text=text)
    placement = Placement(device, precision, backend)
    return (result for _, result in answered_rows(model, requests, task, asked, max_evidence, placement, files))
