"""`ask` with a few answers, and with a teacher. Run it on one thread: OMP_NUM_THREADS=1."""

import json
import os
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from common import RUNS, arguments, record
from mimir_labels import Figures, rows_of
from mimir_questions import Request, lines_of
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

from triptych.decisions.asking import ask
from triptych.decisions.data.rows import Row
from triptych.decisions.fitting.encoded_rows import Observed, observe
from triptych.decisions.presets import ASKING_ENCODER
from triptych.mimir.extra_precision import has_bfloat16
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.pipeline_answers import Scores
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.mimir.processing_mimir import MimirProcessor, Record

ANSWERS = 32  # the first rows of a task's dev part
INVERSE_PENALTY = 10  # with balanced classes, the best of 1, 10, 100 and 1,000 on the dev parts
MANY_ROWS_INVERSE_PENALTY = 100
LINEAR_TOKENS = 512
SETFIT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SETFIT_RATE, SETFIT_STEPS, SETFIT_TOKENS = 1e-4, 40, 128

Learner = Callable[[Sequence[Request], Sequence[Request]], Sequence[object]]  # from examples, to the test rows' answers


def _encoder(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, model_kwargs={"dtype": "float32"})


def _texts(rows: Sequence[Request]) -> list[str]:
    return [f"{row['decision']['question']} {row['context']}" for row in rows]


def _fastest_arithmetic() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(torch.device("cpu")))


def mimir(examples: Sequence[Request], test: Sequence[Request]) -> list[object]:
    decision, rows = test[0]["decision"], [*examples, *({**row, "label": None} for row in test)]
    flags = {name: decision[name] for name in ("options", "levels") if name in decision}
    return [result.get("answer") for result in ask(decision["question"], rows, label="label", **flags)[len(examples) :]]


def linear(examples: Sequence[Request], test: Sequence[Request]) -> list[object]:
    (encoder := _encoder(ASKING_ENCODER)).max_seq_length = LINEAR_TOKENS
    with _fastest_arithmetic():
        vectors = encoder.encode(_texts([*examples, *test]), batch_size=4, normalize_embeddings=True)
    known, new = np.split(vectors, [len(examples)])
    model = LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced", max_iter=300)
    return list(model.fit(known, [str(row["label"]) for row in examples]).predict(new))


def setfit(examples: Sequence[Request], test: Sequence[Request]) -> list[object]:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    body, head = _encoder(SETFIT_ENCODER), LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced", max_iter=300)
    body.max_seq_length = SETFIT_TOKENS
    model = SetFitModel(body, head, normalize_embeddings=True)
    settings = TrainingArguments(
        str(RUNS / "setfit"),
        max_steps=SETFIT_STEPS,
        body_learning_rate=SETFIT_RATE,
        save_strategy="no",
        report_to="none",
    )
    known = Dataset.from_dict({"text": _texts(examples), "label": [str(row["label"]) for row in examples]})
    trainer = Trainer(model, settings, known)
    trainer.st_trainer.compute_loss_context_manager = _fastest_arithmetic
    trainer.train()
    return list(model.predict(_texts(test), as_numpy=True, use_labels=False))


def few(data: Path, learner: Learner) -> Figures:
    """Macro-F1 over the labels that occur."""
    scores = {}
    for path in sorted((data / "skewed/test").glob("*.jsonl")):
        test, examples = lines_of(path), lines_of(data / "skewed/dev" / path.name)[:ANSWERS]
        labels, answers = [str(row["label"]) for row in test], list(map(str, learner(examples, test)))
        scores[path.stem] = f1_score(labels, answers, labels=sorted(set(labels)), average="macro")
        print(path.stem, scores[path.stem], flush=True)
    return scores | {"mean": np.mean(list(scores.values()))}


@contextmanager
def _vectors_made() -> Iterator[dict[str, Any]]:
    """By their texts, those that the block makes to choose rows or to answer them."""
    by_text: dict[str, Any] = {}
    score = DecisionPipeline.score

    def observed(model: MimirModel, processor: MimirProcessor, rows: Sequence[Row]) -> Observed:
        seen = observe(model, processor, rows)
        by_text.update(zip((row.text.strip() for row in rows), seen.vectors))
        return seen

    def scored(pipeline: DecisionPipeline, records: Sequence[Record]) -> list[Scores]:
        scores = score(pipeline, records)
        by_text.update((record.segments[0].text.strip(), own.vector) for record, own in zip(records, scores))
        return scores

    with (
        patch("triptych.decisions.fitting.teaching.observe", observed),
        patch.object(DecisionPipeline, "score", scored),
    ):
        yield by_text


def teacher(data: Path) -> Figures:
    """A server that knows the labels of Banking77's train rows. The baseline gets the vectors that `ask` made."""
    texts, labels = zip(*rows_of(data, "banking77", "train"))
    known, calls = {text.strip(): label for text, label in zip(texts, labels)}, []

    class Mock(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            calls.append(text := json.loads(request["messages"][-1]["content"]).strip())
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": known[text]}}]}).encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, began = f"http://127.0.0.1:{server.server_port}", time.process_time()
        options, name = sorted(set(labels)), os.path.basename(folder)  # a new name, so that no earlier answer is used
        with _vectors_made() as by_text:
            results = ask("What does the customer ask about?", texts, options=options, teacher=url, teacher_model=name)
    figures = {
        "asked": len(calls) / len(texts),
        "as_the_teacher": np.mean([result["answer"] == label for result, label in zip(results, labels)]),
        "cpu_minutes": (time.process_time() - began) / 60,
    }
    print(figures, flush=True)
    asked = random.Random(0).sample(range(len(texts)), len(calls))
    vectors = np.stack([by_text[text.strip()] for text in texts])
    model = LogisticRegression(C=MANY_ROWS_INVERSE_PENALTY, max_iter=300).fit(vectors[asked], np.array(labels)[asked])
    is_right = model.predict(vectors) == np.array(labels)
    is_right[asked] = True
    return figures | {"random_rows_and_linear": is_right.mean()}


LEARNERS: dict[str, Learner] = {learner.__name__: learner for learner in (mimir, linear, setfit)}

if __name__ == "__main__":
    given = arguments(__doc__, [*LEARNERS, "teacher"])
    for part in given.only:
        record(f"mimir-answers-{part}", teacher(given.data) if part == "teacher" else few(given.data, LEARNERS[part]))
