"""Where a loaded model computes, and in which number format."""

import torch
from transformers import PreTrainedModel

from triptych.errors import UserError, checking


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


def place_model(
    model: PreTrainedModel, device: str | None, precision: str | None = None, made_with: str | None = None
) -> None:
    """Moves the model to its device, and sets the format that it computes in.

    `made_with` is the format of a calibration or an index. It is used unless `precision` names another; `auto` names
    none. Only CPUs compute in int8, so for int8 the CPU is the default device.
    """
    chosen = made_with if made_with and precision in (None, "auto") else precision
    target = find_device("cpu" if chosen == "int8" and device in (None, "auto") else device)
    if chosen == "int8" and target.type != "cpu":
        cause = "--precision int8" if precision == "int8" else "this index or calibration was made in int8, which"
        raise UserError(f"{cause} needs the CPU, so it does not go with --device {device}")
    model.to(target)
    if chosen or model.precision == "float32":  # which has quicker kernels on some CPUs, once it is asked for
        with checking():
            model.set_precision(chosen or "float32")
