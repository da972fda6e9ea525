"""Encoding SciFact's passages, beside sentence-transformers. The times include tokenising."""

import json
import subprocess
from functools import partial
from pathlib import Path

from timing import Timing, apart, compared, time_calls

from triptych.retrieval.presets import build

PEER_BATCH = 32
REPEATS = 3


def _calls(data: Path, batches: int) -> list[list[str]]:
    """Batches as the peer would form them over the whole corpus. In a random sample, it would pad far more."""
    with (data / "scifact/corpus.jsonl").open() as file:
        texts = sorted(("{title} {text}".format(**json.loads(line)) for line in file), key=len)
    stride = len(texts) // (batches * REPEATS)
    chosen = [texts[start : start + PEER_BATCH] for start in range(stride // 2, len(texts), stride)]
    return [texts[:4], *([text for batch in chosen[call::REPEATS] for text in batch] for call in range(REPEATS))]


def _time_peer(encoder: str, calls: list[list[str]]) -> Timing:
    from sentence_transformers import SentenceTransformer

    return time_calls(SentenceTransformer(encoder, model_kwargs={"dtype": "float32"}).encode, calls)


def _time_onnx_peer(python: str, encoder: str, calls: list[list[str]]) -> Timing:
    words = [python, str(Path(__file__).with_name("dpr_peer_worker.py")), encoder]
    done = subprocess.run(words, input=json.dumps(calls), text=True, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def _time_ours(encoder: str, precision: str, calls: list[list[str]]) -> Timing:
    model, tokenizer, _ = build("small", encoder)
    return time_calls(partial(model.set_precision(precision).encode_passages, tokenizer=tokenizer), calls)


def run(encoder: str, batches: int, data: Path, onnx_python: str | None, precisions: list[str]) -> dict[str, object]:
    calls = _calls(data, batches)
    timings = {"sentence-transformers float32": apart(_time_peer, encoder, calls)}
    timings |= {f"ours {precision}": apart(_time_ours, encoder, precision, calls) for precision in precisions}
    if onnx_python:
        timings["sentence-transformers ONNX int8"] = _time_onnx_peer(onnx_python, encoder, calls)
    return compared(timings)
