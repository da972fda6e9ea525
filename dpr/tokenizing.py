"""Turns texts into rows of token ids. Training, indexing and search all come through here, so they see the same."""

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

from tokenizers import Encoding, Tokenizer

from .inputs import DPRError, Side, Texts, each_text, titled_text

# These four lengths are in characters.
AMPLE_TOKEN = 32  # a text with at most this many for each token of the limit is simply tokenised whole
READ_AT_ONCE = 2**14
FAR = 2**18  # text this far ahead is taken not to change a token, even if no word has ended on the way
MARGIN = 512  # what is kept on either side of a place where a text is cut

_TOKENIZER_LOCK = threading.Lock()  # a tokenizer keeps its truncation setting between calls


class Tokenized(NamedTuple):
    rows: list[list[int]]
    cut: int  # how many texts were longer than the limit


class FastTokenizer(Protocol):
    """The parts of a transformers tokenizer that are used here."""

    backend_tokenizer: Tokenizer
    truncation_side: str


class TextRules(Protocol):
    """The parts of a `DPRConfig` that are used here."""

    lower_case: bool
    title_format: str


def _run(tokenizer: FastTokenizer, texts: Sequence[str | tuple[str, ...]], limit: int | None = None) -> list[Encoding]:
    """With a `limit`, the texts get their special tokens and are truncated. transformers resets these settings."""
    backend = tokenizer.backend_tokenizer
    with _TOKENIZER_LOCK:
        backend.encode_special_tokens = True  # so a text that spells "[SEP]" stays plain text
        backend.no_padding()
        backend.no_truncation()
        if limit is not None:
            backend.enable_truncation(limit, direction=tokenizer.truncation_side)
        try:
            return backend.encode_batch(list(texts), add_special_tokens=limit is not None)
        except TypeError:
            raise DPRError("a text holds half of a surrogate pair, which is not a character") from None


def _tokens(tokenizer: FastTokenizer, text: str) -> Encoding:
    return _run(tokenizer, [text])[0]


def _without_long_stretches(text: str, offsets: Sequence[tuple[int, int]]) -> str:
    """Takes the middle out of each huge token, such as an unknown word, and of each huge gap between two tokens."""
    edges = sorted({0, len(text), *(edge for span in offsets for edge in span)})
    stretches = (text[start:end] for start, end in pairwise(edges))
    return "".join(part if len(part) <= 2 * MARGIN else part[:MARGIN] + part[-MARGIN:] for part in stretches)


def _go_on_alike(tokenizer: FastTokenizer, one: str, other: str) -> bool:
    """Whether two texts have the same tokens and words. An added letter shows if only one ends inside a word."""
    first, second = _tokens(tokenizer, one + "a"), _tokens(tokenizer, other + "a")
    return first.ids == second.ids and first.word_ids == second.word_ids


def _shortened(text: str, tokenizer: FastTokenizer, limit: int) -> str:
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
        words, offsets = [word or 0 for word in tokens.word_ids], tokens.offsets
        if len(words) <= limit:
            shorter = _without_long_stretches(kept, offsets)
            if shorter != kept and _go_on_alike(tokenizer, shorter, kept):
                kept = shorter
            continue
        # Words are tokenised one by one. Reading on can change only the last word, and where the one before it ends.
        end = offsets[limit][1]
        if words[limit] < words[-1] - 1 or len(kept) - end > FAR or read >= len(text):
            shorter = kept[: end + MARGIN]
            is_alike = _tokens(tokenizer, shorter).ids[: limit + 1] == tokens.ids[: limit + 1]
            return shorter if is_alike else kept
    return kept


def _shortened_pair(title: str, text: str, tokenizer: FastTokenizer, limit: int) -> tuple[str, str]:
    """A pair is truncated by which of the two has more tokens, so the longer one has to stay the longer one."""
    if max(len(title), len(text)) <= AMPLE_TOKEN * limit:
        return title, text
    needed = max(limit, len(_tokens(tokenizer, min(title, text, key=len)).ids))
    if len(title) <= len(text):
        return title, _shortened(text, tokenizer, needed)
    return _shortened(title, tokenizer, needed), text


def tokenize(
    texts: Texts, tokenizer: FastTokenizer, config: TextRules, side: Side, prefix: str, limit: int
) -> Tokenized:
    """One row for each text, in order, with its special tokens and at most `limit` tokens in all."""

    def cased(text: str) -> str:
        return text.lower() if config.lower_case else text

    prepared: list[str | tuple[str, str]] = []  # a pair is a title and a text, which the tokenizer joins
    for number, item in enumerate(each_text(texts, side)):
        title, text = titled_text(item, side, number)
        if title and config.title_format == "separator":
            prepared.append(_shortened_pair(cased(prefix + title), cased(text), tokenizer, limit))
        else:
            prepared.append(_shortened(cased(prefix + f"{title} {text}".strip()), tokenizer, limit))
    encodings = _run(tokenizer, prepared, limit)
    return Tokenized([one.ids for one in encodings], sum(bool(one.overflowing) for one in encodings))
