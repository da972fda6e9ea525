"""Runs the ModernBERT encoder over chunks and candidate rows, and gathers each record's vectors for the head.

There are two paths, with the same results. The padded path calls the stock layers on padded rows. It is the
reference, and the one that exports. The packed path spends nothing on padding: it sorts rows into buckets of nearly
equal length, and lays their N tokens end to end. The linear maps then see one N x E matrix, and attention sees each
bucket as a view of that matrix. inputs.py explains the terms and the letters.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import ModernBertModel
from transformers.models.modernbert.modeling_modernbert import ModernBertEncoderLayer

from .head import Rows
from .inputs import Inputs
from .layers import attend, masked_mean

BUCKET_FILL = 0.9  # a row fills at least this share of its bucket's length


class Encoded(NamedTuple):
    states: Tensor  # N x E: the chunks' tokens, row after row
    chunk_start: Tensor  # C: where each chunk begins among them
    options: Tensor  # U x E: one vector for each candidate row
    hidden_states: tuple[Tensor, ...] | None = None  # the chunks before each layer and after the last, C x L x E each


def add_rows(target: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Adds each of `rows` to the row of `target` that `index` names. An index may repeat."""
    return target.scatter_add(0, index[:, None].expand_as(rows), rows.to(target.dtype))


def pooled_tokens(encoder: ModernBertModel, text_mask: Tensor) -> Tensor:
    """U x M: the tokens whose mean is an option's vector. With the match path that is [CLS], as for a context."""
    if not encoder.config.match:
        return text_mask
    return text_mask.any(1, keepdim=True) & (torch.arange(text_mask.shape[1], device=text_mask.device) == 0)


def attention_mask(valid: Tensor, window: int | None) -> Tensor:
    """Rows x 1 x (1 or L) x L, true where a token may attend. `window` is how far it reaches to either side.

    A padding token may have no real token in reach. It attends to everything, since an empty softmax gives NaN.
    """
    allowed = valid[:, None, None]
    if window is not None:
        position = torch.arange(valid.shape[1], device=valid.device)
        allowed = allowed & ((position[:, None] - position).abs() <= window)
    return allowed | ~allowed.any(-1, keepdim=True)


def _run_stock_layers(
    encoder: ModernBertModel,
    ids: Tensor,
    mask: Tensor,
    typed: tuple[Tensor, Tensor] | None,
    kept: list[Tensor] | None = None,
) -> Tensor:
    """`typed` is each typed value's token, counted across rows, and its vector. `kept` collects the layers' inputs."""
    config = encoder.config
    states = encoder.embeddings(input_ids=ids)
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    for number, layer in enumerate(encoder.layers):
        if typed is not None and number == config.injection_layer:
            states = add_rows(states.flatten(0, 1), *typed).view_as(states)
        if kept is not None:
            kept.append(states)
        window = config.local_attention // 2 if layer.attention_type == "sliding_attention" else None
        bias = torch.where(attention_mask(mask, window), 0.0, -torch.inf).to(states.dtype)
        rotation = encoder.rotary_emb(states, positions, layer.attention_type)
        states = layer(states, attention_mask=bias, position_embeddings=rotation)
    return encoder.final_norm(states)


def has_layer_hooks(encoder: ModernBertModel) -> bool:
    """The packed path calls the parts of a layer, so it would miss a hook on a whole layer or its attention."""
    skipped = (module for layer in encoder.layers for module in (layer, layer.attn))
    return any(module._forward_hooks or module._forward_pre_hooks or hasattr(module, "_hf_hook") for module in skipped)


def encode_padded(
    encoder: ModernBertModel, inputs: Inputs, typed_vectors: Tensor, keep_states: bool = False
) -> Encoded:
    """No size in here depends on a tensor's values, which is what `torch.export` needs."""
    chunks, length = inputs.chunk_ids.shape
    typed = (inputs.typed_chunk * length + inputs.typed_position, typed_vectors)
    kept: list[Tensor] = []
    states = _run_stock_layers(encoder, inputs.chunk_ids, inputs.chunk_mask, typed, kept if keep_states else None)
    candidates = _run_stock_layers(encoder, inputs.candidate_ids, inputs.candidate_mask, None)
    start = torch.arange(chunks, device=states.device) * length
    options = masked_mean(candidates, pooled_tokens(encoder, inputs.candidate_text_mask))
    return Encoded(states.flatten(0, 1), start, options, (*kept, states) if keep_states else None)


class Packing(NamedTuple):
    buckets: list[tuple[int, int]]  # (rows, length) of each
    row: Tensor  # N: the row that each packed token comes from
    position: Tensor  # N: its position there
    start: Tensor  # rows: where each row begins among the packed tokens


def pack(lengths: Tensor) -> Packing:
    """Plans where the tokens of rows with these lengths go. Rows of length 0 are left out."""
    ordered, order = lengths.sort(descending=True, stable=True)
    buckets: list[tuple[int, int]] = []
    for length in ordered[ordered > 0].tolist():
        if buckets and length >= BUCKET_FILL * buckets[-1][1]:
            buckets[-1] = (buckets[-1][0] + 1, buckets[-1][1])
        else:
            buckets.append((1, length))
    bucket_lengths = lengths.new_tensor([length for rows, length in buckets for _ in range(rows)])  # one for each row
    order = order[: len(bucket_lengths)]
    tokens_before = bucket_lengths.cumsum(0) - bucket_lengths
    start = torch.zeros_like(lengths).scatter(0, order, tokens_before)  # back in the rows' own order
    row = order.repeat_interleave(bucket_lengths)
    position = torch.arange(len(row), device=row.device) - start[row]
    return Packing(buckets, row, position, start)


class PackedLayers:
    """Applies ModernBERT layers to one packing's tokens; holds the masks and rotations that the layers share."""

    def __init__(self, encoder: ModernBertModel, packing: Packing, valid: Tensor) -> None:
        self.encoder = encoder
        self.buckets = packing.buckets
        self.sizes = [rows * length for rows, length in packing.buckets]
        by_bucket = [part.view(shape) for part, shape in zip(valid.split(self.sizes), self.buckets)]
        self.masks, self.rotations = {}, {}
        for kind in set(encoder.config.layer_types):
            window = encoder.config.local_attention // 2 if kind == "sliding_attention" else None
            self.masks[kind] = [self._mask(part, window) for part in by_bucket]
            cos, sin = encoder.rotary_emb(valid.float(), packing.position[None], kind)
            # Rotary embedding swaps a head's halves and negates the first. That sign is put into the sines, once.
            first, second = sin.chunk(2, dim=-1)
            self.rotations[kind] = (cos[0, :, None, None], torch.cat([-first, second], dim=-1)[0, :, None, None])

    @staticmethod
    def _mask(valid: Tensor, window: int | None) -> Tensor | None:
        """None where every token may attend to every other, which lets attention use its fastest kernel."""
        if window is not None and valid.shape[1] > window + 1:
            return attention_mask(valid, window)
        return None if valid.all() else attention_mask(valid, None)

    def __call__(self, layer: ModernBertEncoderLayer, states: Tensor) -> Tensor:
        if self.encoder.gradient_checkpointing and self.encoder.training:
            return checkpoint(self._run, layer, states, use_reentrant=False)
        return self._run(layer, states)

    def _run(self, layer: ModernBertEncoderLayer, states: Tensor) -> Tensor:
        """What the stock layer computes, on N x E packed tokens."""
        attention = layer.attn
        projected = attention.Wqkv(layer.attn_norm(states)).view(len(states), 3, -1, attention.head_dim)
        queries_keys, values = projected.split([2, 1], dim=1)
        cos, signed_sin = (part.to(projected.dtype) for part in self.rotations[layer.attention_type])
        queries_keys = torch.addcmul(queries_keys * cos, queries_keys.roll(attention.head_dim // 2, -1), signed_sin)
        parts = (part.split(self.sizes) for part in (*queries_keys.unbind(1), values.squeeze(1)))
        dropout = attention.attention_dropout if attention.training else 0.0
        mixed = []
        for shape, mask, *query_key_value in zip(self.buckets, self.masks[layer.attention_type], *parts):
            query, key, value = (part.unflatten(0, shape).transpose(1, 2) for part in query_key_value)
            result = attend(query, key, value, mask, dropout)
            mixed.append(result.transpose(1, 2).reshape(-1, states.shape[1]))
        states = states + attention.out_drop(attention.Wo(torch.cat(mixed)))
        return states + layer.mlp(layer.mlp_norm(states))


def _rows_to_encode(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Stacks the chunks on the candidate rows. Returns the ids, the mask, the option-text mask and the lengths."""
    width = max(inputs.chunk_ids.shape[1], inputs.candidate_ids.shape[1])

    def stack(*parts: Tensor) -> Tensor:
        return torch.cat([F.pad(part, (0, width - part.shape[1])) for part in parts])

    mask = stack(inputs.chunk_mask, inputs.candidate_mask)
    text_mask = stack(torch.zeros_like(inputs.chunk_mask), inputs.candidate_text_mask)
    # A row must be encoded up to the last token that anything reads, even if its mask calls that token padding.
    read = mask | text_mask
    read[inputs.key_chunk[inputs.key_mask], inputs.key_position[inputs.key_mask]] = True
    read[inputs.typed_chunk, inputs.typed_position] = True
    read[torch.arange(len(inputs.chunk_ids), device=read.device), inputs.question_length] = True
    lengths = (read * torch.arange(1, width + 1, device=read.device)).amax(1)
    lengths[len(inputs.chunk_ids) :] *= inputs.candidate_text_mask.any(1)  # a row with no option text is skipped
    return stack(inputs.chunk_ids, inputs.candidate_ids), mask, text_mask, lengths


def encode_packed(encoder: ModernBertModel, inputs: Inputs, typed_vectors: Tensor) -> Encoded:
    """Chunks and candidate rows share one pass. A candidate row with an empty text mask costs nothing."""
    inputs = inputs._replace(candidate_text_mask=pooled_tokens(encoder, inputs.candidate_text_mask))
    ids, mask, text_mask, lengths = _rows_to_encode(inputs)
    packing = pack(lengths)
    tokens = (packing.row, packing.position)
    run_layer = PackedLayers(encoder, packing, mask[tokens])
    states = encoder.embeddings(input_ids=ids[tokens])
    for number, layer in enumerate(encoder.layers):
        if number == encoder.config.injection_layer and len(typed_vectors):
            states = add_rows(states, packing.start[inputs.typed_chunk] + inputs.typed_position, typed_vectors)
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
    # `F.embedding(index, rows)` is `rows[index]`. Padding looks up row 0, and the masks hide it.
    key_index = (start[inputs.key_chunk] + inputs.key_position) * inputs.key_mask  # R x S
    tokens = F.embedding(key_index, states)

    position = torch.arange(1, question_positions + 1, device=states.device)
    asked = position <= inputs.question_length[:, None]  # C x question_positions: true inside the question
    question_index = (start[:, None] + position) * asked
    by_chunk = F.embedding(question_index, states).float() * asked[..., None]
    records = inputs.decision_type.shape[0]
    totals = add_rows(by_chunk.new_zeros(records, by_chunk[0].numel()), inputs.chunk_record, by_chunk.flatten(1))
    counts = add_rows(by_chunk.new_zeros(records, question_positions), inputs.chunk_record, asked)
    question = totals.view(records, question_positions, -1) / counts.clamp(min=1)[..., None]
    return (
        Rows(tokens, inputs.key_mask),
        Rows(question.to(states.dtype), counts > 0),
        Rows(F.embedding(inputs.candidate_index, encoded.options), inputs.candidate_present),
    )
