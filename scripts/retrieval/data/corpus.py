"""Streams the documents of a corpus: a BEIR folder, JSON Lines, a table, or text and Markdown files."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from triptych.errors import UserError
from triptych.files.tables import Table, is_table
from triptych.files.text import PathLike, find_file, format_suffix, place, read_json_lines, read_lines
from triptych.options import FileOptions
from triptych.retrieval.data.columns import DOCUMENT_IDS, PLAIN_IDS, Columns, report_all
from triptych.retrieval.data.splitting import split_text
from triptych.retrieval.settings import INDEXING_DEFAULTS, CorpusColumns

MARKDOWN_SUFFIXES = (".md", ".markdown")
TEXT_SUFFIXES = (".txt", ".rst", *MARKDOWN_SUFFIXES)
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
NAMED_FILES = 5

Row = Mapping[str, object]

logger = logging.getLogger(__name__)


class Passage(NamedTuple):
    """What is embedded, and found. One that was cut from a text file knows that file, and its own first line."""

    id: str
    title: str
    text: str
    file: str | None = None
    line: int | None = None

    def for_model(self) -> dict[str, str]:
        return {"title": self.title, "text": self.text}

    def content_id(self) -> str:
        """A digest of the title and the text. It is the id of a passage that was given none."""
        return hashlib.blake2b(json.dumps([self.title, self.text]).encode(), digest_size=12).hexdigest()


class Document(NamedTuple):
    """What is added, replaced and removed as one: a row, or a file with all its passages."""

    id: str
    passages: Sequence[Passage]
    where: str = ""  # for messages
    former_id: str | None = None  # another id that an index may hold this document under, and so must replace


def checked_text(value: object, what: str, where: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{where}: {what} must be a text, not {json.dumps(value, default=str)[:60]}")
    try:
        value.encode()
    except UnicodeError:
        raise UserError(f"{where}: {what} holds half of a surrogate pair, which is not a character") from None
    return str(value)


def checked_id(value: object, where: str) -> str | None:
    if value == "":
        raise UserError(f"{where}: the id is empty")
    return None if value is None else checked_text(str(value) if type(value) is int else value, "the id", where)


def new_passage(title: object, text: object, where: str) -> Passage:
    """Its id is its digest."""
    text = checked_text(text, 'a passage\'s "text"', where)
    passage = Passage("", checked_text(title or "", "a title", where), text)
    return passage._replace(id=passage.content_id())


def _sample(rows: Iterator[tuple[int, Row]]) -> list[tuple[int, Row]]:
    sample, characters = [], 0
    for line, row in islice(rows, SAMPLE_ROWS):
        sample.append((line, row))
        characters += sum(len(value) for value in row.values() if isinstance(value, str))
        if characters > SAMPLE_CHARACTERS:
            break
    return sample


def _looks_like_ids(name: str, sample: Sequence[Row]) -> bool:
    values = [row.get(name) for row in sample]
    return all(isinstance(value, str | int) and value != "" for value in values) and len(set(values)) == len(values)


def _roles(columns: Columns, named: CorpusColumns, sample: Sequence[Row]) -> Columns:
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


def _row_document(row: Row, columns: Columns, where: str) -> Document:
    title, id_column = columns.one_for("title"), columns.one_for("id")
    parts = [row[name] for name in columns.all_for("text")]
    if len(parts) > 1:
        parts = ["\n\n".join(checked_text(part, "a passage's text", where) for part in parts if part)]
    passage = new_passage(row[title] if title else "", parts[0], where)
    name = checked_id(row[id_column] if id_column else None, where) or passage.id
    former = _former_id(row)
    return Document(name, [passage._replace(id=name)], where, None if former == name else former)


def _row_documents(path: Path, files: FileOptions, named: CorpusColumns) -> Iterator[Document]:
    layouts: dict[tuple[str, ...], Columns] = {}  # a table has one, and JSON Lines one for each set of fields
    rows: Iterator[tuple[int, Row]]
    if in_table := is_table(path, files):
        rows = Table(path, named.text_column, files, likely=(*TEXTS, *OTHER_TEXTS)).records()
    else:
        rows = read_json_lines(path, files.encoding)
    sample = _sample(rows)
    for line, row in chain(sample, rows):
        where = place(path, line)
        if tuple(row) not in layouts:
            columns = Columns(path if in_table else where, row, must_have_named=not layouts)
            layouts[tuple(row)] = _roles(columns, named, [row for _, row in sample])
            columns.path = path
        yield _row_document(row, layouts[tuple(row)], where)
    has_ids = any(layout.one_for("id") for layout in layouts.values())
    report_all(list(layouts.values()), "" if has_ids else "The ids are digests; --id-column can name a column of ids.")


def _file_document(path: Path, name: str, files: FileOptions, limit: int) -> Document:
    name = checked_text(name, "the file's name", ascii(str(path)))
    pieces = split_text(read_lines(path, files.encoding), limit, format_suffix(path) in MARKDOWN_SUFFIXES)
    stem = (path.with_suffix("") if path.suffix.lower() == ".gz" else path).stem
    passages = [
        Passage(f"{name}#{number}", piece.heading or stem, piece.text, name, piece.line)
        for number, piece in enumerate(pieces, 1)
    ]
    return Document(name, passages, str(path))


def _folder_documents(folder: Path, files: FileOptions, limit: int) -> Iterator[Document]:
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    visible = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    texts = [name for name in visible if format_suffix(name) in TEXT_SUFFIXES]
    if not texts:
        raise UserError(f"{folder} has no corpus.jsonl, and no file that ends in {', '.join(TEXT_SUFFIXES)}")
    if others := [name.as_posix() for name in visible if format_suffix(name) not in TEXT_SUFFIXES]:
        examples = ", ".join(others[:NAMED_FILES]) + " and others" * (len(others) > NAMED_FILES)
        logger.info("Left out %d files that are neither text nor Markdown: %s.", len(others), examples)
    for name in texts:
        yield _file_document(folder / name, name.as_posix(), files, limit)


def require_corpus(path: PathLike) -> None:
    if not Path(path).exists():
        raise UserError(f"the corpus {path} does not exist")


def read_corpus(
    path: PathLike,
    files: FileOptions,
    passage_characters: int = INDEXING_DEFAULTS.passage_characters,
    columns: CorpusColumns = INDEXING_DEFAULTS,
) -> Iterator[Document]:
    require_corpus(path)
    path = Path(path)
    if path.is_dir():
        beir_corpus = find_file(path / "corpus.jsonl")
        if beir_corpus.is_file():
            return _row_documents(beir_corpus, files, columns)
        return _folder_documents(path, files, passage_characters)
    if format_suffix(path) in TEXT_SUFFIXES and not is_table(path, files):
        return iter([_file_document(path, path.name, files, passage_characters)])
    return _row_documents(path, files, columns)
