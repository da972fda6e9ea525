"""Accuracy after labelling the rows that `mimir suggest` picks, beside random rows and the least sure ones.

Each run starts from a few random rows a class. In every round it labels one batch from the pool, and makes the fit of
`train --quick` anew. That fit leaves the encoder as it is, so every text is encoded once, and kept for later runs.
"""

import copy
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from common import RUNS, arguments, record
from safetensors.torch import load_file, save_file

from triptych.decisions import suggesting
from triptych.decisions.data.new_tasks import task_of_question
from triptych.decisions.data.rows import Row
from triptych.decisions.fitting.encoded_rows import Observed, observe, path_of, register
from triptych.decisions.fitting.linear_fit import fit_weights
from triptych.decisions.presets import build
from triptych.decisions.settings import Question
from triptych.files.tables import Table
from triptych.mimir.extra_match import MatchPath
from triptych.mimir.extra_precision import has_bfloat16
from triptych.mimir.pipeline_answers import Result
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.mimir.processing_requests import MATCH_QUESTION, Decision
from triptych.options import FILE_DEFAULTS

POOL_ROWS, VALIDATION_ROWS = 4000, 1000
FIRST_ROWS_A_CLASS, BATCH_ROWS, ROUNDS, SEEDS = 2, 100, 4, (0, 1, 2)

Labelled = list[tuple[str, str]]  # texts and their labels
Method = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]  # vectors, uncertainties -> indices


class Encoded(NamedTuple):
    unfitted: MatchPath
    decision: Decision
    pool: Observed
    measured: Observed


def read_splits(data: Path, name: str) -> dict[str, Labelled]:
    """Banking77 has no validation split, so training rows outside the pool serve as one."""

    def read(split: str) -> Labelled:
        if name == "banking77":
            table = Table(data / name / f"{split}.csv", (), FILE_DEFAULTS)
            return [(row["text"], row["category"]) for _, row in table.rows()]
        texts, labels = ((data / name / split / file).read_text("utf-8").splitlines() for file in ("seq.in", "label"))
        return list(zip(texts, labels, strict=True))

    training = read("train")
    random.Random(0).shuffle(training)
    validation = training[-VALIDATION_ROWS:] if name == "banking77" else read("valid")
    return {"pool": training[:POOL_ROWS], "validation": validation, "test": read("test")}


def encode(data: Path, name: str, split: str) -> Encoded:
    splits = read_splits(data, name)
    task = task_of_question(
        Question(options=sorted({label for rows in splits.values() for _, label in rows})),
        MATCH_QUESTION,
        FILE_DEFAULTS,
    )
    model, tokenizer, _ = build("small")
    model.config.tasks = {name: task}
    processor, decision = MimirProcessor(tokenizer, model.config), task["decision"]

    def examples(rows: Labelled) -> list[Row]:
        return [Row(processor.record(text, decision), decision, name, label) for text, label in rows]

    def observed(part: str) -> Observed:
        cache = RUNS / f"data/suggest_{name}_{part}.safetensors"
        if not cache.exists():
            save_file(observe(model, processor, examples(splits[part]))._asdict(), cache)
        return Observed(**load_file(cache))

    with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(model.device)):  # as training does
        first = examples(splits["pool"][:1])
        register(model, processor, first)
        return Encoded(path_of(model), first[0].record.decision, observed("pool"), observed(split))


def probabilities(match: MatchPath, rows: Observed) -> torch.Tensor:
    features = match.features(rows.vectors, rows.columns, match.task_centres[rows.tasks], match.task_gains[rows.tasks])
    return (features @ match.option_weights.T).gather(1, rows.options).softmax(1)


def suggested(vectors: np.ndarray, uncertainties: np.ndarray, _: np.random.Generator) -> np.ndarray:
    return np.array(suggesting.choose(vectors, uncertainties, BATCH_ROWS))


METHODS: dict[str, Method] = {
    "random": lambda vectors, _, draw: draw.choice(len(vectors), BATCH_ROWS, replace=False),
    "least_sure": lambda _, uncertainties, __: np.argsort(-uncertainties)[:BATCH_ROWS],
    "suggest": suggested,
}


def accuracies(encoded: Encoded, method: Method, seed: int) -> list[float]:
    """Before the first round, and after each."""
    unfitted, decision, pool, measured = encoded
    draw, is_labelled = np.random.default_rng(seed), np.zeros(len(pool.vectors), dtype=bool)
    for members in pool.chosen.T.numpy():
        is_labelled[draw.permutation(np.flatnonzero(members))[:FIRST_ROWS_A_CLASS]] = True
    curve: list[float] = []
    while True:
        match = copy.deepcopy(unfitted)
        fit_weights(match, pool.take(torch.from_numpy(is_labelled)))
        is_right = measured.chosen.gather(1, probabilities(match, measured).argmax(1, keepdim=True))
        curve.append(round(float(is_right.float().mean()), 4))
        if len(curve) > ROUNDS:
            return curve
        rest = pool.take(torch.from_numpy(~is_labelled))
        results = ({"probabilities": dict(zip(decision.ids, row))} for row in probabilities(match, rest).tolist())
        uncertainties = np.array([suggesting.uncertainty(decision, cast(Result, result)) for result in results])
        is_labelled[np.flatnonzero(~is_labelled)[method(rest.vectors.numpy(), uncertainties, draw)]] = True


def compare(encoded: Encoded) -> dict[str, object]:
    curves = {name: [accuracies(encoded, method, seed) for seed in SEEDS] for name, method in METHODS.items()}
    means = {name: np.mean(by_seed, 0).round(4).tolist() for name, by_seed in curves.items()}
    return {"rows_added": [BATCH_ROWS * n for n in range(ROUNDS + 1)], "mean": means, "by_seed": curves}


if __name__ == "__main__":
    given = arguments(__doc__, ["banking77", "hwu64"], split="validation or test (default: test)")
    for data_set in given.only:
        measured_on = given.split or "test"
        record(f"mimir_suggest_{data_set}_{measured_on}", compare(encode(given.data, data_set, measured_on)))
