"""Runs a stock ModernBERT's layers over rows of unequal length, at the cost of their real tokens.

Rows are sorted into buckets of nearly equal length and laid end to end. The linear maps then see one
N x E matrix, and attention sees each bucket as a view of it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .layers import attend

BUCKET_FILL = 0.9  # a row fills at least this share of its bucket's length


class Packing(NamedTuple):
    buckets: list[tuple[int, int]]  # (rows, length) of each
    row: Tensor  # N: the row that each packed token comes from
    position: Tensor  # N: its position there
    start: Tensor  # rows: where each row begins among the packed tokens


def pack(lengths: Tensor) -> Packing:
    """Rows of length 0 are left out."""
    ordered, order = lengths.sort(descending=True, stable=True)
    buckets: list[tuple[int, int]] = []
    for length in ordered[ordered > 0].tolist():
        if buckets and length >= BUCKET_FILL * buckets[-1][1]:
            buckets[-1] = (buckets[-1][0] + 1, buckets[-1][1])
        else:
            buckets.append((1, length))
    padded = lengths.new_tensor([length for rows, length in buckets for _ in range(rows)])
    order = order[: len(padded)]
    start = torch.zeros_like(lengths).scatter(0, order, padded.cumsum(0) - padded)
    row = order.repeat_interleave(padded)
    return Packing(buckets, row, torch.arange(len(row), device=row.device) - start[row], start)


def attention_mask(valid: Tensor, window: int | None) -> Tensor:
    """B x 1 x (1 or L) x L, true where a token may attend. A token with no valid key in reach reads them all."""
    allowed = valid[:, None, None]
    if window is not None:
        position = torch.arange(valid.shape[1], device=valid.device)
        allowed = allowed & ((position[:, None] - position).abs() <= window)
    return allowed | ~allowed.any(-1, keepdim=True)


class PackedLayers:
    """Applies ModernBERT layers to one packing's tokens; holds the masks and rotations that the layers share."""

    def __init__(self, encoder: Any, packing: Packing, valid: Tensor) -> None:
        self.encoder = encoder
        self.buckets = packing.buckets
        self.sizes = [rows * length for rows, length in packing.buckets]
        by_bucket = [part.view(shape) for part, shape in zip(valid.split(self.sizes), self.buckets)]
        self.masks, self.rotations = {}, {}
        for kind in set(encoder.config.layer_types):
            window = encoder.config.local_attention // 2 if kind == "sliding_attention" else None
            self.masks[kind] = [self._mask(part, window) for part in by_bucket]
            cos, sin = encoder.rotary_emb(valid.float(), packing.position[None], kind)
            first, second = sin.chunk(2, dim=-1)
            self.rotations[kind] = (cos[0, :, None, None], torch.cat([-first, second], dim=-1)[0, :, None, None])

    @staticmethod
    def _mask(valid: Tensor, window: int | None) -> Tensor | None:
        if window is not None and valid.shape[1] > window + 1:
            return attention_mask(valid, window)
        return None if valid.all() else attention_mask(valid, None)

    def __call__(self, layer: Any, states: Tensor) -> Tensor:
        if self.encoder.gradient_checkpointing and self.encoder.training:
            return checkpoint(self._run, layer, states, use_reentrant=False)
        return self._run(layer, states)

    def _run(self, layer: Any, states: Tensor) -> Tensor:
        attention = layer.attn
        projected = attention.Wqkv(layer.attn_norm(states)).view(len(states), 3, -1, attention.head_dim)
        queries_keys, values = projected.split([2, 1], dim=1)
        cos, signed_sin = (part.to(projected.dtype) for part in self.rotations[layer.attention_type])
        queries_keys = torch.addcmul(queries_keys * cos, queries_keys.roll(attention.head_dim // 2, -1), signed_sin)
        parts = (part.split(self.sizes) for part in (*queries_keys.unbind(1), values.squeeze(1)))
        dropout = attention.attention_dropout if attention.training else 0.0
        mixed = []
        for shape, mask, *triple in zip(self.buckets, self.masks[layer.attention_type], *parts):
            query, key, value = (part.unflatten(0, shape).transpose(1, 2) for part in triple)
            result = attend(query, key, value, mask, dropout)
            mixed.append(result.transpose(1, 2).reshape(-1, states.shape[1]))
        states = states + attention.out_drop(attention.Wo(torch.cat(mixed)))
        return states + layer.mlp(layer.mlp_norm(states))
