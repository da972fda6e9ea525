"""Runs in the environment of mimir-decisions: `python mimir_peer_worker.py ACTION WORK NUMBER`. Prints JSON."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mimir.runtime.batching import pack
from mimir.runtime.session import load_model, run
from timing import Timing, time_calls


def _model(work: Path) -> object:
    return load_model(work / "model.safetensors", work / "encoder_config.json", "cpu")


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


def timing(work: Path, question_cap: int) -> Timing:
    """`calls.json` lists, for each timed call, the files of its batches."""
    model, calls = _model(work), json.loads((work / "calls.json").read_text())
    feeds = [[dict(np.load(work / name)) for name in names] for names in calls]
    return time_calls(lambda call: [run(model, feed, question_cap) for feed in call], feeds)


if __name__ == "__main__":
    action, work, number = sys.argv[1:]
    actions = {function.__name__: function for function in (outputs, batches, timing)}
    print(json.dumps(actions[action](Path(work), int(number))))
