"""Runs in an environment with sentence-transformers' ONNX and OpenVINO extras. Reads JSON, and prints JSON.

python dpr_peer_worker.py ENCODER BACKEND FOLDER < CALLS. FOLDER keeps the converted model for later runs.
"""

import json
import sys
import tempfile
from pathlib import Path

import sentence_transformers
from sentence_transformers import SentenceTransformer
from timing import Timing, apart, time_calls

FILES = {"onnx": "onnx/model_int8.onnx", "openvino": "openvino/openvino_model_int8.xml"}
RANGE_TEXTS = 32  # OpenVINO fixes each layer's range from a sample. The sample's size does not change its speed


def _convert(encoder: str, backend: str, folder: str, texts: list[str]) -> None:
    model = SentenceTransformer(encoder, backend=backend, model_kwargs={"export": True})
    model.save_pretrained(folder)
    if backend == "onnx":
        instructions = "avx512_vnni" if "vnni" in Path("/proc/cpuinfo").read_text() else "avx2"
        sentence_transformers.export_dynamic_quantized_onnx_model(model, instructions, folder, file_suffix="int8")
        return
    from optimum.intel import OVQuantizationConfig

    with tempfile.TemporaryDirectory() as sample:
        Path(sample, "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        sentence_transformers.export_static_quantized_openvino_model(
            model, OVQuantizationConfig(num_samples=len(texts)), folder, sample, "default", "train", "text",
            file_suffix="int8",
        )  # fmt: skip


def _time(backend: str, folder: str, calls: list[list[str]]) -> Timing:
    model = SentenceTransformer(folder, backend=backend, model_kwargs={"file_name": FILES[backend]})
    return time_calls(model.encode, calls)


if __name__ == "__main__":
    (encoder, backend, folder), calls = sys.argv[1:], json.load(sys.stdin)
    if not Path(folder, FILES[backend]).exists():
        apart(_convert, encoder, backend, folder, [text for call in calls for text in call][-RANGE_TEXTS:])
    print(json.dumps(apart(_time, backend, folder, calls)))
