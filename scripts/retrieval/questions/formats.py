"""Reads the rows of a file of questions, whatever its format: a table, JSON Lines, JSON, SQuAD or plain text."""

import ast
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from triptych.errors import UserError, checking
from triptych.files.shards import read_rows
from triptych.files.tables import Table, is_table
from triptych.files.text import Json, format_suffix, place, read_json, try_objects, until_error
from triptych.options import FileOptions
from triptych.retrieval.documents.tables.columns import name_key
from triptych.retrieval.documents.tables.rows import Row
from triptych.retrieval.questions.labels import is_label
from triptych.retrieval.questions.roles import QUESTIONS, is_known_name
from triptych.retrieval.settings import QueryColumns

LONGEST_PYTHON_LIST = 1_000_000  # characters
_PYTHON_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_LIST_OF_STRINGS = re.compile(rf"\[\s*+(?:(?:{_PYTHON_STRING.pattern})\s*+,?\s*+)*+\]")

PlacedRows = Iterator[tuple[str, Row]]  # each row, after its place for messages

logger = logging.getLogger(__name__)


def list_in_cell(cell: object) -> list[object] | None:
    """The list that a table's cell spells in JSON, Python or NumPy style, if it does. It is parsed, and never run."""
    if not isinstance(cell, str) or not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if _LIST_OF_STRINGS.fullmatch(cell):  # NumPy writes no commas, and Python would join such strings into one
            return [ast.literal_eval(string) for string in _PYTHON_STRING.findall(cell)]
        if len(cell) <= LONGEST_PYTHON_LIST and isinstance(value := ast.literal_eval(cell), list):
            return value
    return None


def _headerless_names(path: Path, rows: Sequence[Sequence[str]], with_passages: bool) -> tuple[str, ...]:
    width = len(rows[0])
    if width == 2 and list_in_cell(rows[0][1]) is not None:
        return ("query", "answers")
    if width == 2 and not with_passages:
        return ("id", "query")
    if width == 3 and all(is_label(cells[2]) for cells in rows[1:] or rows):
        if not is_label(rows[0][2]):
            raise UserError(
                f"{path} seems to have a header, but no column 'query'; name its columns' roles with --query-column, "
                "--passage-column and --label-column"
            )
        return ("query", "passage", "label")
    return ("query", "positive", "negative")[:width]


def _table_rows(path: Path, files: FileOptions, named: QueryColumns, with_passages: bool) -> Iterable[tuple[int, Row]]:
    likely = (name_key(named.query_column), *QUESTIONS) if named.query_column else QUESTIONS
    table = Table(path, (), files, likely)
    is_named = named.query_column or files.columns or format_suffix(path) == ".parquet"
    if is_named or len(table.columns) > (3 if with_passages else 2) or any(map(is_known_name, table.columns)):
        return until_error(table.try_records())
    table.read_without_header([f"column_{number}" for number in range(len(table.columns))])
    rows = {line: list(row.values()) for line, row in table.rows()}
    names = _headerless_names(path, list(rows.values()), with_passages)
    logger.info("%s has no column named query, so it is read without a header, as: %s.", path, ", ".join(names))
    return ((line, dict(zip(names, cells))) for line, cells in rows.items())


def _squad_rows(path: Path, articles: Json) -> PlacedRows:
    layout = f"{path} is not laid out like SQuAD, with data, paragraphs, context and qas"
    with checking(layout, (KeyError, TypeError, AttributeError)):
        for article in articles:
            for paragraph in article["paragraphs"]:
                passage = {"title": article.get("title", "").replace("_", " "), "text": paragraph["context"]}
                for asked in paragraph["qas"]:
                    answers = [answer["text"] for answer in asked["answers"]]
                    row = asked | {"answers": answers, "positive": [passage] if answers else []}
                    yield f"{path}, question {asked.get('id')}", row


def _json_rows(path: Path, files: FileOptions) -> PlacedRows:
    content = read_json(path, files.encoding)
    if isinstance(content, dict) and "data" in content:
        yield from _squad_rows(path, content["data"])
        return
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        if not isinstance(row, dict):
            raise UserError(f"{path}, item {number}: expected an object with a question")
        yield f"{path}, item {number}", row


def question_rows(
    path: Path, shards: Sequence[Path], files: FileOptions, named: QueryColumns, with_passages: bool
) -> PlacedRows:
    """A table of two columns and no header is read as pairs if `with_passages`, and else as ids and questions."""
    if shards or format_suffix(path) == ".arrow":
        return ((place(shard, line), row) for shard in shards or [path] for line, row in read_rows(shard))
    if is_table(path, files):
        rows = _table_rows(path, files, named, with_passages)
    elif format_suffix(path) == ".json":
        return _json_rows(path, files)
    else:
        rows = until_error(try_objects(path, files.encoding, "query"))
    return ((place(path, line), row) for line, row in rows)
