"""Writes an index: adds, replaces and removes documents, one writer at a time."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import check_output
from triptych.hub.kinds import Checkpoint
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.documents.passages import Document
from triptych.retrieval.index.fingerprint import fingerprint, require_same_model
from triptych.retrieval.index.kinds import remove_unused_lists, require_possible, write_lists
from triptych.retrieval.index.sharing import ALONE, Team, tokenized
from triptych.retrieval.index.staging import StoreWriter, writing
from triptych.retrieval.index.store import Fingerprint, IndexSettings, is_index
from triptych.retrieval.index.terms import TERMS_VERSION
from triptych.retrieval.settings import Indexing

PASSAGES_AT_ONCE = 512  # by each process. Their vectors are stored together, so a kill loses no more work than this
LOG_SECONDS = 15

logger = logging.getLogger(__name__)


class IndexChange(TypedDict):
    """The numbers count passages. A passage that was replaced counts as both added and removed."""

    kind: str
    hybrid: bool
    passages: int  # in the index now
    added: int
    removed: int
    embedded: int
    cut: int  # those of the embedded ones that were longer than the model's limit
    left_out: list[dict[str, str]]  # the `file` and the `reason`, for each of a folder's files that was not read wholly


def check_index_output(folder: PathLike, overwrite: bool) -> None:
    """An update replaces no index, and an empty folder is written into, so the rule for outputs covers the rest."""
    if not is_index(folder) and not (Path(folder).is_dir() and not any(Path(folder).iterdir())):
        check_output(folder, overwrite)


def _embed(store: StoreWriter, checkpoint: Checkpoint[DPRModel], team: Team) -> tuple[int, int]:
    """Gives a vector to each passage that has none. Returns how many those were, and how many of them were cut."""
    waiting, cut, step = store.unembedded(), 0, PASSAGES_AT_ONCE * team.size
    started = logged = time.monotonic()
    for start in range(0, len(waiting), step):
        rows = waiting[start : start + step]
        passages = (store.passage(row).for_model() for row in rows.tolist())  # lazily, since one may be huge
        tokens = tokenized(checkpoint, passages, "passage")
        store.put_vectors(rows, team.encode(checkpoint, tokens.rows, "passage"))
        cut, done = cut + tokens.cut, start + len(rows)
        if time.monotonic() - logged > LOG_SECONDS:
            logged = time.monotonic()
            left = round((logged - started) * (len(waiting) / done - 1))
            logger.info("%d of %d passages  %d:%02d left", done, len(waiting), *divmod(left, 60))
    if cut:
        limit = checkpoint.model.length_limit("passage")
        logger.warning("%d of %d passages were cut to %d tokens.", cut, len(waiting), limit)
    return len(waiting), cut


def embed_and_publish(
    store: StoreWriter, checkpoint: Checkpoint[DPRModel], new: IndexSettings, team: Team
) -> IndexChange:
    """Completes the change that is staged in `store`. `new` has the settings that the caller chooses."""
    embedded, cut = _embed(store, checkpoint, team)
    change = IndexChange(
        kind=new["kind"],
        hybrid=new["hybrid"],
        passages=len(store.staying()),
        added=len(store.added()),
        removed=len(store.removed()),
        embedded=embedded,
        cut=cut,
        left_out=[],
    )
    generation = store.settings.get("generation", 0) + 1
    new = {**new, "backend": checkpoint.model.backend, "generation": generation, "fitted_rows": 0}
    if new["kind"] != "exact" and change["passages"]:
        new["fitted_rows"] = write_lists(store, new, checkpoint.model.config.metric)
    store.publish(new)
    remove_unused_lists(store.folder, new)
    return change


def write_index(
    checkpoint: Checkpoint[DPRModel],
    name: str,
    documents: Iterable[Document],
    out: PathLike,
    indexing: Indexing,
    source: PathLike | None = None,
    *,
    made_by: Fingerprint | None = None,
    team: Team = ALONE,
) -> IndexChange:
    """`name` is where a search will find the model. `source` is the corpus, if there is one; it must not be empty.

    `made_by` is the checkpoint's fingerprint, if the caller has it already.
    """
    folder, made_by = Path(out), made_by or fingerprint(checkpoint)
    with writing(folder) as store:
        settings = store.settings
        if settings and not indexing.overwrite:
            require_same_model(folder, settings, made_by)
        kind = indexing.kind or settings.get("kind", "exact")
        require_possible(kind, checkpoint.model.config.metric)
        store.stage(documents, indexing.remove, indexing.sync or indexing.overwrite, made_by)
        spares = indexing.sync and not indexing.overwrite
        if spares and isinstance(documents, Corpus) and (spared := store.spare(documents.failed)):
            logger.warning("--sync keeps %d passages of files that could not be read this time.", spared)
        if source is not None and not len(store.staying()) and not indexing.remove:
            raise UserError(f"{source} has no passages")
        hybrid = settings.get("hybrid", False) if indexing.hybrid is None else indexing.hybrid
        new = IndexSettings(model=name, fingerprint=made_by, kind=kind, hybrid=hybrid, terms=TERMS_VERSION)
        change = embed_and_publish(store, checkpoint, new, team)
    if isinstance(documents, Corpus):
        change["left_out"] = [{"file": item.file, "reason": item.reason} for item in documents.left_out]
    return change
