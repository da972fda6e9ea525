"""Reads the rows of a table or of JSON Lines as documents."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from triptych.errors import UserError
from triptych.files.cells import cell_value
from triptych.files.tables import Table, is_table
from triptych.files.text import place, try_json_lines
from triptych.options import FileOptions
from triptych.retrieval.documents.columns import DOCUMENT_IDS, PLAIN_IDS, ColumnRoles, report_all
from triptych.retrieval.documents.metadata import plain_metadata, shared_metadata
from triptych.retrieval.documents.passages import Document, Passage, checked_id, checked_text, new_passage
from triptych.retrieval.documents.splitting import lines_of, split_text
from triptych.retrieval.settings import CorpusColumns

TEXTS = ("text", "contents")
OTHER_TEXTS = ("content", "body", "passage", "document", "context", "abstract", "page_content", "chunk")
FIRST_RELEASE_IDS = ("_id", "id", "docid", "qid", "query_id")  # the only columns that version 0.1 took ids from
# Each of these is the row's own id in some tables. In others it points elsewhere, as a review's product_id does.
POSSIBLE_ID = re.compile(
    r"(abstract|article|comment|content|context|entry|faq|file|issue|item|message|note|page|paper|paragraph|post"
    r"|product|record|review|row|section|sentence|snippet|text|ticket)_?id|key|sku"
)
SAMPLE_ROWS = 1000
SAMPLE_CHARACTERS = 2**24

Row = Mapping[str, object]


def _sample(rows: Iterator[tuple[int, Row | UserError]]) -> list[tuple[int, Row | UserError]]:
    sample, characters = [], 0
    for line, row in islice(rows, SAMPLE_ROWS):
        sample.append((line, row))
        if isinstance(row, UserError):
            continue
        characters += sum(len(value) for value in row.values() if isinstance(value, str))
        if characters > SAMPLE_CHARACTERS:
            break
    return sample


def _looks_like_ids(name: str, sample: Sequence[Row]) -> bool:
    values = [row.get(name) for row in sample]
    return all(isinstance(value, str | int) and value != "" for value in values) and len(set(values)) == len(values)


def _roles(columns: ColumnRoles, named: CorpusColumns, sample: Sequence[Row]) -> ColumnRoles:
    columns.give_named("text", named.text_column, "--text-column")
    columns.give_named("title", named.title_column, "--title-column")
    columns.give_named("id", named.id_column, "--id-column")
    columns.give_first("text", TEXTS)
    columns.give_only("text", OTHER_TEXTS, "--text-column")
    columns.require("text", TEXTS, "--text-column")
    columns.give_first("title", ["title"])
    columns.give_first("id", [*PLAIN_IDS, "docid"])
    columns.give_only("id", DOCUMENT_IDS, "--id-column")
    columns.give_first("id", ["qid", "query_id"])  # a corpus of questions
    # A possible id is taken only if it is the first column, and none of its values recurs in the first rows.
    first = columns.names[0]
    if "id" not in columns.roles and first in columns.free(POSSIBLE_ID) and _looks_like_ids(first, sample):
        columns.give("id", [first])
    return columns


def _former_id(row: Row) -> str | None:
    """The id that version 0.1 gave the row, if it could read it."""
    given = next((row[key] for key in FIRST_RELEASE_IDS if key in row), None)
    title, text = row.get("title") or "", row.get("text", row.get("contents"))
    if given is not None:
        return str(given)
    return Passage("", title, text).content_id() if isinstance(title, str) and isinstance(text, str) else None


def row_document(
    name: object, title: object, text: object, metadata: Row, where: str, limit: int | None = None
) -> Document:
    """Without a `name`, its id is a digest. A text of more than `limit` characters is cut into passages."""
    whole = new_passage(title, text, where)
    name = checked_id(name, where) or whole.id
    fields = plain_metadata(metadata, where)
    if limit is None or len(whole.text) <= limit or not whole.text.strip():
        return Document(name, [Passage(name, whole.title, whole.text, metadata=fields)], where)
    pieces = list(split_text(lines_of(whole.text), limit))
    fields = shared_metadata(fields, len(pieces), where)
    passages = [
        Passage(f"{name}#{number}", whole.title[:limit], piece.text, document=name, metadata=fields)
        for number, piece in enumerate(pieces, 1)
    ]
    return Document(name, passages, where)


def _document(row: Row, columns: ColumnRoles, where: str, limit: int | None) -> Document:
    title, id_column = columns.one_for("title"), columns.one_for("id")
    parts = [row[name] for name in columns.all_for("text")]
    if len(parts) > 1:
        parts = ["\n\n".join(checked_text(part, "a passage's text", where) for part in parts if part)]
    others = {name: row[name] for name in columns.all_for("metadata")}
    document = row_document(
        row[id_column] if id_column else None, row[title] if title else "", parts[0], others, where, limit
    )
    former = _former_id(row)
    is_whole = document.passages[0].id == document.id
    return document._replace(former_id=former) if is_whole and former != document.id else document


class _Layouts:
    """The roles of the columns. A table has one layout, and JSON Lines one for each set of fields."""

    def __init__(self, named: CorpusColumns, sample: Sequence[Row], must_have_named: bool = True) -> None:
        self.named, self.sample, self.must_have_named = named, sample, must_have_named
        self.known: dict[tuple[str, ...], ColumnRoles] = {}

    def columns(self, row: Row, where: str | Path) -> ColumnRoles:
        if tuple(row) not in self.known:
            columns = _roles(ColumnRoles(where, row, self.must_have_named and not self.known), self.named, self.sample)
            columns.give("metadata", columns.unused())
            self.known[tuple(row)] = columns
        return self.known[tuple(row)]

    def report(self, path: Path) -> None:
        layouts = list(self.known.values())
        for layout in layouts:
            layout.path = path
        has_ids = any(layout.one_for("id") for layout in layouts)
        report_all(layouts, "" if has_ids else "The ids are digests; --id-column can name a column of ids.")


def _rows(
    path: Path, files: FileOptions, required: Sequence[str], likely: Sequence[str]
) -> Iterator[tuple[int, Row | UserError]]:
    if not is_table(path, files):
        yield from try_json_lines(path, files.encoding)
        return
    for line, row in Table(path, required, files, (*likely, *TEXTS, *OTHER_TEXTS)).try_rows():
        yield line, row if isinstance(row, UserError) else {name: cell_value(cell) for name, cell in row.items()}


def try_row_documents(
    path: Path, files: FileOptions, named: CorpusColumns, limit: int | None, must_have_named: bool = True
) -> Iterator[tuple[int, Document | UserError]]:
    """Each row's line, and its document or its fault. A fault of the whole file is raised.

    Without `must_have_named`, the flags that name columns apply only if the file has those columns.
    """
    rows = _rows(path, files, named.text_column if must_have_named else (), named.text_column)
    sample, in_table = _sample(rows), is_table(path, files)
    layouts = _Layouts(named, [row for _, row in sample if not isinstance(row, UserError)], must_have_named)
    for line, row in chain(sample, rows):
        if isinstance(row, UserError):
            yield line, row
            continue
        where = place(path, line)
        try:
            document: Document | UserError = _document(
                row, layouts.columns(row, path if in_table else where), where, limit
            )
        except UserError as error:
            if not layouts.known:  # not even the first row has a text
                raise
            document = error
        yield line, document
    layouts.report(path)


def row_documents(path: Path, files: FileOptions, named: CorpusColumns, limit: int | None) -> Iterator[Document]:
    """The first bad row raises its error."""
    for _, document in try_row_documents(path, files, named, limit):
        if isinstance(document, UserError):
            raise document
        yield document


def given_documents(rows: Iterable[Row | str], named: CorpusColumns) -> Iterator[Document]:
    """From texts, or from dicts that are like the objects of JSON Lines."""
    objects = [{"text": row} if isinstance(row, str) else row for row in rows]
    for number, row in enumerate(objects, 1):
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise UserError(f"document {number} must be a text, or a dict whose keys are texts")
    layouts = _Layouts(named, objects[:SAMPLE_ROWS])
    for number, row in enumerate(objects, 1):
        where = f"document {number}"
        yield _document(row, layouts.columns(row, where), where, named.passage_characters if named.cut_rows else None)
