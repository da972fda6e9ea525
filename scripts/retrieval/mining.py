"""Finds hard negatives, which are passages that a model ranks high for a question though they are not relevant."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing

from triptych.dpr.processing_dpr import Text
from triptych.files.text import PathLike
from triptych.files.writing import check_output_file, replacing_file
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.retrieval.collection import Collection, open_collection
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.documents.words import holds_answer
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.models import load_encoder
from triptych.retrieval.index.ranking import Request
from triptych.retrieval.index.sharing import Sharing, run_shared
from triptych.retrieval.index.vectors import score_matrix
from triptych.retrieval.questions.datasets import Dataset, read_training_set
from triptych.retrieval.questions.locating import locate_positives
from triptych.retrieval.settings import MINING_DEFAULTS, SOURCE_DEFAULTS, Mining, Sources

logger = logging.getLogger(__name__)


def _best_positive_scores(encoder: Encoder, dataset: Dataset) -> list[float]:
    names = sorted({name for question in dataset.questions for name in question.targets})
    passages = encoder.embed([dataset.passages[name].for_model() for name in names], "passage")
    asked = encoder.embed([question.text for question in dataset.questions], "question")
    row_of = {name: row for row, name in enumerate(names)}
    return [
        float(score_matrix(vector[None], passages[[row_of[name] for name in question.targets]], encoder.metric).max())
        for question, vector in zip(dataset.questions, asked)
    ]


def _written(passages: Iterable[Passage]) -> list[Text]:
    return [passage.for_model() if passage.title else passage.text for passage in passages]


def _training_rows(
    dataset: Dataset, collection: Collection, encoder: Encoder, mining: Mining
) -> Iterator[dict[str, Sized]]:
    questions, places = dataset.questions, locate_positives(dataset, collection.store.passages)
    relevant = [{place for name in question.positives for place in places.get(name, [name])} for question in questions]
    ceilings = [math.inf] * len(questions)
    if mining.margin is not None:
        ceilings = [score - mining.margin for score in _best_positive_scores(encoder, dataset)]
    # By vectors alone, whatever the index's default: those are what is trained, and what --margin compares.
    request = Request(mining.max_rank + max(map(len, relevant)), hybrid=False, by_document=True)
    with closing(collection.engine(encoder)) as engine:
        results = engine.results([question.text for question in questions], request)
        for question, hits, ids, ceiling in zip(questions, results, relevant, ceilings):
            texts = {dataset.passages[name].text for name in question.positives}  # a copy may have another id
            others = [hit for hit in hits if hit.passage.ranked_id not in ids and hit.passage.text not in texts]
            window = (hit.passage for hit in others[mining.min_rank - 1 : mining.max_rank] if hit.score <= ceiling)
            negatives = [one for one in window if not holds_answer(one.text, question.answers)][: mining.negatives]
            positives = [dataset.passages[name] for name in question.targets]
            row: dict[str, Sized] = {"query": question.text, "pos": _written(positives), "neg": _written(negatives)}
            yield row | {"answers": question.answers} if question.answers else row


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
) -> dict[str, int]:
    """Writes JSON Lines that `train` reads. Counts the `questions`, the `negatives`, and those that came up `short`.

    With `distributed`, all the processes that torchrun started must make this same call, and they share the embedding.
    """

    def work(shared: Sharing) -> dict[str, int]:
        check_output_file(out, overwrite)
        dataset = read_training_set(data, sources, files)
        encoder = load_encoder(model, Placement(device, precision, backend), index)
        if given := sum(len(question.grades) - len(question.positives) for question in dataset.questions):
            logger.info("The mined negatives take the place of the %d that %s gives.", given, data)
        counts = []
        with (
            open_collection(dataset, index, sources, files) as collection,
            replacing_file(out) as draft,
            draft.open("w", encoding="utf-8") as file,
        ):
            for row in _training_rows(dataset, collection, shared(encoder), mining):
                print(json.dumps(row), file=file)
                counts.append(len(row["neg"]))
        if short := sum(count < mining.negatives for count in counts):
            logger.warning("%d of %d questions have fewer than %d negatives.", short, len(counts), mining.negatives)
        return {"questions": len(counts), "negatives": sum(counts), "short": short}

    return run_shared(work, model, device, distributed)
