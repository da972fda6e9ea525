"""Stages what lies on disk: a file of rows, one document, or the files of a folder that have changed."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from triptych.errors import UserError
from triptych.files.progress import progress
from triptych.options import FileOptions
from triptych.retrieval.documents.corpus import Corpus, FolderReader
from triptych.retrieval.documents.listing.folders import Listing, report_left_out
from triptych.retrieval.documents.passages import Document
from triptych.retrieval.index.freshness import Survey, naming_for
from triptych.retrieval.index.staging import StoreWriter
from triptych.retrieval.index.store import KnownFile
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


def stage_file(store: StoreWriter, corpus: Corpus, indexing: Indexing) -> None:
    """One file, or a BEIR folder. It is read every time."""
    path, stored = corpus.path, corpus.path.name
    if corpus.is_one_document:
        naming = naming_for(path.parent, store, store.files(), indexing.replaces_all)
        if naming.root is not None or path.name not in store.files():  # or else it came before the index had a root
            stored = naming.stored(path.name)
            store.new.update(naming.as_settings(store.folder))
        store.read_files[stored] = KnownFile("")
    store.stage((_renamed(document, path.name, stored) for document in corpus), indexing)
    if not store.count_staying() and not indexing.remove:
        raise UserError(f"{path} has no passages")
    store.left_out = corpus.left_out


def _changed_documents(reader: FolderReader, survey: Survey) -> Iterator[Document]:
    with progress("Reading", len(survey.to_read), "files") as advance:
        for name in survey.to_read:
            stored = survey.naming.stored(name)
            yield from (_renamed(document, name, stored) for document in reader.documents(name))
            advance(1)


def stage_folder(
    store: StoreWriter, listing: Listing, indexing: Indexing, files: FileOptions, is_routine: bool = False
) -> None:
    """With `is_routine`, as before each search, it neither tries nor names again what it left out before."""
    known = store.files()
    naming = naming_for(listing.folder, store, known, indexing.replaces_all)
    store.new.update(naming.as_settings(store.folder))
    # Passages that were stored under another salt need new vectors, whether or not their files have changed.
    anew = indexing.overwrite or store.new["salt"] != store.settings.get("salt")
    survey = Survey(listing, naming, known, replace(indexing, overwrite=anew), files, not is_routine)
    reader = FolderReader(listing, files, indexing)
    store.stage(_changed_documents(reader, survey), indexing)

    faults = {item.file: item[1:] for item in reader.left_out}
    for name in survey.to_read:
        store.read_files[naming.stored(name)] = KnownFile(survey.stamps[name], *faults.get(name, ()))
    store.drop_files([*survey.gone, *store.read_files])  # also of a file that failed, whose old text may be gone
    if not indexing.overwrite:
        store.spare([*survey.unchanged, *survey.passed_over] if indexing.sync else ())
        if spared := store.spare(survey.unreachable):
            logger.warning("The index keeps %d passages of files that could not be reached this time.", spared)
    store.forgotten_files.update(survey.gone)

    store.left_out = left_out = sorted([*listing.left_out, *survey.left_out, *reader.left_out])
    report_left_out([item for item in left_out if item.failed] if is_routine and not survey.is_new else left_out)
    if survey.doubtful:
        logger.warning(
            "%d of the index's files, such as %s, are not in %s. It has no record of their folder, so it keeps "
            "them; --sync or --remove removes them.",
            len(survey.doubtful), survey.doubtful[0], listing.folder,
        )  # fmt: skip
    if (survey.is_new or indexing.overwrite) and not reader.has_given_text and not indexing.remove:
        raise reader.nothing_to_read(left_out)
