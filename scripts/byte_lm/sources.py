"""Which files the byte model's commands read, and what they take as a file's bytes.

A file whose name ends in .gz, .bz2 or .xz stands for its unpacked content. Any other is read as it is stored.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT, PathLike, open_bytes

OTHER_ARCHIVES = (".zst", ".zip", ".7z", ".tgz")
MOST_NAMED = 5  # a warning names this many files, and counts the rest

logger = logging.getLogger(__name__)


def name_of(path: PathLike) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def check_exists(path: PathLike) -> None:
    """A mistyped name should fail before a large model is loaded."""
    if path != STANDARD_INPUT:
        os.stat(path)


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


def report(what: str, paths: Sequence[Path]) -> None:
    """Warns about these files in one line, if there are any."""
    if paths:
        more = f" and {len(paths) - MOST_NAMED:,} more" if len(paths) > MOST_NAMED else ""
        logger.warning("%s: %s%s", what, ", ".join(map(str, paths[:MOST_NAMED])), more)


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


def find_files(paths: Sequence[PathLike], outputs: Sequence[Path] = ()) -> dict[Path, Path]:
    """The files that `paths` name, and those anywhere below the folders among them. It warns of all that it leaves out.

    The result maps each file's real path to the name under which it was found. `outputs` are folders to leave out.
    """
    found: dict[Path, Path] = {}
    left_out: dict[str, list[Path]] = defaultdict(list)
    outputs = [output.resolve() for output in outputs]
    for path in map(Path, paths):
        os.stat(path)  # a missing path raises the usual error, with its name
        if not path.is_dir() and not path.is_file():
            raise UserError(f"{path} is a pipe or device, but training reads at random places; save it to a file first")
        for file in _files_under(path, outputs, left_out) if path.is_dir() else [path]:
            if found.setdefault(file.resolve(), file) is not file:
                left_out["repeats of files already read"].append(file)
    for reason, skipped in left_out.items():
        report(f"Left out, as {reason}", skipped)
    archives = [name for name in found.values() if name.suffix.lower() in OTHER_ARCHIVES]
    report("Read as stored, since only .gz, .bz2 and .xz files are unpacked", archives)
    return found
