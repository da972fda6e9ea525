"""Runs in an environment with sentence-transformers[onnx]: `python dpr_peer_worker.py ENCODER < CALLS`. Prints JSON."""

import json
import sys
import tempfile
from pathlib import Path

from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model
from timing import Timing, apart, time_calls


def _export(encoder: str, folder: str) -> None:
    model = SentenceTransformer(encoder, backend="onnx", model_kwargs={"export": True})
    model.save_pretrained(folder)
    flags = Path("/proc/cpuinfo").read_text()
    export_dynamic_quantized_onnx_model(model, "avx512_vnni" if "vnni" in flags else "avx2", folder, file_suffix="int8")


def _time(folder: str, calls: list[list[str]]) -> Timing:
    model = SentenceTransformer(folder, backend="onnx", model_kwargs={"file_name": "onnx/model_int8.onnx"})
    return time_calls(model.encode, calls)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        apart(_export, sys.argv[1], scratch)
        print(json.dumps(apart(_time, scratch, json.load(sys.stdin))))
