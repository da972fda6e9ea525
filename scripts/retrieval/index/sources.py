"""Stages what lies on disk: a file of rows, one document, or the files of a folder that have changed."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from triptych.errors import UserError
from triptych.files.progress import progress
from triptych.options import FileOptions
from triptych.retrieval.documents.corpus import Corpus, FolderReader
from triptych.retrieval.documents.listing.folders import Listing, report_left_out
from triptych.retrieval.documents.passages import Document
from triptych.retrieval.index.freshness import Naming, Survey, naming_for
from triptych.retrieval.index.staging import StoreWriter
from triptych.retrieval.index.store import IndexSettings, KnownFile
from triptych.retrieval.index.writer import Source
from triptych.retrieval.settings import Indexing

logger = logging.getLogger(__name__)


def _renamed(document: Document, name: str, stored: str) -> Document:
    """Every id of a file's document starts with the file's name."""
    if stored == name:
        return document

    def new(own_id: str) -> str:
        return stored + own_id.removeprefix(name)

    passages = [replace(one, id=new(one.id), file=stored, document=new(one.document)) for one in document.passages]
    return document._replace(id=new(document.id), passages=passages)


class FileSource(Source):
    """One file, or a BEIR folder. It is read every time."""

    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus)
        self.corpus = corpus

    def stage(self, store: StoreWriter, indexing: Indexing) -> IndexSettings:
        path, settings = self.corpus.path, IndexSettings()
        if self.corpus.is_one_document:
            is_only = indexing.sync or indexing.overwrite
            naming = naming_for(path.parent, store.folder, store.settings, store.files(), is_only)
            if naming.root is None and path.name in store.files():  # it came before the index had a root
                naming = Naming(naming.folder, naming.folder)
            else:
                settings = naming.as_settings(store.folder)
            stored = naming.stored(path.name)
            self.documents = (_renamed(document, path.name, stored) for document in self.corpus)
            store.note_files({stored: KnownFile("")})
        super().stage(store, indexing)
        if not store.count_staying() and not indexing.remove:
            raise UserError(f"{path} has no passages")
        self.left_out = [{"file": item.file, "reason": item.reason} for item in self.corpus.left_out]
        return settings


class FolderSource(Source):
    """With `is_routine`, as before each search, it neither tries nor names again what it left out before."""

    def __init__(self, listing: Listing, files: FileOptions, is_routine: bool = False) -> None:
        super().__init__()
        self.listing, self.files, self.is_routine = listing, files, is_routine

    @staticmethod
    def _documents(reader: FolderReader, survey: Survey) -> Iterator[Document]:
        with progress("Reading", len(survey.to_read), "files") as advance:
            for name in survey.to_read:
                stored = survey.naming.stored(name)
                yield from (_renamed(document, name, stored) for document in reader.documents(name))
                advance(1)

    def stage(self, store: StoreWriter, indexing: Indexing) -> IndexSettings:
        listing, known, is_only = self.listing, store.files(), indexing.sync or indexing.overwrite
        naming = naming_for(Path(listing.folder), store.folder, store.settings, known, is_only)
        # Passages that were stored under another salt need new vectors, whether or not their files have changed.
        anew = indexing.overwrite or store.salt != store.settings.get("salt")
        survey = Survey(listing, naming, known, replace(indexing, overwrite=anew), self.files, not self.is_routine)
        reader = FolderReader(listing, self.files, indexing)
        store.stage(self._documents(reader, survey), indexing.remove, is_only)

        faults = {item.file: item[1:] for item in reader.left_out}
        read = {naming.stored(name): KnownFile(survey.stamps[name], *faults.get(name, ())) for name in survey.to_read}
        store.note_files(read)
        store.drop_files([*survey.gone, *read])  # also of a file that failed, since it may no longer have its old text
        if not indexing.overwrite:
            store.spare([*survey.unchanged, *survey.passed_over] if indexing.sync else ())
            if spared := store.spare(survey.unreachable):
                logger.warning("The index keeps %d passages of files that could not be reached this time.", spared)
        store.forget_files(survey.gone)

        left_out = sorted([*listing.left_out, *survey.left_out, *reader.left_out])
        self.left_out = [{"file": item.file, "reason": item.reason} for item in left_out]
        is_quiet = self.is_routine and not survey.is_new
        report_left_out([item for item in left_out if item.failed] if is_quiet else left_out)
        if survey.doubtful:
            logger.warning(
                "%d of the index's files, such as %s, are not in %s. It has no record of their folder, so it keeps "
                "them; --sync or --remove removes them.",
                len(survey.doubtful), survey.doubtful[0], listing.folder,
            )  # fmt: skip
        if (survey.is_new or indexing.overwrite) and not reader.has_given_text and not indexing.remove:
            raise reader.nothing_to_read(left_out)
        return naming.as_settings(store.folder)
