"""`triptych`, with accelerate told that CPUs can shard. torch's FSDP can; accelerate only ever asks it to on GPUs.

On GPUs that changes nothing. With STOP_AT_STEP set, the run is interrupted once that step's checkpoint is whole.
"""

import os
import sys

from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor

from triptych.byte_lm.training import ByteTrainer
from triptych.cli import main

start, compute_loss = AcceleratorState.__init__, ByteTrainer.compute_loss


def start_sharded(state, *args, fsdp_plugin=None, **kwargs):
    start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin


def checked_loss(trainer, model, *args, **kwargs):
    weight = model.levels[2].blocks[0].mixer.in_proj.weight
    assert isinstance(weight, DTensor) and len(weight.to_local()) < len(weight)
    if str(trainer.clock.step) == os.environ.get("STOP_AT_STEP"):
        trainer.accelerator.wait_for_everyone()
        raise KeyboardInterrupt
    return compute_loss(trainer, model, *args, **kwargs)


AcceleratorState.__init__, ByteTrainer.compute_loss = start_sharded, checked_loss
sys.exit(main())
