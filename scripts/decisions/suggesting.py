"""Picks the rows of a file that are most worth labelling next. measuring/varied_rows.py explains how."""

import logging
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypedDict, cast

import numpy as np
import torch

from triptych.decisions.data import review_files
from triptych.decisions.data.labels import is_blank
from triptych.decisions.data.reading import label_column, read_rows, written_label
from triptych.decisions.data.rows import BadRow, Row
from triptych.decisions.measuring import varied_rows
from triptych.decisions.serving import load_for_questions
from triptych.decisions.settings import Question
from triptych.errors import UserError
from triptych.files.tables import is_table
from triptych.files.text import PathLike, format_suffix
from triptych.mimir.modeling_mimir import gather_records, masked_mean
from triptych.mimir.pipeline_answers import Answer, Result
from triptych.mimir.pipeline_mimir import BLANK_CONTEXT, REQUESTS_AT_ONCE, DecisionPipeline
from triptych.mimir.pipeline_tasks import Task, needed_columns
from triptych.mimir.processing_mimir import Record
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.trainer.trained_rows import read_trained_rows

logger = logging.getLogger(__name__)


class Suggestion(TypedDict):
    id: object  # as the row gives it, or None
    line: int
    answer: Answer  # the model's guess
    uncertainty: float
    out_of_scope: bool | None  # None if the model cannot tell
    row: dict[str, object]  # its cells or keys, as the file has them


class Candidate(NamedTuple):
    """An answered row. Its tokens are not kept, since a file may have very many rows."""

    suggestion: Suggestion
    task: str | None
    vector: np.ndarray


def _has_label(row: Row, task: Task | None) -> bool:
    label = written_label(row.given, task)
    return label not in (None, []) and not is_blank(label)


@torch.inference_mode()
def _mean_states(pipeline: DecisionPipeline, record: Record) -> torch.Tensor:
    """A model with no match path has no vector for a context. The mean of its tokens' states serves instead."""
    inputs = pipeline.layout.collate([record]).to(pipeline.model.device)
    inputs.candidate_text_mask[:] = False  # which makes the encoder skip the options
    (states, is_token), *_ = gather_records(pipeline.model.encode(inputs), inputs, 1)
    return masked_mean(states, is_token)[0].cpu()


class Pool:
    """The different rows of a file that the model can answer, and was not trained on."""

    def __init__(self, pipeline: DecisionPipeline, trained: Set[str]) -> None:
        self.pipeline, self.trained = pipeline, trained
        self.candidates: dict[str, Candidate] = {}  # by digest
        self.copies = Counter[str]()
        self.faults: list[str] = []
        self.labelled: list[Row] = []  # kept only while no row without a label has come
        self.labelled_rows = self.trained_rows = 0

    def add(self, rows: Iterable[Row | BadRow], with_labelled: bool = False) -> None:
        waiting = (row for row in rows if self._is_new(row, with_labelled))
        while group := cast(list[Row], list(islice(waiting, REQUESTS_AT_ONCE))):
            self.answer(group, [row.digest for row in group])

    def _is_new(self, row: Row | BadRow, with_labelled: bool) -> bool:
        if isinstance(row, BadRow):
            self.faults.append(row.error)
        elif not with_labelled and _has_label(row, self.pipeline.tasks.get(row.task or "")):
            self.labelled_rows += 1
            self.labelled += [] if self.copies else [row]
        elif row.digest in self.trained:
            self.trained_rows += 1
        else:
            self.copies[row.digest] += 1
            return self.copies[row.digest] == 1
        return False

    def answer(self, rows: Sequence[Row], keys: Sequence[str]) -> None:
        scores = self.pipeline.score([row.record for row in rows])
        outcomes = self.pipeline.postprocess([(row.prepared, own) for row, own in zip(rows, scores)], max_evidence=0)
        for row, key, own, outcome in zip(rows, keys, scores, outcomes):
            if error := outcome.get("error"):
                self.faults.append(f"{row.where}: {error}")
                continue
            result, cells = cast(Result, outcome), review_files.without_nan(row.given)
            suggestion = Suggestion(
                id=cells.get("id"),
                line=row.line,
                answer=result["answer"],
                uncertainty=varied_rows.uncertainty(row.record.decision, result),
                out_of_scope=own.out_of_scope,
                row=cells,
            )
            vector = _mean_states(self.pipeline, row.record) if own.vector is None else own.vector
            self.candidates[key] = Candidate(suggestion, row.task, vector.float().numpy())

    def report(self, path: PathLike, count: int) -> None:
        if not self.candidates and self.trained_rows:
            raise UserError(f"the model was trained on every usable row of {path}; give it new rows")
        if not self.candidates:
            raise UserError(self.faults[0] if self.faults else f"{path} has no rows")
        if self.faults:
            logger.warning("Left out %d rows that get no answer; one is %s.", len(self.faults), self.faults[0])
        if self.trained_rows:
            logger.info("Left out %d rows that the model was trained on.", self.trained_rows)
        if repeats := sum(copies - 1 for digest, copies in self.copies.items() if digest in self.candidates):
            logger.info("%d rows repeat an earlier one, which stands for them.", repeats)
        if len(self.candidates) < count:
            logger.warning("There are only %d rows to choose from, so all are suggested.", len(self.candidates))

    def most_useful(self, count: int) -> list[Candidate]:
        candidates, copies = list(self.candidates.values()), np.array([self.copies[key] for key in self.candidates])
        uncertainties = np.array([candidate.suggestion["uncertainty"] for candidate in candidates])
        unsure = varied_rows.shortlist(uncertainties, count)
        vectors = np.stack([candidates[index].vector for index in unsure])
        return [candidates[unsure[i]] for i in varied_rows.choose(vectors, (uncertainties * copies)[unsure], count)]


def _fair_sample(
    pipeline: DecisionPipeline, rows: Iterable[Row | BadRow], count: int, path: PathLike
) -> list[Candidate]:
    """Every row that can be answered is as likely as any other, in the file's order.

    Repeats count each time, and so do rows that were trained on, since the bound is about all the rows that arrive.
    """
    pool, chance, sample, seen = Pool(pipeline, set()), random.Random(0), list[Row](), 0
    for row in rows:
        if isinstance(row, BadRow):
            pool.faults.append(row.error)
        elif row.prepared.is_blank(pipeline.tasks):
            pool.faults.append(f"{row.where}: {BLANK_CONTEXT}")
        else:  # reservoir sampling, so that a file of any size is read once
            seen += 1
            if len(sample) < count:
                sample.append(row)
            elif (place := chance.randrange(seen)) < count:
                sample[place] = row
    pool.answer(sorted(sample, key=lambda row: row.line), keys=[str(place) for place in range(len(sample))])
    pool.report(path, count)
    return list(pool.candidates.values())


def _most_useful(
    pipeline: DecisionPipeline, model: PathLike, rows: Iterable[Row | BadRow], count: int, path: PathLike
) -> list[Candidate]:
    trained = read_trained_rows(Path(model))
    if trained is None and pipeline.tasks:
        logger.warning("%s has no record of its training rows, so some of them may be suggested.", model)
    pool = Pool(pipeline, trained or set())
    pool.add(rows)
    if pool.labelled and not pool.copies and not pool.trained_rows:
        logger.warning("Every row of %s has a label already, so the choice is among all of them.", path)
        pool.add(pool.labelled, with_labelled=True)
    elif pool.labelled_rows:
        logger.info("Left out %d rows that have a label already.", pool.labelled_rows)
    pool.report(path, count)
    return pool.most_useful(count)


def _suffixes_for(data: PathLike, files: FileOptions) -> Sequence[str]:
    """The formats in which `train` can read these rows again. A line of text fits any."""
    if is_table(data, files):
        return review_files.TABLE_SUFFIXES
    return review_files.SUFFIXES if format_suffix(data) == ".txt" else (".jsonl",)


def _as_table_row(given: Mapping[str, object], task: Task | None, from_table: bool) -> dict[str, object]:
    """The row as `train` reads it from a table, with an empty cell for its label."""
    cells = dict(given)
    if not from_table:  # a line of a .txt file goes into the task's column
        cells = {needed_columns(task["columns"])[0] if task and "columns" in task else "text": given["context"]}
    return cells | {label_column(task): cells.get(label_column(task), "")}


def suggest(
    model: PathLike,
    data: PathLike,
    *,
    count: int = 20,
    at_random: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    task: str | None = None,
    options: Sequence[str] = (),
    options_file: PathLike | None = None,
    levels: Sequence[str] = (),
    question: str | None = None,
    type: str | None = None,
    text: Sequence[str] = (),
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
) -> list[Suggestion]:
    """The `count` rows of `data` whose labels would teach the model most, the most useful first.

    Rows that have a label, or that the model was trained on, are left out. With `out`, the chosen rows are also
    written to that .csv, .xlsx or .jsonl file, ready to be labelled and trained on. `question`, `options`
    and the like ask something other than a saved task, as in `decide`.

    `at_random` draws a fair sample of all the rows instead. Its labels show how often the model is wrong.
    """
    if count < 1:
        raise UserError(f"{'--random' if at_random else '--count'} must be one or more, not {count}")
    if out is not None:
        review_files.check_review_file(out, data, overwrite, _suffixes_for(data, files))
    asked = Question(question=question, options=options, options_file=options_file, levels=levels, type=type, text=text)
    pipeline, (roles,) = load_for_questions(model, Placement(device, precision, backend), task, {None: asked}, files)
    given = read_rows(data, pipeline.layout, roles, files, labelled=False)
    chosen = (
        _fair_sample(pipeline, given, count, data) if at_random else _most_useful(pipeline, model, given, count, data)
    )

    if out is not None:
        rows = [candidate.suggestion["row"] for candidate in chosen]
        if format_suffix(out) in review_files.TABLE_SUFFIXES:
            tasks = (pipeline.tasks.get(candidate.task or "") for candidate in chosen)
            rows = [_as_table_row(row, saved, is_table(data, files)) for row, saved in zip(rows, tasks)]
        review_files.write_review_file(out, rows)
    return [candidate.suggestion for candidate in chosen]
