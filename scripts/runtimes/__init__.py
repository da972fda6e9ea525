"""Runs an encoder in ONNX Runtime or OpenVINO."""
