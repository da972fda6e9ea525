"""From what a caller passes as texts (one text, a list, a DataFrame, a Series or a Dataset) to rows of token ids.

Training, indexing and search all come through here, so they see the same. Nothing here imports torch.
"""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import cache
from typing import Literal, NamedTuple, Protocol

from tokenizers import Encoding, Tokenizer

# ---- Texts ----

Side = Literal["question", "passage"]  # which of the two a text is, and so which tower and prefix it gets
Text = str | Mapping[str, object]  # a plain text, or a row such as {"title": ..., "text": ...}
Texts = Text | Iterable[Text]

# The fields that may hold a row's text. The first one that the row has is used.
TEXT_FIELDS: dict[Side, tuple[str, ...]] = {
    "question": ("query", "question", "text"),
    "passage": ("text", "passage", "contents", "content", "document", "context", "body"),
}

warn_once = cache(logging.getLogger("transformers.dpr_dual").warning)


class DPRError(ValueError):
    """A config, a checkpoint or a text that this model refuses, as opposed to a fault in its code."""


def _fields(names: Iterable[object], side: Side) -> tuple[str | None, str | None]:
    """Which of a row's fields are its title and its text. Case does not matter, but an exact name comes first."""
    texts = [name for name in names if isinstance(name, str)]
    spelled = {name.strip().lower(): name for name in texts} | {name: name for name in texts}
    text = next((name for name in TEXT_FIELDS[side] if name in spelled), None)
    if text is None:
        return None, None
    has_title = text not in ("query", "question")  # a title beside a question is its passage's, as in SQuAD
    return spelled.get("title") if has_title else None, spelled[text]


def _is_series_of_fields(texts: object, side: Side) -> bool:
    """One row of a DataFrame is a Series too, whose index holds the names of the columns."""
    return getattr(texts, "ndim", None) == 1 and hasattr(texts, "keys") and _fields(texts.keys(), side)[1] is not None


def _is_columns(texts: Mapping[str, object], side: Side) -> bool:
    """A slice of a Dataset, and a batch in `Dataset.map`, is a dict with a list for each column."""
    text = _fields(texts, side)[1]
    return text is not None and isinstance(texts[text], list)


def is_single(texts: object, side: Side) -> bool:
    if isinstance(texts, Mapping):
        return not _is_columns(texts, side)
    is_collection = isinstance(texts, Iterable) or hasattr(texts, "__getitem__")  # a torch Dataset has only the second
    return isinstance(texts, str | bytes) or not is_collection or _is_series_of_fields(texts, side)


def _table_rows(table: Mapping[str, Iterable[object]], columns: list[str], side: Side) -> Iterator[Text]:
    title, text = _fields(columns, side)
    if text is None and len(columns) != 1:
        raise DPRError(
            f"a table of {side}s needs a column called one of {', '.join(TEXT_FIELDS[side])}, but it has "
            f"{', '.join(map(str, columns))}; pass the right column by itself"
        )
    used = {"text": text or columns[0]} | ({"title": title} if title else {})
    if unused := [str(name) for name in columns if name not in used.values()]:
        warn_once(f"Encoding {side}s from {' and '.join(used.values())}. Not used: {', '.join(unused)}.")
    cells = [table[name] for name in used.values()]
    plain_cells = [column.to_pylist() if hasattr(column, "to_pylist") else column for column in cells]  # Arrow's
    return (dict(zip(used, row)) for row in zip(*plain_cells))


def each_text(texts: Texts, side: Side) -> Iterable[Text]:
    """A table gives its rows. Looping over a DataFrame itself would give the names of its columns."""
    if is_single(texts, side):
        return [dict(texts) if _is_series_of_fields(texts, side) else texts]  # type: ignore[arg-type, list-item]
    if isinstance(texts, Mapping):
        columns = list(texts)
    else:  # datasets and Arrow have the first attribute; pandas and Polars have the second
        names = getattr(texts, "column_names", None) or getattr(texts, "columns", None)
        if names is None and not isinstance(texts, Iterable) and isinstance(texts, Sized):
            return (texts[row] for row in range(len(texts)))  # a torch Dataset need not refuse a row past its end
        if names is None:
            return texts
        columns = list(names)
    return _table_rows(texts, columns, side)  # type: ignore[arg-type]


def _is_missing(cell: object) -> bool:
    """pandas marks an empty cell with None, NaN or its own NA."""
    return cell is None or (isinstance(cell, float) and cell != cell) or type(cell).__name__ == "NAType"


def titled_text(item: Text, side: Side, number: int) -> tuple[str, str]:
    """The title and the text. `number` is the item's place among the texts, for the message if it is no text."""
    title: object = ""
    text: object = item
    if isinstance(item, Mapping):
        title_field, text_field = _fields(item, side)
        text = item[text_field] if text_field else None
        title = item[title_field] if title_field and not _is_missing(item[title_field]) else ""
    if not isinstance(title, str) or not isinstance(text, str):
        raise DPRError(
            f"{side} {number}: expected a text, or an object with a text and perhaps a title, not {item!r:.80}"
        )
    return title, text


# ---- Tokens ----

# These four lengths are in characters.
AMPLE_TOKEN = 32  # a text with at most this many for each token of the limit is simply tokenised whole
READ_AT_ONCE = 2**14
FAR = 2**18  # text this far ahead is taken not to change a token, even if no word has ended on the way
MARGIN = 512  # what is kept past the last token that counts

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


LEAST_FILL = 0.8  # a row that is shorter than this share of its batch's width would be mostly padding


def batches_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """The rows' indices, longest row first, in batches of one row or of at most `budget` tokens once padded."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batches[-1][0]] if batches else 0
        padded = width * (len(batches[-1]) + 1) if batches else budget + 1
        # A much shorter row starts a new batch too, unless this one is still small.
        if padded > budget or (lengths[index] < LEAST_FILL * width and padded > budget / 4):
            batches.append([])
        batches[-1].append(index)
    return batches
