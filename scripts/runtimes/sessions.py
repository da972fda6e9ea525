"""Loads a graph into ONNX Runtime or OpenVINO, as a function that several threads may call at once.

`streams` is how many calls will run side by side, and `threads` is how many threads they have between them.
"""

import threading
from collections.abc import Callable, Mapping

import numpy as np

from triptych.hub.onnx_runtime import onnx_runtime

GraphSource = bytes | str  # a graph, or the path of its file
Session = Callable[[Mapping[str, np.ndarray]], np.ndarray]  # from the graph's inputs to its one output


def onnx_session(graph: GraphSource, precision: str, streams: int, threads: int) -> Session:
    onnxruntime = onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads // streams
    options.enable_mem_pattern = False  # it plans memory for each new shape, and nearly every batch has one
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores between calls
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def openvino_session(graph: GraphSource, precision: str, streams: int, threads: int) -> Session:
    import torch

    from triptych.mimir.extra_precision import has_bfloat16
    from triptych.runtimes.openvino_core import CORE

    # Beside int8 products, attention is the slowest part, and bfloat16 rounds it far less than they round.
    is_narrow = precision != "float32" and has_bfloat16(torch.device("cpu"))
    settings = {
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if is_narrow else "f32",
        "ENABLE_CPU_PINNING": False,  # other processes, such as torchrun's, would pin themselves to the same cores
    }
    compiled, own = CORE.compile_model(CORE.read_model(graph), "CPU", settings), threading.local()

    def run(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return own.request.infer(inputs, share_inputs=True)[0]

    return run


SESSIONS = {"onnx": onnx_session, "openvino": openvino_session}
