"""MIMIR on questions that it was never trained on, beside cosine and transformers' zero-shot pipeline.

Times are CPU seconds, so run it on one thread: OMP_NUM_THREADS=1.
"""

import json
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from common import arguments, record
from scipy.special import expit, logit, softmax
from sklearn.metrics import f1_score

from triptych.decisions.folder.cache import default_model
from triptych.decisions.measuring.metrics import reliability
from triptych.decisions.presets import ASKING_ENCODER
from triptych.decisions.serving import load_pipeline
from triptych.mimir.extra_wording import affirmation, statement, with_speaker
from triptych.mimir.processing_requests import VERDICTS

PEER = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
PEER_BIAS = 2.7  # is added to its log odds of a yes. It was chosen on the dev rows
COSINE_SCALE = 50
NEGATED = {
    "angry": "Is the writer not angry?",
    "complaint": "Is this NOT a complaint?",
    "suggestion": "Does the writer make no suggestion?",
}
FIGURES = ("accuracy", "macro_f1", "commonest", "calibration_error", "refused", "seconds")

Request = dict[str, Any]
Guess = tuple[object, float]  # an answer and its confidence
T = TypeVar("T")


def lines_of(path: Path) -> list[Request]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def tasks_of(data: Path, split: str, suite: str = "questions") -> dict[str, list[Request]]:
    return {path.stem: lines_of(path) for path in sorted((data / suite / split).glob("*.jsonl"))}


def timed(call: Callable[..., T], *given: object) -> tuple[T, float]:
    started = time.process_time()
    return call(*given), time.process_time() - started


@cache
def default_pipeline() -> Any:
    return load_pipeline(default_model())


def ours(rows: Sequence[Request]) -> list[Guess]:
    """A refused row counts as wrong."""
    results = default_pipeline()(list(rows), max_evidence=0)
    return [(result.get("answer"), result.get("confidence", 0.0)) for result in results]


@cache
def _encoder() -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(ASKING_ENCODER, model_kwargs={"dtype": "float32"})


@cache
def _vectors(texts: tuple[str, ...]) -> np.ndarray:
    return _encoder().encode(list(texts), normalize_embeddings=True)


def _options(row: Request) -> list[str]:
    return row["decision"].get("options") or row["decision"].get("levels") or []


def cosine(rows: Sequence[Request]) -> list[Guess]:
    contexts = _vectors(tuple(row["context"] for row in rows))
    chances = [softmax(COSINE_SCALE * _vectors(tuple(_options(row))) @ own) for row, own in zip(rows, contexts)]
    return [(_options(row)[own.argmax()], own.max()) for row, own in zip(rows, chances)]


@cache
def _peer() -> Any:
    from transformers import pipeline

    return pipeline("zero-shot-classification", model=PEER, dtype=default_pipeline().model.precision, batch_size=16)


def _peer_guess(row: Request) -> Guess:
    """It is asked in the words that suit our own judge best. It never answers `contradicted`, which it lacks."""
    kind, question = row["decision"]["type"], row["decision"]["question"]
    claim = question if kind == "verify" else affirmation(question) or f"{question} Yes."
    said = {statement(question, option): option for option in _options(row)}
    result = _peer()(with_speaker(question, row["context"]), list(said or [claim]), hypothesis_template="{}")
    if said:
        return said[result["labels"][0]], result["scores"][0]
    chance = expit(logit(result["scores"][0]) + PEER_BIAS)
    yes, no = (True, False) if kind == "yes_no" else list(VERDICTS)[::2]
    return (yes, chance) if chance > 0.5 else (no, 1 - chance)


def peer(rows: Sequence[Request]) -> list[Guess]:
    return list(map(_peer_guess, rows))


def negated(data: Path, split: str) -> dict[str, Any]:
    """Macro-F1 for a question, and for its opposite against the opposite labels."""
    tasks, figures = tasks_of(data, split, "skewed") | tasks_of(data, split), {}
    for task, question in NEGATED.items():
        decision = {"type": "yes_no", "question": question}
        opposite = [row | {"decision": decision, "label": not row["label"]} for row in tasks[task]]
        figures[task] = [_figures(rows, ours(rows), 0)["macro_f1"] for rows in (tasks[task], opposite)]
    return figures


def _figures(rows: Sequence[Request], guesses: Sequence[Guess], seconds: float) -> dict[str, float]:
    wrong = np.array([answer != row["label"] for row, (answer, _) in zip(rows, guesses)])
    shares, confidence, accuracy = reliability(np.array([sure for _, sure in guesses]), wrong)
    labels, answers = [str(row["label"]) for row in rows], [str(answer) for answer, _ in guesses]
    return {
        "accuracy": 1 - wrong.mean(),
        "macro_f1": f1_score(labels, answers, labels=sorted(set(labels)), average="macro"),
        "commonest": max(map(labels.count, labels)) / len(labels),
        "calibration_error": shares @ abs(confidence - accuracy),
        "refused": answers.count("None"),
        "seconds": seconds,
    }


def compare(tasks: dict[str, list[Request]], *sides: Callable[[Sequence[Request]], list[Guess]]) -> dict[str, Any]:
    """The sides take turns at each task. Each has loaded its model before it is timed."""
    by_side: dict[str, dict[str, Any]] = {side.__name__: {} for side in sides}
    warm_up = {"context": "Hello.", "decision": {"type": "choice", "question": "Which?", "options": ["one", "two"]}}
    for side in sides:
        side([warm_up])
    for task, rows in tasks.items():
        for side in sides:
            by_side[side.__name__][task] = _figures(rows, *timed(side, rows))
        print(task, {name: figures[task] for name, figures in by_side.items()}, flush=True)
    for figures in by_side.values():
        figures["mean"] = {name: np.mean([own[name] for own in figures.values()]) for name in FIGURES}
    return by_side


def esco(data: Path, split: str) -> dict[str, Any]:
    """An answer is right if it is among the sentence's skills."""
    rows, skills = lines_of(data / f"esco/{split}.jsonl"), (data / "esco/skills.txt").read_text("utf-8").splitlines()
    skills = list(dict.fromkeys(skills))

    def asked(some: Sequence[Request], options: list[str]) -> list[Request]:
        decision = {"type": "choice", "question": "Which skill does this ask for?", "options": options}
        return [{"context": row["context"], "decision": decision} for row in some]

    figures: dict[str, Any] = {"rows": len(rows), "options": len(skills)}
    for side in (ours, cosine):
        figures[side.__name__] = np.mean([a in row["skills"] for row, (a, _) in zip(rows, side(asked(rows, skills)))])
    few, seconds = skills[:: len(skills) // 20][:20], {"all": 0.0, "twenty": 0.0}
    ours(asked(rows[:1], few))
    for row in rows[:20]:
        for name, options in (("all", skills), ("twenty", few)):
            seconds[name] += timed(ours, asked([row], options))[1] / 20
    return figures | {"seconds_a_warm_request": seconds}


if __name__ == "__main__":
    flags = {
        "split": "dev or test (default: test)",
        "suites": "skewed, questions, or both as one text with a space (default: both)",
        "every": "use only every Nth row (default: 1)",
        "tasks": "only these, as one text with spaces",
    }
    given = arguments(__doc__, ["ours", "peer", "negated", "esco"], **flags)
    split, every = given.split or "test", int(given.every or 1)
    for part in (negated, esco):
        if part.__name__ in given.only:
            record(f"mimir-{part.__name__}-{split}", part(given.data, split))
    sides = [side for side in (ours, peer) if side.__name__ in given.only]
    for suite in (given.suites or "skewed questions").split() if sides else ():
        tasks = tasks_of(given.data, split, suite)
        some = {task: rows[::every] for task, rows in tasks.items() if task in (given.tasks or task).split()}
        record(f"mimir-{suite}-{split}", {"every": every} | compare(some, *sides))
