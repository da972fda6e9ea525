"""Builds and runs a tower: one of transformers' own encoders, and the pooling that makes one vector of its states.

The pooler and the projection are set on the encoder itself, and not on a wrapper around it, because the published
checkpoints name their tensors that way (`question_encoder.pooler.dense.weight`).
"""

import inspect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN

from .configuration_dpr import DPRConfig, DPRError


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
    if config.token_vector_size:
        tower.token_vectors = nn.Embedding(encoder.vocab_size, config.token_vector_size)
    return tower


def position_limit(tower: PreTrainedModel) -> int:
    """The most tokens that the tower can read."""
    # RoBERTa's family numbers its positions from just past the padding index, so it never uses the table's first rows.
    position_table = getattr(getattr(tower, "embeddings", None), "position_embeddings", None)
    padding = getattr(position_table, "padding_idx", None)
    return tower.config.max_position_embeddings - (0 if padding is None else padding + 1)


def pad(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The token ids and the attention mask, each rows x the longest row's length."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device, torch.long)


def pool(tower: PreTrainedModel, config: DPRConfig, states: Tensor, mask: Tensor) -> Tensor:
    """The tokens' states (texts x tokens x width) to one finished float32 vector for each text."""
    if config.pooler_type == "mean":
        mask = mask.to(states.device)  # a device_map may put the last layer on another device than the first
        vectors = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
    else:
        vectors = tower.pooler(states) if config.pooler_type == "ffn_pooler" else states[:, 0]
    if config.projection_dim:
        vectors = tower.encode_proj(vectors.to(states.dtype))
    vectors = F.normalize(vectors.float(), dim=-1) if config.normalize else vectors.float()
    if config.truncate_dim:
        vectors = vectors[:, : config.truncate_dim]
    return F.normalize(vectors, dim=-1) if config.similarity == "cosine" else vectors


def sum_of_tokens(table: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    """Texts x the table's width, at length 1. A token that occurs n times counts as much as the square root of n."""
    is_real = mask.to(ids.device).bool()
    occurrences = ((ids[:, :, None] == ids[:, None]) & is_real[:, None]).sum(2).clamp(min=1)
    vectors = table(ids).float()
    return F.normalize((vectors * (is_real / occurrences.sqrt()).to(vectors.device)[..., None]).sum(1), dim=-1)


def joined(pooled: Tensor, summed: Tensor, config: DPRConfig) -> Tensor:
    """The vectors of a model with token vectors. If the pooled ones have length 1, so do these."""
    weight = config.token_vector_weight
    vectors = torch.cat([pooled, summed.to(pooled.device) * weight**0.5], dim=-1)
    return vectors / (1 + weight) ** 0.5 if config.normalize or config.similarity == "cosine" else vectors


class TowerOutput(NamedTuple):
    vectors: Tensor
    hidden_states: tuple[Tensor, ...] | None
    attentions: tuple[Tensor, ...] | None


def run_tower(
    tower: PreTrainedModel,
    config: DPRConfig,
    tokens: Tensor,
    mask: Tensor | None,
    token_types: Tensor | None,
    hidden_states: bool = False,
    attentions: bool = False,
) -> TowerOutput:
    """`tokens` is either token ids (texts x tokens) or their embeddings (texts x tokens x width)."""
    mask = torch.ones_like(tokens[..., 0] if tokens.dim() == 3 else tokens, dtype=torch.long) if mask is None else mask
    inputs = {"inputs_embeds" if tokens.dim() == 3 else "input_ids": tokens, "attention_mask": mask}
    if token_types is not None and getattr(tower.config, "type_vocab_size", 0) > 0:
        inputs["token_type_ids"] = token_types
    output = tower(**inputs, output_hidden_states=hidden_states, output_attentions=attentions, return_dict=True)
    vectors = pool(tower, config, output.last_hidden_state, mask)
    if config.token_vector_size:
        if tokens.dim() == 3:
            raise DPRError("a model with token vectors looks them up by id, so it cannot take inputs_embeds")
        vectors = joined(vectors, sum_of_tokens(tower.token_vectors, tokens, mask), config)
    return TowerOutput(vectors, output.hidden_states, output.attentions)
