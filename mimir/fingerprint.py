"""Tells whether a model is still the one that a cache, a calibration or an index was made with."""

import hashlib
from typing import Any

import torch


def weights_digest(model: Any) -> str:
    """Reads every tensor, so it takes about a second a gigabyte."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def weights_stamp(model: Any) -> tuple[Any, ...]:
    """Cheap, and changes when a tensor is replaced, moved or written to.

    Fused optimisers and writes through `.data` don't count up a tensor's version, so each first value is read too.
    """
    tensors = [*model.parameters(), *model.buffers()]
    places = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]
    firsts = torch.cat([tensor.detach().as_strided((1,), (1,)).to(tensors[0].device) for tensor in tensors])
    return model.precision, places, firsts.nan_to_num().tolist()
