"""`triptych ask`: questions about every row of a file. It needs no labels, and learns from any."""

import os
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from triptych.decisions.data.examples import with_examples
from triptych.decisions.data.held_data import Data, as_file
from triptych.decisions.data.new_tasks import task_of_question
from triptych.decisions.data.reading import open_file
from triptych.decisions.data.table_columns import TableColumns
from triptych.decisions.kind import MIMIR
from triptych.decisions.presets import build_for_table
from triptych.decisions.serving import Job, Reply, answer_rows, as_result
from triptych.decisions.settings import Asking, Listed, Teaching
from triptych.errors import UserError, checking
from triptych.files.tables import column_key
from triptych.files.text import STANDARD_INPUT, HeldFile, PathLike, hold, read_lines
from triptych.files.writing import check_output
from triptych.hub import checkpoints
from triptych.options import FILE_DEFAULTS, FileOptions, Placement

QUESTION_FILE = re.compile(r".*\.ya?ml", re.IGNORECASE)
FEWEST_TABLE_LABELS = 10


def _asking(given: Any, flags: Asking, folder: Path) -> Asking:
    given = {"question": given} if isinstance(given, str) else given
    defaults = {item.name: item.default for item in fields(Asking)}
    if not isinstance(given, dict) or not given.get("question") or given.keys() - defaults.keys():
        raise UserError(f"give its question, and perhaps some of {', '.join(sorted(defaults.keys() - {'question'}))}")
    for key, value in given.items():
        items = value.values() if isinstance(value, Mapping) else value
        is_list = isinstance(defaults[key], tuple)
        if not isinstance(value, str) and not (is_list and all(isinstance(item, str) for item in items)):
            raise UserError(f"{key} must be {'a list of texts, or a map from id to text' if is_list else 'a text'}")
        given[key] = folder / value if key == "options_file" else value
    return replace(flags, **given)


def _questions_of(flags: Asking, encoding: str) -> dict[str | None, Asking]:
    """The questions by their names, if the question is the path of a YAML file. Any other has no name."""
    if not QUESTION_FILE.fullmatch(path := flags.question or ""):
        return {None: flags}
    import yaml  # slow to import

    if flags != Asking(question=path, text=flags.text):
        raise UserError(f"each question's options, type and label belong in {path}, and not in flags")
    # BaseLoader makes nothing but texts, lists and maps. So `no` and `007` stay as they are written.
    with checking(path, yaml.YAMLError):
        text = "".join(read_lines(path, encoding))
        given, tree = yaml.load(text, yaml.BaseLoader), yaml.compose(text, yaml.BaseLoader)
    if not isinstance(given, dict) or not given or len(set(map(column_key, given)) - {""}) < len(tree.value):
        raise UserError(f"{path} must map names to questions, with each name once")
    questions: dict[str | None, Asking] = {}
    for name, entry in given.items():
        with checking(f"{path}, {name!r}", UserError):
            questions[name] = _asking(entry, flags, Path(path).parent)
    return questions


def _plain_columns(questions: Mapping[str | None, Asking], data: PathLike, files: FileOptions) -> list[str]:
    """Those of a table that a table model can learn: it has no running text, and labels for every question."""
    labels = [asking.label for asking in questions.values() if asking.label and not asking.text]
    if len(labels) < len(questions) or not isinstance(table := open_file(data, files), TableColumns):
        return []
    has_labels = all(sum(map(bool, table.cells(label))) >= FEWEST_TABLE_LABELS for label in labels)
    return table.names if has_labels and table.needs_no_encoder(labels) else []


def ask_rows(
    flags: Asking, data: PathLike, model: PathLike | None, job: Job, teaching: Teaching, person: Any = None
) -> Generator[list[Reply], None, None]:
    """For each row, a reply to each question. `person` is a `learning.Person`."""
    # A mistake is refused before any model is built. The options may come from a pipe, which can be read only once.
    questions = _questions_of(flags, job.files.encoding)
    if person and (teaching.teacher or data == STANDARD_INPUT):
        raise UserError("--review takes your answers from standard input, and goes with no --teacher")
    if flags.label or None not in questions:
        data = hold(data)  # it is read more than once
    elif data != STANDARD_INPUT and not isinstance(data, HeldFile):
        os.stat(data)
    questions = {name: with_examples(asking, name, data, job.files) for name, asking in questions.items()}
    for asking in questions.values():
        if not asking.options_file:
            task_of_question(asking, "", job.files)
    if teaching.save is not None:
        check_output(teaching.save, job.overwrite)
    with TemporaryDirectory() as scratch:
        if not (model or person or teaching.teacher) and (columns := _plain_columns(questions, data, job.files)):
            checkpoints.save(MIMIR, build_for_table(columns), model := Path(scratch), "mimir")
        teach = None
        if person or teaching.teacher or teaching.save or any(asking.label for asking in questions.values()):
            from triptych.decisions.learning import learning  # slow to import

            teach = partial(learning, teaching, person)
        yield from answer_rows(model, data, None, questions, job, teach)


def ask(
    question: str,
    data: Data,
    *,
    options: Listed = (),
    options_file: PathLike | None = None,
    levels: Listed = (),
    type: str | None = None,
    text: Sequence[str] = (),
    label: str | None = None,
    model: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    max_evidence: int | None = 5,
    device: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    files: FileOptions = FILE_DEFAULTS,
    **teaching: Any,
) -> list[dict[str, Any]]:
    """One result for each row of `data`, as `decide` gives them. `teaching` has the fields of `Teaching`.

    With no options the answer is yes or no, with `options` a choice, and with `levels` a rating. `question` may also be
    the path of a YAML file of questions, and `data` a list, a DataFrame or a Dataset.
    """
    flags = Asking(options=options, options_file=options_file, levels=levels, type=type, text=text, label=label)
    job = Job(out, overwrite, max_evidence, Placement(device, precision, backend), files)
    rows = ask_rows(replace(flags, question=str(question)), as_file(data), model, job, Teaching(**teaching))
    return list(map(as_result, rows))
