"""Loads a model as a pipeline, and answers the requests in a file."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import count, islice
from statistics import mode
from typing import Any, NamedTuple, cast

import torch
from transformers import PreTrainedTokenizerBase

from triptych.decisions.data.answer_columns import ANSWER
from triptych.decisions.data.answer_files import AnswerFile, answer_file
from triptych.decisions.data.held_data import Data, as_file
from triptych.decisions.data.new_tasks import task_of_question
from triptych.decisions.data.reading import Objects, Roles, check_task, open_for_task, rows_of
from triptych.decisions.data.review_files import without_nan
from triptych.decisions.data.rows import BadRow, Row
from triptych.decisions.data.table_columns import TableColumns
from triptych.decisions.folder.cache import default_model, kept_on_disk
from triptych.decisions.kind import MIMIR
from triptych.decisions.measuring.drift import Drift
from triptych.decisions.settings import Asking, Question
from triptych.errors import UserError, checking
from triptych.files.journals import Journal, key_of
from triptych.files.progress import progress
from triptych.files.text import STANDARD_INPUT, HeldFile, PathLike, read_json
from triptych.hub import checkpoints
from triptych.hub.devices import place_model
from triptych.hub.downloads import local_folder
from triptych.hub.repository import stated_model_type
from triptych.mimir.configuration_mimir import upgraded_tasks
from triptych.mimir.extra_precision import has_bfloat16
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.pipeline_answers import Failure, Result
from triptych.mimir.pipeline_mimir import REQUESTS_AT_ONCE, DecisionPipeline
from triptych.mimir.pipeline_tasks import Tasks, matching_task
from triptych.mimir.processing_requests import default_question
from triptych.options import FILE_DEFAULTS, OPEN_PLACEMENT, TORCH, FileOptions, Placement

ASKED = "the question"  # the task of a question that has no name
READ_AT_ONCE = 32  # the reader is slow enough that a person would otherwise wait long for the first answers
NARROW_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}

logger = logging.getLogger(__name__)


class Reply(NamedTuple):
    name: str | None  # of the question, if it has one
    row: Row | BadRow
    result: dict[str, Any]  # a Result or a Failure, with the row's "id" and "line"


@dataclass
class Asked:
    """A question on its way through a file."""

    name: str | None
    label: str | None  # the column with its examples
    file: TableColumns | Objects
    rows: Iterable[Row | BadRow]
    task: Tasks  # its one task, with the table's layout; or none, where each row says what it asks
    ask_teacher: Callable[[list[Row], list[Any]], None] | None = None  # gets rows, with the model's results


class Job(NamedTuple):
    """The flags that `ask` and `decide` share."""

    out: PathLike | None
    overwrite: bool
    max_evidence: int | None
    placement: Placement
    files: FileOptions


def _default_precision(stored_dtype: str, fitted_in: list[str], to_calibrate: bool) -> str | None:
    """The format that most calibrations were fitted in, if there are any.

    transformers loads narrow weights as they are stored. So that is how they are calibrated, or the calibration would
    not hold in `pipeline(...)`. An earlier float32 calibration, from before the weights were narrowed, is outvoted.
    """
    usual = mode(fitted_in) if fitted_in else None
    if stored_dtype in NARROW_DTYPES and usual != "int8" and (to_calibrate or stored_dtype in fitted_in):
        return stored_dtype
    return usual


def _load_model(name: PathLike, wanted: Placement, to_calibrate: bool) -> tuple[MimirModel, PreTrainedTokenizerBase]:
    folder = local_folder(name)
    config = read_json(folder / "config.json") if stated_model_type(folder) == MIMIR.model_type else {}
    tasks, stored_dtype = upgraded_tasks(config.get("tasks") or {}), config.get("dtype") or "float32"
    fitted_on = [task["calibration"]["fitted_on"] for task in tasks.values() if "calibration" in task]
    usual = _default_precision(stored_dtype, [conditions["precision"] for conditions in fitted_on], to_calibrate)
    if to_calibrate and wanted.precision:
        usual = None  # `auto` too asks for a new choice
    precision = usual if usual and wanted.precision in (None, "auto") else wanted.precision
    backend = mode([fitted["backend"] for fitted in fitted_on if fitted["precision"] == precision] or [TORCH])
    dtype = NARROW_DTYPES.get(stored_dtype, torch.float32) if precision == stored_dtype else torch.float32
    if dtype != torch.float32:  # weights that stay as they are stored need no format to be set
        wanted, usual = wanted._replace(precision=None), None

    model, tokenizer, _ = checkpoints.load(MIMIR, name, dtype=dtype)
    placed = place_model(model, wanted, Placement(None, usual, backend))
    if placed.backend != TORCH:
        from triptych.decisions.folder.runtime import EncoderRuntime

        model.runtime = EncoderRuntime(model, str(placed.backend)).eval()
    elif precision is None and not to_calibrate and getattr(model.reader, "judge", None) and has_bfloat16(model.device):
        model.set_precision("bfloat16")  # which halves a reader's time. One with no judge keeps its old answers
    return model, tokenizer


def _pipeline(
    model: MimirModel, tokenizer: PreTrainedTokenizerBase, to_calibrate: bool = False, **settings: Any
) -> DecisionPipeline:
    pipeline = DecisionPipeline(model, tokenizer, device=model.device, **settings)
    for task in () if to_calibrate else pipeline.tasks:
        with checking():
            if doubt := pipeline.calibration_doubt(task):
                logger.warning("%s", doubt)
    return pipeline


def load_pipeline(
    name: PathLike, wanted: Placement = OPEN_PLACEMENT, *, to_calibrate: bool = False, uses_disk: bool = True
) -> DecisionPipeline:
    """The model computes with the precision and the backend that it was calibrated with, unless others are wanted."""
    store = kept_on_disk if uses_disk else None
    return _pipeline(*_load_model(name, wanted, to_calibrate), to_calibrate, option_store=store)


def load_for_questions(
    name: PathLike,
    wanted: Placement,
    task: str | None,
    questions: Mapping[str | None, Question],
    files: FileOptions,
    to_learn: bool = False,
) -> tuple[DecisionPipeline, list[Roles]]:
    """A pipeline that has each question as a task, and what each says about a file's rows.

    A question is the saved task that asks the same, or else a new one of its name. It is the model's only `to_learn`.
    """
    model, tokenizer = _load_model(name, wanted, to_calibrate=False)
    tasks, roles = dict(model.config.tasks or {}), []
    check_task(tasks, task)
    for new_name, asked in questions.items():
        if task is not None and asked.is_asked:
            raise UserError("--task names a saved task, and --question or --options makes a new one; give one of them")
        found = task
        if asked.is_asked:
            new = task_of_question(asked, default_question(model.config), files)
            if (found := matching_task(new["decision"], tasks, None)) is None or tasks[found]["varying"]:
                new_name = new_name or (new["decision"]["type"] if to_learn else ASKED)
                found = next(free for free in (new_name + "_2" * times for times in count()) if free not in tasks)
                tasks[found] = new
        is_new = asked.is_asked and tasks[str(found)] is new
        roles.append(Roles(found, asked.text, is_new=is_new, reads_all=bool(model.match and model.match.has_trees)))
    if to_learn:
        model.config.tasks = tasks
    return _pipeline(model, tokenizer, tasks=None if to_learn else tasks, option_store=kept_on_disk), roles


def _resumed(pipeline: DecisionPipeline, rows: Sequence[Row], job: Job, journal: Journal) -> list[Result | Failure]:
    """An answer is worked out only if no earlier run did so with the same model, for the same row."""
    model = key_of(pipeline.conditions(), pipeline.model.config.to_json_string(), job.max_evidence)
    keys = [key_of(model, row.context, row.decision, row.task) for row in rows]
    new = {key: row.prepared for key, row in zip(keys, rows) if key not in journal.earlier}
    journal.add(fresh := dict(zip(new, pipeline.answer(list(new.values()), job.max_evidence))))
    return [fresh.get(key) or journal.earlier[key] for key in keys]


def _teachers_result(row: Row) -> dict[str, object]:
    answer = [row.label] if row.decision["type"] == "rank" and isinstance(row.label, str) else row.label
    empty: dict[str, object] = {"probabilities": {}, "confidence": None, "status": "given", "evidence": []}
    return {"answer": answer, **empty, "answered_by": row.answered_by}


def _replies(pipeline: DecisionPipeline, asked: Asked, job: Job, output: AnswerFile | None) -> Iterator[Reply]:
    at_once = REQUESTS_AT_ONCE if pipeline.model.reader is None else READ_AT_ONCE
    if asked.file.path == STANDARD_INPUT and not isinstance(asked.file.path, HeldFile):
        at_once = 1  # a program on the other end of a pipe may wait for each answer before it asks again
    rows, drifts = iter(asked.rows), dict[str, Drift]()
    while group := list(islice(rows, at_once)):
        waiting = [row for row in group if isinstance(row, Row) and not row.answered_by]
        if output:
            answers = _resumed(pipeline, waiting, job, output.journal)
        else:
            answers = pipeline.answer([row.prepared for row in waiting], job.max_evidence)
        results = {row.line: result for row, result in zip(waiting, answers)}
        if asked.ask_teacher:
            asked.ask_teacher(waiting, answers)
        for row in group:
            result: Mapping[str, object]
            if isinstance(row, BadRow):
                result = Failure(error=row.error)
            elif row.answered_by:
                result = _teachers_result(row)
            elif error := (result := results[row.line]).get("error"):
                result = Failure(error=f"{row.where}: {error}")
            elif row.task is not None and not asked.ask_teacher:  # a teacher leaves only the easy rows
                if row.task not in drifts:
                    drifts[row.task] = Drift(pipeline.tasks[row.task], pipeline.calibration(row.task))
                drifts[row.task].add(cast(Result, result))
            if output:
                output.add(asked.name or ANSWER, asked.label, row.line, result)
            yield Reply(asked.name, row, without_nan({"id": row.given.get("id")}) | {"line": row.line, **result})
    for name, drift in drifts.items():
        if change := drift.describe(name):
            logger.warning("%s", change)


def answer_rows(
    model: PathLike | None,
    path: PathLike,
    task: str | None,
    questions: Mapping[str | None, Question],
    job: Job,
    learning: Callable[[PathLike, DecisionPipeline, Sequence[Asked]], AbstractContextManager[None]] | None = None,
) -> Generator[list[Reply], None, None]:
    """For each row, a reply to each question. `learning` comes first, and `job.out` is written last."""
    if job.max_evidence is not None and job.max_evidence < 0:
        raise UserError(f"--evidence must be zero or more, not {job.max_evidence}")
    labels = {name: question.label for name, question in questions.items() if isinstance(question, Asking)}
    with ExitStack() as stack:
        output = None
        if job.out is not None:
            output = stack.enter_context(answer_file(job.out, path, job.overwrite, job.files, bool(learning)))
            path = output.source
        model = model or default_model()
        pipeline, roles = load_for_questions(model, job.placement, task, questions, job.files, learning is not None)
        asked = []
        for name, own in zip(questions, roles):
            own = own._replace(hidden=list(filter(None, labels.values())))
            file, tasks = open_for_task(path, pipeline.tasks, own, job.files)
            rows = rows_of(file, pipeline.layout, tasks, own)
            asked.append(Asked(name, labels.get(name), file, rows, {own.task: tasks[own.task]} if own.task else {}))
        if learning:
            stack.enter_context(learning(model, pipeline, asked))
        total = len(file.rows) if isinstance(file, TableColumns) else getattr(path, "content", b"").count(b"\n")
        with progress("Answering", total if output else 0, "rows") as advance:
            for row in zip(*(_replies(pipeline, one, job, output) for one in asked), strict=True):
                advance(1)
                yield list(row)
        if output:
            output.write(file.table if isinstance(file, TableColumns) else None)


def as_result(row: Sequence[Reply]) -> dict[str, Any]:
    """Questions that have names share one result, with their own under "answers"."""
    if row[0].name is None:
        return row[0].result
    return {"id": row[0].result["id"], "line": row[0].row.line, "answers": {one.name: one.result for one in row}}


def decide(
    model: PathLike,
    requests: Data,
    *,
    task: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    max_evidence: int | None = 5,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
    **question: Any,
) -> Iterator[dict[str, Any]]:
    """One result a request, in order. A bad row gives `{"id", "line", "error"}`, and the rest go on.

    `out` gets the rows with their answers added. It is written before this returns; otherwise rows are answered lazily.
    `question` has the fields of `Question`, such as `options`. They ask something other than a saved task.
    """
    job = Job(out, overwrite, max_evidence, Placement(device, precision, backend), files)
    rows = answer_rows(model, as_file(requests), task, {None: Question(**question)}, job)
    return (reply.result for (reply,) in (rows if out is None else list(rows)))
