"""Questions with their judgements, answers and passages, from any of the formats that people have them in."""

import ast
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from triptych.errors import UserError
from triptych.files.tables import Table, is_table
from triptych.files.text import PathLike, place, read_json, read_json_lines, read_lines
from triptych.options import FileOptions
from triptych.retrieval.data.corpus import Document, Passage, checked_text, passage_of, read_corpus, row_id
from triptych.retrieval.data.trec import read_qrels
from triptych.retrieval.settings import Sources

QUESTION_KEYS = ("query", "question", "anchor", "text")
POSITIVE_KEYS = ("pos", "positive", "positives", "positive_passages", "positive_ctxs", "passage", "document", "context")
NEGATIVE_KEYS = ("neg", "negative", "negatives", "negative_passages", "hard_negative_ctxs")
LONGEST_ANSWER_LIST = 100_000  # characters

logger = logging.getLogger(__name__)

Row = tuple[str, Mapping[str, Any]]  # where it stands, and its fields


@dataclass
class Question:
    id: str
    text: str
    answers: list[str] = field(default_factory=list)
    grades: dict[str, int] = field(default_factory=dict)  # by passage id; 0 marks a hard negative
    targets: list[str] = field(default_factory=list)  # the positives to train on
    easy_negatives: list[str] = field(default_factory=list)

    @property
    def positives(self) -> list[str]:
        return [passage for passage, grade in self.grades.items() if grade > 0]


@dataclass
class Dataset:
    questions: list[Question]
    passages: dict[str, Passage]  # those that the questions name
    corpus: PathLike | None
    inline: bool  # the questions brought their passages, whose ids are digests

    def documents(self, files: FileOptions) -> Iterator[Document]:
        if self.corpus is not None:
            return read_corpus(self.corpus, files)
        if not self.passages:
            raise UserError("these questions bring no passages; name some with --corpus or --index")
        return (Document(passage.id, [passage]) for passage in self.passages.values())

    def id_of(self, passage: Passage) -> str:
        """What the judgements call a passage of the corpus."""
        return passage.content_id() if self.inline else passage.id


def _answer_list(cell: str) -> list[Any] | None:
    """A Python list literal, which is parsed and never run."""
    try:
        value = ast.literal_eval(cell) if cell.startswith("[") and len(cell) <= LONGEST_ANSWER_LIST else None
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, list) else None


def _table_rows(path: Path, files: FileOptions, with_passages: bool) -> Iterator[Row]:
    table = Table(path, (), files, likely=QUESTION_KEYS)
    if not set(table.columns) & set(QUESTION_KEYS):
        if files.columns or len(table.columns) > (3 if with_passages else 2):
            raise UserError(f"{path} has no column 'query'; if it has no header, name its columns with --columns")
        names = ("query", "positive", "negative")[: len(table.columns)]
        if len(names) == 2:
            _, first = next(Table(path, (), replace(files, columns=names)).rows())
            is_answers = _answer_list(first["positive"]) is not None
            names = ("query", "answers") if is_answers else names if with_passages else ("id", "query")
        logger.info("%s has no column named query, so it is read without a header, as: %s.", path, ", ".join(names))
        table = Table(path, (), replace(files, columns=names))
    for line, cells in table.rows():
        row: dict[str, Any] = dict(cells)
        if "text" in row and row.keys() & set(QUESTION_KEYS[:-1]):
            row.setdefault("passage", row["text"])
        if "answers" in row and (answers := _answer_list(row["answers"])) is None:
            raise UserError(f"{place(path, line)}: the answers must be a list, such as ['Paris']")
        yield place(path, line), row | ({"answers": answers} if "answers" in row else {})


def _squad_rows(path: Path, articles: Any) -> Iterator[Row]:
    try:
        for article in articles:
            for paragraph in article["paragraphs"]:
                passage = {"title": article.get("title", "").replace("_", " "), "text": paragraph["context"]}
                for asked in paragraph["qas"]:
                    answers = [answer["text"] for answer in asked["answers"]]
                    row = asked | {"answers": answers, "pos": [passage] if answers else []}
                    yield f"{path}, question {asked.get('id')}", row
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not laid out like SQuAD: data, paragraphs, context and qas ({error})") from None


def _json_rows(path: Path, files: FileOptions) -> Iterator[Row]:
    content = read_json(path, files.encoding)
    if isinstance(content, dict) and "data" in content:
        yield from _squad_rows(path, content["data"])
        return
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        if not isinstance(row, dict):
            raise UserError(f"{path}, item {number}: expected an object with a question")
        yield f"{path}, item {number}", row


def _rows(path: Path, files: FileOptions, with_passages: bool) -> Iterator[Row]:
    if is_table(path):
        return _table_rows(path, files, with_passages)
    if path.suffix.lower() == ".json":
        return _json_rows(path, files)
    if path.suffix.lower() == ".txt":
        lines = enumerate(read_lines(path, files.encoding), 1)
        return ((place(path, line), {"query": text.strip()}) for line, text in lines if text.strip())
    return ((place(path, line), row) for line, row in read_json_lines(path, files.encoding))


def _listed(row: Mapping[str, Any], keys: tuple[str, ...]) -> list[Any]:
    value = next((row[key] for key in keys if key in row), None)
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def read_questions(path: PathLike, files: FileOptions, with_passages: bool = False) -> Dataset:
    """`with_passages` says how to read a table with no header: as pairs, or as ids and questions."""
    questions: dict[str, Question] = {}
    passages: dict[str, Passage] = {}
    id_by_text: dict[str, str] = {}

    def stored(values: list[Any], where: str) -> list[str]:
        return [passages.setdefault(p.id, p).id for p in (passage_of(value, where) for value in values)]

    for number, (where, row) in enumerate(_rows(Path(path), files, with_passages), 1):
        text = checked_text(next((row[key] for key in QUESTION_KEYS if key in row), None), 'the "query"', where)
        positives = stored(_listed(row, POSITIVE_KEYS), where)
        name = row_id(row, where) or (id_by_text.setdefault(text, str(number)) if positives else str(number))
        question = questions.setdefault(name, Question(name, text))
        if question.text != text:
            raise UserError(f"{where}: the id {name!r} belongs to an earlier, different question")
        question.answers += [checked_text(answer, "an answer", where) for answer in _listed(row, ("answers",))]
        # In DPR's files only the first positive is a labelled one; the others were found by search.
        targets = positives[:1] if "positive_ctxs" in row else positives
        question.targets += [passage for passage in dict.fromkeys(targets) if passage not in question.targets]
        for passage in stored(_listed(row, NEGATIVE_KEYS), where):
            question.grades.setdefault(passage, 0)
        question.grades.update(dict.fromkeys(positives, 1))
        question.easy_negatives += stored(_listed(row, ("negative_ctxs",)), where)
    if not questions:
        raise UserError(f"{path} has no questions")
    return Dataset(list(questions.values()), passages, None, inline=bool(passages))


def _judge(questions: list[Question], path: PathLike, files: FileOptions) -> list[Question]:
    qrels = read_qrels(path, files)
    if unknown := sorted(qrels.keys() - {question.id for question in questions}):
        raise UserError(
            f"{path} judges {len(unknown)} questions that are not among the queries, such as {unknown[0]!r}"
        )
    judged = [replace(question, grades=qrels[question.id]) for question in questions if question.id in qrels]
    return [replace(question, targets=question.positives) for question in judged]


def read_dataset(data: PathLike, sources: Sources, default_split: str, files: FileOptions) -> Dataset:
    path, corpus, qrels = Path(data), sources.corpus, sources.qrels
    if path.is_dir():
        qrels = qrels or str(path / "qrels" / f"{sources.split or default_split}.tsv")
        if not sources.qrels and not Path(qrels).is_file():
            splits = ", ".join(sorted(file.stem for file in path.glob("qrels/*.tsv"))) or "none"
            raise UserError(f"{qrels} is missing; a BEIR folder's splits, for --split, are in qrels/. It has: {splits}")
        path, corpus = path / "queries.jsonl", corpus or str(path / "corpus.jsonl")
    elif sources.split:
        raise UserError(f"--split is for a BEIR folder, but {path} is not a folder")
    dataset = replace(read_questions(path, files, with_passages=qrels is None), corpus=corpus)
    if qrels is None:
        return dataset
    questions = _judge(dataset.questions, qrels, files)
    named = {passage for question in questions for passage in question.grades}
    documents = read_corpus(corpus, files) if corpus else ()
    passages = {passage.id: passage for document in documents for passage in document.passages if passage.id in named}
    if corpus and len(passages) < len(named):
        absent = f"{qrels} judges {len(named) - len(passages)} passages that {corpus} lacks"
        if not passages:
            raise UserError(f"{absent}, such as {min(named)!r}; the two must use the same ids")
        logger.warning("%s.", absent)
    return Dataset(questions, passages, corpus, inline=False)


def read_training_set(data: PathLike, sources: Sources, files: FileOptions) -> Dataset:
    """Only the questions that have a positive, and only the judgements whose passages are at hand."""
    dataset = read_dataset(data, sources, "train", files)
    for question in dataset.questions:
        question.grades = {name: grade for name, grade in question.grades.items() if name in dataset.passages}
        question.targets = [name for name in question.targets if name in dataset.passages]
    usable = [question for question in dataset.questions if question.targets]
    if not usable:
        raise UserError(f'no question in {data} has a positive passage; give each a "pos", or use --qrels and --corpus')
    if len(usable) < len(dataset.questions):
        logger.warning("Left out %d questions that have no positive passage.", len(dataset.questions) - len(usable))
    return replace(dataset, questions=usable)
