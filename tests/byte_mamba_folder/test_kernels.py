"""Our calls to mamba-ssm's real kernels: on a GPU if there is one, and else under Triton's interpreter.

.ci/run shows how to install the packages without a GPU. With TRITON_INTERPRET=1 nothing here is skipped.
"""

import copy
import os
import sys
from collections import Counter
from contextlib import nullcontext
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import close

from triptych.byte_mamba import modeling_byte_mamba

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
TOLERANCE = 1e-4 if INTERPRETED else 2e-2  # on a GPU the kernels multiply in TF32
NEEDS_KERNELS = pytest.mark.skipif(
    not (torch.cuda.is_available() and find_spec("mamba_ssm")), reason="needs mamba-ssm, and CUDA or TRITON_INTERPRET=1"
)
pytestmark = [pytest.mark.slow] if INTERPRETED else [pytest.mark.slow, pytest.mark.gpu, NEEDS_KERNELS]


@pytest.fixture(scope="module")
def kernels():
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            import triton

            patch.setattr(torch.cuda, "device", lambda _: nullcontext())
            patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=2))
            # The package's own __init__ imports its compiled half, so an empty one stands in.
            package = module_from_spec(find_spec("mamba_ssm"))
            package.__version__ = version("mamba-ssm")
            patch.setitem(sys.modules, "mamba_ssm", package)
            autotune = triton.autotune
            patch.setattr(triton, "autotune", lambda configs, **rest: autotune(configs[:1], **rest))
        found = modeling_byte_mamba._kernels.__wrapped__()
        assert found
        yield found


@pytest.fixture
def dispatch(kernels, monkeypatch):
    """Calling it makes the mixer treat DEVICE as a GPU. It returns a count of the calls to each kernel."""
    calls = Counter()

    def counted(name, kernel):
        return lambda *args, **kwargs: calls.update([name]) or kernel(*args, **kwargs)

    def start():
        monkeypatch.setattr(modeling_byte_mamba, "KERNEL_DEVICE", DEVICE)
        monkeypatch.setattr(
            modeling_byte_mamba,
            "_kernels",
            lambda: modeling_byte_mamba.Kernels(*map(counted, kernels._fields, kernels)),
        )
        return calls

    return start


def arguments(length):
    """Heads of 20 numbers, since the release's 100 are no power of two either. The second row ends in padding."""
    torch.manual_seed(length)
    dt = F.softplus(torch.randn(2, length, 2) - 2)
    dt[1, length // 2 :] = 0
    B, C = torch.randn(2, 2, length, 16)
    tensors = (torch.randn(2, length, 2, 20), dt, -torch.rand(2), B, C, torch.randn(2), torch.randn(2, 2, 20, 16))
    return [tensor.to(DEVICE).requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("length", [1, 37, modeling_byte_mamba.KERNEL_CHUNK + 5])
@torch.no_grad()
def test_outputs_and_states_are_those_of_our_scan(dispatch, length):
    given, calls = arguments(length), dispatch()
    close(modeling_byte_mamba.scan(*given, 32), modeling_byte_mamba.chunked(*arguments(length), 32), TOLERANCE)
    assert calls == {"state_update" if length == 1 else "chunk_scan": 1}
    close(given, arguments(length), 0)  # a cache's tensors are never written to


def test_the_mixers_gradients_are_those_without_kernels(model, dispatch):
    """The first call has a single item, as a start vector does. The second call's gradient passes through its state."""

    def gradients(mixer, x):
        _, state = mixer(x[:, :1])
        y, state = mixer(x[:, 1:], torch.tensor([37, 18], device=x.device), state)
        loss = y[0].sin().sum() + state.ssm.cos().sum()
        return [gradient.cpu() for gradient in torch.autograd.grad(loss, [x, *mixer.parameters()])]

    mixer, x = model.levels[0].blocks[0].mixer.float(), torch.randn(2, 38, 16, requires_grad=True)
    expected, calls = gradients(mixer, x), dispatch()
    close(gradients(copy.deepcopy(mixer).to(DEVICE), x.to(DEVICE)), expected, 10 * TOLERANCE)
    assert calls == {"chunk_scan": 2}


@torch.no_grad()
def test_the_whole_model_reads_and_then_decodes_through_the_kernels(model, ids, dispatch):
    model, ids = model.float(), ids[:, :40]
    expected, calls = model(ids), dispatch()
    model, cache, logits = model.to(DEVICE), None, []
    for part in torch.arange(40).split([34, *[1] * 6]):
        output = model(ids[:, part].to(DEVICE), closes=expected.closes[:, part].to(DEVICE), cache=cache)
        cache = output.cache
        logits.append(output.logits.cpu())
    close(torch.cat(logits, 1), expected.logits, TOLERANCE)
    assert calls["chunk_scan"] >= 3 and calls["state_update"] > model.config.num_hidden_layers
