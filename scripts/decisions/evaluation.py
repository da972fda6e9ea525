"""Measures a decision model on labelled rows."""

import logging
from collections.abc import Sequence
from pathlib import Path

from triptych.decisions.data.held_data import Data, as_file
from triptych.decisions.data.reading import read_labelled
from triptych.decisions.data.review_files import TABLE_SUFFIXES, check_review_file, write_review_file
from triptych.decisions.measuring import mistakes
from triptych.decisions.measuring.judging import judge
from triptych.decisions.measuring.metrics import Metrics, report_on_new
from triptych.decisions.measuring.plots import PLOTS, save_plots
from triptych.decisions.serving import load_for_questions
from triptych.decisions.settings import Question
from triptych.files.text import PathLike, format_suffix
from triptych.files.writing import check_output_file
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.trainer.trained_rows import read_trained_rows

logger = logging.getLogger(__name__)


def evaluate(
    model: PathLike,
    data: Data,
    *,
    task: str | None = None,
    label: str | None = None,
    options: Sequence[str] = (),
    options_file: PathLike | None = None,
    levels: Sequence[str] = (),
    question: str | None = None,
    type: str | None = None,
    text: Sequence[str] = (),
    plots: PathLike | None = None,
    errors: PathLike | None = None,
    overwrite: bool = False,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
) -> Metrics:
    """Returns the metrics of the rows that the model was not trained on. With `plots`, it draws two charts there.

    With `errors`, it writes all wrong rows to that .csv, .xlsx or .jsonl file, the likeliest label mistakes first.
    `question`, `options` and the like ask something other than a saved task, as in `decide`.
    """
    data = as_file(data)
    if errors is not None:
        check_review_file(errors, data, overwrite)
    for name in () if plots is None else PLOTS:
        check_output_file(Path(str(plots), name), overwrite)
    asked = Question(question=question, options=options, options_file=options_file, levels=levels, type=type, text=text)
    pipeline, (roles,) = load_for_questions(model, Placement(device, precision, backend), task, {None: asked}, files)
    judged = judge(pipeline, read_labelled(data, pipeline.layout, roles._replace(label=label), files))
    trained = read_trained_rows(Path(model)) or set()
    if errors is not None:
        wrong = mistakes.mistake_rows(judged, for_table=format_suffix(errors) in TABLE_SUFFIXES)
        write_review_file(errors, wrong, mistakes.COLUMNS)
        logger.info("Wrote the %d wrong rows to %s, the likeliest label mistakes first.", len(wrong), errors)
    if plots is not None and (new := [item for item in judged if item.row.digest not in trained]):
        save_plots(new, Path(plots))
    return report_on_new(judged, trained, by_option=True)
