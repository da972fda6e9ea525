"""Encoding SciFact's passages and queries, beside sentence-transformers. Tokenising is included."""

import json
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import RUNS, SETTINGS, Setting
from dpr_hybrid import AS_PUBLISHED, ENCODERS, model
from peak import operations_a_token, with_shares
from timing import Contestant, compared, race

from triptych.dpr.processing_dpr import Side
from triptych.options import Placement
from triptych.retrieval.evaluation import evaluate
from triptych.retrieval.index.models import load_encoder
from triptych.retrieval.indexing import build_index

PEER_BATCH = 32
BATCHES_A_CALL = {"minilm": 4, "granite": 2}
REPEATS = 3
QUERY_CALLS, QUERIES_A_CALL = 10, 30
PART_DOCUMENTS = 600
EXACT = Setting("torch", "float32")


def passage_calls(data: Path, batches: int) -> list[list[str]]:
    """Batches as the peer would form them over the whole corpus. In a random sample, it would pad far more."""
    with (data / "scifact/corpus.jsonl").open() as file:
        texts = sorted(("{title} {text}".format(**json.loads(line)) for line in file), key=len)
    stride = len(texts) // (batches * REPEATS)
    chosen = [texts[start : start + PEER_BATCH] for start in range(stride // 2, len(texts), stride)]
    calls = [[text for batch in chosen[call::REPEATS] for text in batch] for call in range(REPEATS)]
    return [texts[:: len(texts) // 16][:16], *calls]


def _queries(data: Path) -> list[str]:
    with (data / "scifact/queries.jsonl").open() as file:
        return [json.loads(line)["text"] for line in file]


def ours(folder: str, side: Side, backend: str, precision: str) -> Callable[[list[str]], object]:
    encoder = load_encoder(folder, Placement("cpu", precision, backend))

    def encode(texts: list[str]) -> object:
        return encoder.embed(texts, side)

    return encode if side == "passage" else lambda texts: [encode([text]) for text in texts]


def encoding(name: str, side: Side, data: Path, peer_python: str | None) -> dict[str, Any]:
    """Passages go in batches, and questions one at a time."""
    calls = passage_calls(data, BATCHES_A_CALL[name])
    sample, peer = calls[0], (ENCODERS[name], side == "question")
    if side == "question":
        calls = [_queries(data)[call :: 1 + QUERY_CALLS][:QUERIES_A_CALL] for call in range(1 + QUERY_CALLS)]
    contestants = {"sentence-transformers float32": Contestant("dpr_peer_worker", "float32", peer)}
    for backend in dict.fromkeys(one.backend for one in SETTINGS if one.backend != "torch") if peer_python else ():
        arguments = (*peer, backend, str(RUNS / f"peer-{name}-{backend}"), sample)
        contestants[f"sentence-transformers {backend} int8"] = Contestant(
            "dpr_peer_worker", "int8", arguments, str(peer_python)
        )
    for setting in SETTINGS:
        contestants[setting.label] = Contestant("dpr_speed", "ours", (str(model(name)), side, *setting))
    figures = compared(race(contestants, calls))
    encoder = load_encoder(model(name), Placement("cpu"))
    assert encoder.checkpoint is not None
    tokens = statistics.mean(sum(map(len, encoder.tokenize(call, side).rows)) for call in calls[1:])
    return with_shares(figures, tokens * operations_a_token(encoder.checkpoint.model.tower(side)))


def _collection(data: Path) -> Path:
    """SciFact, with its corpus cut down to the judged documents and the first of the others."""
    source, part = data / "scifact", RUNS / "data/scifact-part"
    shutil.copytree(source, part, dirs_exist_ok=True, copy_function=shutil.copyfile)
    judged = {line.split()[1] for line in (source / "qrels/test.tsv").read_text().splitlines()}
    lines = sorted(
        (source / "corpus.jsonl").read_text().splitlines(), key=lambda line: json.loads(line)["_id"] not in judged
    )
    (part / "corpus.jsonl").write_text("\n".join(lines[:PART_DOCUMENTS]) + "\n")
    return part


def _index(name: str, setting: Setting, data: Path) -> Path:
    folder = RUNS / f"speed-{name}-{'-'.join(setting)}"
    build_index(
        model(name),
        _collection(data),
        folder,
        backend=setting.backend,
        precision=setting.precision,
        indexing=AS_PUBLISHED,
    )
    return folder


def quality(name: str, data: Path) -> dict[str, Any]:
    """On SciFact's test queries, in float32 and with each runtime's int8."""
    return {
        setting.label: evaluate(model(name), _collection(data), index=_index(name, setting, data), bm25=False)
        for setting in (Setting("openvino", "int8"), Setting("onnx", "int8"), EXACT)
    }
