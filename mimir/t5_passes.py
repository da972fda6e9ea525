"""T5's encoder and decoder, computed from transformers' layers in a way that suits scoring a few short answers.

B is the number of prompts, L their length, A the number of the answers' tokens, H the heads, and D the model's width.
The sum that runs through the blocks is kept in float32, since it grows very large.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

T5Part = Any  # one of transformers' T5 modules. Its parts are reached by the names that a checkpoint gives them


def _normed(norm: T5Part, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=norm.variance_epsilon).to(norm.weight.dtype) * norm.weight


def _by_head(attention: T5Part, projected: Tensor) -> Tensor:
    return projected.unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)


def _masked(scores: Tensor, allowed: Tensor) -> Tensor:
    return torch.where(allowed, scores, torch.finfo(scores.dtype).min)


def _position_bias(stack: T5Part, length: int) -> Tensor:
    """H x length x length. The first block holds it for all."""
    return stack.block[0].layer[0].SelfAttention.compute_bias(length, length)[0]


def _attend_to_self(layer: T5Part, x: Tensor, bias: Tensor) -> Tensor:
    attention, normed = layer.SelfAttention, _normed(layer.layer_norm, x)
    q, k, v = (_by_head(attention, project(normed)) for project in (attention.q, attention.k, attention.v))
    return x + attention.o(F.scaled_dot_product_attention(q, k, v, bias, scale=1.0).transpose(1, 2).flatten(2))


def _attend_to_prompt(layer: T5Part, x: Tensor, prompt: Tensor, is_real: Tensor) -> Tensor:
    """The weights for keys and values are applied on the answers' side, which has far fewer tokens than the prompt."""
    attention = layer.EncDecAttention
    to_keys, to_values = (own.weight.unflatten(0, (attention.n_heads, -1)) for own in (attention.k, attention.v))
    queries = _by_head(attention, attention.q(_normed(layer.layer_norm, x)))
    queries = torch.einsum("bhak,hkd->bhad", queries, to_keys)
    shares = _masked(queries.flatten(1, 2) @ prompt.mT, is_real[:, None]).softmax(-1)  # B x (H A) x L
    gathered = torch.einsum("bhad,hvd->bahv", (shares @ prompt).view(queries.shape), to_values)
    return x + attention.o(gathered.flatten(2))


def _feed_forward(layer: T5Part, x: Tensor) -> Tensor:
    added = layer.DenseReluDense(_normed(layer.layer_norm, x))
    largest = torch.finfo(added.dtype).max  # T5's values can overflow float16
    return x + added.clamp_(-largest, largest)


def encode(stack: T5Part, x: Tensor, is_real: Tensor) -> Tensor:
    """B x L x D, from the prompts' embeddings."""
    bias = _masked(_position_bias(stack, x.shape[1]), is_real[:, None, None]).contiguous()
    x = x.float()
    for block in stack.block:
        x = _feed_forward(block.layer[1], _attend_to_self(block.layer[0], x, bias))
    return _normed(stack.final_layer_norm, x)


def decode(stack: T5Part, x: Tensor, positions: Tensor, sees: Tensor, prompt: Tensor, is_real: Tensor) -> Tensor:
    """B x A x D. `positions` is each token's place in its own answer, and `sees`, B x A x A, what it attends to."""
    bias = _position_bias(stack, int(positions.max()) + 1)[:, positions[:, :, None], positions[:, None]]
    bias = _masked(bias.transpose(0, 1), sees[:, None]).contiguous()
    x = x.float()
    for block in stack.block:
        x = _attend_to_self(block.layer[0], x, bias)
        x = _feed_forward(block.layer[2], _attend_to_prompt(block.layer[1], x, prompt, is_real))
    return _normed(stack.final_layer_norm, x)
