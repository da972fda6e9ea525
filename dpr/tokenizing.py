"""From texts to token rows. Training, indexing and search all come through here, so they see the same tokens."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .configuration_dpr import DPRConfig

Passage = str | Mapping[str, Any]  # a text, or {"title", "text"}

_TOKENIZER_LOCK = threading.Lock()  # a tokenizer keeps its truncation setting between calls


class Tokenized(NamedTuple):
    rows: list[list[int]]
    cut: int  # how many texts were longer than the limit


def _title_and_text(item: Any) -> tuple[str, str]:
    title, text = (item.get("title") or "", item.get("text")) if isinstance(item, Mapping) else ("", item)
    if not isinstance(title, str) or not isinstance(text, str):
        raise ValueError(f"expected a text, or an object with a text and perhaps a title, not {item!r:.80}")
    return title, text


def tokenize(texts: Sequence[Passage], tokenizer: Any, config: DPRConfig, prefix: str, limit: int) -> Tokenized:
    """Text that spells a special token stays text."""
    inputs: list[tuple[str, ...]] = []
    for title, text in map(_title_and_text, texts):
        paired = title and config.title_format == "separator"
        parts = (prefix + title, text) if paired else (prefix + f"{title} {text}".strip(),)
        inputs.append(tuple(part.lower() if config.lower_case else part for part in parts))
    rows: dict[int, list[int]] = {}
    cut = 0
    for size in (1, 2):
        if chosen := [index for index, parts in enumerate(inputs) if len(parts) == size]:
            columns = [[inputs[index][column] for index in chosen] for column in range(size)]
            with _TOKENIZER_LOCK:
                try:
                    batch = tokenizer(*columns, truncation=True, max_length=limit, split_special_tokens=True)
                except TypeError:
                    raise ValueError("a text holds half of a surrogate pair, which is not a character") from None
            rows.update(zip(chosen, batch["input_ids"]))
            cut += sum(bool(encoding.overflowing) for encoding in batch.encodings)
    return Tokenized([rows[index] for index in range(len(inputs))], cut)


def batches_by_length(rows: Sequence[Sequence[int]], batch_tokens: int) -> Iterator[list[int]]:
    """Indices of rows, longest first, in groups that waste little on padding and hold about `batch_tokens`."""
    group: list[int] = []
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        if group:
            width = len(rows[group[0]])
            padded = width * (len(group) + 1)
            if padded > batch_tokens or (len(rows[index]) < 0.8 * width and padded > batch_tokens / 4):
                yield group
                group = []
        group.append(index)
    if group:
        yield group


def pad(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device, torch.long)
