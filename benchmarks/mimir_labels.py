"""MIMIR with a few labels and with all, beside logistic regression on the same encoder.

It also measures which messages a router declines, and what adding classes to it costs.
"""

import csv
import json
import random
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from common import RUNS, arguments, record
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

from triptych.decisions.presets import SMALL_ENCODER
from triptych.decisions.serving import decide
from triptych.decisions.settings import Recipe, TableTask
from triptych.decisions.training import train
from triptych.options import RunOptions

Rows = list[tuple[str, str]]  # each a text and its label
Figures = dict[str, Any]

TABLE = TableTask(label="category", text=("text",))
QUICK = Recipe(quick=True)
INVERSE_PENALTIES = (10, 100, 1000)
VALIDATION_ROWS = 400


@cache
def rows_of(data: Path, name: str, split: str) -> Rows:
    if (folder := data / name / split).is_dir():
        return list(zip(*((folder / file).read_text().splitlines() for file in ("seq.in", "label")), strict=True))
    suffix, delimiter = ("tsv", "\t") if name == "sib200" else ("csv", ",")
    with (data / name / f"{split}.{suffix}").open(newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file, delimiter=delimiter)]


def labels_of(rows: Rows) -> list[str]:
    return sorted({label for _, label in rows})


def as_table(name: str, rows: Sequence[Sequence[str]], header: Sequence[str] = ("text", "category")) -> Path:
    path = RUNS / f"data/{name}.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def trained(name: str, rows: Path, **settings: Any) -> tuple[Path, Figures]:
    """Trains unless the model is there already. The times cover reading, training, calibrating and saving."""
    folder, timing = RUNS / name, RUNS / f"{name}.times"
    if not (folder.exists() and timing.exists()):
        started, cpu_started = time.monotonic(), time.process_time()
        settings.setdefault("table", TABLE)
        train(rows, folder, **settings)
        times = {"minutes": time.monotonic() - started, "cpu_minutes": time.process_time() - cpu_started}
        timing.write_text(json.dumps({unit: round(seconds / 60, 1) for unit, seconds in times.items()}))
    return folder, json.loads(timing.read_text())


def answers(folder: Path, rows: Rows, **asking: Any) -> list[Any]:
    return list(decide(folder, as_table(f"{folder.name}-asked", rows), max_evidence=0, **asking))


def measured(folder: Path, rows: Rows, **asking: Any) -> Figures:
    results, labels = answers(folder, rows, **asking), [label for _, label in rows]
    given = [str(result["answer"]) for result in results]
    right, decided = np.equal(given, labels), np.array([result["status"] == "decided" for result in results])
    return {
        "accuracy": right.mean(),
        "macro_f1": f1_score(labels, given, labels=labels_of(rows), average="macro"),
        "out_of_scope": np.mean([bool(result["out_of_scope"]) for result in results]),
        "decided": decided.mean(),
        "wrong_among_decided": 1 - right[decided].mean() if decided.any() else None,
    }


def declined(folder: Path, rows: Rows) -> float:
    return float(np.mean([result["out_of_scope"] for result in answers(folder, rows)]))


def labelled(name: str, split: str, quick: bool, data: Path) -> Figures:
    run = f"{name}-{split}{'-quick' * quick}"
    limit = RunOptions(max_minutes=20 if split == "train" else 8)  # of tuning, which leaves time for the rest
    folder, times = trained(run, as_table(run, rows_of(data, name, split)), recipe=Recipe(quick=quick), run=limit)
    figures = times | measured(folder, rows_of(data, name, "test"))
    if name == "banking77" and split != "train_10":
        figures["hwu64_out_of_scope"] = declined(folder, rows_of(data, "hwu64", "test"))
    return figures


def without_intents(data: Path, count: int) -> tuple[Path, set[str]]:
    """A Banking77 router from 10 rows a class, with `--quick`, that lacks some intents; and those intents."""
    rows = rows_of(data, "banking77", "train_10")
    left_out, name = set(random.Random(0).sample(labels_of(rows), count)), f"banking77-without-{count}"
    return trained(name, as_table(name, [row for row in rows if row[1] not in left_out]), recipe=QUICK)[0], left_out


def unseen_intents(data: Path) -> Figures:
    (folder, unseen), test = without_intents(data, 27), rows_of(data, "banking77", "test")
    outside = np.array([result["out_of_scope"] for result in answers(folder, test)])
    is_unseen = np.array([label in unseen for _, label in test])
    return {"unseen_out_of_scope": outside[is_unseen].mean(), "own_out_of_scope": outside[~is_unseen].mean()}


def growing(data: Path) -> Figures:
    (folder, new), test = without_intents(data, 7), rows_of(data, "banking77", "test")
    added = as_table("banking77-added", [row for row in rows_of(data, "banking77", "train_10") if row[1] in new])
    grown, times = trained("banking77-grown", added, start=folder)
    old_rows, new_rows = ([row for row in test if (row[1] in new) == is_new] for is_new in (False, True))
    return times | {
        "old_before": measured(folder, old_rows)["accuracy"],
        "old_after": measured(grown, old_rows)["accuracy"],
        "new_recall": measured(grown, new_rows)["accuracy"],
    }


def _encoder() -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(SMALL_ENCODER, model_kwargs={"dtype": "float32"})


def _vectors(encoder: Any, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    texts, labels = zip(*rows)
    return encoder.encode(list(texts), normalize_embeddings=True), np.array(labels)


def _logistic(training: Any, validation: Any, test: Any) -> float:
    """On centred unit vectors, as ours are, with the penalty that does best on the validation rows."""

    def centred(vectors: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moved = vectors - training[0].mean(0)
        return moved / np.linalg.norm(moved, axis=1, keepdims=True), labels

    models = [LogisticRegression(C=c, max_iter=300).fit(*centred(*training)) for c in INVERSE_PENALTIES]
    return float(max(models, key=lambda model: model.score(*centred(*validation))).score(*centred(*test)))


def linear(name: str, splits: Sequence[str], data: Path) -> Figures:
    """Also the plain cosine with each option's name. The validation rows are taken out of the whole train split."""
    encoder, test = _encoder(), rows_of(data, name, "test")
    tested = _vectors(encoder, test)
    names, labels = _vectors(encoder, [(label.replace("_", " "), label) for label in labels_of(test)])
    figures = {"cosine": (labels[(tested[0] @ names.T).argmax(1)] == tested[1]).mean()}
    if splits:
        kept = random.Random(0).sample(rows_of(data, name, "train"), VALIDATION_ROWS)
        validation = _vectors(encoder, kept)
        for split in splits:
            rows = [row for row in rows_of(data, name, split) if split != "train" or row not in kept]
            figures[split] = _logistic(_vectors(encoder, rows), validation, tested)
    return figures


def parts() -> dict[str, Callable[[Path], Figures]]:
    found: dict[str, Callable[[Path], Figures]] = {}
    for name in ("hwu64", "banking77"):
        found[f"{name}-linear"] = partial(linear, name, ["train_5", "train_10", "train"])
        found[f"{name}-quick"] = partial(labelled, name, "train_5", True)
        for size, split in (("5", "train_5"), ("10", "train_10"), ("all", "train")):
            found[f"{name}-{size}"] = partial(labelled, name, split, False)
    return found | {"unseen-intents": unseen_intents, "growing": growing}


if __name__ == "__main__":
    given = arguments(__doc__, list(parts()))
    for part in given.only:
        record(f"mimir-{part}", parts()[part](given.data))
