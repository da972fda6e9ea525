"""Runs an encoder in ONNX Runtime or OpenVINO. Without the `onnx` extra, only `backends.py` can be imported."""
