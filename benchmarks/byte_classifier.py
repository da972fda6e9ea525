"""A classifier from a trained byte model, on HWU64 with and without typing errors, beside character n-grams."""

import random
import string
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import arguments, record
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, set_seed

from triptych.cli.allocator import keep_freed_memory

TYPO_RATE = 0.05  # of the letters
EPOCHS, BATCH_SIZE, WARMUP = 3, 64, 0.1
RATES = (1e-3, 3e-3)
COSTS = (0.3, 1.0, 3.0)

Split = tuple[list[str], list[str]]  # texts and labels
Predict = Callable[[Sequence[str]], Sequence[str]]


def read_split(data: Path, name: str) -> Split:
    texts, labels = ((data / "hwu64" / name / file).read_text("utf-8").splitlines() for file in ("seq.in", "label"))
    return texts, labels


def with_typos(text: str, draw: random.Random) -> str:
    """A letter is dropped, doubled, replaced, or swapped with the character after it."""
    letters = [*text, ""]
    for at, letter in enumerate(text):
        if letter.isalpha() and draw.random() < TYPO_RATE:
            own, after = letters[at : at + 2]
            other = draw.choice(string.ascii_lowercase)
            letters[at : at + 2] = draw.choice([("", after), (own * 2, after), (other, after), (after, own)])
    return "".join(letters)


def ngrams(train: Split, cost: float) -> Predict:
    vectoriser = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    return make_pipeline(vectoriser, LinearSVC(C=cost)).fit(*train).predict


def network(folder: str, is_trained: bool, train: Split, rate: float) -> Predict:
    set_seed(0)
    names, auto = sorted(set(train[1])), AutoModelForSequenceClassification
    config = AutoConfig.from_pretrained(folder, num_labels=len(names), trust_remote_code=True)
    remote = {"config": config, "trust_remote_code": True}
    model = auto.from_pretrained(folder, **remote) if is_trained else auto.from_config(**remote)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)

    def encoded(texts: Sequence[str]) -> Any:
        return tokenizer(list(texts), padding=True, pad_to_multiple_of=8, return_tensors="pt")

    batches = []
    for _ in range(EPOCHS):  # rows of about one length go together, which spares padding
        rows = sorted(zip(*train), key=lambda row: len(row[0]) + random.uniform(0, 8))
        own = [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]
        batches += random.sample(own, len(own))
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    for step, batch in enumerate(batches):
        progress = (step + 1) / len(batches)
        optimizer.param_groups[0]["lr"] = rate * min(progress / WARMUP, (1 - progress) / (1 - WARMUP))
        labels = torch.tensor([names.index(label) for _, label in batch])
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**encoded([text for text, _ in batch]), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def predict(texts: Sequence[str]) -> list[str]:
        parts = (texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE))
        return [names[best] for part in parts for best in model.eval()(**encoded(part)).logits.argmax(-1)]

    return predict


def measured(fit: Callable[[Split, float], Predict], settings: Sequence[float], data: Path) -> dict[str, Any]:
    """The setting is chosen on the clean validation split. Nothing is trained on typing errors."""
    train, valid, test = (read_split(data, name) for name in ("train", "valid", "test"))

    def accuracy(predict: Predict, split: Split) -> float:
        return float(np.mean(np.array(predict(split[0])) == split[1]))

    fitted = {setting: fit(train, setting) for setting in settings}
    on_valid = {setting: accuracy(predict, valid) for setting, predict in fitted.items()}
    best, draw = fitted[max(settings, key=on_valid.__getitem__)], random.Random(0)
    typed = [with_typos(text, draw) for text in test[0]], test[1]
    return {"valid": on_valid, "clean": accuracy(best, test), "with typing errors": accuracy(best, typed)}


if __name__ == "__main__":
    given = arguments(__doc__, ["ngrams", "trained", "untrained"], model="the folder of a trained byte model")
    keep_freed_memory()
    for part in given.only:
        if part == "ngrams":
            figures = measured(ngrams, COSTS, given.data)
        else:
            figures = measured(partial(network, given.model, part == "trained"), RATES, given.data)
        record(f"byte-classifier-{part}", figures)
