"""Puts questions together with their judgements and their corpus, for training or for evaluation."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from triptych.errors import UserError
from triptych.files.shards import EVALUATION_SPLITS, TRAINING_SPLITS, as_path, read_rows, shards_in
from triptych.files.text import PathLike, find_file
from triptych.options import FileOptions
from triptych.retrieval.documents.corpus import Corpus, require_corpus
from triptych.retrieval.documents.passages import Document, Passage
from triptych.retrieval.documents.tables.rows import given_documents
from triptych.retrieval.questions.records import Dataset, Question, Wanted, read_questions
from triptych.retrieval.questions.trec import decode_id, read_qrels
from triptych.retrieval.settings import Sources

logger = logging.getLogger(__name__)


def _with_judgements(questions: list[Question], path: PathLike, files: FileOptions) -> list[Question]:
    """Only the judged questions are kept. A BEIR folder has the questions of all its splits in one file."""
    ids = {question.id for question in questions}
    qrels = {name if name in ids else decode_id(name): grades for name, grades in read_qrels(path, files).items()}
    if unknown := sorted(qrels.keys() - ids):
        raise UserError(f"{path} judges {len(unknown)} questions that the queries lack, such as {unknown[0]!r}")
    if len(qrels) < len(questions):
        logger.info("Using the %d of %d questions that %s judges.", len(qrels), len(questions), path)
    judged = [replace(question, grades=qrels[question.id]) for question in questions if question.id in qrels]
    return [replace(question, targets=question.positives) for question in judged]


def _beir_judgements(folder: Path, split: str) -> Path:
    path = find_file(folder / "qrels" / f"{split}.tsv")
    if not path.is_file():
        splits = ", ".join(sorted(file.name.partition(".tsv")[0] for file in folder.glob("qrels/*.tsv*"))) or "none"
        raise UserError(f"{path} is missing; a BEIR folder's splits, for --split, are in qrels/. It has: {splits}")
    return path


def read_dataset(
    data: PathLike, sources: Sources, default_split: str, files: FileOptions, must_have_named: bool = True
) -> Dataset:
    """Reads the questions and the judgements. Of the corpus, it only checks that it exists.

    `data` may also be a `datasets.Dataset`.
    """
    usual_splits = TRAINING_SPLITS if default_split == "train" else EVALUATION_SPLITS
    splits = [sources.split] if sources.split else usual_splits
    corpus: PathLike | None = sources.corpus
    qrels: PathLike | None = sources.qrels
    with as_path(data, splits) as given:
        path = Path(given)
        shards = shards_in(path, splits) if path.is_dir() and not find_file(path / "queries.jsonl").exists() else []
        if path.is_dir() and not shards:
            qrels = qrels or _beir_judgements(path, sources.split or default_split)
            path, corpus = find_file(path / "queries.jsonl"), corpus or find_file(path / "corpus.jsonl")
        elif sources.split and not isinstance(data, dict) and not any(sources.split in str(one) for one in shards):
            raise UserError(f"--split is for a BEIR folder or a data set's folder, but {path} has no such split")
        if sources.corpus is not None:
            require_corpus(sources.corpus)
        wanted: Wanted = "answers and passages" if qrels is None else "answers"
        dataset = read_questions(path, files, wanted, sources, must_have_named, shards)
    judged = dataset.questions if qrels is None else _with_judgements(dataset.questions, qrels, files)
    return replace(dataset, questions=judged, corpus=corpus, given=given)


def corpus_documents(dataset: Dataset, corpus: PathLike, sources: Sources, files: FileOptions) -> Iterable[Document]:
    """The shards of a data set are one table. In any other folder, a row's id starts with its file's name and `#`."""
    names_files = any("#" in name for question in dataset.questions for name in question.grades)
    is_whole_folder = Path(corpus).is_dir() and not (sources.include or sources.exclude or names_files)
    shards = shards_in(Path(corpus), TRAINING_SPLITS) if is_whole_folder else []
    unnumbered = {re.sub(r"\d+|-[\da-f]{16}", "#", shard.name) for shard in shards}  # the Hub may add a hash
    if len(unnumbered) != 1 or "#" not in min(unnumbered):
        return Corpus(corpus, files, sources, dataset.path)
    return (one for shard in shards for one in given_documents((row for _, row in read_rows(shard)), sources))


def read_evaluation_set(data: PathLike, sources: Sources, files: FileOptions, must_have_named: bool = True) -> Dataset:
    dataset = read_dataset(data, sources, "test", files, must_have_named)
    if not any(question.positives or question.answers for question in dataset.questions):
        raise UserError(
            f"{dataset.given} has neither positives nor answers to measure by; name judgements with --qrels, "
            "or a column with --passage-column or --answer-column"
        )
    if dataset.inline and (lacking := [question for question in dataset.questions if not question.positives]):
        logger.warning("%d questions have no positive passage, so the ranking metrics leave them out.", len(lacking))
        for question in lacking:
            question.grades = {}
    return dataset


def _judged_passages(dataset: Dataset, corpus: PathLike, sources: Sources, files: FileOptions) -> dict[str, Passage]:
    names = {name for question in dataset.questions for name in question.grades}
    encoded = {decode_id(name): name for name in names}  # TREC's format cannot hold a space unless it is encoded
    found: dict[str, Passage] = {}
    whole_rows = replace(sources, cut_rows=False)  # a judgement does not say which part of a row is relevant
    for document in corpus_documents(dataset, corpus, whole_rows, files):
        for passage in document.passages:
            if (passage.id in names or passage.id in encoded) and found.setdefault(passage.id, passage) != passage:
                raise UserError(f"{document.where}: the id {passage.id!r} belongs to an earlier, different document")
    passages = {name if name in names else encoded[name]: passage for name, passage in found.items()}
    passages |= {name: found[name] for name in names & found.keys()}  # an id as it is written comes first
    absent = f"the judgements name {len(names) - len(passages)} passages that {corpus} lacks"
    if not passages:
        raise UserError(f"{absent}, such as {min(names)!r}; the two must use the same ids")
    if len(passages) < len(names):
        logger.warning("Left out: %s.", absent)
    return passages


def read_training_set(data: PathLike, sources: Sources, files: FileOptions) -> Dataset:
    """Keeps the questions that have a positive, and the judgements whose passages the corpus has."""
    dataset = read_dataset(data, sources, "train", files)
    if not dataset.inline and dataset.corpus is not None and any(question.grades for question in dataset.questions):
        dataset.passages = _judged_passages(dataset, dataset.corpus, sources, files)
    for question in dataset.questions:
        question.grades = {name: grade for name, grade in question.grades.items() if name in dataset.passages}
        question.targets = [name for name in question.targets if name in dataset.passages]
    asked = [question for question in dataset.questions if question.text.strip()]
    usable = [question for question in asked if question.targets]
    if not usable:
        raise UserError(
            f'no question in {dataset.given} has a positive passage; give each a "pos", name the passages\' column '
            "with --passage-column, or use --qrels and --corpus"
        )
    if len(usable) < len(asked):
        logger.warning("Left out %d questions that have no positive passage.", len(asked) - len(usable))
    return replace(dataset, questions=usable)
