"""What loading a graph does to the process around it."""

import subprocess
import sys

import pytest

OPT_OUTS = {"onnx": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}
PROGRAM = """
import os, signal, sys
import numpy, onnx.parser
from triptych.runtimes.sessions import SESSIONS

text = '<ir_version: 8, opset_import: ["": 17]> negate (float[2] x) => (float[2] y) { y = Neg(x) }'
graph = onnx.parser.parse_model(text).SerializeToString()
old, new = (SESSIONS[sys.argv[1]](graph, "float32", 1, 1) for _ in range(2))
del old
print(new({"x": numpy.ones(2, "float32")}))
del new
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
print(os.environ[sys.argv[2]])
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", OPT_OUTS)
def test_a_replaced_session_leaves_signals_working_and_telemetry_off(backend, monkeypatch):
    monkeypatch.delenv(OPT_OUTS[backend], raising=False)
    command = [sys.executable, "-c", PROGRAM, backend, OPT_OUTS[backend]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stdout) == (0, "[-1. -1.]\nhandled\n1\n"), done.stderr
