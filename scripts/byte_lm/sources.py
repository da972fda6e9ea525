"""Which files the byte model's commands read, and what they take as a file's bytes.

A packed file stands for its unpacked content, and a data set for the texts of its rows. Any other is read as stored.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from triptych.byte_lm.settings import CorpusOptions
from triptych.errors import UserError
from triptych.files.shards import SHARD_SUFFIXES, of_split, read_rows, report
from triptych.files.text import STANDARD_INPUT, PathLike, format_suffix, open_bytes, place

OTHER_ARCHIVES = (".zip", ".7z", ".tgz")
TEXT_COLUMN = "text"
PERHAPS_ROWS = (".json", ".csv", ".tsv")  # these are data sets only if they have the column of texts

logger = logging.getLogger(__name__)


def name_of(path: PathLike) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def check_exists(path: PathLike, options: CorpusOptions | None = None) -> None:
    """A mistyped name should fail before a large model is loaded. Without `options`, the caller reads no rows."""
    if path != STANDARD_INPUT:
        os.stat(path)
    if options is None and format_suffix(Path(path)) in (".parquet", ".arrow"):
        raise UserError(f"{path} is a data set, whose stored bytes are no text; a plain `score` reads its rows")


def blocks_of(path: PathLike, size: int) -> Generator[bytes, None, None]:
    """The file's bytes in blocks of `size`; only the last may be shorter. The string `-` is standard input."""
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(size), b"")


def as_text(data: bytes) -> str:
    r"""A byte that belongs to no UTF-8 character is written as \xNN."""
    return data.decode("utf-8", "backslashreplace")


def characters_of(data: bytes) -> Iterator[tuple[str, slice]]:
    """Each character as `as_text` writes it, and where its bytes are."""
    start = 0
    for character in data.decode("utf-8", "surrogateescape"):
        own = character.encode("utf-8", "surrogateescape")
        yield as_text(own), slice(start, start + len(own))
        start += len(own)


def text_column_of(path: Path, options: CorpusOptions) -> str | None:
    """The column to read, if the file is a data set. Otherwise its bytes are what counts."""
    suffix, column = format_suffix(path), options.text_column or TEXT_COLUMN
    if options.raw or suffix not in (*SHARD_SUFFIXES, *PERHAPS_ROWS):
        return None
    must_have_it = suffix in SHARD_SUFFIXES or options.text_column is not None
    try:
        _, first = next(read_rows(path), (0, None))
    except UserError as error:
        if must_have_it:
            raise UserError(f"{error}. To read the file's bytes as they are, pass --raw") from None
        return None
    if first is not None and column not in first and must_have_it:
        raise UserError(
            f"{path} has no column {column!r}; it has {', '.join(list(first)[:30])}. Name the column of texts with "
            "--text-column, or pass --raw to read the file's bytes as they are"
        )
    return column if must_have_it or column in (first or ()) else None


def row_texts(path: Path, column: str) -> Iterator[bytes]:
    empty = 0
    for line, row in read_rows(path, column):
        if column not in row or not isinstance(text := row[column], str | None):
            raise UserError(f"{place(path, line)}: the column {column!r} is missing, or is not a text")
        if text:
            yield text.encode("utf-8", "surrogatepass")
        empty += not text
    if empty:
        logger.warning("Left out, as empty: %d rows of %s", empty, path)


def _reason_to_leave_out(path: Path, outputs: Sequence[Path]) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if not path.is_dir():
        return None if path.is_file() else "broken links, pipes or devices"
    if path.resolve() in outputs:
        return "this run's own output"
    return "links to folders (name one as an argument to read it)" if path.is_symlink() else None


def _files_under(folder: Path, outputs: Sequence[Path], left_out: dict[str, list[Path]]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if reason := _reason_to_leave_out(path, outputs):
            left_out[reason].append(path)
        elif path.is_dir():
            yield from _files_under(path, outputs, left_out)
        else:
            yield path


def find_files(paths: Sequence[PathLike], outputs: Sequence[Path] = (), splits: Sequence[str] = ()) -> dict[Path, Path]:
    """The files that `paths` name, and those anywhere below the folders among them. It warns of all that it leaves out.

    The result maps each file's real path to the name under which it was found. `outputs` are folders to leave out.
    With `splits`, a folder that holds a data set gives the shards of one split.
    """
    found: dict[Path, Path] = {}
    left_out: dict[str, list[Path]] = defaultdict(list)
    outputs = [output.resolve() for output in outputs]
    for path in map(Path, paths):
        os.stat(path)  # a missing path raises the usual error, with its name
        if not path.is_dir() and not path.is_file():
            raise UserError(f"{path} is a pipe or device, but training reads at random places; save it to a file first")
        files = list(_files_under(path, outputs, left_out)) if path.is_dir() else [path]
        for file in of_split(path, files, splits) if splits and path.is_dir() else files:
            if found.setdefault(file.resolve(), file) is not file:
                left_out["repeats of files already read"].append(file)
    for reason, skipped in left_out.items():
        report(f"Left out, as {reason}", skipped)
    archives = [name for name in found.values() if name.suffix.lower() in OTHER_ARCHIVES]
    report("Read as stored, since only .gz, .bz2, .xz and .zst files are unpacked", archives)
    return found
