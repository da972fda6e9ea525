"""Chooses the files of a folder that are read, and gives the reason for each one that is not."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from triptych.files.tables import TABLE_SUFFIXES
from triptych.files.text import PathLike, format_suffix
from triptych.retrieval.documents.file_kinds import kind_of
from triptych.retrieval.documents.globs import Globs

ROW_SUFFIXES = (*TABLE_SUFFIXES, ".jsonl", ".ndjson")

logger = logging.getLogger(__name__)


class LeftOut(NamedTuple):
    file: str  # its path within the folder; that of a folder ends in a slash
    reason: str
    failed: bool = False  # it should have been read, so an index keeps what it has of it


def printable_name(name: str) -> str:
    """A name whose bytes are not UTF-8 could be neither printed nor stored."""
    return os.fsencode(name).decode(errors="backslashreplace")


def report_skipped(left_out: Sequence[LeftOut]) -> None:
    """One line for each reason. A file that failed has had a warning of its own."""
    by_reason = defaultdict(list)
    for file, reason, failed in left_out:
        if not failed:
            by_reason[reason].append(file)
    for reason, names in by_reason.items():
        logger.info("Left out (%s): %s", reason, ", ".join(names))


def _dot_names(path: str) -> list[str]:
    return [part for part in path.split("/") if part.startswith(".") and part != "."]


class Selection:
    """`questions` is a file that must not be searched, since it holds the questions and their answers."""

    def __init__(self, include: Sequence[str], exclude: Sequence[str], questions: PathLike | None = None) -> None:
        self._include, self._exclude = Globs(include), Globs(exclude)
        self._include_hidden = Globs(name for pattern in include for name in _dot_names(pattern))
        self._questions = questions and Path(questions).resolve()
        self._matched: set[str] = set()

    def _matching(self, globs: Globs, name: str) -> list[str]:
        found = globs.matching(name)
        self._matched.update(found)
        return found

    def _is_named(self, name: str, by: Sequence[str]) -> bool:
        """Whether one of these globs asks for this kind of file, and not just for a folder that holds it."""
        endings = (pattern.rpartition("/")[2] for pattern in by)
        return Globs(ending for ending in endings if ending.strip("*.")).matches(name.rpartition("/")[2])

    def reason_against(self, path: Path, name: str) -> str | None:
        is_folder = name.endswith("/")
        included = [] if is_folder else self._matching(self._include, name)
        if self._matching(self._exclude, name):
            return "matches --exclude"
        if not all(map(self._include_hidden.matches, _dot_names(name))):
            return "hidden"
        if is_folder:
            return "a link to a folder" if path.is_symlink() else None
        if self._include.patterns and not included:
            return "does not match --include"
        if path.name.startswith("~$") and format_suffix(path) in (".docx", ".xlsx"):
            return "Office's lock file"
        if not (kind_of(path) or format_suffix(path) in ROW_SUFFIXES or self._is_named(name, included)):
            return "unknown kind; --include can name it, to read it as text"
        if os.path.exists(path) and not path.is_file():  # reading a pipe could wait for ever
            return "not a regular file"
        if self._questions and Path(os.path.realpath(path)) == self._questions:
            return "holds the questions"
        return None

    def walk(self, folder: Path) -> Iterator[str | LeftOut]:
        """The path of each file to read, in sorted order, and all that is left out. Such a folder is named once."""
        waiting = [""]
        while waiting:
            name = waiting.pop()
            if name and (reason := self.reason_against(folder / name, name)):
                yield LeftOut(printable_name(name), reason)
            elif name and not name.endswith("/"):
                yield name
            else:
                try:
                    entries = sorted((folder / name).iterdir(), reverse=True)
                except OSError as error:
                    if not name:
                        raise
                    yield LeftOut(printable_name(name), f"cannot be listed ({error.strerror})", failed=True)
                else:
                    waiting += [name + entry.name + "/" * os.path.isdir(entry) for entry in entries]
        for flag, globs in (("--include", self._include), ("--exclude", self._exclude)):
            for pattern in globs.patterns:
                if pattern not in self._matched:
                    logger.warning("%s %r matches nothing in %s.", flag, pattern, folder)
