"""Measures a retriever beside BM25, with trec_eval's metrics and DPR's answer accuracy."""

import logging
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import bm25s
import ir_measures
from ir_measures import AP, RR, R, nDCG
from Stemmer import Stemmer

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import check_output_file, replacing_file
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.retrieval.collection import Collection, open_collection
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.documents.words import holds_answer, with_spaces
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.models import load_encoder
from triptych.retrieval.index.ranking import Hit, Request, best_of_each_document, check_keyword_weight
from triptych.retrieval.index.reranking import Reranker
from triptych.retrieval.questions.datasets import Dataset, read_evaluation_set
from triptych.retrieval.questions.locating import locate_positives
from triptych.retrieval.questions.trec import Qrels, Run, decode_id, id_in_run, read_run, run_lines
from triptych.retrieval.settings import RERANK_DEPTH, SOURCE_DEFAULTS, Sources
from triptych.trainer.trained_rows import read_trained_rows

DEPTH = 100  # how many of a question's hits are measured
# MRR has no cutoff of its own: ir-measures would hand that to another program, which breaks ties unlike trec_eval.
MEASURES = {"nDCG@10": nDCG @ 10, "recall@10": R @ 10, "recall@100": R @ 100, "MRR": RR, "MAP": AP}
ANSWER_DEPTHS = (1, 5, 20, 100)
BY_VECTORS = Request(DEPTH + 1, hybrid=False, by_document=True)  # one hit may be ignored

Metrics = dict[str, float]
Figures = dict[str, int | float | Metrics]  # `questions`, the search's metrics, and those of `bm25` and the like

logger = logging.getLogger(__name__)


class Judged(NamedTuple):
    metrics: Metrics
    run: Run  # the hits that were measured


def ranking_metrics(qrels: Qrels, run: Run) -> Metrics:
    """As `trec_eval -c`: a question with no judgements is left out, and a judged one with no hits scores zero."""
    if not qrels:
        return {}
    found = ir_measures.calc_aggregate(MEASURES.values(), qrels, {name: run[name] for name in qrels if run.get(name)})
    return {name: float(found[measure]) for name, measure in MEASURES.items()}


def depth_for_rows(passages: Sequence[Passage], k: int) -> int:
    """Even if all the passages of the k longest rows come first, this many hits reach k rows."""
    return sum(count for _, count in Counter(passage.ranked_id for passage in passages).most_common(k))


def bm25_hits(passages: Sequence[Passage], questions: Sequence[str], k: int) -> Iterator[list[Hit]]:
    """The usual baseline, with English stop words and stems. A row that was cut counts once, at its best passage."""
    stemmer = Stemmer("english")
    texts = [with_spaces(f"{passage.title} {passage.text}") for passage in passages]
    words = bm25s.tokenize(texts, stemmer=stemmer, show_progress=False)
    if not any(words.ids):  # bm25s cannot index a corpus with no word of two letters or more
        yield from ([] for _ in questions)
        return
    retriever = bm25s.BM25()
    retriever.index(words, show_progress=False)
    asked = bm25s.tokenize(list(map(with_spaces, questions)), stemmer=stemmer, return_ids=False, show_progress=False)
    depth = depth_for_rows(passages, k)
    for rows, scores in zip(*retriever.retrieve(asked, k=depth, show_progress=False)):
        hits = [Hit(float(score), passages[row]) for row, score in zip(rows, scores) if score > 0]
        yield best_of_each_document(hits)[:k]


class Judge:
    """Measures any system's hits for one set of questions over one collection, all by the same rules.

    Making one checks that the judgements fit the collection, and needs no model. The metrics leave out the questions
    whose digests are among those that the model is `trained` on. A run has all the questions.
    """

    def __init__(
        self, dataset: Dataset, collection: Collection, ignore_identical_ids: bool = False, trained: Container[str] = ()
    ) -> None:
        self.data, self.collection, self.ignore_identical_ids = dataset.given, collection, ignore_identical_ids
        self.questions = dataset.questions
        self.seen = {question.id for question in self.questions if question.digest in trained}
        self.counts: Figures = {"questions": len(self.questions) - len(self.seen)}
        if self.seen:
            self.counts["trained_on"] = len(self.seen)
            logger.warning("The figures leave out %d questions, which the model is trained on.", len(self.seen))
        self.places = locate_positives(dataset, collection.store.passages)
        judged = {name for question in self.questions for name in question.positives}
        absent = sorted(judged - self.places.keys())
        self.can_rank = bool(self.places)
        if not absent:
            return
        example = dataset.passages[absent[0]].text[:60] if dataset.inline else absent[0]
        message = f"{collection.name} lacks {len(absent)} of the {len(judged)} relevant passages, such as {example!r}"
        if self.can_rank:
            logger.warning("%s. They count as missed.", message)
        elif any(question.answers for question in self.questions):
            logger.warning("%s. So only the answers are measured.", message)
        else:
            remedy = "a positive must be a passage's text or a part of it" if dataset.inline else "the ids must agree"
            raise UserError(f"{message}; {remedy}")

    def _grades(self, grades: Mapping[str, int], ranked: Mapping[str, float]) -> dict[str, int]:
        """The same grades, by the collection's ids. A positive that stands in several places counts at its best one."""
        renamed: dict[str, int] = {}
        for name, grade in grades.items():
            places = self.places.get(name, {name})
            chosen = next((place for place in ranked if place in places), min(places))
            renamed[chosen] = max(grade, renamed.get(chosen, grade))
        return renamed

    def judge(self, results: Iterable[list[Hit]]) -> Judged:
        """`results` has a list of hits for each question, best first, with one passage for each `ranked_id`."""
        run: Run = {}
        qrels: Qrels = {}
        answer_ranks = []
        for question, found in zip(self.questions, results, strict=True):
            ignored = question.id if self.ignore_identical_ids else None
            hits = [hit for hit in found if hit.passage.ranked_id != ignored][:DEPTH]
            run[question.id] = {hit.passage.ranked_id: hit.score for hit in hits}
            if question.id in self.seen:
                continue
            if question.grades and self.can_rank:
                qrels[question.id] = self._grades(question.grades, run[question.id])
            if question.answers:
                ranks = (rank for rank, hit in enumerate(hits, 1) if holds_answer(hit.passage.text, question.answers))
                answer_ranks.append(next(ranks, math.inf))
        depths = ANSWER_DEPTHS if answer_ranks else ()
        accuracy = {f"answer@{k}": sum(rank <= k for rank in answer_ranks) / len(answer_ranks) for k in depths}
        return Judged(ranking_metrics(qrels, run) | accuracy, run)

    def measure(
        self, encoder: Encoder, request: Request = BY_VECTORS, reranker: Reranker | None = None, bm25: bool = True
    ) -> tuple[Figures, Run]:
        texts, hybrid = [question.text for question in self.questions], bool(request.hybrid)
        with closing(self.collection.engine(encoder, keywords=hybrid)) as engine:
            metrics, run = self.judge(engine.results(texts, request, reranker))
            figures: Figures = {**self.counts, **metrics}
            if metrics and (hybrid or reranker):
                figures["vectors"] = self.judge(engine.results(texts, BY_VECTORS)).metrics
            if metrics and hybrid:
                figures["keywords"] = self.judge(engine.results(texts, request._replace(only_keywords=True))).metrics
        if bm25 and metrics:
            figures["bm25"] = self.judge(bm25_hits(list(self.collection.store.passages()), texts, request.k)).metrics
        return figures, run

    def measure_run_file(self, path: PathLike, files: FileOptions) -> Metrics:
        ids = {question.id for question in self.questions}
        run = {id_in_run(name, ids): scores for name, scores in read_run(path, files).items()}
        if not run.keys() & ids:
            raise UserError(f"{path} has none of the questions' ids, such as {self.questions[0].id!r}")
        wanted = {name for scores in run.values() for written in scores for name in (written, decode_id(written))}
        known: dict[str, Passage] = {}
        for passage in self.collection.store.passages():
            for name in wanted & {passage.id, passage.ranked_id}:  # a row that was cut: its first passage stands for it
                known.setdefault(name, passage)
        if not known:
            raise UserError(f"{path} names no passage of {self.collection.name}; the two must use the same ids")

        def hits(scores: Mapping[str, float]) -> list[Hit]:
            meant = ((id_in_run(name, known), score) for name, score in scores.items())
            found = (Hit(score, known.get(name) or Passage(name, "", "")) for name, score in meant)
            in_order = sorted(found, key=lambda hit: (hit.score, hit.passage.ranked_id), reverse=True)  # trec_eval's
            return best_of_each_document(in_order)

        return self.judge(hits(run.get(question.id, {})) for question in self.questions).metrics


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    index: PathLike | None = None,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    hybrid: bool | None = None,
    keyword_weight: float | None = None,
    rerank: PathLike | None = None,
    rerank_depth: int = RERANK_DEPTH,
    ignore_identical_ids: bool = False,
    bm25: bool = True,
    run_file: PathLike | None = None,
    overwrite: bool = False,
    compare: PathLike | None = None,
    sources: Sources = SOURCE_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> Figures:
    """Measures each question's best 100 passages. A row that was cut into several counts once, at its best one.

    The figures leave out the questions that the model was trained on, and count them as `trained_on`.
    `hybrid` and `rerank` are as for `Index`. With either, the figures of the `vectors` alone are given too, and for
    a hybrid search those of its `keywords` alone.
    `run_file` saves those hits as a TREC run, and `overwrite` lets it replace a file. `compare` is another system's
    TREC run, which is measured the same way.
    """
    if run_file is not None:
        check_output_file(run_file, overwrite)
    dataset = read_evaluation_set(data, sources, files)
    encoder = load_encoder(model, Placement(device, precision, backend), index)
    reranker = None if rerank is None else Reranker(rerank, rerank_depth, device)
    with open_collection(dataset, index, sources, files) as collection:
        judge = Judge(dataset, collection, ignore_identical_ids, read_trained_rows(Path(model)) or ())
        compared: Figures = {"compared": judge.measure_run_file(compare, files)} if compare else {}
        is_hybrid = collection.store.settings.get("hybrid", True) if hybrid is None else hybrid
        check_keyword_weight(keyword_weight, is_hybrid)  # before the corpus is embedded
        request = BY_VECTORS._replace(hybrid=is_hybrid, keyword_weight=keyword_weight)
        figures, run = judge.measure(encoder, request, reranker, bm25)
    if run_file is not None:
        with replacing_file(run_file) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(line for question, scores in run.items() for line in run_lines(question, scores))
    return figures | compared
