"""Makes questions, with their answers and their graded passages, from the rows of a file."""

import hashlib
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import regex

from triptych.errors import UserError
from triptych.files.tables import is_table
from triptych.files.text import PathLike
from triptych.options import FileOptions
from triptych.retrieval.documents.passages import Passage, checked_id, checked_text, new_passage
from triptych.retrieval.documents.tables.columns import PLAIN_IDS, ColumnRoles, Layouts, name_key
from triptych.retrieval.documents.tables.rows import Row
from triptych.retrieval.questions import roles as role
from triptych.retrieval.questions.formats import list_in_cell, question_rows
from triptych.retrieval.questions.labels import UNLABELLED, Label, grading, read_label, shown
from triptych.retrieval.settings import SOURCE_DEFAULTS, Sources

# What the caller wants besides the questions themselves. Columns for anything else are not read.
Wanted = Literal["nothing", "answers", "answers and passages"]
PASSAGE_ROLES = (role.POSITIVES, role.PASSAGES, role.NEGATIVES, role.EASY_NEGATIVES)
CONTRADICTED = "call a passage both a positive and a negative, and it counts as a positive"
REPEATED = "repeat what earlier rows say, and count once"
NO_LABEL = "have a passage with no label, which is left out, since it could be relevant or not"
EMPTY = "have an empty question, which finds nothing and is not trained on"

logger = logging.getLogger(__name__)


@dataclass
class Question:
    """Passages are named by their ids."""

    id: str
    text: str
    answers: list[str] = field(default_factory=list)
    grades: dict[str, int] = field(default_factory=dict)  # above 0 is a positive, and any other a hard negative
    targets: list[str] = field(default_factory=list)  # the positives to train on
    easy_negatives: list[str] = field(default_factory=list)  # random passages, which DPR's own files have

    @property
    def positives(self) -> list[str]:
        return [passage for passage, grade in self.grades.items() if grade > 0]

    @property
    def digest(self) -> str:
        """The same for the same words, whatever their case, spacing and punctuation. Models store it."""
        words = regex.findall(r"[^\s\p{P}\p{Cf}]+", unicodedata.normalize("NFKC", self.text).casefold())
        return hashlib.blake2b(" ".join(words).encode(), digest_size=8).hexdigest()


@dataclass
class Dataset:
    path: PathLike  # of the questions
    questions: list[Question]
    passages: dict[str, Passage]  # those that the questions name, as far as they have been read
    corpus: PathLike | None
    inline: bool  # true if the questions brought their passages' texts; false if judgements name them by id
    given: PathLike = ""  # as the user named it, which for a BEIR folder is not `path`


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


@dataclass
class _RowReader:
    wanted: Wanted
    in_table: bool
    named: Sources
    passages: dict[str, Passage] = field(default_factory=dict)

    def passages_in(self, row: Row, columns: ColumnRoles, where: str, *roles: str) -> Iterator[str]:
        title_column = columns.one_for(role.TITLE)
        row_title = row[title_column] if title_column and role.PASSAGES in roles else ""
        for name in (name for one in roles for name in columns.all_for(one)):
            # A table holds a list as text. Anything else in brackets, such as [1], is a passage.
            items = list_in_cell(row[name]) if self.in_table else None
            if items is None or not all(isinstance(item, str | dict) for item in items):
                items = _listed(row[name])
            for item in items:
                fields = item if isinstance(item, dict) else {"title": row_title, "text": item}
                passage = new_passage(fields.get("title"), fields.get("text", fields.get("contents")), where)
                yield self.passages.setdefault(passage.id, passage).id

    def answers_in(self, value: object, where: str) -> list[str]:
        if isinstance(value, dict) and "text" in value:  # the Hub's SQuAD keeps the answers' positions beside them
            value = value["text"]
        elif self.in_table and (listed := list_in_cell(value)) is not None:
            value = listed
        elif self.in_table and isinstance(value, str) and not self.named.answer_column:
            remedy = "with --answer-column, any other cell is one answer"
            raise UserError(f"{where}: the answers must be a list, such as ['Paris']; {remedy}")
        return [checked_text(answer, "an answer", where) for answer in _listed(value)]


class _Entry:
    """One row, read. What its labels mean is known only once all rows are."""

    def __init__(self, reader: _RowReader, row: Row, columns: ColumnRoles, where: str) -> None:
        self.where, self.columns = where, columns
        id_column, answers, labels = map(columns.one_for, (role.ID, role.ANSWERS, role.LABEL))
        self.text = checked_text(row[columns.all_for(role.QUESTION)[0]], 'the "query"', where)
        self.id = checked_id(row[id_column] if id_column else None, where)
        self.answers = reader.answers_in(row[answers], where) if answers and reader.wanted != "nothing" else []
        # A row with a passage is a pair, even if that passage is not wanted.
        self.is_pair = any(_listed(row[name]) for one in PASSAGE_ROLES for name in columns.all_for(one))
        is_wanted = reader.wanted == "answers and passages"
        # The offered passages are positives, or else they have one label each.
        self.offered, self.negatives, self.easy_negatives = (
            list(reader.passages_in(row, columns, where, *roles)) if is_wanted else []
            for roles in ((role.POSITIVES, role.PASSAGES), (role.NEGATIVES,), (role.EASY_NEGATIVES,))
        )
        self.labels = _labels(row[labels], len(self.offered), where) if labels and is_wanted else []


def _labels(value: object, count: int, where: str) -> list[Label]:
    listed = value if isinstance(value, list) else list_in_cell(value)
    if listed is not None and len(listed) != count:
        raise UserError(f"{where}: {count} passages, but {len(listed)} labels; name another --label-column, or `none`")
    return [read_label(label) for label in listed or [value] * count]


def _grades_by_label(entries: Sequence[_Entry], path: PathLike, named: Sources) -> tuple[dict[Label, int], str]:
    """The grade of each label, and a sentence for the log. Without a column of labels, both are empty."""
    if not (labelled := [entry for entry in entries if entry.labels]):
        if named.min_score is not None or named.positive_label:
            logger.warning("%s has no column of labels that is used; --label-column names one.", path)
        return {}, ""
    columns, column = labelled[0].columns, labelled[0].columns.all_for(role.LABEL)[0]
    places = {label: entry.where for entry in reversed(labelled) for label in entry.labels if label != UNLABELLED}
    grades, rule = grading(places, column, named) if places else ({}, "")
    if grades:
        return grades, f"A passage is a positive where {column} is {rule}, and a hard negative elsewhere."
    # If the header calls the passages positives, such a label is about something else, such as a topic.
    if places and (named.label_column or not columns.all_for(role.POSITIVES)):
        raise UserError(
            f"{path}: it is not clear which values of {column} mean relevant; it has {shown(places)}. Pass "
            "--min-score NUMBER or --positive-label VALUE, or --label-column none to take every pair as relevant"
        )
    for entry in labelled:
        entry.columns.take_back(role.LABEL)
    return {}, ""


def _question_id(entry: _Entry, number: int, is_labelled: bool, id_by_text: dict[str, str]) -> str:
    """A question without an id is named by the number of its first row."""
    name = entry.id or str(number)
    # Labelled pairs come one to a row, so a column called just `id` may number the pairs and not the questions.
    may_number_pairs = is_labelled and name_key(entry.columns.one_for(role.ID) or "") in PLAIN_IDS
    goes_by_text = entry.is_pair and (entry.id is None or may_number_pairs)
    return id_by_text.setdefault(entry.text, name) if goes_by_text else name


def _add_row(question: Question, entry: _Entry, grades: Sequence[int | None]) -> bool:
    """`grades` are those of the row's offered passages. Returns whether a passage is now graded both ways."""
    graded = [(passage, 0) for passage in entry.negatives]
    graded += [(passage, grade) for passage, grade in zip(entry.offered, grades) if grade is not None]
    is_contradicted = False
    for passage, grade in graded:
        earlier = question.grades.get(passage, grade)
        is_contradicted |= (earlier > 0) != (grade > 0)
        question.grades[passage] = max(earlier, grade)
    positives = [passage for passage, grade in graded if grade > 0]
    # In DPR's own files only the first positive is a labelled one. The others were found by a search.
    targets = positives[:1] if "positive_ctxs" in entry.columns.names else positives
    question.targets += [passage for passage in dict.fromkeys(targets) if passage not in question.targets]
    question.answers += [answer for answer in entry.answers if answer not in question.answers]
    question.easy_negatives += entry.easy_negatives
    return is_contradicted


def _join(entries: Sequence[_Entry], grade_of: dict[Label, int], path: PathLike) -> list[Question]:
    """All the rows about one question become one Question."""
    questions: dict[str, Question] = {}
    id_by_text: dict[str, str] = {}
    doubtful: dict[str, list[str]] = defaultdict(list)  # each warning, and the rows that it is about
    for number, entry in enumerate(entries, 1):
        is_labelled = bool(grade_of and entry.labels)
        name = _question_id(entry, number, is_labelled, id_by_text)
        is_new = name not in questions
        question = questions.setdefault(name, Question(name, entry.text))
        if question.text != entry.text:
            raise UserError(
                f"{entry.where}: the id {name!r} belongs to an earlier, different question; "
                "--query-id-column names another column of ids, or `none`"
            )
        size_before = len(question.grades), len(question.answers)
        grades = [grade_of.get(label) for label in entry.labels] if is_labelled else [1 for _ in entry.offered]
        if _add_row(question, entry, grades):
            doubtful[CONTRADICTED].append(entry.where)
        elif None in grades:
            doubtful[NO_LABEL].append(entry.where)
        elif not is_new and size_before == (len(question.grades), len(question.answers)):
            doubtful[REPEATED].append(entry.where)
        if not entry.text.strip():
            doubtful[EMPTY].append(entry.where)
    for warning, places in doubtful.items():
        logger.warning("%d rows of %s %s. The first is %s.", len(places), path, warning, places[0])
    return list(questions.values())


def read_questions(
    path: PathLike,
    files: FileOptions,
    wanted: Wanted = "answers",
    named: Sources = SOURCE_DEFAULTS,
    must_have_named: bool = True,
    shards: Sequence[Path] = (),
) -> Dataset:
    """`named` has the flags that name columns. Without `must_have_named`, they apply only if the file has them.

    If `path` is a folder, `shards` are its files to read.
    """
    reader = _RowReader(wanted, is_table(path, files), named)
    with_passages = wanted == "answers and passages"
    layouts = Layouts(partial(role.give_roles, named=named), must_have_named)
    rows = question_rows(Path(path), shards, files, named, with_passages)
    entries = [_Entry(reader, row, layouts.of(row, path if reader.in_table else where), where) for where, row in rows]
    if not entries:
        raise UserError(f"{path} has no questions")
    grade_of, rule = _grades_by_label(entries, path, named) if with_passages else ({}, "")
    unread = [] if with_passages else [*PASSAGE_ROLES, role.LABEL, role.TITLE] + [role.ANSWERS] * (wanted == "nothing")
    for columns in layouts.known.values():
        for one in unread:
            columns.take_back(one)
    layouts.report(path, rule)
    return Dataset(path, _join(entries, grade_of, path), reader.passages, None, inline=bool(reader.passages))
