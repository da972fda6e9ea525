"""MIMIR from rows with no labels, and from a few hundred labels. Run it on one thread: OMP_NUM_THREADS=1."""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from common import RUNS, arguments, record
from mimir_labels import Figures, Rows, as_table, labels_of, measured, rows_of, trained
from mimir_questions import Request, lines_of, ours, timed
from sklearn.metrics import balanced_accuracy_score

from triptych.decisions.evaluation import evaluate
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import Recipe, TableTask
from triptych.options import RunOptions

UNLABELLED_ROWS, LABELLED_ROWS, BOOLQ_ROWS = 2000, 400, 300
SKEWED = {"banking": 0.8, "music": 0.15, "weather": 0.05}
ROUTER_INTENTS = 12
SEEDS = range(5)


def _taught(name: str, texts: Sequence[str], test: Sequence[Request]) -> Figures:
    """The default model's answers to `test`, beside those of a small model that has learned its labels of `texts`."""
    decision, labels = test[0]["decision"], [row["label"] for row in test]
    table = TableTask(question=decision["question"], options=tuple(decision["options"]))
    folder, figures = trained(name, as_table(name, [[text] for text in texts], ["text"]), table=table)
    small = load_pipeline(folder)
    ours(test[:1]), small(test[:1])
    (guesses, slow), (results, quick) = timed(ours, test), timed(small, list(test))
    for side, answers in (("reader", [a for a, _ in guesses]), ("small", [str(r["answer"]) for r in results])):
        figures[side] = {
            "accuracy": np.equal(answers, labels).mean(),
            "balanced": balanced_accuracy_score(labels, answers),
        }
    return figures | {"times_as_fast": slow / quick}


def unlabelled(data: Path) -> Figures:
    texts = [text for text, _ in random.Random(0).sample(rows_of(data, "hwu64", "train"), UNLABELLED_ROWS)]
    return _taught("hwu64-taught", texts, lines_of(data / "questions/test/hwu64.jsonl"))


def _skewed_rows(data: Path, split: str, count: int) -> Rows:
    """Banking77's messages, with HWU64's about music and about the weather."""
    home = rows_of(data, "hwu64", split) + (rows_of(data, "hwu64", "valid") if split == "test" else [])
    pools = {name: [text for text, label in home if name in label] for name in SKEWED}
    pools["banking"] = [text for text, _ in rows_of(data, "banking77", split)]
    draw = random.Random(0)
    return [(text, name) for name, share in SKEWED.items() for text in draw.sample(pools[name], round(share * count))]


def skewed(data: Path) -> Figures:
    decision = {"type": "choice", "question": "What is this message about?", "options": list(SKEWED)}
    test = [{"context": text, "decision": decision, "label": label} for text, label in _skewed_rows(data, "test", 400)]
    return _taught("skewed-taught", [text for text, _ in _skewed_rows(data, "train", UNLABELLED_ROWS)], test)


def boolq(data: Path) -> Figures:
    """No passage of the test rows is trained on."""
    test, path = data / "questions/test/boolq.jsonl", RUNS / "data/boolq-300.jsonl"
    seen = {row["context"] for row in lines_of(test)}
    rows = random.Random(0).sample(
        [r for r in lines_of(data / "boolq/dev.jsonl") if r["passage"] not in seen], BOOLQ_ROWS
    )
    with path.open("w") as file:
        for row in rows:
            decision = {"type": "yes_no", "question": row["question"].capitalize() + "?"}
            print(json.dumps({"context": row["passage"], "decision": decision, "label": row["answer"]}), file=file)
    folder, times = trained("boolq-300", path, table=TableTask())
    return times | {"accuracy": evaluate(folder, test)["accuracy"]}


def router(data: Path) -> Figures:
    """Some of Banking77's intents, so that 400 rows make a router that is about 95% accurate."""
    rows, test = rows_of(data, "banking77", "train"), rows_of(data, "banking77", "test")
    intents = random.Random(0).sample(labels_of(rows), ROUTER_INTENTS)
    rows, test = ([row for row in some if row[1] in intents] for some in (rows, test))
    figures = {}
    for seed in SEEDS:
        table = as_table(f"router-{seed}", random.Random(seed).sample(rows, LABELLED_ROWS))
        folder, times = trained(f"router-{seed}", table, run=RunOptions(seed=seed))
        figures[f"seed {seed}"] = times | measured(folder, test)
        print(seed, figures[f"seed {seed}"], flush=True)
    return figures


def abroad(data: Path) -> Figures:
    """Trained on SIB-200 in English, and tested in eight other languages."""
    test = [(row["context"], row["label"]) for row in lines_of(data / "questions/test/topics_abroad.jsonl")]
    recipe = Recipe(multilingual=True, quick=True)
    folder, times = trained("sib200-multilingual", as_table("sib200", rows_of(data, "sib200", "train")), recipe=recipe)
    return times | measured(folder, test)


PARTS: dict[str, Callable[[Path], Figures]] = {
    part.__name__: part for part in (unlabelled, skewed, boolq, router, abroad)
}

if __name__ == "__main__":
    given = arguments(__doc__, list(PARTS))
    for name in given.only:
        record(f"mimir-teaching-{name}", PARTS[name](given.data))
