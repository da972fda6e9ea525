"""Which library computes a model's encoder: torch itself, ONNX Runtime or OpenVINO."""

from importlib.util import find_spec
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from triptych.errors import UserError
from triptych.hub.devices import place_model
from triptych.options import BACKENDS

TORCH = "torch"
PACKAGES = {"onnx": ("onnx", "onnxruntime"), "openvino": ("onnx", "openvino")}


class Made(NamedTuple):
    """What computed an index or a calibration, if there is one."""

    precision: str | None = None
    backend: str | None = None


NOTHING_MADE = Made()


class Runtime(nn.Module):
    """A model's `runtime`, which computes in place of its encoder. It is a module so that `print(model)` shows it."""

    def __init__(self, backend: str, precision: str) -> None:
        super().__init__()
        self.backend, self.precision = backend, precision

    def extra_repr(self) -> str:
        return f"backend={self.backend}, precision={self.precision}"


def place_for_backend(
    model: PreTrainedModel, device: str | None, precision: str | None, backend: str | None, made: Made = NOTHING_MADE
) -> str:
    """As `place_model`, and returns the backend to use. That is the one in `made`, unless `backend` names another."""
    chosen = backend or made.backend or TORCH
    cause = f"--backend {chosen}" if backend else f"this index or calibration was made with {chosen}, which"
    if chosen not in BACKENDS:
        raise UserError(f"{cause} is not one of {', '.join(BACKENDS)}")
    if chosen == TORCH:
        place_model(model, device, precision, made.precision)
        return chosen
    if missing := [package for package in PACKAGES[chosen] if not find_spec(package)]:
        raise UserError(f"{cause} needs the {chosen} extra: pip install {' '.join(missing)}")
    if device not in (None, "auto", "cpu"):
        raise UserError(f"{cause} runs on the CPU, so it does not go with --device {device}")
    place_model(model, "cpu", "int8" if precision == "auto" and not made.precision else precision, made.precision)
    if model.precision not in ("float32", "int8", *(["bfloat16"] if chosen == "openvino" else [])):
        raise UserError(f"{cause} does not compute in {model.precision}; pass --precision float32 or int8")
    return chosen
