"""From token rows to the head's vectors: a plain path that exports, and a packed one that skips padding."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .head import Rows
from .inputs import Inputs
from .layers import masked_mean
from .packing import PackedLayers, attention_mask, pack


class Encoded(NamedTuple):
    states: Tensor  # N x E: the chunks' tokens, row after row
    chunk_start: Tensor  # C: where each chunk begins among them
    options: Tensor  # U x E: one vector for each candidate row


def _add_rows(target: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return target.scatter_add(0, index[:, None].expand_as(rows), rows.to(target.dtype))


def _run_stock_layers(encoder: Any, ids: Tensor, mask: Tensor, typed: tuple[Tensor, Tensor] | None) -> Tensor:
    config = encoder.config
    states = encoder.embeddings(input_ids=ids)
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    for number, layer in enumerate(encoder.layers):
        if typed is not None and number == config.injection_layer:
            states = _add_rows(states.flatten(0, 1), *typed).view_as(states)
        window = config.local_attention // 2 if layer.attention_type == "sliding_attention" else None
        bias = torch.where(attention_mask(mask, window), 0.0, -torch.inf).to(states.dtype)
        rotation = encoder.rotary_emb(states, positions, layer.attention_type)
        states = layer(states, attention_mask=bias, position_embeddings=rotation)
    return encoder.final_norm(states)


def encode_padded(encoder: Any, inputs: Inputs, typed_vectors: Tensor) -> Encoded:
    """The reference: no size in it depends on a tensor's values."""
    chunks, length = inputs.chunk_ids.shape
    typed = (inputs.typed_chunk * length + inputs.typed_position, typed_vectors)
    states = _run_stock_layers(encoder, inputs.chunk_ids, inputs.chunk_mask, typed)
    candidates = _run_stock_layers(encoder, inputs.candidate_ids, inputs.candidate_mask, None)
    start = torch.arange(chunks, device=states.device) * length
    return Encoded(states.flatten(0, 1), start, masked_mean(candidates, inputs.candidate_text_mask))


def _rows_to_encode(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Chunks, then candidate rows: their ids, masks and option-text masks, and how far each row is read."""
    width = max(inputs.chunk_ids.shape[1], inputs.candidate_ids.shape[1])

    def stack(*parts: Tensor) -> Tensor:
        return torch.cat([F.pad(part, (0, width - part.shape[1])) for part in parts])

    mask = stack(inputs.chunk_mask, inputs.candidate_mask)
    text_mask = stack(torch.zeros_like(inputs.chunk_mask), inputs.candidate_text_mask)
    read = mask | text_mask
    read[inputs.key_chunk[inputs.key_mask], inputs.key_position[inputs.key_mask]] = True
    read[inputs.typed_chunk, inputs.typed_position] = True
    read[torch.arange(len(inputs.chunk_ids), device=read.device), inputs.question_length] = True
    lengths = (read * torch.arange(1, width + 1, device=read.device)).amax(1)
    lengths[len(inputs.chunk_ids) :] *= inputs.candidate_text_mask.any(1)
    return stack(inputs.chunk_ids, inputs.candidate_ids), mask, text_mask, lengths


def encode_packed(encoder: Any, inputs: Inputs, typed_vectors: Tensor) -> Encoded:
    """Chunks and candidate rows share one pass. A candidate row with an empty text mask costs nothing."""
    ids, mask, text_mask, lengths = _rows_to_encode(inputs)
    packing = pack(lengths)
    tokens = (packing.row, packing.position)
    run_layer = PackedLayers(encoder, packing, mask[tokens])
    states = encoder.embeddings(input_ids=ids[tokens])
    for number, layer in enumerate(encoder.layers):
        if number == encoder.config.injection_layer and len(typed_vectors):
            states = _add_rows(states, packing.start[inputs.typed_chunk] + inputs.typed_position, typed_vectors)
        states = run_layer(layer, states)
    states = encoder.final_norm(states)

    chunks, is_text = len(inputs.chunk_ids), text_mask[tokens]
    totals = states.new_zeros(len(inputs.candidate_ids), states.shape[1], dtype=torch.float32)
    totals = totals.index_add(0, packing.row[is_text] - chunks, states[is_text].float())
    options = totals / inputs.candidate_text_mask.sum(1, keepdim=True).clamp(min=1)
    return Encoded(states, packing.start[:chunks], options.to(states.dtype))


def gather_records(encoded: Encoded, inputs: Inputs, question_positions: int) -> tuple[Rows, Rows, Rows]:
    """Each record's context tokens, question tokens (averaged over its chunks) and options."""
    states, start = encoded.states, encoded.chunk_start
    tokens = F.embedding((start[inputs.key_chunk] + inputs.key_position) * inputs.key_mask, states)

    position = torch.arange(1, question_positions + 1, device=states.device)
    asked = position <= inputs.question_length[:, None]  # C x Q
    by_chunk = F.embedding((start[:, None] + position) * asked, states).float() * asked[..., None]
    records = inputs.decision_type.shape[0]
    totals = _add_rows(by_chunk.new_zeros(records, by_chunk[0].numel()), inputs.chunk_record, by_chunk.flatten(1))
    counts = _add_rows(by_chunk.new_zeros(records, question_positions), inputs.chunk_record, asked)
    question = totals.view(records, question_positions, -1) / counts.clamp(min=1)[..., None]
    return (
        Rows(tokens, inputs.key_mask),
        Rows(question.to(states.dtype), counts > 0),
        Rows(F.embedding(inputs.candidate_index, encoded.options), inputs.candidate_present),
    )
