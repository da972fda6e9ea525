"""sentence-transformers as a contestant. Its int8 needs an environment with its ONNX and OpenVINO extras."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import sentence_transformers
import torch
from sentence_transformers import SentenceTransformer
from timing import apart

FILES = {"onnx": "onnx/model_int8.onnx", "openvino": "openvino/openvino_model_int8.xml"}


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


def _calling(model: SentenceTransformer, singly: bool) -> Callable[[list[str]], object]:
    return (lambda texts: [model.encode(text) for text in texts]) if singly else model.encode


def float32(encoder: str, singly: bool) -> Callable[[list[str]], object]:
    return _calling(SentenceTransformer(encoder, device="cpu", model_kwargs={"dtype": "float32"}), singly)


def int8(encoder: str, singly: bool, backend: str, folder: str, sample: list[str]) -> Callable[[list[str]], object]:
    """`folder` keeps the converted model for later runs. OpenVINO fixes each layer's range from the `sample`."""
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")
    if not Path(folder, FILES[backend]).exists():
        apart(_convert, encoder, backend, folder, sample)
    settings: dict[str, object] = {"file_name": FILES[backend]}
    if backend == "onnx":  # ONNX Runtime does not follow OMP_NUM_THREADS, as the other contestants do
        import onnxruntime

        settings["session_options"] = options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
    return _calling(SentenceTransformer(folder, backend=backend, model_kwargs=settings), singly)
