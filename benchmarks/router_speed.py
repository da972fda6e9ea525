"""A trained 77-option router on Banking77's test messages, beside its encoder with logistic regression."""

import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import RUNS, SETTINGS
from mimir_labels import labelled, measured, rows_of
from peak import operations_a_token, with_shares
from timing import Contestant, compared, race

from triptych.decisions.presets import SMALL_ENCODER
from triptych.decisions.serving import load_pipeline
from triptych.options import Placement

SPLIT = "train_10"
CALLS = 4
MESSAGES_A_CALL = {False: 616, True: 50}  # in batches, and one at a time


def _router(data: Path) -> Path:
    folder = RUNS / f"banking77-{SPLIT}"
    if not folder.exists():
        labelled("banking77", SPLIT, False, data)
    return folder


def peer(data: str, singly: bool) -> Callable[[list[str]], object]:
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    encoder = SentenceTransformer(SMALL_ENCODER, device="cpu", model_kwargs={"dtype": "float32"})
    texts, labels = zip(*rows_of(Path(data), "banking77", SPLIT))
    linear = LogisticRegression(C=100, max_iter=1000).fit(encoder.encode(list(texts)), labels)

    def classify(texts: list[str]) -> object:
        return linear.predict_proba(encoder.encode(texts))

    return (lambda texts: [classify([text]) for text in texts]) if singly else classify


def ours(folder: str, singly: bool, backend: str, precision: str) -> Callable[[list[str]], object]:
    pipeline = load_pipeline(folder, Placement("cpu", precision, backend))
    return (lambda texts: [pipeline(text) for text in texts]) if singly else pipeline


def stream(singly: bool, data: Path) -> dict[str, Any]:
    texts, size, folder = (
        [text for text, _ in rows_of(data, "banking77", "test")],
        MESSAGES_A_CALL[singly],
        _router(data),
    )
    random.Random(0).shuffle(texts)
    calls = [texts[call * size :][:size] for call in range(1 + CALLS)]
    contestants = {"sentence-transformers float32": Contestant("router_speed", "peer", (str(data), singly))}
    contestants |= {one.label: Contestant("router_speed", "ours", (str(folder), singly, *one)) for one in SETTINGS}
    figures, pipeline = compared(race(contestants, calls)), load_pipeline(folder)
    tokens = statistics.mean(sum(pipeline.preprocess(text).record.own_tokens for text in call) for call in calls[1:])
    return with_shares(figures, tokens * operations_a_token(pipeline.model.encoder))


def quality(data: Path) -> dict[str, Any]:
    rows = rows_of(data, "banking77", "test")
    return {one.label: measured(_router(data), rows, **one._asdict())["accuracy"] for one in SETTINGS}
