"""Compares files with what an index has of them, and stages the difference: what must be read, and what has gone.

An index names every file by its path from one folder, its *root*, which is the first that it was given. So a file of a
second folder is called something like `../other/README.md`, and can take no other file's place.
"""

import json
import logging
import os
import posixpath
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from triptych.errors import UserError
from triptych.files.progress import progress
from triptych.options import FileOptions
from triptych.retrieval.documents.file_kinds import READING_VERSION
from triptych.retrieval.documents.listing.folders import Fate, LeftOut, Listing, report_left_out
from triptych.retrieval.documents.passages import Document
from triptych.retrieval.index.staging import StoreWriter
from triptych.retrieval.index.store import IndexSettings, KnownFile, Store
from triptych.retrieval.settings import Indexing

if TYPE_CHECKING:
    from triptych.retrieval.documents.corpus import Corpus

SECOND = 10**9
# A file can be written twice within one tick of its clock. So the stamp of a file this young proves nothing.
FINE_TICK, COARSE_TICK = SECOND // 50, 2 * SECOND

logger = logging.getLogger(__name__)


def _relative(path: str, start: str) -> str:
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # they are on two of Windows's drives
        return Path(path).as_posix()


class Naming(NamedTuple):
    """Between a file's path in `folder` and its name in the index. Without a root, that name is its full path."""

    folder: str
    root: str | None

    def stored(self, name: str) -> str:
        if self.folder == self.root:
            return name
        path = posixpath.join(self.folder, name)
        return path if self.root is None else _relative(path, self.root)

    def within(self, stored: str) -> str | None:
        """None for a file of another folder."""
        if self.folder == self.root and not stored.startswith("../") and not os.path.isabs(stored):
            return stored
        path = Path(os.path.normpath(os.path.join(self.root or "", stored)))
        return path.relative_to(self.folder).as_posix() if path.is_relative_to(self.folder) else None

    def as_settings(self, index: Path) -> IndexSettings:
        if self.root is None:
            return {}
        return {"root": self.root, "root_from_index": _relative(self.root, os.path.realpath(index))}


def _naming_for(folder: Path, store: Store, known: Mapping[str, KnownFile], is_only: bool) -> Naming:
    """`is_only` says that the index will hold nothing but this folder."""
    here, settings = folder.resolve().as_posix(), store.settings
    if _relative(here, os.path.realpath(store.folder)) == settings.get("root_from_index"):  # they may have moved too
        return Naming(here, here)
    if "root" in settings and known:
        naming = Naming(here, settings["root"])
        if not is_only or any(naming.within(name) is not None for name in known):
            return naming
    # Files that came with no root are taken for this folder's if it has at least half of them.
    rootless = [name for name in known if not os.path.isabs(name)]
    is_theirs = is_only or 2 * sum(os.path.lexists(folder / name) for name in rootless) >= len(rootless)
    return Naming(here, here if is_theirs else None)


def _stamp(status: os.stat_result, reading: int, now: int) -> str:
    """The time of the last change of status is part of it, since a program may put the time of writing back."""
    changed = max(status.st_mtime_ns, status.st_ctime_ns)
    if 0 <= now - changed < (FINE_TICK if changed % SECOND else COARSE_TICK):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {reading}"


class Survey:
    """`to_read` and `stamps` go by paths within the folder, and all else by the index's names."""

    def __init__(
        self, listing: Listing, naming: Naming, known: Mapping[str, KnownFile], indexing: Indexing, files: FileOptions
    ) -> None:
        how = [READING_VERSION, indexing.how_files_are_read(), vars(files)]
        reading, now = zlib.crc32(json.dumps(how).encode()), time.time_ns()
        self.stamps = {name: _stamp(status, reading, now) for name, status in listing.files.items()}
        self.to_read: list[str] = []
        self.left_out: list[LeftOut] = []  # as it was found when the unchanged files were read
        self.unchanged: list[str] = []
        for name, stamp in self.stamps.items():
            was = known.get(stored := naming.stored(name))
            if not stamp or was is None or was.stamp != stamp:
                self.to_read.append(name)
                continue
            self.unchanged.append(stored)
            if was.reason:
                self.left_out.append(LeftOut(name, was.reason, was.failed))
        self.gone: list[str] = []  # what has vanished, or must not be searched
        self.unreachable: list[str] = []
        self.passed_over: list[str] = []  # what is there, but is not asked for this time
        self.doubtful: list[str] = []  # what is not here, but may have come from another folder
        for stored, was in known.items():
            if (own := naming.within(stored)) is None:
                continue
            if (fate := listing.fate(own)) is Fate.LISTED:
                if naming.stored(own) != stored:  # it was named before the index had a root
                    self.gone.append(stored)
            elif fate is Fate.GONE and was.stamp is None and not indexing.sync:
                self.doubtful.append(stored)
            elif fate in (Fate.GONE, Fate.BARRED) or (fate is Fate.EXCLUDED and indexing.sync):
                self.gone.append(stored)
            else:
                (self.unreachable if fate is Fate.UNREACHABLE else self.passed_over).append(stored)
        self.is_new = not any(naming.within(stored) is not None for stored in known)


def stage_file(store: StoreWriter, corpus: "Corpus", indexing: Indexing) -> None:
    """One file, or a BEIR folder. It is read every time."""
    if corpus.is_one_document:
        naming = _naming_for(corpus.path.parent, store, store.files(), indexing.replaces_all)
        if naming.root is not None or corpus.name not in store.files():  # or else it came before the index had a root
            corpus.name = naming.stored(corpus.name)
            store.new.update(naming.as_settings(store.folder))
        store.read_files[corpus.name] = KnownFile("")
    store.stage(corpus, indexing)
    if not store.count_staying() and not indexing.remove:
        raise UserError(f"{corpus.path} has no passages")
    store.left_out = corpus.left_out


def stage_folder(
    store: StoreWriter, listing: Listing, indexing: Indexing, files: FileOptions, is_routine: bool = False
) -> None:
    """With `is_routine`, as before each search, it neither tries nor names again what it left out before."""
    from triptych.retrieval.documents.corpus import FolderReader  # the readers take long to import

    known = store.files()
    naming = _naming_for(listing.folder, store, known, indexing.replaces_all)
    store.new.update(naming.as_settings(store.folder))
    # Passages that were stored under another salt need new vectors, whether or not their files have changed.
    anew = indexing.overwrite or store.new["salt"] != store.settings.get("salt")
    again = [name for name, was in known.items() if was.stamp and (anew or (was.failed and not is_routine))]
    survey = Survey(listing, naming, known | dict.fromkeys(again, KnownFile("")), indexing, files)
    reader = FolderReader(listing, files, indexing)

    def changed_documents() -> Iterator[Document]:
        with progress("Reading", len(survey.to_read), "files") as advance:
            for name in survey.to_read:
                yield from reader.documents(name, naming.stored(name))
                advance(1)

    store.stage(changed_documents(), indexing)
    faults = {item.file: item[1:] for item in reader.left_out}
    for name in survey.to_read:
        store.read_files[naming.stored(name)] = KnownFile(survey.stamps[name], *faults.get(name, ()))
    store.drop_files([*survey.gone, *store.read_files])  # also of a file that failed, whose old text may be gone
    if not indexing.overwrite:
        store.spare([*survey.unchanged, *survey.passed_over] if indexing.sync else ())
        if spared := store.spare(survey.unreachable):
            logger.warning("The index keeps %d passages of files that could not be reached this time.", spared)
    store.forgotten_files.update(survey.gone)

    store.left_out = left_out = sorted([*reader.left_out, *survey.left_out])
    report_left_out([item for item in left_out if item.failed] if is_routine and not survey.is_new else left_out)
    if survey.doubtful:
        logger.warning(
            "%d of the index's files, such as %s, are not in %s. It has no record of their folder, so it keeps "
            "them; --sync or --remove removes them.",
            len(survey.doubtful), survey.doubtful[0], listing.folder,
        )  # fmt: skip
    if (survey.is_new or indexing.overwrite) and not reader.has_given_text and not indexing.remove:
        raise reader.nothing_to_read()
