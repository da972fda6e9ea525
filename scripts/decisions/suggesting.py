"""Picks the rows of a file that are most worth labelling next. selection.py explains how."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypedDict, cast

import numpy as np
import torch

from triptych.decisions import selection
from triptych.decisions.examples import Example
from triptych.decisions.holdout import read_trained_rows
from triptych.decisions.reading import read_rows, require_task
from triptych.decisions.review_files import SUFFIXES, TABLE_SUFFIXES, check_review_file, without_nan, write_review_file
from triptych.decisions.serving import ask, load_pipeline
from triptych.decisions.table_rows import Row
from triptych.errors import UserError
from triptych.files.tables import is_table
from triptych.files.text import PathLike, format_suffix, place
from triptych.mimir.answers import Answer, Result
from triptych.mimir.encoding import gather_records
from triptych.mimir.errors import RequestError
from triptych.mimir.layers import masked_mean
from triptych.mimir.pipeline_mimir import REQUESTS_AT_ONCE, DecisionPipeline, Prepared
from triptych.mimir.resolving import Request
from triptych.mimir.tasks import Tasks, needed_columns
from triptych.options import FILE_DEFAULTS, FileOptions

logger = logging.getLogger(__name__)


class Suggestion(TypedDict):
    id: object  # as the row gives it, or None
    line: int
    answer: Answer  # the model's guess
    uncertainty: float
    out_of_scope: bool | None  # None if the model cannot tell
    row: dict[str, object]  # its cells or keys, as the file has them


@dataclass
class Candidate:
    """An answered row. Its tokens are not kept, since a file may have very many rows."""

    row: Row
    request: Request
    answer: Answer
    uncertainty: float
    out_of_scope: bool | None
    vector: np.ndarray | None
    copies: int = 1


def _label_column(row: Row, tasks: Tasks) -> str:
    task = tasks.get(row.request.task or "") if isinstance(row.request, Request) else None
    return task["columns"]["label"] if task and "columns" in task else "label"


def _unlabelled(rows: Sequence[Row], tasks: Tasks, path: PathLike, from_table: bool) -> Sequence[Row]:
    def has_label(row: Row) -> bool:
        label = row.given.get(_label_column(row, tasks) if from_table else "label")
        return label not in (None, "", []) and not (isinstance(label, float) and math.isnan(label))

    unlabelled = [row for row in rows if not has_label(row)]
    if not any(isinstance(row.request, Request) for row in unlabelled) and len(unlabelled) < len(rows):
        logger.warning("Every row of %s has a label already, so the choice is among all of them.", path)
        return rows
    if len(unlabelled) < len(rows):
        logger.info("Left out %d rows that have a label already.", len(rows) - len(unlabelled))
    return unlabelled


class Pool:
    """The different rows of a file that the model can answer, and was not trained on."""

    def __init__(self, pipeline: DecisionPipeline, path: PathLike, trained: Set[str]) -> None:
        self.pipeline, self.path, self.trained = pipeline, path, trained
        self.candidates: dict[str, Candidate] = {}  # by digest
        self.faults: list[str] = []
        self.trained_rows = 0

    def _prepared(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Request, str, Prepared]]:
        for row in rows:
            request, where = row.request, place(self.path, row.line)
            if isinstance(request, ValueError):
                self.faults.append(str(request))
                continue
            try:
                record = self.pipeline.layout.record(request.context, request.decision)
            except RequestError as error:
                self.faults.append(f"{where}: {error}")
                continue
            digest = Example(where, record, request.decision, None, request.task).digest
            if digest in self.trained:
                self.trained_rows += 1
            elif digest in self.candidates:
                self.candidates[digest].copies += 1
            else:
                yield row, request, digest, Prepared(record, request.task)

    def add(self, rows: Iterable[Row]) -> None:
        waiting = self._prepared(rows)
        while group := list(islice(waiting, REQUESTS_AT_ONCE)):
            scored = self.pipeline._forward([prepared for *_, prepared in group])
            outcomes = self.pipeline.postprocess(scored, max_evidence=0)
            for (row, request, digest, prepared), (_, scores), outcome in zip(group, scored, outcomes):
                if error := outcome.get("error"):
                    self.faults.append(f"{place(self.path, row.line)}: {error}")
                elif digest in self.candidates:  # a copy within this group
                    self.candidates[digest].copies += 1
                else:
                    result = cast(Result, outcome)
                    unsure = selection.uncertainty(prepared.record.decision, result)
                    vector = None if scores.vector is None else scores.vector.float().numpy()
                    self.candidates[digest] = Candidate(
                        row, request, result["answer"], unsure, scores.out_of_scope, vector
                    )

    def report(self, count: int) -> None:
        if not self.candidates and self.trained_rows:
            raise UserError(f"the model was trained on every usable row of {self.path}; give it new rows")
        if not self.candidates:
            raise UserError(self.faults[0] if self.faults else f"{self.path} has no rows")
        if self.faults:
            logger.warning("Left out %d rows that get no answer; one is %s.", len(self.faults), self.faults[0])
        if self.trained_rows:
            logger.info("Left out %d rows that the model was trained on.", self.trained_rows)
        if repeats := sum(candidate.copies - 1 for candidate in self.candidates.values()):
            logger.info("%d rows repeat an earlier one, which stands for them.", repeats)
        if len(self.candidates) < count:
            logger.warning("There are only %d rows to choose from, so all are suggested.", len(self.candidates))


@torch.inference_mode()
def _vector(pipeline: DecisionPipeline, candidate: Candidate) -> np.ndarray:
    """A model with no match path has no vector for a context. The mean of its tokens' states serves instead."""
    if candidate.vector is not None:
        return candidate.vector
    record = pipeline.layout.record(candidate.request.context, candidate.request.decision)
    inputs = pipeline.layout.collate([record]).to(pipeline.model.device)
    inputs.candidate_text_mask[:] = False  # which makes the encoder skip the options
    (states, is_token), *_ = gather_records(pipeline.model.encode(inputs), inputs, 1)
    return masked_mean(states, is_token)[0].float().cpu().numpy()


def _suggestion(candidate: Candidate) -> Suggestion:
    row = without_nan(candidate.row.given)
    return Suggestion(
        id=row.get("id"),
        line=candidate.row.line,
        answer=candidate.answer,
        uncertainty=candidate.uncertainty,
        out_of_scope=candidate.out_of_scope,
        row=row,
    )


def _suffixes_for(data: PathLike, files: FileOptions) -> Sequence[str]:
    """The formats in which `train` can read these rows again. A line of text fits any."""
    if is_table(data, files):
        return TABLE_SUFFIXES
    return SUFFIXES if format_suffix(data) == ".txt" else (".jsonl",)


def _to_label(row: Row, tasks: Tasks, from_table: bool, to_table: bool) -> dict[str, object]:
    """The row as `train` reads it. In a table, it has an empty cell for its label."""
    if not to_table:
        return dict(row.given)
    cells, task = dict(row.given), tasks.get(cast(Request, row.request).task or "")
    if not from_table:  # a line of a .txt file goes into the task's column
        name = needed_columns(task["columns"])[0] if task and "columns" in task else "text"
        cells = {name: row.given["context"]}
    cells.setdefault(_label_column(row, tasks), "")
    return cells


def suggest(
    model: PathLike,
    data: PathLike,
    *,
    count: int = 20,
    out: PathLike | None = None,
    task: str | None = None,
    options: Sequence[str] = (),
    question: str | None = None,
    type: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
) -> list[Suggestion]:
    """The `count` rows of `data` whose labels would teach the model most, the most useful first.

    Rows that have a label, or that the model was trained on, are left out. With `out`, the chosen rows are also
    written to that .csv, .xlsx or .jsonl file, ready to be labelled and trained on. `options`, `question` and `type`
    ask something other than a saved task, as in `decide`.
    """
    if count < 1:
        raise UserError(f"--count must be one or more, not {count}")
    if out is not None:
        check_review_file(out, data, _suffixes_for(data, files))
    pipeline = load_pipeline(model, precision, device, backend)
    trained = read_trained_rows(Path(model))
    if trained is None and pipeline.tasks:
        logger.warning("%s has no record of its training rows, so some of them may be suggested.", model)
    task = ask(pipeline, task, options, question, type)
    if task is not None:
        require_task(pipeline.tasks, task)

    pool, from_table = Pool(pipeline, data, trained or set()), is_table(data, files)
    rows = list(read_rows(data, pipeline.tasks, task, files, labelled=False))
    pool.add(_unlabelled(rows, pipeline.tasks, data, from_table))
    pool.report(count)
    candidates = list(pool.candidates.values())
    unsure = [candidates[i] for i in selection.shortlist(np.array([c.uncertainty for c in candidates]), count)]
    vectors = np.stack([_vector(pipeline, candidate) for candidate in unsure])
    weights = np.array([candidate.uncertainty * candidate.copies for candidate in unsure])
    chosen = [unsure[index] for index in selection.choose(vectors, weights, count)]

    if out is not None:
        to_table = format_suffix(out) in TABLE_SUFFIXES
        write_review_file(out, [_to_label(candidate.row, pipeline.tasks, from_table, to_table) for candidate in chosen])
    return list(map(_suggestion, chosen))
