import pytest
import torch

from triptych import UserError
from triptych.hub.devices import find_device, place_model
from triptych.options import Placement


class Recorder:
    precision = None

    def to(self, device):
        self.device = str(device)

    def set_precision(self, precision):
        self.precision = precision


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)


@pytest.mark.parametrize(
    ("device", "precision", "made_with", "placed"),
    [
        (None, None, None, ("cuda", None)),
        ("cpu", None, None, ("cpu", None)),
        ("cuda:1", "bfloat16", None, ("cuda:1", "bfloat16")),
        (None, "int8", None, ("cpu", "int8")),
        (None, None, "int8", ("cpu", "int8")),
        ("auto", "auto", "int8", ("cpu", "int8")),
        (None, "float32", "int8", ("cuda", "float32")),
    ],
)
def test_the_accelerator_is_the_default_except_for_int8(device, precision, made_with, placed, two_gpus):
    chosen = place_model(model := Recorder(), Placement(device, precision), Placement(precision=made_with))
    assert (model.device, model.precision) == placed and chosen == (*placed, "torch")


def test_another_backend_takes_the_cpu_and_int8_unless_an_index_says_otherwise(two_gpus):
    assert place_model(Recorder(), Placement(None, "auto", "onnx")) == ("cpu", "int8", "onnx")
    made = Placement(precision="float32", backend="onnx")
    assert place_model(Recorder(), Placement(precision="auto"), made) == ("cpu", "float32", "onnx")
    with pytest.raises(UserError, match="made with onnx, which runs on the CPU"):
        place_model(Recorder(), Placement("cuda"), made)
    with pytest.raises(UserError, match="does not compute in bfloat16"):
        place_model(Recorder(), Placement(precision="bfloat16"), made)


def test_refusals(two_gpus):
    with pytest.raises(UserError, match="made with int8, which needs the CPU"):
        place_model(Recorder(), Placement("cuda"), Placement(precision="int8"))
    with pytest.raises(UserError, match="which has cpu, cuda:0, cuda:1"):
        find_device("cuda:2")
    with pytest.raises(UserError, match="not on this machine"):
        find_device("mps")
    with pytest.raises(UserError, match="not a device"):
        find_device("gpu")
