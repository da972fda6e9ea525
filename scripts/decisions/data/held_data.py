"""Lets a list, a DataFrame or a Dataset stand where a file does, so that one reader serves all of them."""

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from triptych.errors import UserError, checking
from triptych.files.cells import to_cell
from triptych.files.text import PARQUET_SUFFIX, HeldFile, PathLike, held_file
from triptych.mimir.processing_context import DataFrame, RequestError, frame_rows
from triptych.mimir.processing_requests import frame_requests

Data = PathLike | Iterable[str | Mapping[str, object]] | DataFrame


def _plain(value: Any) -> object:
    """For what JSON has no spelling: NumPy's arrays and numbers, and dates."""
    return value.tolist() if hasattr(value, "tolist") else to_cell(value)


def _table(name: str, names: Sequence[object], rows: Sequence[Sequence[object]]) -> HeldFile:
    import pyarrow as pa  # slow to import
    import pyarrow.parquet as pq

    def column(values: list[object]) -> pa.Array:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, from_pandas=True)
        return pa.array(list(map(to_cell, values)))  # it mixes types

    columns = [column([row[index] for row in rows]) for index in range(len(names))]
    pq.write_table(pa.table(columns, names=list(map(str, names))), content := io.BytesIO())
    return held_file(name, content.getvalue(), PARQUET_SUFFIX, len(rows))


def _items(data: Any) -> list[Any]:
    if isinstance(data, DataFrame):
        with checking(refusal=RequestError):
            return list(frame_requests(data))
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise UserError(f"the data must be a path, a list, a DataFrame or one Dataset, not a {type(data).__name__}")
    if hasattr(data, "to_frame"):  # a Series, which has its own ways to spell an empty cell
        return [cell for (cell,) in frame_rows(data.to_frame())]
    # A Dataset stores a class as its number, and -1 where there is none.
    features = getattr(data, "features", None) or {}
    classes = {key: dict(enumerate(kind.names)) for key, kind in features.items() if hasattr(kind, "int2str")}
    return [row | {key: classes[key].get(row[key]) for key in classes} if classes else row for row in data]


def as_file(data: Data) -> PathLike:
    """Texts, and requests with a "context", are read as JSON Lines are. Any other rows make a table."""
    if isinstance(data, str | os.PathLike):
        return data
    name, items = f"the {type(data).__name__}", _items(data)
    keys = list(dict.fromkeys(key for item in items if isinstance(item, Mapping) for key in item))
    are_requests = "context" in keys and ("decision" in keys or not hasattr(data, "shape"))  # which a table has
    if keys and not are_requests and all(isinstance(item, Mapping) for item in items):
        return _table(name, keys, [list(map(item.get, keys)) for item in items])
    objects = (item if isinstance(item, Mapping) else {"context": item if item == item else None} for item in items)
    lines = (json.dumps(dict(item), default=_plain) + "\n" for item in objects)
    return held_file(name, "".join(lines).encode(), ".jsonl")
