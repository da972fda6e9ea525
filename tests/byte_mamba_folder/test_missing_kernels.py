"""What happens on a GPU where mamba-ssm is missing, too old or broken. The CPU stands in for the GPU."""

import functools
import sys
import warnings

import pytest
import torch
from support import close

from triptych.byte_mamba import modeling_byte_mamba


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, None),
        ("__version__ = '2.2.6'", "its version is 2.2.6"),
        ("import selective_scan_cuda_of_another_build", "selective_scan_cuda"),
        ("raise OSError('libcudart.so.12 is missing')", "libcudart"),
    ],
)
@torch.no_grad()
def test_an_unusable_package_gets_one_warning_and_a_missing_one_none(model, ids, tmp_path, monkeypatch, source, cause):
    expected = model.float()(ids).logits
    monkeypatch.setitem(sys.modules, "mamba_ssm", None)  # makes the import fail, and restores the entry afterwards
    if source is not None:
        (tmp_path / "mamba_ssm.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        del sys.modules["mamba_ssm"]
    monkeypatch.setattr(modeling_byte_mamba, "KERNEL_DEVICE", "cpu")
    monkeypatch.setattr(modeling_byte_mamba, "_kernels", functools.cache(modeling_byte_mamba._kernels.__wrapped__))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        close(model(ids).logits, expected, 0)
    sys.modules.setdefault("mamba_ssm", None)
    assert [cause in str(one.message) and "2.3 or later" in str(one.message) for one in caught] == [True] * bool(source)
