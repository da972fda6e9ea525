"""Tells whether a model is still the one that a cache, a calibration or an index was made with."""

import hashlib

import torch
from torch import nn


def weights_digest(model: nn.Module) -> str:
    """Reads every tensor, so it takes about a second a gigabyte."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def weights_stamp(model: nn.Module) -> tuple[object, ...]:
    """A cheap stand-in for the digest within one process. It changes when a tensor is replaced, moved or written to.

    torch counts the writes to a tensor, but misses those of fused optimisers and those through `.data`. So the stamp
    also holds the first value of each tensor.
    """
    tensors = [*model.parameters(), *model.buffers()]
    places = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]
    firsts = torch.cat([tensor.detach().as_strided((1,), (1,)).to(tensors[0].device) for tensor in tensors])
    # PEFT switches adapters on and off without touching a tensor.
    adapted = model.modules() if hasattr(model, "peft_config") else ()
    adapters = [(part.disable_adapters, str(part.active_adapters)) for part in adapted if hasattr(part, "base_layer")]
    return model.precision, places, firsts.nan_to_num().tolist(), adapters
