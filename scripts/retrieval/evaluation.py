"""Measures a retriever beside BM25, with trec_eval's metrics and DPR's answer accuracy."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import bm25s
import ir_measures
from ir_measures import AP, RR, R, nDCG

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import replacing_file
from triptych.hub.checkpoints import Checkpoint
from triptych.options import FILE_DEFAULTS, FileOptions
from triptych.retrieval.data.answer_matching import holds_answer
from triptych.retrieval.data.corpus import Passage
from triptych.retrieval.data.pairs import Dataset, Question, read_dataset
from triptych.retrieval.data.trec import Run, read_run, run_lines
from triptych.retrieval.index.fingerprint import load_for_index
from triptych.retrieval.searching import Hit, index_for
from triptych.retrieval.settings import SOURCE_DEFAULTS, Sources

DEPTH = 100
# ir-measures gives RR with a cutoff to another program, which breaks ties unlike trec_eval.
MEASURES = {"nDCG@10": nDCG @ 10, "recall@10": R @ 10, "recall@100": R @ 100, "MRR": RR, "MAP": AP}
ANSWER_DEPTHS = (1, 5, 20, 100)


def ranking_metrics(questions: Sequence[Question], run: Run) -> dict[str, float]:
    """As `trec_eval -c`: a question with no judgements is left out, and a judged one with no results scores zero."""
    qrels = {question.id: question.grades for question in questions if question.grades}
    if not qrels:
        return {}
    found = ir_measures.calc_aggregate(MEASURES.values(), qrels, {name: run[name] for name in qrels if run.get(name)})
    return {name: float(found[measure]) for name, measure in MEASURES.items()}


def bm25_hits(passages: Sequence[Passage], questions: Sequence[str], k: int) -> Iterator[list[Hit]]:
    words = bm25s.tokenize([f"{passage.title} {passage.text}" for passage in passages], show_progress=False)
    retriever = bm25s.BM25()
    retriever.index(words, show_progress=False)
    asked = bm25s.tokenize(list(questions), return_ids=False, show_progress=False)
    for rows, scores in zip(*retriever.retrieve(asked, k=min(k, len(passages)), show_progress=False)):
        yield [Hit(float(score), passages[row]) for row, score in zip(rows, scores) if score > 0]


def _judge(dataset: Dataset, results: Iterable[list[Hit]], ignore_identical_ids: bool) -> tuple[dict[str, float], Run]:
    run: Run = {}
    answer_ranks = []
    for question, found in zip(dataset.questions, results):
        hits = [hit for hit in found if not (ignore_identical_ids and hit.passage.id == question.id)][:DEPTH]
        run[question.id] = {dataset.id_of(hit.passage): hit.score for hit in hits}
        if question.answers:
            ranks = (rank for rank, hit in enumerate(hits, 1) if holds_answer(hit.passage.text, question.answers))
            answer_ranks.append(next(ranks, math.inf))
    depths = ANSWER_DEPTHS if answer_ranks else ()
    accuracy = {f"answer@{k}": sum(rank <= k for rank in answer_ranks) / len(answer_ranks) for k in depths}
    return ranking_metrics(dataset.questions, run) | accuracy, run


def read_evaluation_set(data: PathLike, sources: Sources, files: FileOptions) -> Dataset:
    dataset = read_dataset(data, sources, "test", files)
    if not any(question.grades or question.answers for question in dataset.questions):
        raise UserError(f"{data} has neither positives nor answers to measure by; name judgements with --qrels")
    return dataset


def measure(
    checkpoint: Checkpoint,
    dataset: Dataset,
    files: FileOptions,
    index: PathLike | None = None,
    ignore_identical_ids: bool = False,
    bm25: bool = True,
) -> tuple[dict[str, Any], Run]:
    texts = [question.text for question in dataset.questions]
    with index_for(checkpoint, dataset, index, files) as opened:
        metrics, run = _judge(dataset, opened.search_all(texts, DEPTH + 1), ignore_identical_ids)
        figures: dict[str, Any] = {"questions": len(texts)} | metrics
        if bm25:
            figures["bm25"] = _judge(dataset, bm25_hits(opened.passages(), texts, DEPTH + 1), ignore_identical_ids)[0]
    return figures, run


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    index: PathLike | None = None,
    precision: str | None = None,
    ignore_identical_ids: bool = False,
    bm25: bool = True,
    run_file: PathLike | None = None,
    compare: PathLike | None = None,
    sources: Sources = SOURCE_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> dict[str, Any]:
    """Over each question's best 100 passages. `run_file` keeps them; `compare` is another system's TREC run."""
    dataset = read_evaluation_set(data, sources, files)
    compared = {"compared": ranking_metrics(dataset.questions, read_run(compare, files))} if compare else {}
    figures, run = measure(load_for_index(model, index, precision), dataset, files, index, ignore_identical_ids, bm25)
    if run_file is not None:
        with replacing_file(run_file) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(line for question, scores in run.items() for line in run_lines(question, scores))
    return figures | compared
