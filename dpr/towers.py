"""Builds and runs a tower: one of transformers' own encoders, and the pooling that makes one vector of its states.

The pooler and the projection are set on the encoder itself, and not on a wrapper around it, because the published
checkpoints name their tensors that way (`question_encoder.pooler.dense.weight`).
"""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN

from .configuration_dpr import DPRConfig


class Pooler(nn.Module):
    """The "ffn_pooler": a dense layer and an activation on the first token's state."""

    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.dense = nn.Linear(width, width)
        self.activation = ACT2FN[activation]

    def forward(self, states: Tensor) -> Tensor:
        return self.activation(self.dense(states[:, 0]))


def build_tower(encoder: PreTrainedConfig, config: DPRConfig) -> PreTrainedModel:
    has_pooler = "add_pooling_layer" in inspect.signature(MODEL_MAPPING[type(encoder)]).parameters
    without_own_pooler = {"add_pooling_layer": False} if has_pooler else {}
    tower = AutoModel.from_config(encoder, dtype=torch.get_default_dtype(), **without_own_pooler)
    if config.pooler_type == "ffn_pooler":
        tower.pooler = Pooler(encoder.hidden_size, config.pooler_activation)
    if config.projection_dim:
        tower.encode_proj = nn.Linear(encoder.hidden_size, config.projection_dim)
    return tower


def position_limit(tower: PreTrainedModel) -> int:
    """The most tokens that the tower can read."""
    # RoBERTa's family numbers its positions from just past the padding index, so it never uses the table's first rows.
    position_table = getattr(getattr(tower, "embeddings", None), "position_embeddings", None)
    padding = getattr(position_table, "padding_idx", None)
    return tower.config.max_position_embeddings - (0 if padding is None else padding + 1)


def run_tower(
    tower: PreTrainedModel, config: DPRConfig, ids: Tensor, mask: Tensor | None, token_types: Tensor | None
) -> Tensor:
    """B x L tokens to B float32 vectors."""
    mask = torch.ones_like(ids) if mask is None else mask
    has_types = token_types is not None and getattr(tower.config, "type_vocab_size", 0) > 0
    types = {"token_type_ids": token_types} if has_types else {}
    states = tower(input_ids=ids, attention_mask=mask, return_dict=True, **types).last_hidden_state
    if config.pooler_type == "mean":
        vectors = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
    else:
        vectors = tower.pooler(states) if config.pooler_type == "ffn_pooler" else states[:, 0]
    if config.projection_dim:
        vectors = tower.encode_proj(vectors.to(states.dtype))
    return F.normalize(vectors.float(), dim=-1) if config.normalize else vectors.float()
