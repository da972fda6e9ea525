"""The retriever with no labels: what `adapt` gains, whether it harms a good model, and the best recipe for SciFact."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import cast

from common import RUNS, arguments, record
from dpr_hybrid import xquad_index

from triptych.decisions.presets import SMALL_ENCODER as GRANITE
from triptych.initialising import initialise
from triptych.options import RunOptions
from triptych.retrieval.adapting import adapt
from triptych.retrieval.evaluation import evaluate
from triptych.retrieval.indexing import build_index
from triptych.retrieval.settings import Sources

ENCODERS = {"minilm": (None, None), "granite": (GRANITE, "int8")}  # each with the precision of its index
KEYWORD_WEIGHTS = (0.3, 0.4, 0.5)
RERANKER, RERANK_DEPTH = "cross-encoder/ms-marco-MiniLM-L6-v2", 10
AGAIN = RunOptions(overwrite=True)

Figures = Mapping[str, object]


def _indexed(name: str, data: Path) -> tuple[Path, Path]:
    (encoder, precision), model, index = ENCODERS[name], RUNS / name, RUNS / f"{name}-index"
    if not model.exists():
        initialise("dpr", model, encoder=encoder)
    build_index(model, data / "scifact", index, precision=precision)
    return model, index


def adapted(name: str, split: str, data: Path) -> Figures:
    """The minutes leave out embedding the corpus, which the index has done."""
    (model, index), started = _indexed(name, data), time.monotonic()
    figures = adapt(
        model, index, RUNS / f"{name}-adapted", eval_data=data / "scifact", sources=Sources(split=split), run=AGAIN
    )
    return figures | {"minutes": (time.monotonic() - started) / 60}


def xquad(data: Path) -> Figures:
    questions = data / "squad/xquad.en.json"
    index = xquad_index(questions)
    return adapt(RUNS / "minilm", index, RUNS / "xquad-adapted", eval_data=questions, run=AGAIN)


def hybrid(name: str, split: str, data: Path) -> Figures:
    model, index = _indexed(name, data)
    return evaluate(model, data / "scifact", index=index, hybrid=True, sources=Sources(split=split))


def best_recipe(data: Path) -> Figures:
    """The keywords' weight is chosen on the train queries."""
    model, index = _indexed("granite", data)

    def ndcg(split: str, weight: float) -> float:
        sources = Sources(split=split)
        figures = evaluate(
            model, data / "scifact", index=index, hybrid=True, keyword_weight=weight, bm25=False, sources=sources
        )
        return cast(float, figures["nDCG@10"])

    tried = {weight: ndcg("train", weight) for weight in KEYWORD_WEIGHTS}
    chosen = max(tried, key=tried.__getitem__)
    return {"train": tried, "keyword_weight": chosen, "test": ndcg("test", chosen)}


def reranked(data: Path) -> Figures:
    model, index = _indexed("minilm", data)
    return evaluate(model, data / "scifact", index=index, hybrid=True, rerank=RERANKER, rerank_depth=RERANK_DEPTH)


if __name__ == "__main__":
    parts: dict[str, Callable[[Path], Figures]] = {
        f"{name}-{work.__name__}-{split}": partial(work, name, split)
        for name in ENCODERS
        for work in (adapted, hybrid)
        for split in ("train", "test")
    }
    parts |= {"xquad": xquad, "best-recipe": best_recipe, "reranked": reranked}
    given = arguments(__doc__, list(parts))
    for part in given.only:
        record(f"dpr-{part}", dict(parts[part](given.data)))
