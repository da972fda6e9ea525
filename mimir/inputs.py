"""The network's 21 input tensors, and the checks that run before it.

R records, C chunks of L tokens, S keys, U candidate rows of M tokens, K options, V typed values.
"""

from typing import NamedTuple

from torch import Tensor

from .configuration_mimir import DECISION_TYPES


class Inputs(NamedTuple):
    chunk_ids: Tensor
    chunk_mask: Tensor
    chunk_record: Tensor
    question_length: Tensor
    key_chunk: Tensor
    key_position: Tensor
    key_mask: Tensor
    candidate_ids: Tensor
    candidate_mask: Tensor
    candidate_text_mask: Tensor
    candidate_index: Tensor
    candidate_present: Tensor
    decision_type: Tensor
    typed_kind: Tensor
    typed_number: Tensor
    typed_year: Tensor
    typed_month: Tensor
    typed_day: Tensor
    typed_second: Tensor
    typed_chunk: Tensor
    typed_position: Tensor

    def with_bool_masks(self) -> "Inputs":
        return self._replace(**{name: getattr(self, name).bool() for name in MASKS})


INPUTS = Inputs._fields
MASKS = ("chunk_mask", "key_mask", "candidate_mask", "candidate_text_mask", "candidate_present")
AXES = dict(zip(INPUTS, ("CL", "CL", "C", "C", "RS", "RS", "RS", "UM", "UM", "UM", "RK", "RK", "R", *"VVVVVVVV")))


def check_inputs(inputs: Inputs, vocab_size: int) -> None:
    """Raises a ValueError that names the tensor with a wrong shape or an index out of range."""
    sizes: dict[str, int] = {}
    for name, tensor in inputs._asdict().items():
        axes = AXES[name]
        if tensor.dim() != len(axes):
            raise ValueError(f"{name} must be {' x '.join(axes)}, but has shape {tuple(tensor.shape)}")
        for axis, size in zip(axes, tensor.shape):
            if size == 0 and axis != "V":
                raise ValueError(f"{name} is empty: {axis} must be at least 1")
            if sizes.setdefault(axis, size) != size:
                raise ValueError(f"{name} has {axis} = {size}, but the tensors before it have {axis} = {sizes[axis]}")
    limits = {
        "chunk_ids": vocab_size,
        "chunk_record": sizes["R"],
        "question_length": sizes["L"],
        "key_chunk": sizes["C"],
        "key_position": sizes["L"],
        "candidate_ids": vocab_size,
        "candidate_index": sizes["U"],
        "decision_type": len(DECISION_TYPES),
        "typed_kind": 2,
        "typed_chunk": sizes["C"],
        "typed_position": sizes["L"],
    }
    for name, limit in limits.items():
        tensor = getattr(inputs, name)
        outside = tensor[(tensor < 0) | (tensor >= limit)]
        if len(outside):
            raise ValueError(f"{name} holds {outside[0].item()}, outside 0 to {limit - 1}")
