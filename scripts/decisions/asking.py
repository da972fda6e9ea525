"""`triptych ask`: one question about every row of a file, with no model made first."""

import os
from collections.abc import Iterator, Mapping, Sequence

from triptych.decisions.data import review_files
from triptych.decisions.data.labels import NONE_APPLIES
from triptych.decisions.data.new_tasks import task_of_question
from triptych.decisions.data.rows import BadRow, Row
from triptych.decisions.folder.cache import default_model
from triptych.decisions.serving import AnsweredRow, FailedRow, answered_rows
from triptych.decisions.settings import Question
from triptych.files.text import STANDARD_INPUT, PathLike, format_suffix
from triptych.options import FILE_DEFAULTS, FileOptions, Placement

ADDED_COLUMNS = ("answer", "confidence", "error")


def _with_answer(given: Mapping[str, object], result: Mapping[str, object], to_table: bool) -> dict[str, object]:
    """The row's own cells, and the answer's. A column of the user's is never replaced, so ours may get a prefix."""
    row = dict(given)
    for name in ADDED_COLUMNS:
        if name in result:
            free = next(column for count in range(len(row) + 1) if (column := "model_" * count + name) not in given)
            row[free] = NONE_APPLIES if to_table and name == "answer" and result[name] in (None, []) else result[name]
    return row


def ask_rows(
    question: Question,
    data: PathLike,
    model: PathLike | None,
    out: PathLike | None,
    overwrite: bool,
    max_evidence: int | None,
    placement: Placement,
    files: FileOptions,
) -> Iterator[tuple[Row | BadRow, AnsweredRow | FailedRow]]:
    """As `ask`, with each result's row."""
    if out is not None:
        review_files.check_review_file(out, data, overwrite)
    # A mistake is refused before any model is built. The options may come from a pipe, which can be read only once.
    if not question.options_file:
        task_of_question(question, "", files)
    if data != STANDARD_INPUT:
        os.stat(data)
    written, to_table = [], out is not None and format_suffix(out) in review_files.TABLE_SUFFIXES
    for row, result in answered_rows(model or default_model(), data, None, question, max_evidence, placement, files):
        if out is not None:
            written.append(_with_answer(row.given, result, to_table))
        yield row, result
    if out is not None:
        review_files.write_review_file(out, written)


def ask(
    question: str,
    data: PathLike,
    *,
    options: Sequence[str] = (),
    options_file: PathLike | None = None,
    levels: Sequence[str] = (),
    type: str | None = None,
    text: Sequence[str] = (),
    model: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    max_evidence: int | None = 5,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
) -> list[AnsweredRow | FailedRow]:
    """One result for each row of `data`, as `decide` gives them.

    With no options the answer is yes or no, with `options` a choice, and with `levels` a rating. `out` gets the rows
    with their answers added, as a .csv, .xlsx or .jsonl file.
    """
    asked = Question(question=question, options=options, options_file=options_file, levels=levels, type=type, text=text)
    answered = ask_rows(asked, data, model, out, overwrite, max_evidence, Placement(device, precision, backend), files)
    return [result for _, result in answered]
