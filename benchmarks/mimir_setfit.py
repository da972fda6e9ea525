"""SetFit on MIMIR's encoder and rows, with the minutes that MIMIR took. Run mimir_labels.py first."""

import json
import random
from functools import cache
from pathlib import Path

import numpy as np
import torch
from common import RUNS, arguments, record
from datasets import Dataset
from deadline import Deadline
from mimir_labels import VALIDATION_ROWS, Figures, Rows, rows_of
from sentence_transformers import SentenceTransformer
from setfit import SetFitModel, Trainer, TrainingArguments
from sklearn.linear_model import LogisticRegression

from triptych.decisions.presets import SMALL_ENCODER
from triptych.mimir.extra_precision import has_bfloat16

RATES = (2e-5, 1e-4)  # SetFit's own, and one that suits a short run
INVERSE_PENALTY = 100  # scikit-learn's default of 1 is far too strong for unit vectors
WARMUP = 0.1
PARTS = {f"{name}-{size}": (name, f"train_{size}") for name in ("hwu64", "banking77") for size in (5, 10)}


def _autocast() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(torch.device("cpu")))


@cache
def trained(data: Path, name: str, split: str, rate: float) -> tuple[SetFitModel, Figures]:
    minutes = json.loads((RUNS / f"{name}-{split}.times").read_text())["minutes"]
    body = SentenceTransformer(SMALL_ENCODER, model_kwargs={"dtype": "float32", "attn_implementation": "eager"})
    head = LogisticRegression(C=INVERSE_PENALTY, max_iter=300)
    model, deadline = SetFitModel(body, head, normalize_embeddings=True), Deadline(minutes, rate, WARMUP)
    texts, labels = map(list, zip(*rows_of(data, name, split)))
    settings = TrainingArguments(str(RUNS / "setfit"), num_iterations=20, save_strategy="no", report_to="none")
    trainer = Trainer(model, settings, Dataset.from_dict({"text": texts, "label": labels}), callbacks=[deadline])
    trainer.st_trainer.compute_loss_context_manager = _autocast  # MIMIR trains in bfloat16 too, where the CPU has it
    trainer.train()
    return model, {"minutes": minutes, "steps": deadline.steps, "rate": rate}


def accuracy(model: SetFitModel, rows: Rows) -> float:
    texts, labels = zip(*rows)
    return float(np.mean(np.equal(model.predict(list(texts), as_numpy=True, use_labels=False), labels)))


def best_rate(data: Path) -> float:
    """Chosen once, with 5 rows a class of HWU64, on other rows of its train split."""
    validation = random.Random(0).sample(rows_of(data, "hwu64", "train"), VALIDATION_ROWS)
    return max(RATES, key=lambda rate: accuracy(trained(data, "hwu64", "train_5", rate)[0], validation))


if __name__ == "__main__":
    given = arguments(__doc__, list(PARTS))
    chosen = best_rate(given.data)
    for part in given.only:
        name, split = PARTS[part]
        model, figures = trained(given.data, name, split, chosen)
        record(f"setfit-{part}", figures | {"accuracy": accuracy(model, rows_of(given.data, name, "test"))})
