"""Turns a row's other fields, or a file's properties, into metadata that can be stored as JSON."""

import json
import logging
import math
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from itertools import accumulate
from pathlib import PurePath
from uuid import UUID

from triptych.errors import UserError
from triptych.files.text import Json
from triptych.retrieval.documents.passages import Metadata

MAX_DEPTH = 100
MAX_SHARED_CHARACTERS = 16_384

logger = logging.getLogger(__name__)


def whole_characters(text: str) -> str:
    """JSON and PDF can hold half of a surrogate pair, which UTF-8 cannot. It becomes a question mark."""
    return text.encode(errors="replace").decode()


def _plain(value: object, where: str, depth: int) -> Json:
    if depth > MAX_DEPTH:
        raise UserError(f"{where}: the metadata is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, date | time):
        return value.isoformat() if value == value else None  # pandas' missing date is not equal to itself
    if isinstance(value, UUID | PurePath | Decimal):
        return whole_characters(str(value))
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return _plain(value.tolist(), where, depth + 1)
    if isinstance(value, Mapping):
        return {whole_characters(str(key)): _plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where, depth + 1) for item in value]
    raise UserError(f"{where}: metadata must be JSON values, but it holds a {type(value).__name__}")


def plain_metadata(fields: Mapping[str, object], where: str) -> Metadata:
    """BEIR and LangChain put a row's fields in an object called `metadata`. Those come up one level, if they can."""
    others = {name: value for name, value in fields.items() if name != "metadata"}
    inner = fields.get("metadata")
    if isinstance(inner, Mapping) and not others.keys() & inner:
        fields = others | dict(inner)
    return _plain(fields, where, 0)


def shared_metadata(metadata: Metadata, passages: int, where: str) -> Metadata:
    """Each passage stores a copy, so a long document with long metadata would cost the product of the two lengths."""
    if passages < 2 or not metadata:
        return metadata
    sizes = {name: len(json.dumps({name: value}, ensure_ascii=False)) for name, value in metadata.items()}
    smallest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)[::-1]  # of two equals, the later is kept
    totals = accumulate(sizes[name] for name in smallest_first)
    if dropped := {name for name, total in zip(smallest_first, totals) if total > MAX_SHARED_CHARACTERS}:
        logger.warning(
            "%s: the metadata of a document with several passages may have %d characters, so it is kept without %s.",
            where, MAX_SHARED_CHARACTERS, ", ".join(sorted(dropped)),
        )  # fmt: skip
    return {name: value for name, value in metadata.items() if name not in dropped}
