"""Streams the documents of a corpus: a BEIR folder, JSON Lines, a table, or text and Markdown files."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from triptych.errors import UserError
from triptych.files.tables import Table, is_table
from triptych.files.text import PathLike, place, read_json_lines, read_lines
from triptych.options import FileOptions
from triptych.retrieval.data.splitting import split_text
from triptych.retrieval.settings import INDEXING_DEFAULTS

MARKDOWN_SUFFIXES = (".md", ".markdown")
TEXT_SUFFIXES = (".txt", ".rst", *MARKDOWN_SUFFIXES)
ID_KEYS = ("_id", "id", "docid", "qid", "query_id")

logger = logging.getLogger(__name__)


class Passage(NamedTuple):
    id: str
    title: str
    text: str
    file: str | None = None
    line: int | None = None

    def for_model(self) -> dict[str, str]:
        return {"title": self.title, "text": self.text}

    def content_id(self) -> str:
        return hashlib.blake2b(json.dumps([self.title, self.text]).encode(), digest_size=12).hexdigest()


class Document(NamedTuple):
    """What is added, replaced and removed as one: a row, or a file with all its passages."""

    id: str
    passages: Sequence[Passage]
    where: str = ""


def checked_text(value: Any, what: str, where: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{where}: {what} must be a text, not {json.dumps(value)[:60]}")
    try:
        value.encode()
    except UnicodeError:
        raise UserError(f"{where}: {what} holds half of a surrogate pair, which is not a character") from None
    return value


def row_id(row: Mapping[str, Any], where: str) -> str | None:
    value = next((row[key] for key in ID_KEYS if key in row), None)
    if value == "":
        raise UserError(f"{where}: the id is empty")
    return None if value is None else checked_text(str(value) if type(value) is int else value, "the id", where)


def passage_of(value: Any, where: str) -> Passage:
    """From a text, or an object with a text and perhaps a title. Its id is a digest of the two."""
    row = value if isinstance(value, Mapping) else {"text": value}
    text = checked_text(row.get("text", row.get("contents")), 'a passage\'s "text"', where)
    passage = Passage("", checked_text(row.get("title") or "", "a title", where), text)
    return passage._replace(id=passage.content_id())


def _row_documents(path: Path, files: FileOptions) -> Iterator[Document]:
    rows = Table(path, ["text"], files).rows() if is_table(path) else read_json_lines(path, files.encoding)
    for line, row in rows:
        where = place(path, line)
        passage = passage_of(row, where)
        passage = passage._replace(id=row_id(row, where) or passage.id)
        yield Document(passage.id, [passage], where)


def _file_document(path: Path, name: str, files: FileOptions, limit: int) -> Document:
    name = checked_text(name, "the file's name", ascii(str(path)))
    pieces = split_text(read_lines(path, files.encoding), limit, path.suffix.lower() in MARKDOWN_SUFFIXES)
    passages = [Passage(f"{name}#{n}", p.heading or path.stem, p.text, name, p.line) for n, p in enumerate(pieces, 1)]
    return Document(name, passages, str(path))


def _folder_documents(folder: Path, files: FileOptions, limit: int) -> Iterator[Document]:
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    visible = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    texts = [name for name in visible if name.suffix.lower() in TEXT_SUFFIXES]
    if not texts:
        raise UserError(f"{folder} has no corpus.jsonl, and no file that ends in {', '.join(TEXT_SUFFIXES)}")
    if len(texts) < len(visible):
        logger.info("Left out %d files that are neither text nor Markdown.", len(visible) - len(texts))
    for name in texts:
        yield _file_document(folder / name, name.as_posix(), files, limit)


def read_corpus(
    path: PathLike, files: FileOptions, passage_characters: int = INDEXING_DEFAULTS.passage_characters
) -> Iterator[Document]:
    path = Path(path)
    if (path / "corpus.jsonl").is_file():
        return _row_documents(path / "corpus.jsonl", files)
    if path.is_dir():
        return _folder_documents(path, files, passage_characters)
    if path.suffix.lower() in TEXT_SUFFIXES:
        return iter([_file_document(path, path.name, files, passage_characters)])
    return _row_documents(path, files)
