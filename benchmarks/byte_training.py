"""Training the byte model: one text in four containers, memory against a corpus's size, and bytes a second."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from timing import apart, peak_mb, time_calls
from transformers import Mamba2Config, Mamba2ForCausalLM

from triptych.byte_lm.kind import BYTE_MAMBA
from triptych.byte_lm.presets import SIZES, build
from triptych.byte_lm.training import BATCH_SIZE, ByteTrainer, has_bfloat16, train
from triptych.cli.start_up import keep_freed_memory
from triptych.hub import checkpoints
from triptych.options import RunOptions

BOOKS, TEST_BOOK, TEST_BYTES = ("dracula", "great_expectations"), "treasure_island", slice(20_000, 60_000)
PARAGRAPHS_A_ROW = 20
CONTAINER_STEPS, MEMORY_STEPS, SPEED_STEPS, COLD_STEPS = 100, 5, 110, 30
SHARD_BYTES = 100_000_000
WINDOW = 256
DESIGNS = ("small", "three-level")
PEER_WIDTH, PEER_CHUNKS = 192, (16, 32, 64)

Figures = dict[str, Any]


def _book(data: Path, name: str) -> str:
    (path,) = (data / "books").glob(f"{name}*")
    return path.read_text(encoding="utf-8-sig")


def _rows(data: Path) -> list[dict[str, str]]:
    paragraphs = [f"{one}\n\n" for name in BOOKS for one in _book(data, name).split("\n\n")]
    starts = range(0, len(paragraphs), PARAGRAPHS_A_ROW)
    return [{"text": "".join(paragraphs[start : start + PARAGRAPHS_A_ROW])} for start in starts]


def _json_lines(rows: list[dict[str, str]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def containers(data: Path, scratch: Path) -> Figures:
    rows, test = _rows(data), scratch / "test.txt"
    test.write_bytes(_book(data, TEST_BOOK).encode()[TEST_BYTES])
    (scratch / "a.txt").write_bytes("".join(row["text"] for row in rows).encode())
    (scratch / "a.jsonl").write_bytes(_json_lines(rows))
    (scratch / "a.jsonl.zst").write_bytes(pa.compress(_json_lines(rows), "zstd", asbytes=True))
    pq.write_table(pa.Table.from_pylist(rows), scratch / "a.parquet")
    run = RunOptions(max_steps=CONTAINER_STEPS, overwrite=True)
    paths = sorted(scratch.glob("a.*"))
    return {path.name: train(path, scratch / "out", eval_data=test, run=run)["bits_per_byte"] for path in paths}


def _peak_of_training(shards: Path) -> Figures:
    keep_freed_memory()
    started = time.monotonic()
    train(shards, shards.with_name("out"), run=RunOptions(max_steps=MEMORY_STEPS, overwrite=True))
    return {"peak_mb": peak_mb(), "seconds": round(time.monotonic() - started)}


def memory(data: Path, scratch: Path) -> Figures:
    """Each shard is the same rows, repeated. Half are Parquet, and half JSON Lines."""
    rows, figures = _rows(data), {}
    rows *= round(SHARD_BYTES / sum(len(row["text"].encode()) for row in rows))
    (shards := scratch / "shards").mkdir()
    lines, table = _json_lines(rows), pa.Table.from_pylist(rows)
    for count in (2, 20):
        for number in range(len(list(shards.iterdir())), count, 2):
            (shards / f"{number:02}.jsonl").write_bytes(lines)
            pq.write_table(table, shards / f"{number + 1:02}.parquet", use_dictionary=False)
        figures[f"{count * SHARD_BYTES // 10**6} MB"] = apart(_peak_of_training, shards)
    return figures


def _report(**figures: float) -> None:
    """Ends this process's turn, and waits for its next."""
    print(json.dumps({"cpu": time.process_time(), **figures}), flush=True)
    sys.stdin.readline()


def _our_steps(sizes: Figures, text: Path) -> None:
    """Whole steps of `train`, from the same first weights. It uses only what release 0.3.0 has too."""
    start, out = (text.with_name(f"{name}-{os.getpid()}") for name in ("start", "out"))
    checkpoints.save(BYTE_MAMBA, build("release", None, dtype=torch.float32, **sizes), start, "start")
    compute_loss = ByteTrainer.compute_loss

    def reported(trainer: ByteTrainer, model: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        with model.register_forward_hook(lambda _, __, output: _report(loss=output.lm_loss.item())):
            return compute_loss(trainer, model, *args, **kwargs)

    with mock.patch.object(ByteTrainer, "compute_loss", reported):
        train(text, out, start=start, run=RunOptions(max_steps=SPEED_STEPS))


def _peer_model(layers: int, chunk: int) -> Mamba2ForCausalLM:
    sizes = {"hidden_size": PEER_WIDTH, "num_heads": PEER_WIDTH // 32, "head_dim": 64, "state_size": 32}
    config = Mamba2Config(vocab_size=260, n_groups=1, num_hidden_layers=layers, chunk_size=chunk, **sizes)
    return Mamba2ForCausalLM(config).train()


def _peer(parameters: int) -> Figures:
    """With AdamW, which is quicker than Muon. Its quickest step counts, at the best of three sizes of chunk."""

    def seconds(model: Mamba2ForCausalLM) -> float:
        optimizer, ids = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(4, 260, (BATCH_SIZE, WINDOW))

        def step(_: int) -> None:
            with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(model.device)):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return min(time_calls(step, range(3))["seconds"])

    layers = round(parameters / sum(one.numel() for one in _peer_model(1, 16).backbone.layers.parameters()))
    best = min(seconds(_peer_model(layers, chunk)) for chunk in PEER_CHUNKS)
    size = _peer_model(layers, 16).num_parameters(exclude_embeddings=True)
    return {"bytes_a_second": round(BATCH_SIZE * WINDOW / best), "parameters": size}


def peer(*_: Path) -> Figures:
    sizes = {preset: build(preset).model.num_parameters(exclude_embeddings=True) for preset in DESIGNS}
    return {preset: {"our parameters outside tables": size, **_peer(size)} for preset, size in sizes.items()}


def _in_turns(pythons: dict[str, str], preset: str, text: Path) -> Figures:
    """The releases take turns at each step, so that a machine whose speed drifts slows them alike."""
    words = [__file__, "steps", json.dumps(SIZES[preset]), str(text)]
    pipes: Figures = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    steps: dict[str, list[Figures]] = {name: [] for name in pythons}
    with ExitStack() as stack:
        processes: Figures = {
            name: stack.enter_context(subprocess.Popen([python, *words], **pipes)) for name, python in pythons.items()
        }
        for step, (name, process) in product(range(SPEED_STEPS), processes.items()):
            started = time.perf_counter()
            if step:
                print(file=process.stdin)
            steps[name].append(json.loads(process.stdout.readline()) | {"wall": time.perf_counter() - started})
    return {
        name: {
            "bytes_a_second": round(BATCH_SIZE * WINDOW / statistics.mean(one["wall"] for one in own[COLD_STEPS:])),
            "cpu_seconds_a_step": (own[-1]["cpu"] - own[COLD_STEPS - 1]["cpu"]) / (SPEED_STEPS - COLD_STEPS),
            "last_loss": statistics.mean(one["loss"] for one in own[-20:]),
        }
        for name, own in steps.items()
    }


def speed(before: str | None, data: Path, scratch: Path) -> Figures:
    (text := scratch / "text.txt").write_bytes("".join(_book(data, name) for name in BOOKS).encode())
    pythons = {"now": sys.executable} | ({"before": before} if before else {})
    return {preset: _in_turns(pythons, preset, text) for preset in DESIGNS}


if __name__ == "__main__":
    keep_freed_memory()  # as `triptych byte-mamba train` does
    if sys.argv[1:2] == ["steps"]:
        torch.manual_seed(0)
        _our_steps(json.loads(sys.argv[2]), Path(sys.argv[3]))
        sys.exit()
    from common import RUNS, arguments, record  # release 0.3.0 cannot import it

    parts: dict[str, Callable[[Path, Path], Figures]] = {part.__name__: part for part in (containers, memory, peer)}
    given = arguments(__doc__, [*parts, "speed"], before="the Python of an environment with 0.3.0")
    for part in given.only:
        with TemporaryDirectory(dir=RUNS) as folder:
            record(f"byte-{part}", parts.get(part, partial(speed, given.before))(given.data, Path(folder)))
