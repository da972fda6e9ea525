"""What a model holds when ONNX Runtime or OpenVINO computes its encoder."""

from torch import nn


class Runtime(nn.Module):
    """A model's `runtime`, which computes in place of its encoder. It is a module so that `print(model)` shows it."""

    def __init__(self, backend: str, precision: str) -> None:
        super().__init__()
        self.backend, self.precision = backend, precision

    def extra_repr(self) -> str:
        return f"backend={self.backend}, precision={self.precision}"
