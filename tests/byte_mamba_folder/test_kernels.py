"""Our calls to mamba-ssm's real kernels: on a GPU if there is one, and else under Triton's interpreter.

Optional; docs/byte-mamba.md says how to install the packages without a GPU.
"""

import os
import sys
from contextlib import nullcontext
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import close

from triptych.byte_mamba import scan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.skipif(
    not find_spec("mamba_ssm") or (DEVICE == "cpu" and os.environ.get("TRITON_INTERPRET") != "1"),
    reason="needs mamba-ssm, and a GPU or TRITON_INTERPRET=1",
)
TOLERANCE = 1e-4 if DEVICE == "cpu" else 2e-2  # on a GPU the kernels multiply in TF32


@pytest.fixture(scope="module", autouse=True)
def kernels():
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":
            patch.setattr(torch.cuda, "device", lambda _: nullcontext())
            patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=2))
            # The package's own __init__ imports its compiled half, so an empty one stands in.
            patch.setitem(sys.modules, "mamba_ssm", module_from_spec(find_spec("mamba_ssm")))
            import triton

            autotune = triton.autotune
            patch.setattr(triton, "autotune", lambda configs, **rest: autotune(configs[:1], **rest))
        scan._kernels.cache_clear()
        assert scan._kernels()
        yield
    scan._kernels.cache_clear()


def arguments(length):
    """Heads of 20 numbers, since the release's 100 are no power of two either. The second row ends in padding."""
    torch.manual_seed(length)
    dt = F.softplus(torch.randn(2, length, 2) - 2)
    dt[1, length // 2 :] = 0
    B, C = torch.randn(2, 2, length, 16)
    tensors = (torch.randn(2, length, 2, 20), dt, -torch.rand(2), B, C, torch.randn(2, 2, 20, 16))
    return [tensor.to(DEVICE).requires_grad_() for tensor in tensors]


def our_scan(x, dt, A, B, C, state):
    return scan.chunked(x, dt, A, B, C, torch.zeros_like(A), state, 32)  # the kernels are called without D


@pytest.mark.parametrize("length", [1, 37, scan.KERNEL_CHUNK + 5])
@torch.no_grad()
def test_outputs_and_states_are_those_of_our_scan(length):
    given = arguments(length)
    close(scan.with_kernels(scan._kernels(), *given), our_scan(*arguments(length)), TOLERANCE)
    close(given, arguments(length), 0)  # a cache's tensors are never written to


@pytest.mark.parametrize("length", [1, 37])
def test_gradients_are_those_of_our_scan(length):
    given, gradients = arguments(length), []
    for y, state in (scan.with_kernels(scan._kernels(), *given), our_scan(*given)):
        gradients.append(torch.autograd.grad(y.sin().sum() + state.cos().sum(), given))
    close(*gradients, 10 * TOLERANCE)
