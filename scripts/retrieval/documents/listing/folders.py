"""Lists the files of a folder that are to be read, and gives the reason for each one that is not.

Every search of a folder starts here, so this imports no reader.
"""

import logging
import os
import stat
import sys
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from triptych.files.text import PathLike, format_suffix, some_of
from triptych.retrieval.documents.file_kinds import GENERATED_NAME, ROW_SUFFIXES, kind_of, script_language
from triptych.retrieval.documents.listing.globs import Globs
from triptych.retrieval.documents.listing.ignoring import IgnoreRules
from triptych.retrieval.documents.listing.secret_files import is_secret
from triptych.retrieval.settings import FOLDER_DEFAULTS, FolderFiles

IGNORED = "ignored; --no-ignore reads them"
SECRET = "keys or passwords; --include can name them"
LEADS_OUT = "a link out of the folder, or to a file that is left out; --include can name it in full"
EXCLUDED, NOT_MATCHED = "matches --exclude", "does not match --include"
UNKNOWN = "unknown kind; --include can name them"
DEEPEST_FOLDER = 200
NAMED_SKIPS, NAMED_FAILURES = 2, 5  # how many names the log gives, for each reason and for all failures

logger = logging.getLogger(__name__)


class LeftOut(NamedTuple):
    file: str  # its path within the folder; that of a folder ends in a slash
    reason: str
    failed: bool = False  # it should have been read


class Fate(Enum):
    """What has become of a file that was once read."""

    LISTED = "listed"
    GONE = "gone"
    UNREACHABLE = "unreachable"  # it may well be there still
    BARRED = "barred"  # it is there, but is ignored or secret, or is a link that must not be followed
    EXCLUDED = "excluded"  # it is there, but matches --exclude
    NOT_INCLUDED = "not included"  # it is there, and another --include would read it


def printable_name(name: str) -> str:
    """A name whose bytes are not UTF-8 could be neither printed nor stored."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def report_left_out(left_out: Iterable[LeftOut]) -> None:
    """One line for all that was skipped, and one for all that failed."""
    skipped, failures = defaultdict(list), []
    for file, reason, failed in left_out:
        logger.debug("Left out %s: %s", file, reason)
        if failed:
            failures.append(f"{file}: {reason}")
        else:
            skipped[reason].append(file)
    if groups := [f"{some_of(names, NAMED_SKIPS)} ({reason})" for reason, names in skipped.items()]:
        logger.info("Left out %s.", "; ".join(groups))
    if failures:
        logger.warning("Could not read %s", some_of(failures, NAMED_FAILURES, " | "))


class Listing:
    """`files` has the status of each file to read, by its path within the folder, in sorted order.

    A folder that is left out whole is in `left_out` once. `questions` is a file that must not be searched, since it
    holds the questions and their answers.
    """

    def __init__(
        self, folder: PathLike, chosen: FolderFiles = FOLDER_DEFAULTS, questions: PathLike | None = None
    ) -> None:
        self.folder = Path(folder)
        self.files: dict[str, os.stat_result] = {}
        self._left_out: dict[str, LeftOut] = {}
        self._root = f"{self.folder.resolve().as_posix().rstrip('/')}/"
        self._include, self._exclude = Globs(chosen.include), Globs(chosen.exclude)
        parts = (part for pattern in chosen.include for part in pattern.split("/"))
        self._include_hidden = Globs(part for part in parts if part.startswith(".") and part != ".")
        self._questions = os.stat(questions) if questions and os.path.exists(questions) else None
        self._matched: set[str] = set()
        self._links: dict[str, str] = {}  # the real path of each link to a file
        self._walk("", IgnoreRules.above(Path(self._root)) if chosen.ignore else None)
        for name, target in self._links.items():
            if not self._may_follow(target) and not self._is_named(name):
                self._leave_out(name, LEADS_OUT)
        self.left_out = list(self._left_out.values())
        for flag, globs in (("--include", self._include), ("--exclude", self._exclude)):
            for pattern in globs.patterns:
                if pattern not in self._matched:
                    logger.warning("%s %r matches nothing in %s.", flag, pattern, folder)

    def fate(self, name: str) -> Fate:
        if name in self.files:
            return Fate.LISTED
        cause = self._cause(name)
        if cause is None:
            return Fate.GONE
        if cause.failed:
            return Fate.UNREACHABLE
        if cause.reason in (IGNORED, SECRET, LEADS_OUT):
            return Fate.BARRED
        try:  # the folder that holds it may not have been listed
            if not stat.S_ISREG(os.stat(self._root + name).st_mode):
                return Fate.GONE
        except (FileNotFoundError, NotADirectoryError):
            return Fate.GONE
        except OSError:
            return Fate.UNREACHABLE
        return Fate.EXCLUDED if cause.reason == EXCLUDED else Fate.NOT_INCLUDED

    def is_asked_secret(self, name: str) -> bool:
        """`--include '*.pem'` asks for a secret, and so does a file's very name. `'*.json'` and `'.*'` do not."""
        return self._is_named(name) or any(is_secret(ending.rstrip("*.")) for ending in self._include.endings(name))

    def _is_named(self, name: str) -> bool:
        return name.rpartition("/")[2].lower() in map(str.lower, self._include.endings(name))

    def _may_follow(self, target: str) -> bool:
        """Whoever made the folder chose its links, and one may point at the user's tokens, or at `.git/config`."""
        if not target.startswith(self._root):
            return False
        cause = self._cause(name := target.removeprefix(self._root))
        is_in_sight = name in self.files or (cause is not None and cause.reason in (NOT_MATCHED, UNKNOWN))
        return is_in_sight or not os.path.exists(target)

    def _cause(self, name: str) -> LeftOut | None:
        """Why this file, or a folder above it, was left out."""
        folders = (name[: index + 1] for index, character in enumerate(name) if character == "/")
        return next(filter(None, map(self._left_out.get, (*folders, name))), None)

    def _leave_out(self, name: str, reason: str, failed: bool = False) -> None:
        self.files.pop(name, None)
        self._left_out[name] = LeftOut(printable_name(name), reason, failed)

    def _matches(self, globs: Globs, name: str) -> bool:
        found = globs.matching(name)
        self._matched.update(found)
        return bool(found)

    def _reason_against(self, name: str, entry: os.DirEntry[str], is_ignored: bool) -> str | None:
        is_folder, own_name = name.endswith("/"), entry.name
        is_included = not self._include.patterns or is_folder or self._matches(self._include, name)
        is_excluded = self._exclude.patterns and self._matches(self._exclude, name)
        if is_ignored:
            return IGNORED
        if not is_folder and is_secret(own_name) and not self.is_asked_secret(name):
            return SECRET
        if is_excluded:
            return EXCLUDED
        if own_name.startswith(".") and not self._include_hidden.matching(name[name.rfind("/", 0, -1) + 1 :]):
            return "hidden"
        if is_folder:
            return "a link to a folder" if _is_link(entry) else None
        if not is_included:
            return NOT_MATCHED
        if own_name.startswith("~$") and format_suffix(own_name) in (".docx", ".xlsx", ".pptx"):
            return "Office's lock file"
        is_known = kind_of(own_name) or format_suffix(own_name) in ROW_SUFFIXES
        if (is_known and not GENERATED_NAME.fullmatch(own_name)) or self._include.endings(name):
            return None
        return "generated; --include can name them" if is_known else None if script_language(entry) else UNKNOWN

    def _add_file(self, name: str, entry: os.DirEntry[str]) -> None:
        if entry.is_symlink():
            self._links[name] = Path(os.path.realpath(entry)).as_posix()
        try:
            status = os.stat(entry)  # on Windows, the entry's own status does not say which file it is
        except FileNotFoundError:  # it has gone since the folder was listed, or is a link to nothing
            if entry.is_symlink():  # if the target's folder is missing too, its drive may only be unplugged
                self._leave_out(name, "a link to nothing", failed=not Path(entry.path).resolve().parent.exists())
            return
        except OSError as error:
            self._leave_out(name, f"cannot be reached ({error.strerror})", failed=True)
            return
        if not stat.S_ISREG(status.st_mode):  # reading a pipe could wait for ever
            self._leave_out(name, "not a regular file")
        elif self._questions and os.path.samestat(status, self._questions):
            self._leave_out(name, "holds the questions")
        elif printable_name(name) != name:
            self._leave_out(name, "the file's name is not UTF-8", failed=True)
        else:
            self.files[name] = status

    def _walk(self, folder: str, rules: IgnoreRules | None) -> None:
        with os.scandir(self._root + folder) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        names = [folder + entry.name + "/" * _is_folder(entry) for entry in entries]
        # To git, a link to a folder is a file.
        paths = [self._root + (name.rstrip("/") if e.is_symlink() else name) for name, e in zip(names, entries)]
        shown = rules.entering(self._root + folder, [entry.name for entry in entries]).shown(paths) if rules else {}
        for name, entry, path in zip(names, entries, paths):
            if reason := self._reason_against(name, entry, is_ignored=bool(rules) and path not in shown):
                self._leave_out(name, reason)
            elif not name.endswith("/"):
                self._add_file(name, entry)
            elif name.count("/") > DEEPEST_FOLDER:
                self._leave_out(name, f"lies more than {DEEPEST_FOLDER} folders deep", failed=True)
            else:
                try:
                    self._walk(name, shown.get(path))
                except OSError as error:
                    if not isinstance(error, FileNotFoundError):
                        self._leave_out(name, f"cannot be listed ({error.strerror})", failed=True)


def _is_link(entry: os.DirEntry[str]) -> bool:
    if sys.platform == "win32" and entry.stat(follow_symlinks=False).st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT:
        return True  # a junction, which is Windows's other kind of link to a folder
    return entry.is_symlink()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises for a link out of reach
