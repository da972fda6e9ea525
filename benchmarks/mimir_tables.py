"""MIMIR on tables with no running text, with default flags, beside gradient boosting and a linear model.

Each baseline's settings are chosen by cross-validation on the training rows. The score is the AUC for two classes, the
accuracy for more, and R² for a number.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from common import arguments, record
from scipy.special import expit
from sklearn import datasets, ensemble, linear_model
from sklearn.impute import SimpleImputer
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from triptych.decisions.serving import decide
from triptych.decisions.settings import TableTask
from triptych.decisions.training import train

TRAINING_ROWS, TEST_ROWS = 1500, 1500
BOOSTING = [{"max_depth": [2, 4, None], "max_iter": [40, 120]}]


def customers(seed: int) -> tuple[pd.DataFrame, np.random.Generator]:
    """Made-up rows with numbers, categories, a date and an id."""
    random, rows = np.random.default_rng(seed), TRAINING_ROWS + TEST_ROWS
    frame = pd.DataFrame({
        "customer_id": [f"C-{number}" for number in range(rows)],
        "tenure": random.integers(0, 72, rows),
        "monthly_fee": random.uniform(20, 120, rows).round(2),
        "calls": random.poisson(1.5, rows),
        "usage": random.lognormal(3, 0.8, rows).round(1),
        "age": random.integers(18, 80, rows),
        "contract": random.choice(["month to month", "one year", "two years"], rows, p=[0.55, 0.25, 0.2]),
        "payment": random.choice(["card", "bank transfer", "cheque", "cash"], rows),
        "region": random.choice([f"region {letter}" for letter in "abcdefghijklmnopqrst"], rows),
        "paperless": random.choice(["yes", "no"], rows),
        "joined": np.datetime64("2020-01-01") + random.integers(0, 1500, rows),
    })  # fmt: skip
    return frame, random


def churn(seed: int) -> pd.DataFrame:
    """The log odds are a sum of the columns' effects."""
    frame, random = customers(seed)
    odds = -2 - 0.03 * frame.tenure + 0.012 * frame.monthly_fee + 0.35 * frame.calls
    odds += 1.3 * (frame.contract == "month to month") - 0.5 * (frame.payment == "card")
    return frame.assign(y=np.where(random.random(len(frame)) < expit(odds), "yes", "no"))


def interactions(seed: int) -> pd.DataFrame:
    """No column says much alone, and an empty cell says something."""
    frame, random = customers(seed)
    frame["usage"] = frame.usage.where(random.random(len(frame)) > 0.15)
    odds = -2 + 2.5 * ((frame.monthly_fee > 70) ^ (frame.paperless == "yes")) + 1.5 * frame.usage.isna()
    odds += 2 * ((frame.tenure < 12) & (frame.calls > 1)) - 1.5 * frame.age.between(35, 55)
    return frame.assign(y=np.where(random.random(len(frame)) < expit(odds), "yes", "no"))


def tiers(seed: int) -> pd.DataFrame:
    """Four classes by rules, with a twentieth of the labels drawn at random."""
    frame, random = customers(seed)
    spent = frame.tenure * frame.monthly_fee
    rules = [frame.calls > 3, (spent > 3500) & (frame.contract != "one year"), frame.region < "region h"]
    labels = np.select(rules, ["care", "gold", "local"], "basic")
    return frame.assign(y=np.where(random.random(len(frame)) < 0.05, random.permutation(labels), labels))


def spending(seed: int) -> pd.DataFrame:
    """A skewed number that is a product of the columns' effects."""
    frame, random = customers(seed)
    spent = frame.monthly_fee * frame.usage**0.7 * np.where(frame.contract == "two years", 2, 1)
    frame["age"] = frame.age.where(random.random(len(frame)) > 0.1)
    return frame.assign(y=(spent * random.lognormal(0, 0.25, len(frame))).round(2))


def public_tables(data: Path) -> dict[str, Callable[[int], pd.DataFrame]]:
    def bundled(load: Callable[..., dict[str, pd.DataFrame]]) -> Callable[[int], pd.DataFrame]:
        return lambda seed: (
            load(as_frame=True)["frame"].rename(columns={"target": "y"}).sample(frac=1, random_state=seed)
        )

    def bikes(seed: int) -> pd.DataFrame:
        days = pd.read_csv(data / "bike_sharing/day.csv", parse_dates=["dteday"]).sample(frac=1, random_state=seed)
        return days.drop(columns=["instant", "casual", "registered"]).rename(columns={"cnt": "y"})

    return {"bikes": bikes, "cancer": bundled(datasets.load_breast_cancer), "digits": bundled(datasets.load_digits)}


def baselines(frame: pd.DataFrame, split: int, is_number: bool) -> dict[str, np.ndarray]:
    """Each one's answers to the test rows, or for two classes its probabilities of the second."""
    columns = frame.drop(columns=["y", "customer_id"], errors="ignore")
    dates = {name: columns[name].astype("int64") for name in columns.select_dtypes("datetime")}
    numbers, labels = pd.get_dummies(columns.assign(**dates)).to_numpy(float), frame.y.to_numpy()
    boosting = ensemble.HistGradientBoostingRegressor if is_number else ensemble.HistGradientBoostingClassifier
    linear = linear_model.Ridge() if is_number else linear_model.LogisticRegression(max_iter=500)
    scaled = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler(), linear)
    penalties = {"ridge__alpha" if is_number else "logisticregression__C": [0.01, 0.1, 1, 10, 100]}
    answers = {}
    for name, model, grid in (("boosting", boosting(), BOOSTING), ("linear", scaled, penalties)):
        search = GridSearchCV(model, grid, cv=3, scoring="r2" if is_number else "neg_log_loss")
        search.fit(numbers[:split], labels[:split])
        is_binary = frame.y.nunique() == 2
        answers[name] = search.predict_proba(numbers[split:])[:, 1] if is_binary else search.predict(numbers[split:])
    return answers


def compared(frame: pd.DataFrame, folder: Path) -> dict[str, float]:
    split, is_number = min(TRAINING_ROWS, int(0.7 * len(frame))), frame.y.nunique() > 10
    frame = frame if is_number else frame.assign(y=frame.y.astype(str))
    frame[:split].to_csv(folder / "train.csv", index=False)
    frame[split:].to_csv(folder / "test.csv", index=False)
    train(folder / "train.csv", folder / "model", table=TableTask(label="y"))
    results, classes = list(decide(folder / "model", folder / "test.csv")), sorted(set(frame.y))
    ours = [row["probabilities"][classes[1]] if len(classes) == 2 else row["answer"] for row in results]
    score = r2_score if is_number else roc_auc_score if len(classes) == 2 else accuracy_score
    answers = {"ours": ours, **baselines(frame, split, is_number)}
    return {name: float(score(frame.y[split:], given)) for name, given in answers.items()}


def seconds(frame: pd.DataFrame, folder: Path) -> dict[str, float]:
    """Of the two commands, each from the start of its process. The second answers as many rows as the first learns."""
    frame[:TRAINING_ROWS].to_csv(folder / "train.csv", index=False)
    frame[TRAINING_ROWS:].to_csv(folder / "test.csv", index=False)
    commands = {"train": ["train.csv", "--label", "y", "--out", "model"], "decide": ["model", "test.csv"]}
    program, times = Path(sys.executable).with_name("triptych"), {}
    for name, words in commands.items():
        started = time.monotonic()
        subprocess.run([program, "mimir", name, *words], cwd=folder, check=True, capture_output=True)
        times[name] = time.monotonic() - started
    return times


if __name__ == "__main__":
    made = {make.__name__: make for make in (churn, interactions, tiers, spending)}
    given = arguments(__doc__, [*made, "bikes", "cancer", "digits", *(f"{name}-seconds" for name in made)])
    for part in given.only:
        name, _, is_timed = part.partition("-")
        with tempfile.TemporaryDirectory() as scratch:
            table = (made | public_tables(given.data))[name](0)
            record(f"mimir-table-{part}", (seconds if is_timed else compared)(table, Path(scratch)))
