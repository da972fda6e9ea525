"""The retriever with no labels: what `adapt` gains, and whether it harms a good model."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from common import RUNS, arguments, record
from dpr_hybrid import AS_PUBLISHED, model, xquad_index

from triptych.options import RunOptions
from triptych.retrieval.adapting import adapt
from triptych.retrieval.indexing import build_index
from triptych.retrieval.settings import Sources

PRECISIONS = {"minilm": "float32", "granite": "int8"}  # of each encoder's index
AGAIN = RunOptions(overwrite=True)

Figures = Mapping[str, object]


def adapted(name: str, split: str, data: Path) -> Figures:
    """The minutes leave out embedding the corpus, which the index has done."""
    index = RUNS / f"{name}-{PRECISIONS[name]}-index"
    build_index(model(name), data / "scifact", index, precision=PRECISIONS[name], indexing=AS_PUBLISHED)
    started = time.monotonic()
    figures = adapt(
        model(name),
        index,
        RUNS / f"{name}-adapted",
        eval_data=data / "scifact",
        sources=Sources(split=split),
        run=AGAIN,
    )
    return figures | {"minutes": (time.monotonic() - started) / 60}


def xquad(data: Path) -> Figures:
    questions = data / "squad/xquad.en.json"
    index = xquad_index(questions)
    return adapt(RUNS / "minilm", index, RUNS / "xquad-adapted", eval_data=questions, run=AGAIN)


if __name__ == "__main__":
    parts: dict[str, Callable[[Path], Figures]] = {
        f"{name}-adapted-{split}": partial(adapted, name, split) for name in PRECISIONS for split in ("train", "test")
    }
    parts["xquad"] = xquad
    given = arguments(__doc__, list(parts))
    for part in given.only:
        record(f"dpr-{part}", dict(parts[part](given.data)))
