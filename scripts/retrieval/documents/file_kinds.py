"""Reads one file as a document. Its name decides its kind, and a kind's library is imported only when it is needed."""

import stat
from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import format_suffix, open_bytes
from triptych.retrieval.documents.content import MEBIBYTE, Content, file_lines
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
MAX_MEBIBYTES = {"text": 256, "Markdown": 64, "HTML": 64, "PDF": 512, "DOCX": 256, "notebook": 256, "source code": 4}


def kind_of(path: Path) -> str | None:
    return "text" if path.name.lower() in TEXT_NAMES else KINDS.get(format_suffix(path))


def _require_within_limit(path: Path, kind: str) -> None:
    status, limit = path.stat(), MAX_MEBIBYTES[kind] * MEBIBYTE
    size = status.st_size
    if size <= limit and path.suffix.lower() == ".gz" and stat.S_ISREG(status.st_mode):
        with open_bytes(path) as file:
            size = file.seek(limit + 1)  # this unpacks no further than that, and keeps nothing
    if size > limit:
        raise UserError(f"{path} is larger than the limit of {MAX_MEBIBYTES[kind]} MiB for {kind} files")


def _content(path: Path, kind: str, encoding: str) -> Content:
    if kind == "Markdown":
        from triptych.retrieval.documents.markdown_files import read_markdown

        return read_markdown(path, encoding)
    if kind == "PDF":
        from triptych.retrieval.documents.pdf_files import read_pdf

        return read_pdf(path)
    if kind == "HTML":
        from triptych.retrieval.documents.html_files import read_html

        return read_html(path, encoding)
    if kind == "DOCX":
        from triptych.retrieval.documents.docx_files import read_docx

        return read_docx(path)
    if kind == "notebook":
        from triptych.retrieval.documents.notebook_files import read_notebook

        return read_notebook(path)
    if kind == "source code":
        from triptych.retrieval.documents.code_files import read_code

        return read_code(path, encoding, LANGUAGES[format_suffix(path)])
    return Content(file_lines(path, encoding))


def file_document(path: Path, name: str, encoding: str, limit: int) -> Document:
    """`name` is its id, and `limit` the most characters in a passage. A file of no known kind is read as text."""
    name, kind = checked_text(name, "the file's name", ascii(str(path))), kind_of(path) or "text"
    _require_within_limit(path, kind)
    try:
        content = _content(path, kind, encoding)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{path} needs the module {error.name}; install Triptych again, with its requirements"
        ) from None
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
