"""Reads what a caller passes as texts: one text, a list, a DataFrame, a Series or a Dataset.

Like tokenizing.py, this imports neither torch nor transformers, so that a search can start without them.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cache
from typing import Literal, NamedTuple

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


class TitledText(NamedTuple):
    title: str
    text: str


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


def titled_text(item: Text, side: Side, number: int) -> TitledText:
    """`number` is the item's place among the texts, for the message if it is no text."""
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
    return TitledText(title, text)
