"""The network's 21 input tensors, and the checks that run before it.

A *record* is one request: a context, a question and options. The encoder reads two kinds of token rows.
A *chunk* is `[CLS] question [SEP] context [SEP]`, and a long context takes several. A *candidate row* ends in one
option's text; records that have the same row share it. A record's *keys* are the tokens of its chunks that the head
may attend to. A *typed value* is a number or date in the context, which gets a vector besides its tokens.

The shapes in this folder use these letters:

    R  records              C  chunks              L  tokens in the longest chunk
    S  keys of a record     U  candidate rows      M  tokens in the longest candidate row
    K  options of a record  V  typed values        E  the encoder's width
    I  reasoning steps                             W  the head's width
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .configuration_mimir import DECISION_TYPES


class Inputs(NamedTuple):
    chunk_ids: Tensor  # C x L: the token ids of every record's chunks, padded with [PAD]
    chunk_mask: Tensor  # C x L: true at real tokens, and false at padding
    chunk_record: Tensor  # C: the record that each chunk belongs to
    question_length: Tensor  # C: the question fills each chunk from position 1 to this one
    key_chunk: Tensor  # R x S: the chunk that each key lies in
    key_position: Tensor  # R x S: the key's position in that chunk
    key_mask: Tensor  # R x S: true at real keys, and false at padding
    candidate_ids: Tensor  # U x M: the token ids of the candidate rows, padded with [PAD]
    candidate_mask: Tensor  # U x M: true at real tokens, and false at padding
    candidate_text_mask: Tensor  # U x M: true at the option's own tokens, whose mean becomes the option's vector
    candidate_index: Tensor  # R x K: the candidate row of each of a record's options
    candidate_present: Tensor  # R x K: true at real options, which come first, and false at padding
    decision_type: Tensor  # R: what each record asks for, as an index into DECISION_TYPES
    typed_kind: Tensor  # V: 0 for a number, and 1 for a date
    typed_number: Tensor  # V: the number, as a float; NaN for a date
    typed_year: Tensor  # V: the date's year; 0 for a number
    typed_month: Tensor  # V: its month, from 1 to 12; 0 for a number
    typed_day: Tensor  # V: its day of the month, from 1 to 31; 0 for a number
    typed_second: Tensor  # V: its time of day, in seconds since midnight; 0 for a number or a plain date
    typed_chunk: Tensor  # V: the chunk with the token that the value's vector is added to
    typed_position: Tensor  # V: that token's position in the chunk

    def with_bool_masks(self) -> "Inputs":
        return self._replace(**{name: getattr(self, name).bool() for name in MASKS})

    def to(self, device: torch.device) -> "Inputs":
        return Inputs(*(tensor.to(device) for tensor in self))


INPUTS = Inputs._fields
MASKS = ("chunk_mask", "key_mask", "candidate_mask", "candidate_text_mask", "candidate_present")
AXES: dict[str, tuple[str, ...]] = {
    "chunk_ids": ("C", "L"),
    "chunk_mask": ("C", "L"),
    "chunk_record": ("C",),
    "question_length": ("C",),
    "key_chunk": ("R", "S"),
    "key_position": ("R", "S"),
    "key_mask": ("R", "S"),
    "candidate_ids": ("U", "M"),
    "candidate_mask": ("U", "M"),
    "candidate_text_mask": ("U", "M"),
    "candidate_index": ("R", "K"),
    "candidate_present": ("R", "K"),
    "decision_type": ("R",),
    **{name: ("V",) for name in INPUTS if name.startswith("typed_")},
}


def check_inputs(inputs: Inputs, vocab_size: int) -> None:
    """Raises a ValueError that names the tensor with a wrong shape or an index out of range."""
    sizes: dict[str, int] = {}
    tensors = inputs._asdict()
    for name, tensor in tensors.items():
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
        tensor = tensors[name]
        outside = tensor[(tensor < 0) | (tensor >= limit)]
        if len(outside):
            raise ValueError(f"{name} holds {outside[0].item()}, outside 0 to {limit - 1}")
