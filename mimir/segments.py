"""A request's context as segments of text, each with the numbers and dates that it spells."""

import math
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

from .spellings import read_date, read_number, write_datetime, write_number

MAX_STATE_DEPTH = 100
CELL_SEPARATOR = " | "
FIELD_KINDS = ("text", "number", "category", "datetime", "list")

Value = float | datetime


class Span(NamedTuple):
    """A typed value and the characters that spell it."""

    start: int
    end: int
    value: Value


class Segment(NamedTuple):
    source: str  # where in the context it came from, such as tables[0].rows[3]
    text: str
    spans: tuple[Span, ...] = ()
    head: int | None = None  # for a table row, the index of its table's head segment


def segments_of(context: Any) -> list[Segment]:
    """Passages, then tables, then fields. Raises a ValueError that names the part at fault."""
    parts = _parts(context)
    segments: list[Segment] = []
    for index, passage in enumerate(_list(parts.get("passages"), "passages")):
        segments.extend(_passage(passage, f"passages[{index}]"))
    for index, table in enumerate(_list(parts.get("tables"), "tables")):
        segments.extend(_table(table, f"tables[{index}]", len(segments)))
    for index, field in enumerate(_list(parts.get("fields"), "fields")):
        segments.append(_explicit_field(field, f"fields[{index}]"))
    if "state" in parts:
        segments.extend(_flatten(parts["state"], "", 0))
    return segments


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "itertuples")


def _parts(context: Any) -> Mapping[str, Any]:
    if isinstance(context, str):
        return {"passages": [context]}
    if isinstance(context, list | tuple):
        return {"passages": context}
    if _is_frame(context):
        return {"tables": [context]}
    if isinstance(context, Mapping):
        return context if context.keys() <= {"passages", "tables", "fields", "state"} else {"state": context}
    raise ValueError(f"context must be a text, a list of texts or an object, not {type(context).__name__}")


def _list(value: Any, where: str) -> list[Any]:
    if value is not None and not isinstance(value, list | tuple):
        raise ValueError(f"{where} must be a list, not {type(value).__name__}")
    return list(value or ())


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{where} must be a text, not {type(value).__name__}")
    return value


def _object(value: Any, where: str, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not set(required) <= value.keys():
        raise ValueError(f"{where} must be an object with {', '.join(required)}")
    if unknown := [key for key in value if key not in required + optional]:
        raise ValueError(f"{where} has the unknown key {unknown[0]!r}; it takes {', '.join(required + optional)}")
    return value


def finite_number(value: Any, where: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise ValueError(f"{where} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise ValueError(f"{where} is not a finite number")
    return number


def _moment(value: Any, where: str) -> datetime:
    if isinstance(value, date):
        return value if isinstance(value, datetime) else datetime.combine(value, time())
    try:
        return datetime.fromisoformat(_text(value, where))
    except ValueError:
        raise ValueError(f"{where} must be an ISO date or time, not {value!r}") from None


def _passage(passage: Any, where: str) -> Iterator[Segment]:
    passage = _object({"text": passage} if isinstance(passage, str) else passage, where, ("text",), ("title",))
    text = _text(passage["text"], f"{where}.text")
    if passage.get("title"):
        text = f"{_text(passage['title'], f'{where}.title')}\n{text}"
    if text.strip():
        yield Segment(where, text)


def _cell(cell: Any, where: str) -> tuple[str, list[Value]]:
    if cell is None:
        return "", []
    if isinstance(cell, bool):
        return str(cell).lower(), []
    if isinstance(cell, str):
        return cell, [value for value in (read_number(cell), read_date(cell)) if value is not None]
    if isinstance(cell, date):
        moment = _moment(cell, where)
        return write_datetime(moment), [datetime.combine(moment.date(), time())]
    if isinstance(cell, Mapping):
        _object(cell, where, ("text",), ("number", "date"))
        readers = {"number": finite_number, "date": _moment}
        values: list[Any] = [
            read(cell[key], f"{where}.{key}") for key, read in readers.items() if cell.get(key) is not None
        ]
        return _text(cell["text"], f"{where}.text"), values
    number = finite_number(cell, where)
    return str(cell) if isinstance(cell, Integral | Decimal) else write_number(number), [number]


def _table(table: Any, where: str, first_index: int) -> list[Segment]:
    if _is_frame(table):
        cells = table.astype(object).where(table.notna(), None)  # pandas spells an empty cell as NaN
        table = {"header": [str(name) for name in table.columns], "rows": cells.to_numpy().tolist()}
    _object(table, where, ("rows",), ("header", "caption"))
    header = [_cell(name, f"{where}.header")[0] for name in _list(table.get("header"), f"{where}.header")]
    caption = _text(table.get("caption") or "", f"{where}.caption")
    head_text = "\n".join(filter(None, [caption, CELL_SEPARATOR.join(header)]))
    segments = [Segment(f"{where}.header", head_text)] if head_text.strip() else []
    head = first_index if segments else None
    for index, row in enumerate(_list(table["rows"], f"{where}.rows")):
        source = f"{where}.rows[{index}]"
        texts, spans, start = [], list[Span](), 0
        for column, cell in enumerate(_list(row, source)):
            text, values = _cell(cell, f"{source}[{column}]")
            texts.append(text)
            spans.extend(Span(start, start + len(text), value) for value in values if text)
            start += len(text) + len(CELL_SEPARATOR)
        if any(map(str.strip, texts)):
            segments.append(Segment(source, CELL_SEPARATOR.join(texts), tuple(spans), head))
    return segments


def _field(source: str, key: str, text: str, value: Value | None = None) -> Segment:
    line = f"{key}: {text}"
    return Segment(source, line, () if value is None else (Span(len(line) - len(text), len(line), value),))


def _explicit_field(field: Any, where: str) -> Segment:
    _object(field, where, ("key", "kind", "value"))
    key, kind, value = _text(field["key"], f"{where}.key"), field["kind"], field["value"]
    source, at_value = f"fields.{key}", f"{where}.value"
    if kind not in FIELD_KINDS:
        raise ValueError(f"{where}.kind must be one of {', '.join(FIELD_KINDS)}, not {kind!r}")
    if kind == "number":
        number = finite_number(value, at_value)
        return _field(source, key, write_number(number), number)
    if kind == "datetime":
        moment = _moment(value, at_value)
        return _field(source, key, value if isinstance(value, str) else write_datetime(moment), moment)
    if kind == "list":
        return _field(source, key, ", ".join(_text(item, at_value) for item in _list(value, at_value)))
    return _field(source, key, _text(value, at_value))


def _flatten(value: Any, key: str, depth: int) -> Iterator[Segment]:
    source = f"state.{key}" if key and not key.startswith("[") else f"state{key}"
    if depth > MAX_STATE_DEPTH:
        raise ValueError(f"state is nested more than {MAX_STATE_DEPTH} deep")
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}" if key else str(name), depth + 1)
    elif isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):
            yield _field(source, key, ", ".join(value))
        else:
            for index, inner in enumerate(value):
                yield from _flatten(inner, f"{key}[{index}]", depth + 1)
    elif value is None or isinstance(value, bool):
        yield _field(source, key, "null" if value is None else str(value).lower())
    elif isinstance(value, str):
        yield _field(source, key, value, read_date(value))
    elif isinstance(value, date):
        moment = _moment(value, source)
        yield _field(source, key, write_datetime(moment), moment)
    else:
        number = finite_number(value, source)
        yield _field(source, key, write_number(number), number)
