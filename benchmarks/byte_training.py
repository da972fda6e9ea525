"""Training the byte model: one text in four containers, memory against a corpus's size, and bytes a second."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from common import RUNS, arguments, record
from timing import apart, peak_mb, time_calls
from transformers import Mamba2Config, Mamba2ForCausalLM

from triptych.byte_lm.presets import SIZES, build
from triptych.byte_lm.training import BATCH_SIZE, ByteTrainer, train
from triptych.cli.allocator import keep_freed_memory
from triptych.hub import checkpoints
from triptych.options import RunOptions

BOOKS, TEST_BOOK, TEST_BYTES = ("dracula", "great_expectations"), "treasure_island", slice(20_000, 60_000)
PARAGRAPHS_A_ROW = 20
CONTAINER_STEPS, MEMORY_STEPS, SPEED_STEPS, COLD_STEPS = 100, 5, 110, 30
SHARD_BYTES = 100_000_000
WINDOW = 256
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
    keep_freed_memory()
    run = RunOptions(max_steps=CONTAINER_STEPS, overwrite=True)
    paths = sorted(scratch.glob("a.*"))
    return {path.name: train(path, scratch / "out", eval_data=test, run=run)["bits_per_byte"] for path in paths}


def _peak_of_training(shards: Path) -> Figures:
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


def _time_steps(sizes: Figures, text: Path) -> Figures:
    """Whole steps of `train`, from the same first weights. It uses only what release 0.3.0 has too."""
    from triptych.byte_lm.kind import BYTE_MAMBA

    keep_freed_memory()
    torch.manual_seed(0)
    checkpoints.save(BYTE_MAMBA, build("release", None, dtype=torch.float32, **sizes), text.with_name("start"), "start")
    times, losses, compute_loss = [], [], ByteTrainer.compute_loss

    def noted(trainer: ByteTrainer, model: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        times.append(time.perf_counter())
        with model.register_forward_hook(lambda _, __, output: losses.append(output.lm_loss.item())):
            return compute_loss(trainer, model, *args, **kwargs)

    with mock.patch.object(ByteTrainer, "compute_loss", noted):
        run = RunOptions(max_steps=SPEED_STEPS, overwrite=True)
        train(text, text.with_name("out"), start=text.with_name("start"), run=run)
    seconds = statistics.mean(later - earlier for earlier, later in pairwise(times[COLD_STEPS:]))
    return {"bytes_a_second": round(BATCH_SIZE * WINDOW / seconds), "last_loss": statistics.mean(losses[-20:])}


def _peer(parameters: int) -> Figures:
    """With AdamW, which is quicker than Muon, and at the best of three sizes of chunk."""

    def model_of(layers: int, chunk: int) -> Mamba2ForCausalLM:
        sizes = {"hidden_size": PEER_WIDTH, "num_heads": PEER_WIDTH // 32, "head_dim": 64, "state_size": 32}
        config = Mamba2Config(vocab_size=260, n_groups=1, num_hidden_layers=layers, chunk_size=chunk, **sizes)
        return Mamba2ForCausalLM(config).train()

    def seconds(model: Mamba2ForCausalLM) -> float:
        optimizer, ids = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(4, 260, (BATCH_SIZE, WINDOW))

        def step(_: int) -> None:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return min(time_calls(step, range(3))["seconds"])

    keep_freed_memory()
    layers = round(parameters / sum(one.numel() for one in model_of(1, 16).backbone.layers.parameters()))
    best = min(seconds(model_of(layers, chunk)) for chunk in PEER_CHUNKS)
    size = model_of(layers, 16).num_parameters(exclude_embeddings=True)
    return {"bytes_a_second": round(BATCH_SIZE * WINDOW / best), "parameters": size}


def speed(before: str | None, data: Path, scratch: Path) -> Figures:
    (text := scratch / "text.txt").write_bytes("".join(_book(data, name) for name in BOOKS).encode())
    figures: Figures = {}
    for preset in ("small", "three-level"):
        parameters = build(preset).model.num_parameters(exclude_embeddings=True)
        figures[preset] = {"parameters outside tables": parameters, "transformers": _peer(parameters)}
        for name, python in {"before": before, "now": sys.executable}.items():
            if python is not None:
                words = [python, __file__, "steps", json.dumps(SIZES[preset]), str(text)]
                figures[preset][name] = json.loads(subprocess.check_output(words).splitlines()[-1])
    return figures


if __name__ == "__main__" and sys.argv[1:2] == ["steps"]:
    print(json.dumps(_time_steps(json.loads(sys.argv[2]), Path(sys.argv[3]))))
elif __name__ == "__main__":
    given = arguments(__doc__, ["containers", "memory", "speed"], before="the Python of an environment with 0.3.0")
    parts: dict[str, Callable[[Path, Path], Figures]] = {"containers": containers, "memory": memory}
    for part in given.only:
        with TemporaryDirectory(dir=RUNS) as folder:
            record(f"byte-{part}", parts.get(part, partial(speed, given.before))(given.data, Path(folder)))
