"""Lines of text and JSON from users' files, with errors that name the place. Any file may be packed."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeVar

from triptych.errors import UserError

MAX_LINE_CHARACTERS = 2**24
MEBIBYTE = 2**20
ALWAYS_UNPACKED_BYTES = 256 * MEBIBYTE
MAX_PACKING_RATIO = 100  # real tables and texts shrink to between a third and a thirtieth
STANDARD_INPUT = "-"
WORKBOOK_SUFFIX, PARQUET_SUFFIX = ".xlsx", ".parquet"
PackedFile: TypeAlias = gzip.GzipFile | bz2.BZ2File | lzma.LZMAFile
_PACKINGS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd"}
_OPENS_A_DOCUMENT = re.compile(r"\s*([\[{]\s*$|\[\s*{)")
# The encoding that each byte-order mark names. UTF-32's marks come first, since one of them starts like UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a byte that it cannot decode

RowT = TypeVar("RowT")
PathLike = str | Path
Json: TypeAlias = Any  # whatever a file holds; its shape is known only once the caller has checked it


class HeldFile(str):
    """A file's name, with its unpacked content in memory. It stands wherever a path does, and can be read again."""

    content: bytes
    suffix: str
    length: int  # if it is a table made of a caller's rows, how many they were


def held_file(name: PathLike, content: bytes, suffix: str, length: int = 0) -> HeldFile:
    held = HeldFile(name)
    held.content, held.suffix, held.length = content, suffix, length
    return held


def hold(path: PathLike) -> HeldFile:
    """The file as it is now, even if it is a pipe or changes later."""
    if isinstance(path, HeldFile):
        return path
    with open_seekable(path) if is_packed(path) else open_bytes(path) as file:
        return held_file(path, file.read(), format_suffix(path))


def is_packed(path: PathLike) -> bool:
    return Path(path).suffix.lower() in _PACKINGS


def unpacked_name(path: PathLike) -> str:
    """The file's own name in lower case, less a suffix such as `.gz`. A Path would double the time to list a folder."""
    stem, dot, suffix = (name := os.path.basename(path).lower()).rpartition(".")
    return stem if stem and dot + suffix in _PACKINGS else name


def format_suffix(path: PathLike) -> str:
    """The suffix that tells a file's format, in lower case: `.csv` for both `a.CSV` and `a.csv.gz`."""
    return path.suffix if isinstance(path, HeldFile) else os.path.splitext(unpacked_name(path))[1]


def find_file(path: Path) -> Path:
    """`path`, or the same name with a suffix such as `.gz` if only that file exists."""
    return next(filter(Path.exists, (Path(f"{path}{suffix}") for suffix in ("", *_PACKINGS))), path)


def place(path: PathLike, line: int) -> str:
    return f"{path}, {'row' if format_suffix(path) in (WORKBOOK_SUFFIX, PARQUET_SUFFIX) else 'line'} {line}"


def some_of(items: Sequence[object], most: int = 30, separator: str = ", ") -> str:
    return separator.join(map(str, items[:most])) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def _unpacker(packing: str) -> tuple[Callable[[PathLike], PackedFile], type[Exception]]:
    """What opens such a file, and the error of its decoder."""
    if packing == "zstd":
        zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        longest_window = {zstd.DecompressionParameter.window_log_max: 31}  # public dumps are packed with --long=31
        return partial(zstd.ZstdFile, options=longest_window), zstd.ZstdError
    if packing == "xz":
        return lzma.LZMAFile, lzma.LZMAError
    return gzip.GzipFile if packing == "gzip" else bz2.BZ2File, zlib.error


@contextmanager
def open_bytes(path: PathLike) -> Iterator[io.BufferedReader | PackedFile]:
    """A file's content, unpacked if its name ends in .gz, .bz2, .xz or .zst. The path `-` is standard input."""
    if isinstance(path, HeldFile):
        yield io.BufferedReader(io.BytesIO(path.content))
        return
    if not is_packed(path):
        from_pipe = path == STANDARD_INPUT
        with open(sys.stdin.fileno() if from_pipe else path, "rb", closefd=not from_pipe) as file:
            yield file
        return
    packing = _PACKINGS[Path(path).suffix.lower()]
    opener, decoder_error = _unpacker(packing)
    try:
        with opener(path) as unpacked:
            yield unpacked
    except (OSError, EOFError, decoder_error) as error:
        if getattr(error, "errno", None):  # the system's own errors have a number, and a decoder's have none
            raise
        raise UserError(f"{path} is cut short, damaged or not a {packing} file ({error})") from None


def unpacked_limit(path: PathLike) -> int:
    """How many bytes a packed file may unpack to. A large file may hold much, but a small one cannot fill memory."""
    size = len(path.content) if isinstance(path, HeldFile) else Path(path).stat().st_size
    return max(ALWAYS_UNPACKED_BYTES, MAX_PACKING_RATIO * size)


def too_large(path: PathLike, limit: int, reason: str = "") -> UserError:
    return UserError(f"{path} unpacks to more than the limit of {limit // MEBIBYTE:,} MiB{reason}")


@contextmanager
def open_seekable(path: PathLike) -> Iterator[BinaryIO]:
    """Like `open_bytes`, for formats that are read from their end. A pipe or a packed file is taken into memory."""
    with open_bytes(path) as file:
        if isinstance(file, io.BufferedReader) and file.seekable():
            yield file
            return
        content, limit = io.BytesIO(), unpacked_limit(path)
        while content.write(file.read(MEBIBYTE)):
            if content.tell() > limit:
                raise too_large(path, limit)
        content.seek(0)
        yield content


def marked_encoding(file: io.BufferedReader | PackedFile) -> str | None:
    """The encoding that the file's byte-order mark names, if it has one. Nothing is consumed."""
    return next((encoding for encoding, marks in _MARKS.items() if file.peek(4).startswith(marks)), None)


def _not_text(where: str, encoding: str, marked: str | None) -> UserError:
    where = f"{where}: not {(marked or encoding).removesuffix('-sig')} text"
    if marked:
        return UserError(f"{where}, though the file's byte-order mark says so; it is damaged, or joined from several")
    return UserError(
        f"{where}; it has a NUL, or bytes of another encoding. Name that with --encoding, such as cp1252. "
        "A file that is not text must end in .xlsx, .parquet, .gz, .bz2, .xz or .zst"
    )


def read_lines(
    path: PathLike, encoding: str = "utf-8", limit: int = MAX_LINE_CHARACTERS, newline: str | None = None
) -> Generator[str, None, None]:
    """Each line, ending in a plain line feed unless `newline` is "". A byte-order mark overrules `encoding`."""
    try:
        "\n".encode(encoding)
    except (LookupError, UnicodeError):
        raise UserError(f"--encoding {encoding} is not a text encoding that Python knows") from None
    with open_bytes(path) as file:
        marked, number, characters = marked_encoding(file), 0, 0
        most = unpacked_limit(path) if is_packed(path) else sys.maxsize
        # Python decodes a block at a time, so a strict decoder would fail lines before the faulty one.
        with io.TextIOWrapper(file, marked or encoding, errors="surrogateescape", newline=newline) as text:
            try:
                for number, line in enumerate(iter(lambda: text.readline(min(limit, most) + 1), ""), 1):
                    if (characters := characters + len(line)) > most:
                        raise too_large(path, most, "; unpack it first")
                    if len(line) > limit:
                        raise UserError(f"{place(path, number)}: longer than the limit of {limit:,} characters")
                    if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
                        raise _not_text(place(path, number), encoding, marked)
                    yield line
            except UnicodeError:  # most faults in UTF-16 cannot be escaped
                raise _not_text(f"{place(path, number + 1)} or later", encoding, marked) from None


def _without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    """Python would keep only the last value of a repeated key."""
    if len(result := dict(pairs)) < len(pairs):
        raise UserError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} occurs twice in one object")
    return result


def parse_json(text: str, path: PathLike, first_line: int = 1) -> Json:
    """`text` starts at `first_line` of the file at `path`, which is what an error names."""
    try:
        return json.loads(text.rstrip(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = place(path, first_line + error.lineno - 1)
        raise UserError(f"{where}, column {error.colno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise UserError(f"{place(path, first_line)}: the JSON is nested too deeply") from None
    except ValueError as error:  # a repeated key, or an integer of thousands of digits
        raise UserError(f"{place(path, first_line)}: {error}") from None


def read_json(path: PathLike, encoding: str = "utf-8") -> Json:
    """A file that is one JSON value. Such a file is often a single line, so the line limit does not apply."""
    text = "".join(read_lines(path, encoding, limit=sys.maxsize - 1))
    if not text.strip():
        raise UserError(f"{path} is empty")
    return parse_json(text, path)


def try_json_lines(path: PathLike, encoding: str = "utf-8") -> Iterator[tuple[int, dict[str, Json] | UserError]]:
    """The number and the object of each line that is not blank. A bad line gives its error, and the rest go on."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        if number == 1 and _OPENS_A_DOCUMENT.match(line):
            raise UserError(
                f"{place(path, 1)}: JSON Lines holds one object a line, but this is an array or an indented object; "
                "`jq -c '.[]'` converts the first, and `jq -c .` the second"
            )
        try:
            value = parse_json(line.removeprefix("\ufeff"), path, number)  # files joined with `cat` keep their marks
            if not isinstance(value, dict):
                raise UserError(f"{place(path, number)}: JSON Lines holds one object a line, but this is not an object")
        except UserError as error:
            value = error
        yield number, value


def try_objects(path: PathLike, encoding: str, key: str) -> Iterator[tuple[int, dict[str, Json] | UserError]]:
    """Like `try_json_lines`, but each line of a .txt file is an object that has its text under `key`."""
    lines = ((number, {key: line.strip()}) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip())
    return lines if format_suffix(path) == ".txt" else try_json_lines(path, encoding)


def until_error(rows: Iterable[tuple[int, RowT | UserError]]) -> Iterator[tuple[int, RowT]]:
    """The first bad row raises its error."""
    for number, row in rows:
        if isinstance(row, UserError):
            raise row
        yield number, row


def read_json_lines(path: PathLike, encoding: str = "utf-8") -> Iterator[tuple[int, dict[str, Json]]]:
    return until_error(try_json_lines(path, encoding))
