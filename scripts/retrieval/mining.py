"""Finds hard negatives, which are passages that a model ranks high for a question though they are not relevant."""

import json
import logging
from collections.abc import Sequence
from contextlib import closing
from typing import TypedDict

import numpy as np

from triptych.dpr.processing_dpr import Side, Texts
from triptych.files.text import PathLike
from triptych.files.writing import check_output_file, replacing_file
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.retrieval.collection import Collection, open_collection
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.documents.words import holds_answer
from triptych.retrieval.index.encoders import Encoder, Team
from triptych.retrieval.index.models import load_encoder
from triptych.retrieval.index.ranking import Hit, Request
from triptych.retrieval.index.sharing import run_shared
from triptych.retrieval.index.vectors import score_matrix
from triptych.retrieval.questions.datasets import Dataset, read_training_set
from triptych.retrieval.questions.locating import locate_positives
from triptych.retrieval.questions.records import Question
from triptych.retrieval.settings import MINING_DEFAULTS, SOURCE_DEFAULTS, Mining, Sources

logger = logging.getLogger(__name__)


class Mined(TypedDict):
    questions: int
    negatives: int
    short: int  # the questions that got fewer negatives than were asked for


def _best_positive_scores(encoder: Encoder, dataset: Dataset, team: Team) -> list[float]:
    def encode(texts: Texts, side: Side) -> np.ndarray:
        return team.encode(encoder, encoder.tokenize(texts, side).rows, side)

    names = sorted({name for question in dataset.questions for name in question.targets})
    passages = encode([dataset.passages[name].for_model() for name in names], "passage")
    asked = encode([question.text for question in dataset.questions], "question")
    row_of = {name: row for row, name in enumerate(names)}
    return [
        float(score_matrix(vector[None], passages[[row_of[name] for name in question.targets]], encoder.metric).max())
        for question, vector in zip(dataset.questions, asked)
    ]


def _negatives(question: Question, others: Sequence[Hit], mining: Mining, best_positive: float) -> list[Passage]:
    """`others` are the question's hits without its positives. One that holds an answer is no negative either."""
    return [
        hit.passage
        for hit in others[mining.min_rank - 1 : mining.max_rank]
        if (mining.margin is None or hit.score <= best_positive - mining.margin)
        and not holds_answer(hit.passage.text, question.answers)
    ][: mining.negatives]


def _training_row(dataset: Dataset, question: Question, negatives: Sequence[Passage]) -> str:
    def written(passages: Sequence[Passage]) -> list[str | dict[str, str]]:
        return [passage.for_model() if passage.title else passage.text for passage in passages]

    positives = [dataset.passages[name] for name in question.targets]
    row = {"query": question.text, "pos": written(positives), "neg": written(negatives)}
    return json.dumps(row | ({"answers": question.answers} if question.answers else {}))


def _write_negatives(
    dataset: Dataset,
    collection: Collection,
    encoder: Encoder,
    out: PathLike,
    mining: Mining,
    team: Team,
) -> list[int]:
    """Returns how many negatives each question got."""
    questions, counts = dataset.questions, []
    places = locate_positives(dataset, collection.passages)
    relevant = [{place for name in question.positives for place in places.get(name, [name])} for question in questions]
    best = [0.0] * len(questions) if mining.margin is None else _best_positive_scores(encoder, dataset, team)
    # By vectors alone, whatever the index's default: those are what is trained, and what --margin compares.
    request = Request(mining.max_rank + max(map(len, relevant)), hybrid=False, by_document=True)
    with (
        closing(collection.engine(encoder, team=team)) as engine,
        replacing_file(out) as draft,
        draft.open("w", encoding="utf-8") as file,
    ):
        results = engine.results([question.text for question in questions], request, team=team)
        for question, hits, ids, score in zip(questions, results, relevant, best):
            texts = {dataset.passages[name].text for name in question.positives}  # a copy may have another id
            others = [hit for hit in hits if hit.passage.ranked_id not in ids and hit.passage.text not in texts]
            negatives = _negatives(question, others, mining, score)
            print(_training_row(dataset, question, negatives), file=file)
            counts.append(len(negatives))
    return counts


def mine(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    index: PathLike | None = None,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    distributed: bool = False,
    overwrite: bool = False,
    mining: Mining = MINING_DEFAULTS,
    sources: Sources = SOURCE_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> Mined:
    """Writes JSON Lines with `query`, `pos` and `neg`, which `train` reads.

    With `distributed`, all the processes that torchrun started must make this same call, and they share the embedding.
    """

    def work(team: Team) -> Mined:
        check_output_file(out, overwrite)
        dataset = read_training_set(data, sources, files)
        encoder = load_encoder(model, Placement(device, precision, backend), index)
        if given := sum(len(question.grades) - len(question.positives) for question in dataset.questions):
            logger.info("The mined negatives take the place of the %d that %s gives.", given, data)
        with open_collection(dataset, index, sources, files) as collection:
            counts = _write_negatives(dataset, collection, encoder, out, mining, team)
        if short := sum(count < mining.negatives for count in counts):
            logger.warning("%d of %d questions have fewer than %d negatives.", short, len(counts), mining.negatives)
        return Mined(questions=len(counts), negatives=sum(counts), short=short)

    return run_shared(work, model, device, distributed)
