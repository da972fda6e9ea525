"""`triptych ask`: questions about every row of a file. It needs no labels, and learns from any."""

import os
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

from triptych.decisions.ask_settings import Asking, Teaching, questions_of
from triptych.decisions.data.answer_files import check_answer_file
from triptych.decisions.data.examples import with_examples
from triptych.decisions.data.held_data import Data, as_file
from triptych.decisions.data.new_tasks import task_of_question
from triptych.decisions.folder.cache import default_model
from triptych.decisions.serving import Job, Reply, answer_rows, as_result
from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT, HeldFile, PathLike, hold
from triptych.files.writing import check_output
from triptych.options import FILE_DEFAULTS, FileOptions, Placement


def ask_rows(
    flags: Asking, data: PathLike, model: PathLike | None, job: Job, teaching: Teaching, person: Any = None
) -> Generator[list[Reply], None, None]:
    """For each row, a reply to each question. `person` is a `learning.Person`."""
    # A mistake is refused before any model is built. The options may come from a pipe, which can be read only once.
    questions = questions_of(flags, job.files.encoding)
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
    learns = bool(person or teaching.teacher or teaching.save or any(asking.label for asking in questions.values()))
    if job.out is not None:
        check_answer_file(job.out, data, job.overwrite, learns)
    if teaching.save is not None:
        check_output(teaching.save, job.overwrite)
    model, teach = model or default_model(), None
    if learns:
        from triptych.decisions.learning import learning  # slow to import

        teach = partial(learning, model, teaching, person)
    return answer_rows(model, data, None, questions, job, teach)


def ask(
    question: str,
    data: Data,
    *,
    options: Sequence[str] = (),
    options_file: PathLike | None = None,
    levels: Sequence[str] = (),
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
    answers: Any = {"options": options, "options_file": options_file, "levels": levels, "type": type, "text": text}
    flags = Asking(question=str(question), label=label, **answers)
    job = Job(out, overwrite, max_evidence, Placement(device, precision, backend), files)
    return list(map(as_result, ask_rows(flags, as_file(data), model, job, Teaching(**teaching))))
