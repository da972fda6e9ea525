"""Reads the rows of a table or of JSON Lines as documents."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from triptych.errors import UserError
from triptych.files.tables import Table, is_table
from triptych.files.text import place, try_json_lines
from triptych.options import FileOptions
from triptych.retrieval.documents.metadata import plain_metadata, shared_metadata
from triptych.retrieval.documents.passages import Document, Passage, checked_id, checked_text, new_passage
from triptych.retrieval.documents.splitting import lines_of, split_text
from triptych.retrieval.documents.tables.columns import DOCUMENT_IDS, PLAIN_IDS, ColumnRoles, Layouts
from triptych.retrieval.settings import CorpusColumns

TEXTS = ("text", "contents")
OTHER_TEXTS = ("content", "body", "passage", "document", "context", "abstract", "page_content", "chunk")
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
        values = () if isinstance(row, UserError) else row.values()
        characters += sum(len(value) for value in values if isinstance(value, str))
        if characters > SAMPLE_CHARACTERS:
            break
    return sample


def _looks_like_ids(name: str, sample: Sequence[Row]) -> bool:
    values = [row.get(name) for row in sample]
    return all(isinstance(value, str | int) and value != "" for value in values) and len(set(values)) == len(values)


def _roles(columns: ColumnRoles, named: CorpusColumns, sample: Sequence[Row]) -> None:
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
    columns.give("metadata", columns.unused())


def _document(row: Row, columns: ColumnRoles, where: str, named: CorpusColumns) -> Document:
    """A row with no id gets its digest as one. With `cut_rows`, a long text becomes several passages."""
    title_column, id_column, limit = columns.one_for("title"), columns.one_for("id"), named.passage_characters
    parts = [row[name] for name in columns.all_for("text")]
    if len(parts) > 1:
        parts = ["\n\n".join(checked_text(part, "a passage's text", where) for part in parts if part)]
    whole = new_passage(row[title_column] if title_column else "", parts[0], where)
    name = checked_id(row[id_column] if id_column else None, where) or whole.id
    metadata = plain_metadata({key: row[key] for key in columns.all_for("metadata")}, where)
    if not named.cut_rows or len(whole.text) <= limit or not whole.text.strip():
        return Document(name, [Passage(name, whole.title, whole.text, metadata=metadata)], where, row)
    pieces = list(split_text(lines_of(whole.text), limit))
    metadata = shared_metadata(metadata, len(pieces), where)
    passages = [
        Passage(f"{name}#{number}", whole.title[:limit], piece.text, document=name, metadata=metadata)
        for number, piece in enumerate(pieces, 1)
    ]
    return Document(name, passages, where)


def try_row_documents(
    path: Path, files: FileOptions, named: CorpusColumns, must_have_named: bool = True
) -> Iterator[tuple[int, Document | UserError]]:
    """Each row's line, and its document or its fault. A fault of the whole file is raised.

    Without `must_have_named`, the flags that name columns apply only if the file has those columns.
    """
    rows = try_json_lines(path, files.encoding)
    if in_table := is_table(path, files):
        likely = (*named.text_column, *TEXTS, *OTHER_TEXTS)
        rows = Table(path, named.text_column if must_have_named else (), files, likely).try_records()
    sample = _sample(rows)
    good_rows = [row for _, row in sample if not isinstance(row, UserError)]
    layouts = Layouts(partial(_roles, named=named, sample=good_rows), must_have_named)
    for line, row in chain(sample, rows):
        where = place(path, line)
        header = path if in_table else where  # which a fault in the columns is blamed on
        try:
            outcome = row if isinstance(row, UserError) else _document(row, layouts.of(row, header), where, named)
        except UserError as error:
            if not layouts.known:  # not even the first row has a text
                raise
            outcome = error
        yield line, outcome
    has_ids = any(layout.one_for("id") for layout in layouts.known.values())
    layouts.report(path, "" if has_ids else "The ids are digests; --id-column can name a column of ids.")


def given_documents(rows: Iterable[Row | str], named: CorpusColumns) -> Iterator[Document]:
    """From texts, or from dicts that are like the objects of JSON Lines."""
    objects = [{"text": row} if isinstance(row, str) else row for row in rows]
    for number, row in enumerate(objects, 1):
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise UserError(f"document {number} must be a text, or a dict whose keys are texts")
    layouts = Layouts(partial(_roles, named=named, sample=objects[:SAMPLE_ROWS]))
    for number, row in enumerate(objects, 1):
        where = f"document {number}"
        yield _document(row, layouts.of(row, where), where, named)
