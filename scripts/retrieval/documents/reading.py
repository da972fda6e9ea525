"""Reads one file as a document. A kind's library is imported only when it is needed."""

from importlib import import_module
from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import MEBIBYTE, is_packed, open_bytes
from triptych.retrieval.documents.content import Content
from triptych.retrieval.documents.embedded_data import without_data
from triptych.retrieval.documents.file_kinds import TEXT, Kind, kind_of_file
from triptych.retrieval.documents.listing.secret_files import PRIVATE_KEY
from triptych.retrieval.documents.metadata import shared_metadata
from triptych.retrieval.documents.passages import Document, Passage, checked_text
from triptych.retrieval.documents.splitting import split_text


class KeyFile(UserError):
    """A file of text or settings that holds a private key, whatever its name."""


def _require_within_limit(path: Path, kind: Kind) -> None:
    size, limit = path.stat().st_size, kind.max_mebibytes * MEBIBYTE
    if size <= limit and is_packed(path) and path.is_file():
        with open_bytes(path) as file:
            size = file.seek(limit + 1)  # this unpacks no further than that, and keeps nothing
    if size > limit:
        raise UserError(f"{path} is larger than the limit of {kind.max_mebibytes} MiB for {kind.name} files")


def file_document(path: Path, name: str, encoding: str, limit: int, keep_keys: bool = False) -> Document:
    """`name` is its id, and `limit` the most characters in a passage. A file of no known kind is read as text."""
    name, kind = checked_text(name, "the file's name", ascii(str(path))), kind_of_file(path) or TEXT
    _require_within_limit(path, kind)
    content: Content = import_module(f".{kind.reader}", __package__).read(path, encoding)
    if not keep_keys and kind.reader == TEXT.reader and PRIVATE_KEY.search("".join(content.lines)):
        raise KeyFile(f"{path} holds a private key")
    title = content.title[:limit] or (path.with_suffix("") if is_packed(path) else path).stem
    pieces = list(split_text(without_data(content.lines, keep_keys), limit, content.headings))
    shared = shared_metadata(content.metadata, len(pieces), str(path))
    passages = []
    for number, piece in enumerate(pieces, 1):
        line, page, cell = content.origin(piece.line)
        metadata = shared if cell is None else shared | {"cell": cell}
        heading = piece.heading or title
        if head := content.table_heads.get(piece.line):  # the names of the columns lie in an earlier passage
            heading = f"{heading}: {head}"[:limit]
        passages.append(Passage(f"{name}#{number}", heading, piece.text, name, line, page=page, metadata=metadata))
    return Document(name, passages, str(path))
