"""A request's context as segments of text, each with the numbers and dates that it spells.

A *segment* is one passage, one table row, a table's *head* (its caption and header), or one `key: value` field.
The wording of each, and which spellings count as numbers and dates, are part of what the weights were trained on.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from numbers import Integral, Real
from typing import NamedTuple, Protocol, runtime_checkable


class RequestError(ValueError):
    """A request's context, decision, task or label is malformed or too large. The message names the part at fault."""


MAX_STATE_DEPTH = 100
CELL_SEPARATOR = " | "
FIELD_KINDS = ("text", "number", "category", "datetime", "list")

_NUMBER = re.compile(r"([-+−]?)[$€£]?((?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?)%?")
_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
_MONTHS = {form: number for number, name in enumerate(_MONTH_NAMES, 1) for form in (name, name[:3])} | {"sept": 9}
_DAY, _MONTH, _YEAR = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?", r"(?P<month>[a-z]+)\.?", r"(?P<year>[0-9]{4})"
_DATES = (
    re.compile(rf"{_YEAR}-(?P<month>[0-9]{{2}})-(?P<day>[0-9]{{2}})"),
    re.compile(rf"{_MONTH} {_DAY}, {_YEAR}"),
    re.compile(rf"{_DAY} {_MONTH},? {_YEAR}"),
)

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
    is_null: bool = False  # a field with no value


@runtime_checkable
class DataFrame(Protocol):
    """What is used of a pandas DataFrame. This folder does not import pandas."""

    columns: Iterable[object]

    def astype(self, dtype: type) -> "DataFrame": ...
    def notna(self) -> "DataFrame": ...
    def where(self, condition: "DataFrame", other: None) -> "DataFrame": ...
    def itertuples(self, index: bool, name: None) -> Iterator[tuple[object, ...]]: ...


def frame_rows(frame: DataFrame) -> Iterator[tuple[object, ...]]:
    """Its rows, with None for each empty cell, which pandas spells as NaN, NaT or NA."""
    return frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)


def read_number(text: str) -> float | None:
    """Reads `-$1,200.5`, `7%` and the like. Round brackets, as in accounts, flip the sign."""
    text = text.strip()
    bracketed = text.startswith("(") and text.endswith(")")
    match = _NUMBER.fullmatch(text[1:-1].strip() if bracketed else text)
    if not match:
        return None
    size = float(match[2].replace(",", ""))
    if not math.isfinite(size):
        return None
    return -size if bracketed != (match[1] in ("-", "−")) else size


def read_date(text: str) -> datetime | None:
    """Reads `2026-03-04`, `March 4, 2026` and `4th Mar 2026`. A date that does not exist is no date."""
    text = " ".join(text.lower().split())
    for pattern in _DATES:
        if match := pattern.fullmatch(text):
            month = int(match["month"]) if match["month"].isdigit() else _MONTHS.get(match["month"], 0)
            try:
                return datetime(int(match["year"]), month, int(match["day"]))
            except ValueError:
                return None
    return None


def write_number(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < 1e15 else repr(number)


def write_datetime(moment: datetime) -> str:
    return moment.replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")


def read_segments(context: object) -> Iterator[Segment]:
    """Passages, then tables, then fields. It is lazy, so that a caller can stop at a context that is too large."""
    parts, count = _parts(context), 0
    for index, passage in enumerate(_list(parts.get("passages"), "passages")):
        for segment in _passage(passage, f"passages[{index}]"):
            count += 1
            yield segment
    for index, table in enumerate(_list(parts.get("tables"), "tables")):
        for segment in _table(table, f"tables[{index}]", count):
            count += 1
            yield segment
    for index, field in enumerate(_list(parts.get("fields"), "fields")):
        yield _explicit_field(field, f"fields[{index}]")
    if "state" in parts:
        yield from _flatten(parts["state"], "", 0)


def _parts(context: object) -> Mapping[str, object]:
    if isinstance(context, str):
        return {"passages": [context]}
    if isinstance(context, list | tuple):
        return {"passages": context}
    if isinstance(context, DataFrame):
        return {"tables": [context]}
    if isinstance(context, Mapping):
        return context if context.keys() <= {"passages", "tables", "fields", "state"} else {"state": context}
    raise RequestError(f"context must be a text, a list of texts or an object, not {type(context).__name__}")


def _list(value: object, where: str) -> Sequence[object]:
    if value is not None and not isinstance(value, list | tuple):
        raise RequestError(f"{where} must be a list, not {type(value).__name__}")
    return value or ()


def _text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{where} must be a text, not {type(value).__name__}")
    return value


def _object(
    value: object, where: str, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> Mapping[str, object]:
    if not isinstance(value, Mapping) or not set(required) <= value.keys():
        raise RequestError(f"{where} must be an object with {', '.join(required)}")
    if unknown := [key for key in value if key not in required + optional]:
        raise RequestError(f"{where} has the unknown key {unknown[0]!r}; it takes {', '.join(required + optional)}")
    return value


def finite_number(value: object, where: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise RequestError(f"{where} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise RequestError(f"{where} is not a finite number")
    return number


def as_moment(value: object, where: str) -> datetime:
    if isinstance(value, date):
        return value if isinstance(value, datetime) else datetime.combine(value, time())
    try:
        return datetime.fromisoformat(_text(value, where))
    except ValueError:
        raise RequestError(f"{where} must be an ISO date or time, not {value!r}") from None


def _passage(passage: object, where: str) -> Iterator[Segment]:
    passage = _object({"text": passage} if isinstance(passage, str) else passage, where, ("text",), ("title",))
    text = _text(passage["text"], f"{where}.text")
    if passage.get("title"):
        text = f"{_text(passage['title'], f'{where}.title')}\n{text}"
    if text.strip():
        yield Segment(where, text)


def _cell(cell: object, where: str) -> tuple[str, list[Value]]:
    """A table cell's text, and the number or date that it holds."""
    if cell is None:
        return "", []
    if isinstance(cell, bool):
        return str(cell).lower(), []
    if isinstance(cell, str):
        return cell, [value for value in (read_number(cell), read_date(cell)) if value is not None]
    if isinstance(cell, date):
        moment = as_moment(cell, where)
        return write_datetime(moment), [datetime.combine(moment.date(), time())]
    if isinstance(cell, Mapping):
        _object(cell, where, ("text",), ("number", "date"))
        values: list[Value] = []
        if cell.get("number") is not None:
            values.append(finite_number(cell["number"], f"{where}.number"))
        if cell.get("date") is not None:
            values.append(as_moment(cell["date"], f"{where}.date"))
        return _text(cell["text"], f"{where}.text"), values
    number = finite_number(cell, where)
    return str(cell) if isinstance(cell, Integral | Decimal) else write_number(number), [number]


def _table(table: object, where: str, first_index: int) -> Iterator[Segment]:
    """`first_index` is the number of segments before this table's."""
    if isinstance(table, DataFrame):
        table = {"header": [str(name) for name in table.columns], "rows": list(frame_rows(table))}
    table = _object(table, where, ("rows",), ("header", "caption"))
    header = [_cell(name, f"{where}.header")[0] for name in _list(table.get("header"), f"{where}.header")]
    caption = _text(table.get("caption") or "", f"{where}.caption")
    head_text = "\n".join(filter(None, [caption, CELL_SEPARATOR.join(header)]))
    head = first_index if head_text.strip() else None
    if head is not None:
        yield Segment(f"{where}.header", head_text)
    for index, row in enumerate(_list(table["rows"], f"{where}.rows")):
        source = f"{where}.rows[{index}]"
        texts, spans, start = [], list[Span](), 0
        for column, cell in enumerate(_list(row, source)):
            text, values = _cell(cell, f"{source}[{column}]")
            texts.append(text)
            spans.extend(Span(start, start + len(text), value) for value in values if text)
            start += len(text) + len(CELL_SEPARATOR)
        if any(map(str.strip, texts)):
            yield Segment(source, CELL_SEPARATOR.join(texts), tuple(spans), head)


def _field(source: str, key: str, text: str, value: Value | None = None) -> Segment:
    line = f"{key}: {text}"
    return Segment(source, line, () if value is None else (Span(len(line) - len(text), len(line), value),))


def _null_field(source: str, key: str) -> Segment:
    return Segment(source, f"{key}: null", is_null=True)


def _explicit_field(field: object, where: str) -> Segment:
    """A field that states its own kind, so that its text is never searched for a number or a date."""
    field = _object(field, where, ("key", "kind", "value"))
    key, kind, value = _text(field["key"], f"{where}.key"), field["kind"], field["value"]
    source, at_value = f"fields.{key}", f"{where}.value"
    if kind not in FIELD_KINDS:
        raise RequestError(f"{where}.kind must be one of {', '.join(FIELD_KINDS)}, not {kind!r}")
    if value is None:
        return _null_field(source, key)
    if kind == "number":
        number = finite_number(value, at_value)
        return _field(source, key, write_number(number), number)
    if kind == "datetime":
        moment = as_moment(value, at_value)
        return _field(source, key, value if isinstance(value, str) else write_datetime(moment), moment)
    if kind == "list":
        return _field(source, key, ", ".join(_text(item, at_value) for item in _list(value, at_value)))
    return _field(source, key, _text(value, at_value))


def _flatten(value: object, key: str, depth: int) -> Iterator[Segment]:
    """One field for each leaf of a JSON value, with keys like `orders[0].total`."""
    source = f"state.{key}" if key and not key.startswith("[") else f"state{key}"
    if depth > MAX_STATE_DEPTH:
        raise RequestError(f"state is nested more than {MAX_STATE_DEPTH} deep")
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}" if key else str(name), depth + 1)
    elif isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):
            yield _field(source, key, ", ".join(value))
        else:
            for index, inner in enumerate(value):
                yield from _flatten(inner, f"{key}[{index}]", depth + 1)
    elif value is None:
        yield _null_field(source, key)
    elif isinstance(value, bool):
        yield _field(source, key, str(value).lower())
    elif isinstance(value, str):
        yield _field(source, key, value, read_date(value))
    elif isinstance(value, date):
        moment = as_moment(value, source)
        yield _field(source, key, write_datetime(moment), moment)
    else:
        number = finite_number(value, source)
        yield _field(source, key, write_number(number), number)
