"""A tower is a stock encoder under its own tensor names, with its pooler replaced by the one the config asks for."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoModel
from transformers.activations import ACT2FN

from .configuration_dpr import DPRConfig


class Pooler(nn.Module):
    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.dense = nn.Linear(width, width)
        self.activation = ACT2FN[activation]

    def forward(self, states: Tensor) -> Tensor:
        return self.activation(self.dense(states[:, 0]))


def build_tower(encoder: Any, config: DPRConfig) -> Any:
    has_pooler = "add_pooling_layer" in inspect.signature(MODEL_MAPPING[type(encoder)]).parameters
    tower = AutoModel.from_config(
        encoder, dtype=torch.get_default_dtype(), **({"add_pooling_layer": False} if has_pooler else {})
    )
    if config.pooler_type == "ffn_pooler":
        tower.pooler = Pooler(encoder.hidden_size, config.pooler_activation)
    if config.projection_dim:
        tower.encode_proj = nn.Linear(encoder.hidden_size, config.projection_dim)
    return tower


def position_limit(tower: Any) -> int:
    # RoBERTa's family counts positions from past its padding index.
    padding = getattr(getattr(getattr(tower, "embeddings", None), "position_embeddings", None), "padding_idx", None)
    return tower.config.max_position_embeddings - (0 if padding is None else padding + 1)


def run_tower(tower: Any, config: DPRConfig, ids: Tensor, mask: Tensor | None, token_types: Tensor | None) -> Tensor:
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
