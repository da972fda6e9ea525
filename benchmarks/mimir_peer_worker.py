"""Runs in the environment of mimir-decisions: `python mimir_peer_worker.py ACTION WORK NUMBER`. Prints JSON."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mimir.runtime.batching import pack
from mimir.runtime.session import load_model, run


def _model(work: Path, device: str = "cpu") -> object:
    return load_model(work / "model.safetensors", work / "encoder_config.json", device)


def outputs(work: Path, question_cap: int) -> None:
    np.savez(work / "theirs.npz", **run(_model(work), dict(np.load(work / "inputs.npz")), question_cap))


def batches(work: Path, token_budget: int) -> list[list[int]]:
    """How it would group requests whose chunks and candidate rows have the lengths in `lengths.json`."""
    requests = [
        SimpleNamespace(
            layouts=[SimpleNamespace(tokens=range(length)) for length in chunks],
            rows=[range(length) for length in rows],
            encoded_tokens=sum(chunks) + sum(rows),
        )
        for chunks, rows in json.loads((work / "lengths.json").read_text())
    ]
    return pack(requests, token_budget, None)


def contestant(folder: str, question_cap: int, device: str = "cpu") -> Callable[[list[str]], object]:
    """A call names the files of its batches. They are read beforehand, so that this is not timed."""
    model, feeds = _model(Path(folder), device), {path.name: dict(np.load(path)) for path in Path(folder).glob("*.npz")}
    return lambda names: [run(model, feeds[name], question_cap) for name in names]


if __name__ == "__main__":
    action, work, number = sys.argv[1:]
    actions = {function.__name__: function for function in (outputs, batches)}
    print(json.dumps(actions[action](Path(work), int(number))))
