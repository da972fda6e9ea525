"""The byte model on the books, beside a flat Mamba-2 with the same training time, and what each of its parts earns."""

import json
import re
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from byte_flat import FlatMamba
from common import LOWER_PRECISIONS, RUNS, arguments, record
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel, set_seed

from triptych.byte_lm.corpus import ByteCorpus
from triptych.byte_lm.presets import SIZES, build
from triptych.byte_lm.scoring import read_blocks, score_file
from triptych.byte_lm.settings import Recipe
from triptych.byte_lm.training import ByteTrainer
from triptych.byte_mamba.configuration_byte_mamba import ByteMambaConfig
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.cli.allocator import keep_freed_memory
from triptych.options import RunOptions
from triptych.trainer.workspace import Workspace

MINUTES = 30
ABLATION_MINUTES = 5
TEST_BOOK = "treasure_island"
FLAT_SIZES = SIZES["small"] | {"blocks": (2, 0, 0)}
FIXED_POOLS = (5, 5, 4)
WINDOW = Recipe().window


@cache
def books(data: Path) -> tuple[list[Path], Path]:
    """The books to train on and the one to score, with LF line ends and without Project Gutenberg's own text."""
    paths = []
    for source in sorted((data / "books").glob("*.txt")):
        text = source.read_text(encoding="utf-8-sig")
        paths.append(RUNS / "data" / source.name)
        paths[-1].write_bytes(re.findall(r"\*\*\* ?START OF[^\n]*\n(.*?)\*\*\* ?END OF", text, re.DOTALL)[0].encode())
    (test,) = (path for path in paths if path.name.startswith(TEST_BOOK))
    return [path for path in paths if path != test], test


def nested_model(**overrides: object) -> ByteMambaForCausalLM:
    return build("small", None, **overrides).model


def without_third_level() -> ByteMambaForCausalLM:
    """The third level never closes a pool. So the decoder always reads one vector from it, as a bias."""
    model = nested_model(blocks=(*ByteMambaConfig(**SIZES["small"]).blocks[:2], 0))
    third_level: torch.nn.Module = model.levels[2]
    vars(third_level)["decide"] = lambda scored, *_: torch.zeros_like(scored.close_logits, dtype=torch.bool)
    return model


def trained(
    name: str, make: Callable[[], PreTrainedModel], minutes: float, data: Path
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Trains unless the weights are there already. The figures are for the test book as one context."""
    (training, test), run = books(data), RunOptions(max_minutes=minutes)
    weights, result = RUNS / f"byte-{name}.safetensors", RUNS / f"byte-{name}.result"
    set_seed(run.seed)
    model = make()
    if not result.exists():
        keep_freed_memory()  # as `triptych byte-mamba train` does; the steps that fit in the minutes depend on it
        workspace = Workspace(RUNS / f"byte-{name}", "benchmark", run)
        trainer = ByteTrainer(model, ByteCorpus(training), Recipe(), run, workspace)
        trainer.fit()
        save_file(model.state_dict(), weights)
        figures = {"parameters": model.num_parameters(), "training": trainer.summary(), **score_file(model, test)}
        result.write_text(json.dumps(figures))
        workspace.clear()
    model.load_state_dict(load_file(weights))
    return model.eval(), json.loads(result.read_text())


def closing_at_neither_limit(closes: Tensor, config: ByteMambaConfig) -> list[float]:
    """For each level, the share of its pools whose length is neither the least nor the greatest allowed."""
    shares = []
    for level, (items, ends) in enumerate(pairwise([torch.ones_like(closes[:, 0]), *closes.T])):
        lengths = items.cumsum(0)[ends].diff()
        shares.append(((lengths > config.min_pool[level]) & (lengths < config.max_pool[level])).double().mean().item())
    return shares


def nested(data: Path) -> dict[str, Any]:
    (model, figures), book = trained("nested", nested_model, MINUTES, data), books(data)[1].read_bytes()
    windows = (next(read_blocks(model, [book[at : at + WINDOW]])) for at in range(0, len(book), WINDOW))
    return figures | {
        "bits_per_byte_in_windows": sum(window.bits.sum().item() for window in windows) / len(book),
        "closing_at_neither_limit": closing_at_neither_limit(next(read_blocks(model, [book])).closes, model.config),
    }


def precisions(data: Path) -> dict[str, Any]:
    model, figures = trained("short-whole", nested_model, ABLATION_MINUTES, data)
    lower = {name: score_file(model.set_precision(name), books(data)[1])["bits_per_byte"] for name in LOWER_PRECISIONS}
    return {"float32": figures["bits_per_byte"]} | lower


def flat(data: Path) -> dict[str, Any]:
    return trained("flat", lambda: FlatMamba(ByteMambaConfig(**FLAT_SIZES)), MINUTES, data)[1]


def ablations(data: Path) -> dict[str, Any]:
    variants: dict[str, Callable[[], PreTrainedModel]] = {
        "whole": nested_model,
        "fixed_pools": partial(nested_model, min_pool=FIXED_POOLS, max_pool=FIXED_POOLS, quota_length=1),
        "no_third_level": without_third_level,
    }
    runs = {name: trained(f"short-{name}", make, ABLATION_MINUTES, data) for name, make in variants.items()}
    # The controller hardly acts in training, so the same weights serve with it on and off.
    model, book = runs["whole"][0], books(data)[1].read_bytes()
    on = next(read_blocks(model, [book]))
    model.config.controller_gain = 0.0
    off = next(read_blocks(model, [book]))
    controller = {
        "bits_per_byte": off.bits.mean().item(),
        "changed_decisions": (on.closes != off.closes).sum(0).tolist(),
        "pools_with_it_on": on.closes.sum(0).tolist(),
    }
    return {name: figures for name, (_, figures) in runs.items()} | {"controller_off": controller}


if __name__ == "__main__":
    benchmarks: dict[str, Callable[[Path], dict[str, Any]]] = {
        f.__name__: f for f in (nested, flat, ablations, precisions)
    }
    given = arguments(__doc__, list(benchmarks))
    for name in given.only:
        record(f"byte-{name}", benchmarks[name](given.data))
