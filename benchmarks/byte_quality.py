"""The byte model on the books, beside a flat Mamba-2 with the same training time, and what each of its parts earns."""

import json
import re
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyppmd
from common import LOWER_PRECISIONS, RUNS, arguments, record
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel, set_seed

from triptych.byte_lm.corpus import ByteCorpus
from triptych.byte_lm.presets import build
from triptych.byte_lm.reading import read_blocks
from triptych.byte_lm.scoring import score_file
from triptych.byte_lm.settings import Recipe
from triptych.byte_lm.training import ByteTrainer
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.cli.start_up import keep_freed_memory
from triptych.options import RunOptions
from triptych.trainer.workspace import Workspace

MINUTES = (3, 10, 30)
ABLATION_MINUTES = MINUTES[0]
TEST_BOOK, VALIDATION_BOOK = "treasure_island", "1661"
VALIDATION_BYTES = slice(3000, 43_000)
SEARCH_MINUTES = 2.5
FIXED_POOLS = (5, 5, 4)
PPMD_ORDERS = (4, 5, 6, 8, 12)
PPMD_MEMORY = 2**28

Figures = dict[str, Any]


@cache
def books(data: Path) -> tuple[list[Path], Path]:
    """The books to train on and the one to score, with LF line ends and without Project Gutenberg's own text."""
    paths = []
    for source in sorted((data / "books").glob("*.txt")):
        text = source.read_text(encoding="utf-8-sig")
        paths.append(RUNS / "data" / source.name)
        if not paths[-1].exists():  # another run may be reading it
            (book,) = re.findall(r"\*\*\* ?START OF[^\n]*\n(.*?)\*\*\* ?END OF", text, re.DOTALL)
            paths[-1].write_bytes(book.encode())
    (test,) = (path for path in paths if path.name.startswith(TEST_BOOK))
    return [path for path in paths if path != test], test


def nested_model(**overrides: object) -> ByteMambaForCausalLM:
    return build("small", None, **overrides).model


def flat_model(blocks: int, **overrides: object) -> ByteMambaForCausalLM:
    """It has the nested model's n-gram tables."""
    return nested_model(levels_used=0, byte_blocks=blocks, **overrides)


MODELS: dict[str, Callable[[], PreTrainedModel]] = {
    "nested": nested_model,
    "flat-2": partial(flat_model, 2),
    "flat-3": partial(flat_model, 3),
    "flat-wide": partial(flat_model, 2, hidden_size=192),
    "fixed-pools": partial(nested_model, min_pool=FIXED_POOLS, max_pool=FIXED_POOLS),
    "three-levels": partial(nested_model, levels_used=3),
    "no-byte-block": partial(nested_model, byte_blocks=0, decoder_layers=2),
}


def _fit(name: str, minutes: float, files: list[Path]) -> tuple[PreTrainedModel, str]:
    keep_freed_memory()  # as `triptych byte-mamba train` does; the steps that fit in the minutes depend on it
    run = RunOptions(max_minutes=minutes)
    set_seed(run.seed)
    model, workspace = MODELS[name](), Workspace(RUNS / f"byte-{name}-{minutes}", "benchmark", run)
    trainer = ByteTrainer(model, ByteCorpus(files), Recipe(), run, workspace)
    trainer.fit()
    workspace.clear()
    return model, trainer.summary()


def trained(name: str, minutes: float, data: Path) -> tuple[PreTrainedModel, Figures]:
    """Trains unless the weights are there already. The figures are for the test book as one context."""
    weights, result = (RUNS / f"byte-{name}-{minutes}.{suffix}" for suffix in ("safetensors", "result"))
    if not result.exists():
        model, summary = _fit(name, minutes, books(data)[0])
        save_file(model.state_dict(), weights)
        figures = {"parameters": model.num_parameters(), "training": summary, **score_file(model, books(data)[1])}
        result.write_text(json.dumps(figures))
    model = MODELS[name]()
    model.load_state_dict(load_file(weights))
    return model.eval(), json.loads(result.read_text())


def scored(name: str, minutes: float, data: Path) -> Figures:
    return trained(name, minutes, data)[1]


def validated(name: str, data: Path) -> Figures:
    """For choosing settings: it trains without one of the books, and scores that book's start."""
    (left_out,) = (path for path in books(data)[0] if VALIDATION_BOOK in path.name)
    model, summary = _fit(name, SEARCH_MINUTES, [path for path in books(data)[0] if path != left_out])
    reading = next(read_blocks(model, [left_out.read_bytes()[VALIDATION_BYTES]]))
    return {"training": summary, "bits_per_byte": reading.bits.mean().item()}


def adapting(data: Path) -> Figures:
    """PPMd takes the best of its orders: alone, and after it has read the books that our model was trained on."""
    (model, figures), (training, test) = trained("nested", MINUTES[-1], data), books(data)
    book, known, started = test.read_bytes(), b"".join(path.read_bytes() for path in training), time.monotonic()
    adapted = score_file(model, test, adapt=True)["bits_per_byte"]
    seconds = time.monotonic() - started

    def ppmd(before: bytes, order: int) -> float:
        sizes = [len(pyppmd.compress(text, max_order=order, mem_size=PPMD_MEMORY)) for text in (before, before + book)]
        return 8 * (sizes[1] - sizes[0]) / len(book)

    return {
        "fixed": figures["bits_per_byte"],
        "adapted": adapted,
        "seconds": seconds,
        "ppmd": min(ppmd(b"", order) for order in PPMD_ORDERS),
        "ppmd_after_the_books": min(ppmd(known, order) for order in PPMD_ORDERS),
    }


def precisions(data: Path) -> Figures:
    model, figures = trained("nested", ABLATION_MINUTES, data)
    lower = {name: score_file(model.set_precision(name), books(data)[1])["bits_per_byte"] for name in LOWER_PRECISIONS}
    return {"float32": figures["bits_per_byte"]} | lower


def parts() -> dict[str, Callable[[Path], Figures]]:
    found: dict[str, Callable[[Path], Figures]] = {f"search-{name}": partial(validated, name) for name in MODELS}
    for name in MODELS:
        for minutes in MINUTES if name.startswith(("nested", "flat")) else (ABLATION_MINUTES,):
            found[f"{name}-{minutes}"] = partial(scored, name, minutes)
    return found | {f.__name__: f for f in (adapting, precisions)}


if __name__ == "__main__":
    given = arguments(__doc__, list(parts()))
    for part in given.only:
        record(f"byte-{part}", parts()[part](given.data))
