"""MIMIR on several labels a text, pairs of texts and tables, each beside a simple model."""

import csv
import json
import random
import shutil
import time
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from common import RUNS, arguments, record
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeCV
from sklearn.metrics import f1_score, mean_absolute_error
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

from triptych.decisions.calibration import calibrate
from triptych.decisions.evaluation import evaluate
from triptych.decisions.presets import SMALL_ENCODER
from triptych.decisions.settings import Recipe, TableTask
from triptych.decisions.training import train
from triptych.files.tables import Table
from triptych.options import FILE_DEFAULTS, FileOptions, RunOptions

MAX_MINUTES = 28  # a slow CPU gets a shorter schedule, so that the whole command stays within 30
PAIRS = FileOptions(columns=("first", "second", "similarity"))
RIDGE_PENALTIES = np.logspace(-2, 5, 15)


def ours(
    name: str, training: Path, test: Path, files: FileOptions = FILE_DEFAULTS, **settings: Any
) -> dict[str, object]:
    """Trains unless the model is there already. The minutes cover reading, training, calibrating and saving."""
    folder, timing = RUNS / name, RUNS / f"{name}.minutes"
    if not (folder.exists() and timing.exists()):
        started = time.monotonic()
        settings.setdefault("run", RunOptions(max_minutes=MAX_MINUTES))
        train(training, folder, files=files, **settings)
        timing.write_text(f"{(time.monotonic() - started) / 60:.1f}")
    return {"minutes": float(timing.read_text()), **evaluate(folder, test, files=files, plots=RUNS / f"{name}-plots")}


def embed(*groups: list[str]) -> list[np.ndarray]:
    encoder = SentenceTransformer(SMALL_ENCODER, model_kwargs={"dtype": "float32"})
    return [encoder.encode(texts, normalize_embeddings=True) for texts in groups]


def rows_of(path: Path, files: FileOptions = FILE_DEFAULTS) -> list[dict[str, str]]:
    return [row for _, row in Table(path, (), files).rows()]


def nlupp_files(data: Path) -> dict[Path, list[dict[str, Any]]]:
    """Folds 2 to 19 train, and folds 0 and 1 test."""
    intents = json.loads((data / "nlupp/ontology.json").read_text())["intents"]
    names = [name for name, intent in intents.items() if {"general", "banking"} & set(intent["domain"])]
    options = {name: name.replace("_", " ") for name in names}
    decision = {"type": "multi_choice", "question": "What is the message about?", "options": options}
    files = {}
    for split, folds in (("train", range(2, 20)), ("test", range(2))):
        rows = [row for fold in folds for row in json.loads((data / f"nlupp/banking/fold{fold}.json").read_text())]
        requests = [{"context": row["text"], "decision": decision, "label": row.get("intents", [])} for row in rows]
        path = RUNS / f"data/nlupp_{split}.jsonl"
        path.write_text("".join(json.dumps(request) + "\n" for request in requests))
        files[path] = requests
    return files


def nlupp(data: Path) -> dict[str, object]:
    (training, training_rows), (test, test_rows) = nlupp_files(data).items()
    figures = ours("nlupp", training, test)
    seen, unseen = embed(*([row["context"] for row in rows] for rows in (training_rows, test_rows)))
    binarizer = MultiLabelBinarizer(classes=list(training_rows[0]["decision"]["options"]))
    labels = [binarizer.fit_transform(row["label"] for row in rows) for rows in (training_rows, test_rows)]
    linear = make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression(max_iter=1000))).fit(
        seen, labels[0]
    )
    return figures | {"linear_micro_f1": f1_score(labels[1], linear.predict(unseen), average="micro")}


def stsb_figures(data: Path, name: str, recipe: Recipe) -> dict[str, Any]:
    paths = [data / f"stsb/stsb-en-{split}.csv" for split in ("train", "test")]
    task = TableTask(label="similarity", text=("first", "second"), low=0, high=5)
    figures = ours(name, paths[0], paths[1], PAIRS, table=task, recipe=recipe)
    # The train split's rows are not drawn like the test's. So half of the test's calibrate, and half are measured.
    rows = rows_of(paths[1], PAIRS)
    random.Random(0).shuffle(rows)
    halves = [RUNS / f"data/stsb_half_{number}.csv" for number in range(2)]
    for number, path in enumerate(halves):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(row.values() for row in rows[number::2])
    recalibrated = shutil.copytree(RUNS / name, RUNS / f"{name}-recalibrated", dirs_exist_ok=True)
    calibrate(recalibrated, halves[0], files=PAIRS)
    return figures | {"set_coverage_recalibrated": evaluate(recalibrated, halves[1], files=PAIRS)["set_coverage"]}


def stsb(data: Path) -> dict[str, Any]:
    return stsb_figures(data, "stsb", Recipe())


def stsb_quick(data: Path) -> dict[str, Any]:
    return stsb_figures(data, "stsb-quick", Recipe(quick=True))


def stsb_linear(data: Path) -> dict[str, Any]:
    paths, files = [data / f"stsb/stsb-en-{split}.csv" for split in ("train", "test")], PAIRS
    features, labels = [], []
    for rows in (rows_of(path, files) for path in paths):
        first, second = embed([row["first"] for row in rows], [row["second"] for row in rows])
        features.append(np.hstack([first * second, np.abs(first - second)]))
        labels.append([float(row["similarity"]) for row in rows])
    linear = RidgeCV(RIDGE_PENALTIES).fit(features[0], labels[0])
    return {"linear_spearman": spearmanr(linear.predict(features[1]), labels[1]).statistic}


def bike_files(data: Path) -> dict[Path, list[dict[str, str]]]:
    """A random fifth of the days is the test."""
    days = [
        {k: v for k, v in row.items() if k not in ("casual", "registered")}
        for row in rows_of(data / "bike_sharing/day.csv")
    ]
    random.Random(0).shuffle(days)
    files = {RUNS / "data/bike_train.csv": days[len(days) // 5 :], RUNS / "data/bike_test.csv": days[: len(days) // 5]}
    for path, rows in files.items():
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return files


def bike(data: Path) -> dict[str, object]:
    files = bike_files(data)
    training, test = files
    figures = ours("bike", training, test, table=TableTask(label="cnt"))
    counts = [[float(row.pop("cnt")) for row in rows] for rows in files.values()]
    numbers = [
        [[date.fromisoformat(v).toordinal() if k == "dteday" else float(v) for k, v in row.items()] for row in rows]
        for rows in files.values()
    ]
    vectors = embed(*(["\n".join(f"{k}: {v}" for k, v in row.items()) for row in rows] for rows in files.values()))
    predictions = {
        "mean": np.full(len(counts[1]), np.mean(counts[0])),
        "boosting": GradientBoostingRegressor(random_state=0).fit(numbers[0], counts[0]).predict(numbers[1]),
        "linear": make_pipeline(StandardScaler(), RidgeCV(RIDGE_PENALTIES))
        .fit(vectors[0], counts[0])
        .predict(vectors[1]),
    }
    peers = {f"{name}_mae": mean_absolute_error(counts[1], values) for name, values in predictions.items()}
    return figures | peers


def small_table(data: Path) -> dict[str, Any]:
    """300 of the bike days, with four numeric columns. The class is whether a day is quiet, usual or busy."""
    days = rows_of(data / "bike_sharing/day.csv")
    random.Random(0).shuffle(days)
    columns = ("yr", "temp", "hum", "windspeed")
    numbers = np.array([[float(day[name]) for name in columns] for day in days])
    classes = np.array(["quiet", "usual", "busy"])[np.digitize([int(day["cnt"]) for day in days], [3500, 5500])]
    paths = {RUNS / "data/table_train.csv": slice(300), RUNS / "data/table_test.csv": slice(300, None)}
    for path, part in paths.items():
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([(*columns, "day"), *zip(*numbers[part].T, classes[part])])
    training, test = paths
    linear = make_pipeline(StandardScaler(), LogisticRegressionCV(max_iter=1000)).fit(numbers[:300], classes[:300])
    figures = ours("table", training, test, table=TableTask(label="day"))
    return figures | {"linear_accuracy": linear.score(numbers[300:], classes[300:])}


if __name__ == "__main__":
    benchmarks: dict[str, Callable[[Path], dict[str, object]]] = {
        f.__name__: f for f in (nlupp, stsb, stsb_quick, stsb_linear, bike, small_table)
    }
    given = arguments(__doc__, list(benchmarks))
    for name in given.only:
        record(f"mimir-{name}", benchmarks[name](given.data))
