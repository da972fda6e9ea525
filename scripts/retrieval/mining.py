"""Finds hard negatives with the model's own index, and writes them as training data."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import replacing_file
from triptych.hub.checkpoints import Checkpoint
from triptych.options import FILE_DEFAULTS, FileOptions
from triptych.retrieval.data.answer_matching import holds_answer
from triptych.retrieval.data.corpus import Passage
from triptych.retrieval.data.pairs import Dataset, Question, read_training_set
from triptych.retrieval.index.fingerprint import load_for_index
from triptych.retrieval.searching import Hit, index_for
from triptych.retrieval.settings import MINING_DEFAULTS, SOURCE_DEFAULTS, Mining, Sources

logger = logging.getLogger(__name__)


def _best_positive_scores(checkpoint: Checkpoint, dataset: Dataset) -> list[float]:
    model, tokenizer, _ = checkpoint
    names = sorted({name for question in dataset.questions for name in question.targets})
    vectors = dict(zip(names, model.encode_passages([dataset.passages[name].for_model() for name in names], tokenizer)))
    asked = model.encode_questions([question.text for question in dataset.questions], tokenizer)
    return [max(float(vector @ vectors[name]) for name in q.targets) for q, vector in zip(dataset.questions, asked)]


def _negatives(dataset: Dataset, question: Question, hits: Sequence[Hit], mining: Mining, best: float) -> list[Passage]:
    """A copy of a positive under another id is no negative, and neither is a passage that holds the answer."""
    right = {dataset.passages[name].text for name in question.positives}
    wrong = [hit for hit in hits if hit.passage.text not in right]
    return [
        hit.passage
        for hit in wrong[mining.min_rank - 1 : mining.max_rank]
        if (mining.margin is None or hit.score <= best - mining.margin)
        and not holds_answer(hit.passage.text, question.answers)
    ][: mining.negatives]


def _written(passages: Sequence[Passage]) -> list[Any]:
    return [passage.for_model() if passage.title else passage.text for passage in passages]


def mine(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    index: PathLike | None = None,
    precision: str | None = None,
    overwrite: bool = False,
    mining: Mining = MINING_DEFAULTS,
    sources: Sources = SOURCE_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> dict[str, int]:
    """Writes JSON Lines of `query`, `pos` and `neg`. Returns the counts, with the questions that came up `short`."""
    if Path(out).exists() and not overwrite:
        raise UserError(f"{out} exists; choose another file, or pass --overwrite")
    dataset, checkpoint = read_training_set(data, sources, files), load_for_index(model, index, precision)
    questions = dataset.questions
    best = [0.0] * len(questions) if mining.margin is None else _best_positive_scores(checkpoint, dataset)
    depth = mining.max_rank + max(len(question.positives) for question in questions)
    counts = []
    with (
        index_for(checkpoint, dataset, index, files) as opened,
        replacing_file(out) as draft,
        draft.open("w", encoding="utf-8") as file,
    ):
        for question, hits, score in zip(questions, opened.search_all([q.text for q in questions], depth), best):
            negatives = _negatives(dataset, question, hits, mining, score)
            positives = [dataset.passages[name] for name in question.targets]
            row = {"query": question.text, "pos": _written(positives), "neg": _written(negatives)}
            print(json.dumps(row | ({"answers": question.answers} if question.answers else {})), file=file)
            counts.append(len(negatives))
    if short := sum(count < mining.negatives for count in counts):
        logger.warning("%d of %d questions have fewer than %d negatives.", short, len(counts), mining.negatives)
    return {"questions": len(counts), "negatives": sum(counts), "short": short}
