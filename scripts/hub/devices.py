"""Where a loaded model computes, in which number format, and with which library."""

from importlib.util import find_spec

import torch
from transformers import PreTrainedModel

from triptych.errors import UserError, checking
from triptych.options import BACKENDS, OPEN_PLACEMENT, TORCH, Placement

MADE_WITH = "this index or calibration was made with {}, which"
BACKEND_PRECISIONS = {"onnx": ("float32", "int8"), "openvino": ("float32", "bfloat16", "int8")}


def find_device(name: str | None) -> torch.device:
    """The device that `--device` names. Left out, or as `auto`, it is the accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name in (None, "auto"):
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(str(name))
    except RuntimeError:
        raise UserError(f"--device {name} is not a device; name one such as cpu, cuda, cuda:1 or mps") from None
    count = torch.accelerator.device_count() if accelerator else 0
    if device.type == "cpu" or (accelerator and device.type == accelerator.type and (device.index or 0) < count):
        return device
    present = ["cpu", *(f"{accelerator.type}:{index}" for index in range(count) if accelerator)]
    raise UserError(f"--device {name} is not on this machine, which has {', '.join(present)}")


def place_model(model: PreTrainedModel, wanted: Placement, made: Placement = OPEN_PLACEMENT) -> Placement:
    """Moves the model to its device and sets its number format. Returns what was chosen, with nothing left open.

    `made` is what computed an index or a calibration. Its precision and backend are used unless `wanted` names others;
    `auto` names none. The backend is only checked here: the model's own package attaches it.
    """
    precision = made.precision if made.precision and wanted.precision in (None, "auto") else wanted.precision
    backend = wanted.backend or made.backend or TORCH
    backend_cause = f"--backend {backend}" if wanted.backend else MADE_WITH.format(backend)
    if backend not in BACKENDS:
        raise UserError(f"{backend_cause} is not one of {', '.join(BACKENDS)}")
    if backend == "openvino" and not find_spec("openvino"):
        raise UserError(f"{backend_cause} needs the openvino extra: pip install openvino")
    if backend != TORCH and precision == "auto":
        precision = "int8"

    needs_cpu = backend != TORCH or precision == "int8"
    device = find_device("cpu" if needs_cpu and wanted.device in (None, "auto") else wanted.device)
    if needs_cpu and device.type != "cpu":
        int8_cause = "--precision int8" if wanted.precision == "int8" else MADE_WITH.format("int8")
        reason = f"{int8_cause} needs the CPU" if backend == TORCH else f"{backend_cause} runs on the CPU"
        raise UserError(f"{reason}, so it does not go with --device {wanted.device}")
    model.to(device)
    if precision or model.precision == "float32":  # which has quicker kernels on some CPUs, once it is asked for
        with checking():
            model.set_precision(precision or "float32")
    if backend != TORCH and model.precision not in BACKEND_PRECISIONS[backend]:
        raise UserError(f"{backend_cause} does not compute in {model.precision}; pass --precision float32 or int8")
    return Placement(str(device), model.precision, backend)
