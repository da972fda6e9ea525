"""Building on the book model, with HWU64: a classifier beside character n-grams, and tuning to write the intent."""

import random
import string
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from byte_quality import books
from common import RUNS, arguments, record
from datasets import Dataset
from huggingface_hub import constants
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)
from trl import SFTConfig, SFTTrainer

from triptych.byte_lm import training
from triptych.byte_lm.scoring import score
from triptych.cli.start_up import keep_freed_memory
from triptych.dpr.extra_precision import has_bfloat16
from triptych.options import RunOptions
from triptych.trainer.curves import read_history

BOOK_MODEL = str(RUNS / "byte-books")
BOOK_STEPS = 3870  # as many as release 0.3.0 took in 30 minutes on one core of Zen 3
TUNING: dict[str, Any] = {
    "max_steps": 300,
    "learning_rate": 1e-3,
    "save_strategy": "no",
    "bf16": False,
    "use_cpu": True,
}
MOST_WRITTEN = 64  # bytes; the longest intent has 24
TYPO_RATE = 0.05  # of the letters
EPOCHS, BATCH_SIZE, WARMUP = 3, 64, 0.1
RATES = (1e-3, 3e-3, 1e-2)
COSTS = (0.3, 1.0, 3.0)

Split = tuple[list[str], list[str]]  # texts and labels
Predict = Callable[[Sequence[str]], Sequence[str]]


def book_model(data: Path) -> dict[str, Any]:
    (files, test), started = books(data), time.process_time()
    training.train(files, BOOK_MODEL, run=RunOptions(max_steps=BOOK_STEPS, overwrite=True))
    minutes = {"minutes": read_history(BOOK_MODEL)[-1]["minutes"], "cpu_minutes": (time.process_time() - started) / 60}
    return {**minutes, **score(BOOK_MODEL, test)}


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


def network(is_trained: bool, train: Split, rate: float) -> Predict:
    set_seed(0)
    names, auto = sorted(set(train[1])), AutoModelForSequenceClassification
    config = AutoConfig.from_pretrained(BOOK_MODEL, num_labels=len(names), trust_remote_code=True)
    remote = {"config": config, "trust_remote_code": True}
    model = auto.from_pretrained(BOOK_MODEL, **remote) if is_trained else auto.from_config(**remote)
    tokenizer = AutoTokenizer.from_pretrained(BOOK_MODEL, trust_remote_code=True)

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
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(model.device)):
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


def stopping(with_trl: bool, data: Path) -> dict[str, Any]:
    """Tunes on requests and their intents, as the guide does, and then writes an intent for each test request."""
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(BOOK_MODEL, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(BOOK_MODEL, trust_remote_code=True)
    rows = [{"prompt": f"{text} =", "completion": f" {label}"} for text, label in zip(*read_split(data, "train"))]
    if with_trl:
        constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report its use
        settings = SFTConfig(str(RUNS / "tuned"), trust_remote_code=True, **TUNING)
        SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer).train()
    else:
        encoded = [tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token) for row in rows]
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        Trainer(model, TrainingArguments(str(RUNS / "tuned"), **TUNING), collator, encoded).train()
    texts, stopped = read_split(data, "test")[0], 0
    for start in range(0, len(texts), BATCH_SIZE):
        prompts = tokenizer(
            [f"{text} =" for text in texts[start : start + BATCH_SIZE]], padding=True, return_tensors="pt"
        )
        written = model.eval().generate(**prompts, max_new_tokens=MOST_WRITTEN, do_sample=False)
        stopped += int((written == tokenizer.eos_token_id).any(1).sum())
    return {"prompts": len(texts), "stopped": stopped}


PARTS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "books": book_model,  # all but the n-grams start from it
    "ngrams": partial(measured, ngrams, COSTS),
    "trained": partial(measured, partial(network, True), RATES),
    "untrained": partial(measured, partial(network, False), RATES),
    "trl": partial(stopping, True),
    "trainer": partial(stopping, False),
}

if __name__ == "__main__":
    given = arguments(__doc__, list(PARTS))
    keep_freed_memory()
    for part in given.only:
        record(f"byte-classifier-{part}", PARTS[part](given.data))
