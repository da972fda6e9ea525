"""MIMIR at release size, on random weights. Our times include tokenising and making the answer; the peer's don't."""

import json
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import SETTINGS
from mimir_peer import ask_peer, write_release
from peak import operations_a_token, with_shares
from timing import Contestant, compared, race
from transformers import PreTrainedTokenizerBase

from triptych.decisions.serving import load_pipeline
from triptych.files.tables import Table
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.options import Placement

Call = list[dict[str, Any]]
SINGLE_CALLS = {77: 17, 4: 9}  # by the number of options
MIXED_REQUESTS, SHORTEST, LONGEST = 64, 20, 2000


def _single_calls(data: Path, options: int) -> list[Call]:
    names = [name.replace("_", " ") for name in json.loads((data / "banking77/categories.json").read_text())]
    texts = [row["text"] for _, row in Table(data / "banking77/test.csv").rows()]
    decision = {"type": "choice", "question": "What does the customer want?", "options": names[:options]}
    return [[{"context": text, "decision": decision}] for text in random.Random(0).sample(texts, SINGLE_CALLS[options])]


def _passages(data: Path, tokenizer: PreTrainedTokenizerBase, lengths: list[int]) -> Iterator[str]:
    book = tokenizer(" ".join((data / "books/dracula_345.txt").read_text().split())).input_ids
    for number, length in enumerate(lengths, 1):
        yield tokenizer.decode(book[number * LONGEST :][:length])


def _mixed_calls(data: Path, tokenizer: PreTrainedTokenizerBase) -> list[Call]:
    """A few requests to warm up, and then all of them. The lengths are even on a log scale."""
    lengths = np.geomspace(SHORTEST, LONGEST, MIXED_REQUESTS).round().astype(int).tolist()
    decisions = [
        {"type": "choice", "question": "Who writes?", "options": ["Harker", "Mina", "Seward", "Lucy"]},
        {"type": "yes_no", "question": "Is it night?"},
        {"type": "rate", "question": "How tense is it?", "levels": ["calm", "uneasy", "afraid"]},
        {"type": "estimate", "question": "How many people are there?", "low": 0, "high": 10},
    ]
    texts = _passages(data, tokenizer, lengths)
    requests = [{"context": text, "decision": decisions[number % 4]} for number, text in enumerate(texts)]
    return [requests[:3], random.Random(0).sample(requests, len(requests))]


def peer_contestant(python: str, work: Path, processor: MimirProcessor, calls: list[Call], device: str) -> Contestant:
    """It gets the tensors that our processor makes, so both sides have the same layout."""
    files: list[list[str]] = []
    for call in calls:
        records = [processor.record(request["context"], request["decision"]) for request in call]
        lengths = [([*map(len, r.chunks)], [len(row.tokens) for row in r.candidates]) for r in records]
        (work / "lengths.json").write_text(json.dumps(lengths))
        groups = ask_peer(python, "batches", work, processor.config.crossing_tokens) if len(call) > 1 else [[0]]
        files.append([f"{len(files)}-{number}.npz" for number in range(len(groups))])
        for name, group in zip(files[-1], groups):
            np.savez(work / name, **processor.collate([records[index] for index in group])._asdict())
    return Contestant(
        "mimir_peer_worker", "contestant", (str(work), processor.config.question_cap, device), python, files
    )


def ours(folder: str, through_forward: bool, backend: str, precision: str) -> Callable[[Call], object]:
    pipeline = load_pipeline(folder, Placement("cpu", precision, backend))
    if not through_forward:
        return pipeline
    return torch.inference_mode()(lambda call: pipeline.model(**pipeline.layout(call)))


def run(part: str, data: Path, python: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        figures: dict[str, Any] = {}
        model, tokenizer, _ = write_release(work)
        processor, operations = MimirProcessor(tokenizer, model.config), operations_a_token(model.encoder)
        del model
        if part == "padded":
            decision = {"type": "estimate", "question": "How many people are there?", "low": 0, "high": 10}
            call = [{"context": text, "decision": decision} for text in _passages(data, tokenizer, [400, *[35] * 7])]
            calls = [call[-1:], call, call]
            figures["real_share"] = processor(call)["chunk_mask"].float().mean().item()
        else:
            calls = _mixed_calls(data, tokenizer) if part == "mixed" else _single_calls(data, int(part))
        records = [
            [processor.record(request["context"], request["decision"]) for request in call] for call in calls[1:]
        ]
        figures["crossed_requests"] = sum(record.crossed for call in records for record in call)
        figures["tokens_a_call"] = statistics.mean(sum(record.own_tokens for record in call) for call in records)
        contestants = {"mimir-decisions float32": peer_contestant(python, work, processor, calls, "cpu")}
        for setting in SETTINGS:
            if part != "padded" or setting.backend == "torch":  # `forward` is what a user of the Hub folder calls
                contestants[setting.label] = Contestant("mimir_speed", "ours", (scratch, part == "padded", *setting))
        timings = race(contestants, calls)
    return figures | with_shares(compared(timings), figures["tokens_a_call"] * operations)
