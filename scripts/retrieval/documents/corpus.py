"""Streams the documents of a corpus: a folder of files, one file, a table, JSON Lines, or a BEIR folder.

The library that reads a kind of file is imported only when it is needed.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from triptych.errors import UserError
from triptych.files.tables import is_table
from triptych.files.text import PathLike, find_file, format_suffix, is_packed, unpacked_name, until_error
from triptych.options import FileOptions
from triptych.retrieval.documents.content import content_of
from triptych.retrieval.documents.embedded_data import without_data
from triptych.retrieval.documents.file_kinds import ROW_SUFFIXES, TEXT, kind_of_file
from triptych.retrieval.documents.listing.folders import SECRET, LeftOut, Listing, printable_name, report_left_out
from triptych.retrieval.documents.listing.globs import Globs
from triptych.retrieval.documents.listing.secret_files import PRIVATE_KEY
from triptych.retrieval.documents.metadata import shared_metadata
from triptych.retrieval.documents.passages import Document, Passage, checked_text
from triptych.retrieval.documents.splitting import split_text
from triptych.retrieval.documents.tables.columns import NoColumn
from triptych.retrieval.documents.tables.rows import try_row_documents
from triptych.retrieval.settings import INDEXING_DEFAULTS, CorpusColumns

BEIR_FILES = ("corpus.jsonl", "queries.jsonl", "qrels")
NO_TEXT_COLUMN = "no column 'text'; `dpr index --text-column` can name another"
NAMED_ROWS = 10  # of a file's bad rows, this many are described, and the others only numbered

logger = logging.getLogger(__name__)


class KeyFile(UserError):
    """A file of text or settings that holds a private key, whatever its name."""


def file_document(path: Path, name: str, encoding: str, limit: int, keep_keys: bool = False) -> Document:
    """`name` is its id, and `limit` the most characters in a passage. A file of no known kind is read as text."""
    name, kind = checked_text(name, "the file's name", ascii(str(path))), kind_of_file(path) or TEXT
    content = content_of(path, kind, encoding)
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


def _reason(error: Exception, path: Path) -> str:
    """The error's message, without the path that it starts with."""
    if isinstance(error, UserError):
        return printable_name(str(error).removeprefix(str(path)).lstrip(":, "))
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be read ({error.strerror})"
    return printable_name(f"cannot be read ({type(error).__name__}: {error})")


def _in_folder(row: Document, name: str, line: int) -> Document:
    """Two tables may use the same ids, so those of a table in a folder start with its path."""
    document = f"{name}#{row.id}"
    passages = [replace(p, id=f"{name}#{p.id}", file=name, line=line, document=document) for p in row.passages]
    return Document(document, passages, row.where)


class FolderReader:
    """Reads the files of a listing, one by one. `left_out` has all that were not listed, or not read wholly."""

    def __init__(self, listing: Listing, files: FileOptions, settings: CorpusColumns) -> None:
        self._listing, self._files, self._settings = listing, files, settings
        self.left_out = list(listing.left_out)
        self.has_given_text = False

    def _table(self, path: Path, stored: str) -> Iterator[Document]:
        """The bad rows are raised as one error, once the others have been given."""
        contents: dict[str, int] = {}  # by id, a hash of the row's passages
        faults: list[str] = []
        repeats = 0
        for line, row in try_row_documents(path, self._files, self._settings, must_have_named=False):
            if isinstance(row, Document) and row.id not in contents:
                contents[row.id] = hash(tuple(row.passages))
                yield _in_folder(row, stored, line)
            elif isinstance(row, Document) and contents[row.id] == hash(tuple(row.passages)):
                repeats += 1
            else:
                if isinstance(row, Document):
                    row = UserError(f"{row.where}: the id {row.id!r} belongs to an earlier, different row")
                faults.append(_reason(row, path) if len(faults) < NAMED_ROWS else f"line {line}")
        if repeats:
            logger.warning("%s: %d rows repeat an earlier row's id, title and text, and are read once.", path, repeats)
        if faults:
            raise UserError(f"{len(faults)} of its rows ({'; '.join(faults)})")

    def _whole(self, path: Path, stored: str, keep_keys: bool) -> list[Document]:
        document = file_document(path, stored, self._files.encoding, self._settings.passage_characters, keep_keys)
        return [document] if document.passages else []

    def documents(self, name: str, stored: str) -> Iterator[Document]:
        """`name` is the file's path in the folder, and `stored` is what its documents call it."""
        path, document = self._listing.folder / name, None
        has_rows, keep_keys = format_suffix(name) in ROW_SUFFIXES, self._listing.is_asked_secret(name)
        try:
            for document in self._table(path, stored) if has_rows else self._whole(path, stored, keep_keys):
                self.has_given_text = True
                yield document
            if document is None:
                self.left_out.append(LeftOut(name, "has no text"))
        except (KeyFile, NoColumn) as error:  # neither is a fault, so a search does not name it again
            self.left_out.append(LeftOut(name, SECRET if isinstance(error, KeyFile) else NO_TEXT_COLUMN))
        except Exception as error:  # a library may raise anything on a damaged file, and the others must still be read
            logger.debug("Reading %s failed.", path, exc_info=True)
            self.left_out.append(LeftOut(name, _reason(error, path), failed=True))

    def nothing_to_read(self) -> UserError:
        worst = max(self.left_out, key=lambda entry: entry.failed, default=None)
        example = f" (such as {worst.file}: {worst.reason})" if worst else ""
        return UserError(f"{self._listing.folder} has no corpus.jsonl, and no file that can be read{example}")


class Corpus:
    """A loop gives its documents. After the last, `left_out` has every file of a folder that was not read wholly.

    A file of `questions` is left out if it lies in the folder.
    """

    def __init__(
        self,
        path: PathLike,
        files: FileOptions,
        settings: CorpusColumns = INDEXING_DEFAULTS,
        questions: PathLike | None = None,
    ) -> None:
        require_corpus(path)
        self.path = path = Path(path)
        self.name = path.name  # what the passages call their file, if the corpus is one document
        self._files, self._settings = files, settings
        self.left_out: list[LeftOut] = []
        self.listing: Listing | None = None  # of a folder, unless that is BEIR's
        self._rows = find_file(path / "corpus.jsonl") if path.is_dir() else path  # the file to read, if it has rows
        # Many a corpus of JSON Lines is named .json.
        is_document = not path.is_dir() and kind_of_file(path) is not None and format_suffix(path) != ".json"
        self.is_one_document = is_document and not is_table(path, files)
        if not path.is_dir():
            if settings.include or settings.exclude:
                raise UserError(f"--include and --exclude choose among a folder's files, but {path} is not a folder")
        elif not self._rows.is_file() or settings.include or Globs(settings.exclude).matching(self._rows.name):
            self.listing = Listing(path, settings, questions)
        elif self._rows.resolve().parent != path.resolve():
            raise UserError(f"{self._rows} is a link out of its folder; to read it, name that file as the corpus")
        else:
            reason = f"beside {self._rows.name}; --include '*' reads the whole folder"
            others = (one for one in sorted(path.iterdir()) if unpacked_name(one) not in BEIR_FILES)
            self.left_out = [LeftOut(printable_name(one.name) + "/" * os.path.isdir(one), reason) for one in others]

    def __iter__(self) -> Iterator[Document]:
        path, files, settings = self.path, self._files, self._settings
        if self.is_one_document:
            yield file_document(path, self.name, files.encoding, settings.passage_characters, keep_keys=True)
        elif self.listing is None:
            yield from (document for _, document in until_error(try_row_documents(self._rows, files, settings)))
            report_left_out(self.left_out)
        else:
            reader = FolderReader(self.listing, files, settings)
            for name in self.listing.files:
                yield from reader.documents(name, name)
            self.left_out = reader.left_out
            report_left_out(self.left_out)
            if not reader.has_given_text:
                raise reader.nothing_to_read()


def require_corpus(path: PathLike) -> None:
    if not Path(path).exists():
        raise UserError(f"the corpus {path} does not exist")
