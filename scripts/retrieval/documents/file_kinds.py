"""Reads one file as a document. Its name decides its kind, and a kind's library is imported only when it is needed."""

import stat
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from triptych.errors import UserError
from triptych.files.text import MEBIBYTE, format_suffix, open_bytes
from triptych.retrieval.documents.content import Content
from triptych.retrieval.documents.metadata import shared_metadata
from triptych.retrieval.documents.passages import Document, Passage, checked_text
from triptych.retrieval.documents.splitting import split_text

# By Pygments' name for each language.
_SUFFIXES_OF_LANGUAGE = {
    "bash": ".sh .bash .zsh", "c": ".c", "cpp": ".h .cc .cpp .cxx .hh .hpp .cu .cuh", "csharp": ".cs", "css": ".css",
    "dart": ".dart", "elixir": ".ex .exs", "go": ".go", "haskell": ".hs", "java": ".java",
    "javascript": ".js .jsx .mjs .cjs", "julia": ".jl", "kotlin": ".kt .kts", "lua": ".lua", "perl": ".pl .pm",
    "php": ".php", "powershell": ".ps1", "protobuf": ".proto", "python": ".py .pyi", "r": ".r", "ruby": ".rb",
    "rust": ".rs", "scala": ".scala", "sql": ".sql", "swift": ".swift", "terraform": ".tf", "typescript": ".ts .tsx",
    "zig": ".zig",
}  # fmt: skip
LANGUAGES = {suffix: language for language, suffixes in _SUFFIXES_OF_LANGUAGE.items() for suffix in suffixes.split()}
KINDS = {
    ".txt": "text", ".rst": "text", ".md": "Markdown", ".markdown": "Markdown", ".mdx": "Markdown", ".pdf": "PDF",
    ".html": "HTML", ".htm": "HTML", ".xhtml": "HTML", ".docx": "DOCX", ".ipynb": "notebook",
    **dict.fromkeys(LANGUAGES, "source code"),
}  # fmt: skip
TEXT_NAMES = ("readme", "license", "changelog", "notice", "makefile", "dockerfile")


class Reader(NamedTuple):
    module: str  # in this package. Its `read(path, encoding)` gives the file's Content
    max_mebibytes: int


READERS = {
    "text": Reader("text_files", 256),
    "Markdown": Reader("markdown_files", 64),
    "HTML": Reader("html_files", 64),
    "PDF": Reader("pdf_files", 512),
    "DOCX": Reader("docx_files", 256),
    "notebook": Reader("notebook_files", 256),
    "source code": Reader("code_files", 4),
}


def kind_of(path: Path) -> str | None:
    return "text" if path.name.lower() in TEXT_NAMES else KINDS.get(format_suffix(path))


def _require_within_limit(path: Path, kind: str) -> None:
    status, limit = path.stat(), READERS[kind].max_mebibytes * MEBIBYTE
    size = status.st_size
    if size <= limit and path.suffix.lower() == ".gz" and stat.S_ISREG(status.st_mode):
        with open_bytes(path) as file:
            size = file.seek(limit + 1)  # this unpacks no further than that, and keeps nothing
    if size > limit:
        raise UserError(f"{path} is larger than the limit of {limit // MEBIBYTE} MiB for {kind} files")


def file_document(path: Path, name: str, encoding: str, limit: int) -> Document:
    """`name` is its id, and `limit` the most characters in a passage. A file of no known kind is read as text."""
    name, kind = checked_text(name, "the file's name", ascii(str(path))), kind_of(path) or "text"
    _require_within_limit(path, kind)
    content: Content = import_module(f".{READERS[kind].module}", __package__).read(path, encoding)
    title = content.title[:limit] or (path.with_suffix("") if path.suffix.lower() == ".gz" else path).stem
    pieces = list(split_text(content.lines, limit, content.headings))
    shared = shared_metadata(content.metadata, len(pieces), str(path))
    passages = []
    for number, piece in enumerate(pieces, 1):
        line, page, cell = content.origin(piece.line)
        metadata = shared if cell is None else shared | {"cell": cell}
        heading = piece.heading or title
        passages.append(Passage(f"{name}#{number}", heading, piece.text, name, line, page=page, metadata=metadata))
    return Document(name, passages, str(path))
