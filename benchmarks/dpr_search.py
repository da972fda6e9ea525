"""The search that a user gets with no flags: how its encoder and its fusion were chosen, and its figures."""

import json
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from unittest.mock import patch

from common import RUNS, arguments, record
from dpr_hybrid import ENCODERS, default_index, model

from triptych.options import FILE_DEFAULTS
from triptych.retrieval.evaluation import Figures, evaluate
from triptych.retrieval.index.fusion import LONG_ODDS
from triptych.retrieval.indexing import build_index
from triptych.retrieval.questions.datasets import read_evaluation_set
from triptych.retrieval.settings import Sources

CHOOSING_SPLITS = {"scifact": "train", "cosqa": "dev"}  # nothing is chosen on a test split
PARTS = {"scifact": (100, 0), "cosqa": (200, 300), "xquad": (100, 80)}  # questions, and the fewest documents
SUBSETS = {"scifact": 1000, "cosqa": 1500}  # in documents
WEIGHTS = (0.15, 0.3, 0.5)
RERANKER, RERANK_DEPTH, RERANKED_QUESTIONS = "cross-encoder/ms-marco-MiniLM-L6-v2", 10, 50


def _scores(figures: Figures) -> dict[str, float]:
    sides = {"search": figures} | {name: own for name, own in figures.items() if isinstance(own, dict)}
    return {name: own["nDCG@10"] for name, own in sides.items()}  # type: ignore[misc]


def _lines(path: Path, rows: list[dict[str, object]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _part(name: str, data: Path, questions: int, documents: int) -> tuple[Path, Path]:
    """Some of the questions, and a corpus of their passages, filled up with others."""
    source = data / ("squad/xquad.en.json" if name == "xquad" else name)
    dataset, draw = (
        read_evaluation_set(source, Sources(split=CHOOSING_SPLITS.get(name)), FILE_DEFAULTS),
        random.Random(0),
    )
    passages = {key: passage.for_model() for key, passage in dataset.passages.items()}
    if name != "xquad":
        rows = map(json.loads, (source / "corpus.jsonl").read_text().splitlines())
        passages = {row["_id"]: {"title": row["title"], "text": row["text"]} for row in rows}
    asked = draw.sample(dataset.questions, questions)
    wanted = list(dict.fromkeys(key for question in asked for key in question.positives))
    kept = list(dict.fromkeys([*wanted, *draw.sample(list(passages), documents)]))[: max(documents, len(wanted))]
    pairs: list[dict[str, object]] = [{"query": q.text, "pos": [passages[key] for key in q.positives]} for q in asked]
    corpus = _lines(RUNS / f"data/{name}-{questions}-part.jsonl", [{"id": key, **passages[key]} for key in kept])
    return _lines(RUNS / f"data/{name}-{questions}-questions.jsonl", pairs), corpus


def encoders(data: Path) -> Mapping[str, object]:
    figures = {}
    for name, sizes in PARTS.items():
        questions, corpus = _part(name, data, *sizes)
        for encoder in ENCODERS:
            found = evaluate(model(encoder), questions, bm25=False, sources=Sources(corpus=str(corpus)))
            figures[f"{name} {encoder}"] = _scores(found)
    return figures


def fusion(data: Path) -> Mapping[str, object]:
    figures = {}
    for name, split in CHOOSING_SPLITS.items():
        index, sources = default_index(data / name), Sources(split=split)
        for weight in (None, *WEIGHTS):
            found = evaluate(
                model("granite"), data / name, index=index, keyword_weight=weight, bm25=False, sources=sources
            )
            figures[f"{name} {weight or 'default'}"] = _scores(found)
    return figures


def long_questions(data: Path) -> Mapping[str, object]:
    """On the test splits: the default, the same rules with no odds for long questions, and a fixed weight."""
    figures = {}
    for name, size in SUBSETS.items():
        corpus = _judged_and_others(data / name, size)
        for encoder in ("granite", "minilm"):
            build_index(model(encoder), corpus, index := RUNS / f"{corpus.stem}-{encoder}-index")
            for label, odds, weight in (("default", LONG_ODDS, None), ("no odds", 0, None), ("0.5", 0, 0.5)):
                with patch("triptych.retrieval.index.fusion.LONG_ODDS", odds):
                    found = evaluate(model(encoder), data / name, index=index, keyword_weight=weight, bm25=False)
                figures[f"{name} {encoder} {label}"] = found["nDCG@10"]
    return figures


def _judged_and_others(source: Path, size: int) -> Path:
    rows = [json.loads(line) for line in (source / "corpus.jsonl").read_text().splitlines()]
    judged = {line.split()[1] for path in source.glob("qrels/*") for line in path.read_text().splitlines()[1:]}
    others = [row["_id"] for row in rows if row["_id"] not in judged]
    kept = judged | set(random.Random(0).sample(others, size - len(judged)))
    return _lines(RUNS / f"data/{source.name}-{size}.jsonl", [row for row in rows if row["_id"] in kept])


def test(data: Path) -> Mapping[str, object]:
    return {name: evaluate(model("granite"), data / name, index=default_index(data / name)) for name in CHOOSING_SPLITS}


def reranker(data: Path) -> Mapping[str, object]:
    figures = {}
    for name, (_, documents) in PARTS.items():
        questions, corpus = _part(name, data, RERANKED_QUESTIONS, documents)
        index = default_index(corpus)
        for label, rerank in (("plain", None), ("reranked", RERANKER)):
            found = evaluate(
                model("granite"), questions, index=index, rerank=rerank, rerank_depth=RERANK_DEPTH, bm25=False
            )
            figures[f"{name} {label}"] = _scores(found)
    return figures


if __name__ == "__main__":
    benchmarks: dict[str, Callable[[Path], Mapping[str, object]]] = {
        f.__name__: f for f in (encoders, fusion, long_questions, test, reranker)
    }
    given = arguments(__doc__, list(benchmarks))
    for part in given.only:
        record(f"dpr-search-{part}", dict(benchmarks[part](given.data)))
