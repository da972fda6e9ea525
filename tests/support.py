import json
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file, save_file

# The tests of the model folders and of pushing run with only requirements.txt, so they import these from here.
try:
    from hypothesis import given, settings
    from hypothesis import strategies as st
except ImportError:
    given = settings = MagicMock(return_value=pytest.mark.skip(reason="needs hypothesis"))
    st = MagicMock()
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]
GOLDENS = ROOT / "tests" / "goldens"


class OptionalModule:
    """A module that needs more than requirements.txt. Where it is missing, a test that uses it is skipped."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # pytest looks for these in every global of a test file
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def with_prefix(tensors, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})


def randomise(model, scale=0.1, seed=0):
    """Moves every parameter, so that layers which start at zero take part."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(scale * torch.randn(parameter.shape, generator=generator))
    return model


def close(one, other, tolerance=1e-4):
    torch.testing.assert_close(one, other, atol=tolerance, rtol=0)
