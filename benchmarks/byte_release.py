"""Builds the byte model at release size, saves it in shards, and generates from it in a fresh process. Linux only."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import RUNS, record
from timing import Timing, apart, time_calls
from transformers import AutoModel, AutoTokenizer

from triptych.initialising import initialise

NEW_BYTES = 256


def generate(folder: Path) -> Timing:
    model = AutoModel.from_pretrained(folder, trust_remote_code=True)
    prompt = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("Once", return_tensors="pt")
    torch.manual_seed(0)
    lengths = []

    def write(count: int) -> None:
        ids = model.generate(**prompt, do_sample=True, min_new_tokens=count, max_new_tokens=count)
        lengths.append(ids.shape[1] - prompt["input_ids"].shape[1])

    timing = time_calls(write, [1, NEW_BYTES])
    return timing | {"new_bytes": lengths[-1], "parameters": model.num_parameters(), "dtype": str(model.dtype)}


if __name__ == "__main__":
    RUNS.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=RUNS) as scratch:
        folder = initialise("byte-mamba", Path(scratch) / "release", preset="release")
        record("byte-release", apart(generate, folder) | {"shards": len(list(folder.glob("*.safetensors")))})
