"""Loads a model as a pipeline, and answers the requests in a file."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import mode
from typing import TypedDict, cast

import torch

from triptych.decisions.asking import task_of_options
from triptych.decisions.kind import MIMIR
from triptych.decisions.reading import read_rows, require_task
from triptych.decisions.table_rows import Row
from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT, PathLike, place, read_json
from triptych.hub import checkpoints
from triptych.hub.repository import stated_model_type
from triptych.mimir.answers import Failure, Result
from triptych.mimir.errors import RequestError
from triptych.mimir.pipeline_mimir import (
    CALIBRATION_VERSION,
    DEPENDENT_ROWS,
    REQUESTS_AT_ONCE,
    DecisionPipeline,
    Prepared,
)
from triptych.mimir.tasks import Tasks
from triptych.options import FILE_DEFAULTS, FileOptions
from triptych.runtimes.backends import TORCH, Made, place_for_backend

ASKED = "--options"  # the name of the task that `ask` makes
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
    name: PathLike,
    precision: str | None = None,
    device: str | None = None,
    backend: str | None = None,
    *,
    to_calibrate: bool = False,
) -> DecisionPipeline:
    """The model computes with the precision and the backend that it was calibrated with, unless others are named."""
    folder = checkpoints.local_folder(name)
    config = read_json(folder / "config.json") if stated_model_type(folder) == MIMIR.model_type else {}
    tasks: Tasks = config.get("tasks") or {}
    calibrations = {task: saved["calibration"] for task, saved in tasks.items() if saved.get("calibration")}
    if newer := [task for task, fitted in calibrations.items() if fitted["version"] > CALIBRATION_VERSION]:
        raise UserError(f"the calibration of {newer[0]!r} is of a newer version than this code reads; upgrade it")
    fitted_in = {task: fitted["fitted_on"]["precision"] for task, fitted in calibrations.items()}

    stored_dtype: str = config.get("dtype") or "float32"
    default = _default_precision(stored_dtype, list(fitted_in.values()), to_calibrate)
    if to_calibrate and precision:
        default = None  # `auto` too asks for a new choice
    chosen = default if default and precision in (None, "auto") else precision
    as_stored = chosen == stored_dtype and stored_dtype in NARROW_DTYPES
    backends = {task: fitted["fitted_on"].get("backend", TORCH) for task, fitted in calibrations.items()}
    usual_backend = mode([backends[task] for task in backends if fitted_in[task] == chosen] or [TORCH])
    model, tokenizer, _ = checkpoints.load(
        MIMIR, name, dtype=NARROW_DTYPES[stored_dtype] if as_stored else torch.float32
    )
    made = Made(None if as_stored else default, usual_backend)
    if (backend := place_for_backend(model, device, None if as_stored else precision, backend, made)) != TORCH:
        from triptych.decisions.runtime import EncoderRuntime

        model.runtime = EncoderRuntime(model, backend).eval()

    for task, fitted in {} if to_calibrate else calibrations.items():
        if fitted_in[task] != model.precision:
            logger.warning(
                "The task %r was calibrated in %s, so in %s its answers are uncalibrated; "
                "`triptych mimir calibrate --precision %s` changes that.",
                task, fitted_in[task], model.precision, model.precision,
            )  # fmt: skip
        elif backends[task] != backend and model.precision != "float32":
            logger.warning(
                "The task %r was calibrated with %s, so with %s its answers are uncalibrated; "
                "`triptych mimir calibrate --backend %s` changes that.",
                task, backends[task], backend, backend,
            )  # fmt: skip
        elif not fitted.get("independent_rows"):
            logger.warning("%s", DEPENDENT_ROWS.format(task))
    return DecisionPipeline(model, tokenizer, device=model.device)


def ask(
    pipeline: DecisionPipeline, task: str | None, options: Sequence[str], question: str | None, type: str | None
) -> str | None:
    """Gives the pipeline a task with these options, in memory only, and returns its name. With none, returns `task`."""
    if not options:
        if question or type:
            raise UserError("--question and --type describe the task that --options makes, so they need --options")
        return task
    if task is not None:
        raise UserError("--task names a saved task, and --options makes a new one; give one of them")
    asked = task_of_options(options, question, type)
    pipeline.model.config.tasks = pipeline.tasks | {ASKED: asked}
    return ASKED


def _prepare(pipeline: DecisionPipeline, row: Row, path: PathLike) -> Prepared | Failure:
    if isinstance(row.request, ValueError):
        return Failure(error=str(row.request))
    try:
        return Prepared(pipeline.layout.record(row.request.context, row.request.decision), row.request.task)
    except RequestError as error:
        return Failure(error=f"{place(path, row.line)}: {error}")


def _origin(row: Row) -> Origin:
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
    max_evidence: int | None = 5,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
) -> Iterator[AnsweredRow | FailedRow]:
    """One result a request, in order. A bad row gives `{"id", "line", "error"}`, and the rest go on."""
    if max_evidence is not None and max_evidence < 0:
        raise UserError(f"--evidence must be zero or more, not {max_evidence}")
    pipeline = load_pipeline(model, precision, device, backend)
    task = ask(pipeline, task, options, question, type)
    if task is not None:
        require_task(pipeline.tasks, task)
    rows = read_rows(requests, pipeline.tasks, task, files, labelled=False)
    # A program on the other end of a pipe may wait for each answer before it asks again.
    while group := list(islice(rows, 1 if requests == STANDARD_INPUT else REQUESTS_AT_ONCE)):
        prepared = [_prepare(pipeline, row, requests) for row in group]
        good = [item for item in prepared if isinstance(item, Prepared)]
        answers = iter(pipeline.postprocess(pipeline._forward(good), max_evidence))
        for row, item in zip(group, prepared):
            result = next(answers) if isinstance(item, Prepared) else item
            if isinstance(item, Prepared) and "error" in result:
                result = Failure(error=f"{place(requests, row.line)}: {result.get('error')}")
            yield cast(AnsweredRow | FailedRow, {**_origin(row), **result})
