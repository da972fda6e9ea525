"""How `ask` learns before it answers. Each question gets labels from its teacher, and `train --quick`'s fit follows."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from triptych.decisions.data.examples import take_examples
from triptych.decisions.data.new_tasks import assign_tasks
from triptych.decisions.data.rows import NO_LABEL, Row
from triptych.decisions.data.training_rows import add_tasks
from triptych.decisions.fitting.stages import Stages
from triptych.decisions.fitting.teaching import Lesson, labelled_by_model, lessons
from triptych.decisions.folder.task_card import purpose_of
from triptych.decisions.kind import MIMIR
from triptych.decisions.measuring.guarantees import rows_wanted
from triptych.decisions.measuring.task_calibration import calibrate_tasks, log_outcome
from triptych.decisions.serving import Asked
from triptych.decisions.settings import Guarantee, Recipe, Teaching
from triptych.errors import UserError
from triptych.files.cache import cache_part, make_private
from triptych.files.journals import Journal, key_of
from triptych.files.locks import only_writer
from triptych.files.progress import progress
from triptych.files.text import PathLike
from triptych.files.writing import replacing_folder
from triptych.hub import checkpoints
from triptych.hub.cards import as_text, data_name, read_provenance
from triptych.hub.downloads import local_folder
from triptych.mimir.pipeline_answers import MANY_OPTIONS
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.trainer.trained_rows import read_trained_rows, write_trained_rows

SAMPLE_SHARE, LARGEST_SAMPLE = 0.05, 1000  # of the rows make the fair sample, which is never learned

# Asks about a lesson's rows and keeps the answers in the journal. The list is the rows so far. False ends the lessons.
Person = Callable[[Lesson, Journal, list[Row]], bool]

logger = logging.getLogger(__name__)


def _journal(stack: ExitStack, *identity: object) -> Journal:
    """A teacher's answers outlast the run and its `--out`."""
    make_private(folder := cache_part("answers"))
    stack.enter_context(only_writer(path := folder / f"{key_of(*identity)}.jsonl"))
    return Journal(path)


def _ask_person(pipeline: DecisionPipeline, rows: Sequence[Row], person: Person, journal: Journal) -> None:
    for row in rows:
        if not row.answered_by and "label" in journal.earlier.get(row.teacher_key, {}):
            row.teach(journal.earlier[row.teacher_key]["label"], "person")
            row.is_hard = True
    done: list[Row] = []
    logger.info("Your answers are kept in %s.", journal.path)
    not_skipped = [row for row in rows if row.answered_by or row.teacher_key not in journal.earlier]
    for lesson in lessons(pipeline, not_skipped, None):
        if not person(lesson, journal, done):
            break
    labels = {row.teacher_key: row.label for row in done}
    for row in rows:  # a row's copies
        if not row.answered_by:
            row.teach(labels.get(row.teacher_key, NO_LABEL), "person")


def _ask_language_model(
    pipeline: DecisionPipeline, asked: Asked, rows: Sequence[Row], teaching: Teaching, most: int, stack: ExitStack
) -> list[Row]:
    """Returns a fair sample for calibration. With too few rows or calls for one, the teacher gets all that it may."""
    from triptych.decisions.language_model import LanguageModel  # slow to import

    journal = _journal(stack, teaching.base_url, teaching.teacher_model, [row.decision for row in rows[:1]])
    teacher = LanguageModel(teaching.base_url, str(teaching.teacher_model), journal, most)
    asked.ask_teacher = teacher.take_over
    stack.push(lambda failure, *_: None if failure else teacher.report())
    waiting, fewest = [row for row in rows if not row.answered_by], rows_wanted(teaching.risk, Guarantee.coverage)
    size = min(max(fewest, min(LARGEST_SAMPLE, round(SAMPLE_SHARE * len(waiting)))), min(most, len(waiting)) // 2)
    sample = random.Random(0).sample(waiting, size) if size >= fewest else []
    with progress("Asking the teacher, at most", min(most, len(waiting)), "rows") as advance:
        teacher.label(sample if sample or most < len(waiting) else waiting, advance)
        kept_back = {row.digest for row in sample}
        others = [row for row in rows if row.digest not in kept_back]
        for lesson in lessons(pipeline, others, most - len(teacher.replies), teaching.risk if sample else None):
            teacher.label(lesson.rows, advance)
    return sample


def _own_rows(pipeline: DecisionPipeline, asked: Asked, rows: Sequence[Row]) -> list[Row]:
    """All but those with a decision of their own. If those have labels, they get tasks of their own."""
    members = [row for row in rows if row.task in asked.task]
    if members and len(members[0].record.candidates) > MANY_OPTIONS:
        raise UserError(f"at most {MANY_OPTIONS:,} options can be learned")
    others = [row for row in rows if row.task is None and row.label is not NO_LABEL]
    add_tasks(pipeline.layout, assign_tasks(others, pipeline.tasks | asked.task, None), members + others)
    return members


def _save(pipeline: DecisionPipeline, start: Path, folder: PathLike, description: str, trained: set[str]) -> None:
    provenance = read_provenance(start, start).after_training(description)
    provenance = replace(provenance, purpose=purpose_of(pipeline.model.config))
    with replacing_folder(folder, "ask", overwrite=True) as draft:
        checkpoint = checkpoints.Checkpoint(pipeline.model, pipeline.tokenizer, provenance)
        checkpoints.save(MIMIR, checkpoint, draft, Path(folder).resolve().name)
        write_trained_rows(draft, trained)
    logger.info("Saved the model in %s.", folder)


@contextmanager
def learning(
    teaching: Teaching, person: Person | None, model: PathLike, pipeline: DecisionPipeline, questions: Sequence[Asked]
) -> Iterator[None]:
    """Teaches the pipeline's model, and saves it once the block has answered the rows."""
    start, examples, sample, needs_model = local_folder(model), list[Row](), list[Row](), bool(teaching.save)
    with ExitStack() as stack:
        for asked in questions:
            asked.rows = list(asked.rows)
            usable = [row for row in asked.rows if isinstance(row, Row) and not row.record.is_blank]
            if asked.label:
                take_examples(usable, asked.label)
            rows, kept_back = _own_rows(pipeline, asked, usable), []
            if person:
                _ask_person(pipeline, rows, person, _journal(stack, "person", [row.decision for row in rows[:1]]))
            elif teaching.teacher:
                most = teaching.max_calls // len(questions) if teaching.max_calls else len(usable) + 1
                kept_back = _ask_language_model(pipeline, asked, rows, teaching, most, stack)
            elif teaching.save and not asked.label and rows:
                labelled_by_model(pipeline, rows, seed=0)
            sample += [row for row in kept_back if row.label is not NO_LABEL]
            in_sample = set(map(id, kept_back))
            examples += [row for row in usable if row.label is not NO_LABEL and id(row) not in in_sample]
            needs_model |= not all(row.answered_by for row in usable)

        if not examples and teaching.save:
            raise UserError("no row has an answer to learn from, so there is nothing to --save")
        trained = (read_trained_rows(start) or set()) | {row.digest for row in examples if row.answered_by}
        if examples and needs_model:
            if not (person or teaching.teacher or any(asked.label for asked in questions)):
                pipeline.model.set_reader(None)  # it was the teacher, and would only be found to agree with itself
            summary = Stages(pipeline, examples, Recipe(quick=True)).learn(None, tries_reader=True)
            pipeline.score([])  # which makes it notice the new weights, before they name the journal's answers
        log_outcome(*calibrate_tasks(pipeline, sample, Guarantee(risk=teaching.risk), trained))
        yield
    if teaching.save:
        source = f"{len(examples):,} rows of {as_text(data_name(examples[0].path))}"
        teacher = f", with labels from {as_text(teaching.teacher_model)}" if teaching.teacher else ""
        _save(pipeline, start, teaching.save, f"Trained on {source}{teacher}: {summary}.", trained)
