"""Imports ONNX Runtime. Import it only through this, or it would report its use to its maker."""

import os
from types import ModuleType


def onnx_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime
