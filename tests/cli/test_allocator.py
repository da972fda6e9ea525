import os
import subprocess
import sys

import pytest

from triptych.cli.start_up import KERNEL_CACHES
from triptych.mimir.extra_precision import has_onednn

# The command runs with a stand-in for the server, which multiplies in many shapes and then in the first one again.
PROGRAM = """
import sys
from triptych.cli import main
from triptych.server import serving

def multiply(**_):
    import torch
    from triptych.mimir.extra_precision import float32_kernel

    for rows in [*range(2, 60), 2]:
        float32_kernel(torch.ones(rows, 64), torch.ones(64, 64), None)

serving.serve = multiply
sys.exit(main(["serve"]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")
@pytest.mark.parametrize(("capacity", "prepared"), [(None, 59), ("1024", 58)])
def test_a_server_forgets_old_kernels_unless_told_to_keep_them(capacity, prepared):
    environment = {name: value for name, value in os.environ.items() if name not in KERNEL_CACHES}
    environment |= {"ONEDNN_VERBOSE": "profile_create"} | (dict.fromkeys(KERNEL_CACHES, capacity) if capacity else {})
    run = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True)
    assert run.stdout.count("create:cache_miss,cpu,inner_product") == prepared
