"""Picks the rows of a file that are most worth labelling next.

The least sure rows alone make a poor batch, because they crowd around the same few boundaries, and one label would have
done for many of them. So a chosen row is taken to *stand for* the rows that are similar to it. The batch is grown one
row at a time, always by the row that stands for the most uncertainty that no earlier one does. This is the greedy
solution of the facility location problem. It also passes over odd rows, which stand for nothing but themselves.
"""

import heapq
import logging
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import torch

from triptych.decisions.data import review_files
from triptych.decisions.data.held_data import Data, as_file
from triptych.decisions.data.labels import is_blank
from triptych.decisions.data.reading import label_column, read_rows, written_label
from triptych.decisions.data.rows import BadRow, Row
from triptych.decisions.serving import load_for_questions
from triptych.decisions.settings import Question
from triptych.errors import UserError
from triptych.files.tables import is_table
from triptych.files.text import PathLike, format_suffix
from triptych.mimir.modeling_mimir import gather_records, masked_mean
from triptych.mimir.pipeline_answers import Answer, Result
from triptych.mimir.pipeline_mimir import BLANK_CONTEXT, DecisionPipeline
from triptych.mimir.pipeline_tasks import Task, Tasks, needed_columns
from triptych.mimir.processing_mimir import Record
from triptych.mimir.processing_requests import Decision
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.trainer.trained_rows import read_trained_rows

SHORTLIST_FACTOR = 10  # the batch comes from the least sure rows: this many for each one that is wanted
SHORTEST_SHORTLIST = 1000
LEAST_WEIGHT = 1e-6  # so that a model which is sure of everything still gets a varied batch

logger = logging.getLogger(__name__)


class Suggestion(TypedDict):
    id: object  # as the row gives it, or None
    line: int
    answer: Answer  # the model's guess
    uncertainty: float
    out_of_scope: bool | None  # None if the model cannot tell
    row: dict[str, object]  # its cells or keys, as the file has them


def uncertainty(decision: Decision, result: Result) -> float:
    """From 0 to 1, where 1 is a tie between the two likeliest answers."""
    if decision.type == "estimate":
        chances = np.array(result["histogram"])
        places = np.linspace(0, 1, len(chances))
        spread = np.sqrt(chances @ (places - chances @ places) ** 2)  # at most a half, for a tie between the two ends
        return float(2 * spread)
    chances = np.array(list(result["probabilities"].values()))
    if decision.type == "multi_choice":
        return float(1 - np.abs(2 * chances - 1).min())
    second, first = np.sort([*chances, result.get("none_probability", 0.0)])[-2:]
    return float(1 - (first - second))


def choose(vectors: np.ndarray, uncertainties: np.ndarray, count: int, copies: np.ndarray | int = 1) -> list[int]:
    """The indices of `count` rows, the most useful first. `vectors` is rows x E, and each row has so many `copies`."""
    # Choosing takes time in the square of the number of rows.
    shortlist = np.argsort(-uncertainties, kind="stable")[: max(SHORTEST_SHORTLIST, SHORTLIST_FACTOR * count)]
    vectors, weights = vectors[shortlist], (uncertainties * copies)[shortlist].clip(min=LEAST_WEIGHT)
    centred = vectors - vectors.mean(0)  # what all rows share says nothing about which are alike
    units = (centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-12)).astype(np.float32)
    stood_for = np.zeros(len(units), dtype=np.float32)  # each row's similarity to the nearest chosen one

    def gain(index: int) -> float:
        return float((units @ units[index] - stood_for).clip(min=0) @ weights)

    # A row's gain can only fall as the batch grows. So an old figure is an upper bound, and only the row at the top of
    # the heap needs a fresh one.
    heap = [(-gain(index), index) for index in range(len(units))]
    heapq.heapify(heap)
    chosen: list[int] = []
    while heap and len(chosen) < count:
        _, index = heapq.heappop(heap)
        fresh = (-gain(index), index)
        if heap and fresh > heap[0]:
            heapq.heappush(heap, fresh)
            continue
        chosen.append(index)
        stood_for = np.maximum(stood_for, units @ units[index])
    return shortlist[chosen].tolist()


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


def _worth_labelling(rows: Sequence[Row], tasks: Tasks, model: PathLike) -> list[Row]:
    """One of each row that has no label, and that the model was not trained on."""
    if (trained := read_trained_rows(Path(model))) is None and tasks:
        logger.warning("%s has no record of its training rows, so some of them may be suggested.", model)
    if not (unlabelled := [row for row in rows if not _has_label(row, tasks.get(row.task or ""))]):
        logger.warning("Every row of %s has a label already, so the choice is among all of them.", rows[0].path)
    elif len(unlabelled) < len(rows):
        logger.info("Left out %d rows that have a label already.", len(rows) - len(unlabelled))
    if not (new := [row for row in unlabelled or rows if row.digest not in (trained or ())]):
        raise UserError(f"the model was trained on every usable row of {rows[0].path}; give it new rows")
    if seen := len(unlabelled or rows) - len(new):
        logger.info("Left out %d rows that the model was trained on.", seen)
    different = list({row.digest: row for row in reversed(new)}.values())
    if len(different) < len(new):
        logger.info("%d rows repeat an earlier one, which stands for them.", len(new) - len(different))
    return different


def _answered(
    pipeline: DecisionPipeline, rows: Sequence[Row], faults: list[str]
) -> Iterator[tuple[Row, Suggestion, np.ndarray]]:
    """Each row with its vector. One that gets no answer joins the `faults`."""
    scores = pipeline.score([row.record for row in rows])
    outcomes = pipeline.postprocess([(row.prepared, own) for row, own in zip(rows, scores)], max_evidence=0)
    for row, own, outcome in zip(rows, scores, outcomes):
        if error := outcome.get("error"):
            faults.append(f"{row.where}: {error}")
            continue
        result, cells = cast(Result, outcome), review_files.without_nan(row.given)
        suggestion = Suggestion(
            id=cells.get("id"),
            line=row.line,
            answer=result["answer"],
            uncertainty=uncertainty(row.record.decision, result),
            out_of_scope=own.out_of_scope,
            row=cells,
        )
        vector = _mean_states(pipeline, row.record) if own.vector is None else own.vector
        yield row, suggestion, vector.float().numpy()


def _as_table_row(given: Mapping[str, object], task: Task | None, from_table: bool) -> dict[str, object]:
    """The row as `train` reads it from a table, with an empty cell for its label."""
    cells = dict(given)
    if not from_table:  # a line of a .txt file goes into the task's column
        cells = {needed_columns(task["columns"])[0] if task and "columns" in task else "text": given["context"]}
    return cells | {label_column(task): cells.get(label_column(task), "")}


def suggest(
    model: PathLike,
    data: Data,
    *,
    count: int = 20,
    at_random: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    task: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
    **question: Any,
) -> list[Suggestion]:
    """The `count` rows of `data` whose labels would teach the model most, the most useful first.

    Rows that have a label, or that the model was trained on, are left out. With `out`, the chosen rows are also
    written to that .csv, .xlsx or .jsonl file, ready to be labelled and trained on. `question` is as for `decide`.

    `at_random` draws a fair sample of all the rows instead. Its labels show how often the model is wrong.
    """
    if count < 1:
        raise UserError(f"{'--random' if at_random else '--count'} must be one or more, not {count}")
    from_table = is_table(data := as_file(data), files)
    if out is not None:  # `train` must be able to read the rows again. A line of text fits any format
        of_objects = review_files.SUFFIXES if format_suffix(data) == ".txt" else (".jsonl",)
        review_files.check_review_file(out, data, overwrite, review_files.TABLE_SUFFIXES if from_table else of_objects)
    asked, placement = Question(**question), Placement(device, precision, backend)
    pipeline, (roles,) = load_for_questions(model, placement, task, {None: asked}, files)
    read = list(read_rows(data, pipeline.layout, roles, files))
    faults = [row.error for row in read if isinstance(row, BadRow)]
    rows = [row for row in read if isinstance(row, Row)]
    faults += [f"{row.where}: {BLANK_CONTEXT}" for row in rows if row.prepared.is_blank(pipeline.tasks)]
    rows = [row for row in rows if not row.prepared.is_blank(pipeline.tasks)]
    copies = Counter(row.digest for row in rows)
    if at_random:  # repeats count each time, and so do trained rows, since the bound is about all the rows that arrive
        rows = random.Random(0).sample(rows, min(count, len(rows)))
    elif rows:
        rows = _worth_labelling(rows, pipeline.tasks, model)
    if not (chosen := list(_answered(pipeline, sorted(rows, key=lambda row: row.line), faults))):
        raise UserError(faults[0] if faults else f"{data} has no rows")
    if faults:
        logger.warning("Left out %d rows that get no answer; one is %s.", len(faults), faults[0])
    if len(chosen) < count:
        logger.warning("There are only %d rows to choose from, so all are suggested.", len(chosen))
    if not at_random:
        facts = ((vector, suggestion["uncertainty"], copies[row.digest]) for row, suggestion, vector in chosen)
        vectors, uncertainties, repeats = map(np.array, zip(*facts))
        chosen = [chosen[index] for index in choose(vectors, uncertainties, count, repeats)]

    if out is not None:
        written = [suggestion["row"] for _, suggestion, _ in chosen]
        if format_suffix(out) in review_files.TABLE_SUFFIXES:
            tasks = (pipeline.tasks.get(row.task or "") for row, *_ in chosen)
            written = [_as_table_row(cells, saved, from_table) for cells, saved in zip(written, tasks)]
        review_files.write_review_file(out, written)
    return [suggestion for _, suggestion, _ in chosen]
