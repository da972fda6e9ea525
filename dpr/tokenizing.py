"""Turns texts into rows of token ids. Training, indexing and search all come through here, so they see the same."""

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import BatchEncoding, PreTrainedTokenizerBase

from .configuration_dpr import DPRConfig, DPRError, Side
from .inputs import Texts, each_text, titled_text

# These four lengths are in characters.
AMPLE_TOKEN = 32  # a text with at most this many for each token of the limit is simply tokenised whole
READ_AT_ONCE = 2**14
FAR = 2**18  # text this far ahead is taken not to change a token, even if no word has ended on the way
MARGIN = 512  # what is kept on either side of a place where a text is cut

_TOKENIZER_LOCK = threading.Lock()  # a tokenizer keeps its truncation setting between calls


class Tokenized(NamedTuple):
    rows: list[list[int]]
    cut: int  # how many texts were longer than the limit


def _run(tokenizer: PreTrainedTokenizerBase, *texts: str | Sequence[str], **settings: object) -> BatchEncoding:
    with _TOKENIZER_LOCK:
        try:
            # With split_special_tokens, a text that spells "[SEP]" stays plain text.
            return tokenizer(*texts, split_special_tokens=True, verbose=False, **settings)
        except TypeError:
            raise DPRError("a text holds half of a surrogate pair, which is not a character") from None


def _tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> BatchEncoding:
    return _run(tokenizer, text, add_special_tokens=False, truncation=False, return_offsets_mapping=True)


def _without_long_stretches(text: str, offsets: Sequence[tuple[int, int]]) -> str:
    """Takes the middle out of each huge token, such as an unknown word, and of each huge gap between two tokens."""
    edges = sorted({0, len(text), *(edge for span in offsets for edge in span)})
    stretches = (text[start:end] for start, end in pairwise(edges))
    return "".join(part if len(part) <= 2 * MARGIN else part[:MARGIN] + part[-MARGIN:] for part in stretches)


def _go_on_alike(tokenizer: PreTrainedTokenizerBase, one: str, other: str) -> bool:
    """Whether two texts have the same tokens and words. An added letter shows if only one ends inside a word."""
    first, second = _tokens(tokenizer, one + "a"), _tokens(tokenizer, other + "a")
    return first["input_ids"] == second["input_ids"] and first.word_ids() == second.word_ids()


def _shortened(text: str, tokenizer: PreTrainedTokenizerBase, limit: int) -> str:
    """A shorter text that has the same first `limit + 1` tokens.

    A tokenizer works through a whole text before it truncates, at some 200 bytes of memory for each character.
    """
    if len(text) <= AMPLE_TOKEN * limit or tokenizer.truncation_side != "right":
        return text
    kept, read = "", 0
    while read < len(text):
        step = max(len(kept), READ_AT_ONCE)
        kept, read = kept + text[read : read + step], read + step
        tokens = _tokens(tokenizer, kept)
        words, offsets = tokens.word_ids(), tokens["offset_mapping"]
        if len(words) <= limit:
            shorter = _without_long_stretches(kept, offsets)
            if shorter != kept and _go_on_alike(tokenizer, shorter, kept):
                kept = shorter
            continue
        # Words are tokenised one by one. Reading on can change only the last word, and where the one before it ends.
        end = offsets[limit][1]
        if words[limit] < words[-1] - 1 or len(kept) - end > FAR or read >= len(text):
            shorter = kept[: end + MARGIN]
            is_alike = _tokens(tokenizer, shorter)["input_ids"][: limit + 1] == tokens["input_ids"][: limit + 1]
            return shorter if is_alike else kept
    return kept


def _shortened_pair(title: str, text: str, tokenizer: PreTrainedTokenizerBase, limit: int) -> tuple[str, str]:
    """A pair is truncated by which of the two has more tokens, so the longer one has to stay the longer one."""
    if max(len(title), len(text)) <= AMPLE_TOKEN * limit:
        return title, text
    needed = max(limit, len(_tokens(tokenizer, min(title, text, key=len))["input_ids"]))
    if len(title) <= len(text):
        return title, _shortened(text, tokenizer, needed)
    return _shortened(title, tokenizer, needed), text


def tokenize(
    texts: Texts, tokenizer: PreTrainedTokenizerBase, config: DPRConfig, side: Side, prefix: str, limit: int
) -> Tokenized:
    """One row for each text, in order, with its special tokens and at most `limit` tokens in all."""

    def cased(text: str) -> str:
        return text.lower() if config.lower_case else text

    singles: dict[int, tuple[str]] = {}  # both by the text's place
    pairs: dict[int, tuple[str, str]] = {}  # a title and a text, which the tokenizer joins with its separator
    for number, item in enumerate(each_text(texts, side)):
        title, text = titled_text(item, side, number)
        if title and config.title_format == "separator":
            pairs[number] = _shortened_pair(cased(prefix + title), cased(text), tokenizer, limit)
        else:
            singles[number] = (_shortened(cased(prefix + f"{title} {text}".strip()), tokenizer, limit),)
    rows: dict[int, list[int]] = {}
    cut = 0
    for group in (singles, pairs):
        if group:
            columns = map(list, zip(*group.values()))
            batch = _run(tokenizer, *columns, truncation=True, max_length=limit)
            rows.update(zip(group, batch["input_ids"]))
            cut += sum(bool(encoding.overflowing) for encoding in batch.encodings)
    return Tokenized([rows[number] for number in range(len(rows))], cut)


def pad(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The token ids and the attention mask, each rows x the longest row's length."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device, torch.long)
