"""Encoding SciFact's passages and queries, and a cold search, beside sentence-transformers. Tokenising is included."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import RUNS, SETTINGS, Setting
from peak import operations_a_token, with_shares
from timing import Contestant, compared, race

from triptych.decisions.presets import SMALL_ENCODER as GRANITE
from triptych.dpr.configuration_dpr import Side
from triptych.initialising import initialise
from triptych.options import Placement
from triptych.retrieval.evaluation import evaluate
from triptych.retrieval.index.fingerprint import load_for_index
from triptych.retrieval.indexing import build_index
from triptych.retrieval.presets import SMALL_ENCODER as MINILM
from triptych.retrieval.searching import Index

ENCODERS = {"minilm": MINILM, "granite": GRANITE}
PEER_BATCH = 32
BATCHES_A_CALL = {"minilm": 4, "granite": 2}
REPEATS = 3
QUERY_CALLS, QUERIES_A_CALL = 10, 30
COLD_STARTS = 5
PART_DOCUMENTS = 600
EXACT = Setting("torch", "float32")
# What a user of sentence-transformers would write. It loads from the disk, as we do, and asks the Hub nothing.
PEER_SEARCH = """
import json, sys
import numpy as np
from sentence_transformers import SentenceTransformer
folder, query = sys.argv[1:]
scores = np.load(f"{folder}/vectors.npy") @ SentenceTransformer(folder, local_files_only=True).encode(query)
texts = json.load(open(f"{folder}/texts.json"))
for row in np.argsort(-scores)[:10]:
    print(scores[row], texts[row][:300], flush=True)
"""


def _model(name: str) -> Path:
    folder = RUNS / f"speed-{name}"
    return folder if folder.exists() else initialise("dpr", folder, encoder=ENCODERS[name])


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
    model, tokenizer, _ = load_for_index(folder, None, Placement("cpu", precision, backend))
    if side == "passage":
        return lambda texts: model.encode_passages(texts, tokenizer)
    return lambda texts: [model.encode_questions(text, tokenizer) for text in texts]


def encoding(name: str, side: Side, data: Path, peer_python: str | None) -> dict[str, Any]:
    """Passages go in batches, and questions one at a time."""
    calls = passage_calls(data, BATCHES_A_CALL[name])
    sample, peer = calls[0], (ENCODERS[name], side == "question")
    if side == "question":
        calls = [_queries(data)[call :: 1 + QUERY_CALLS][:QUERIES_A_CALL] for call in range(1 + QUERY_CALLS)]
    contestants = {"sentence-transformers float32": Contestant("dpr_peer_worker", "float32", peer)}
    for backend in ("onnx", "openvino") if peer_python else ():
        arguments = (*peer, backend, str(RUNS / f"peer-{name}-{backend}"), sample)
        contestants[f"sentence-transformers {backend} int8"] = Contestant(
            "dpr_peer_worker", "int8", arguments, str(peer_python)
        )
    for setting in SETTINGS:
        contestants[setting.label] = Contestant("dpr_speed", "ours", (str(_model(name)), side, *setting))
    figures = compared(race(contestants, calls))
    model, tokenizer, _ = load_for_index(_model(name), None, Placement("cpu"))
    tokens = statistics.mean(sum(map(len, model.tokenize(call, tokenizer, side).rows)) for call in calls[1:])
    return with_shares(figures, tokens * operations_a_token(model.tower(side)))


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
    build_index(_model(name), _collection(data), folder, backend=setting.backend, precision=setting.precision)
    return folder


def quality(name: str, data: Path) -> dict[str, Any]:
    """On SciFact's test queries, in float32 and with each runtime's int8."""
    return {
        setting.label: evaluate(_model(name), _collection(data), index=_index(name, setting, data), bm25=False)
        for setting in (Setting("openvino", "int8"), Setting("onnx", "int8"), EXACT)
    }


def _seconds_to_first_line(words: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        if not process.stdout.readline():
            raise SystemExit(f"{words[:4]} printed nothing")
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


def cold_search(data: Path) -> dict[str, Any]:
    """From the start of a process to its first hit."""
    from sentence_transformers import SentenceTransformer

    indexes = {setting.label: _index("minilm", setting, data) for setting in (EXACT, Setting("openvino", "int8"))}
    peer, query = RUNS / "peer-search", _queries(data)[0]
    SentenceTransformer(MINILM).save_pretrained(str(peer))
    with Index(indexes[EXACT.label]) as index, index._engine.reading() as store:
        np.save(peer / "vectors.npy", store.live_vectors()[1])
        (peer / "texts.json").write_text(json.dumps([passage.text for passage in store.passages()]))
    commands = {"sentence-transformers float32": ["-c", PEER_SEARCH, str(peer), query]}
    commands |= {label: ["-m", "triptych", "dpr", "search", str(folder), query] for label, folder in indexes.items()}
    rounds = [
        [_seconds_to_first_line([sys.executable, *words]) for words in commands.values()]
        for _ in range(1 + COLD_STARTS)
    ]
    timings = [{"cold_seconds": first, "seconds": later, "peak_mb": None} for first, *later in zip(*rounds)]
    return compared(dict(zip(commands, timings)))
