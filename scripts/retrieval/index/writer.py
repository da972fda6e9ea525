"""Writes an index: adds, replaces and removes documents, one writer at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from triptych.files.progress import progress
from triptych.files.text import PathLike
from triptych.files.writing import check_output
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.keywords import TERMS
from triptych.retrieval.index.kinds import remove_unused_lists, require_possible, write_lists
from triptych.retrieval.index.staging import StoreWriter, digest_of, writing
from triptych.retrieval.index.store import IndexSettings, is_index
from triptych.retrieval.settings import Indexing

logger = logging.getLogger(__name__)


class IndexChange(TypedDict):
    """The numbers count passages. A passage that was replaced counts as both added and removed."""

    kind: str
    hybrid: bool
    passages: int  # in the index now
    added: int
    removed: int
    embedded: int
    cut: int  # those of the embedded ones that were truncated
    left_out: list[dict[str, str]]  # the `file` and the `reason`, for each of a folder's files that was not read wholly


def check_index_output(folder: PathLike, overwrite: bool) -> None:
    """An update replaces no index, and an empty folder is written into, so the rule for outputs covers the rest."""
    if not is_index(folder) and not (Path(folder).is_dir() and not any(Path(folder).iterdir())):
        check_output(folder, overwrite)


def _embed(store: StoreWriter, encoder: Encoder) -> tuple[int, int]:
    """Gives vectors to each passage that has none. Returns how many those were, and how many were truncated."""
    waiting, cut = store.unembedded(), 0
    encoder = encoder.for_passages(len(waiting))
    with progress("Embedding", len(waiting), "passages") as advance:
        for start in range(0, len(waiting), encoder.batch_size):
            rows = waiting[start : start + encoder.batch_size].tolist()
            if store.new["truncate"]:
                tokens = encoder.tokenize([store.passage(row).for_model() for row in rows], "passage")
                store.put_vectors(rows, encoder.encode(tokens.rows, "passage")[:, None])
                cut += tokens.cut
            else:
                store.put_vectors(rows, encoder.embed_windows(map(store.passage, rows)))
            advance(len(rows))
    if cut:
        logger.warning("%d of %d passages were cut to %d tokens.", cut, len(waiting), encoder.facts.limits["passage"])
    return len(waiting), cut


def embed_and_publish(store: StoreWriter, encoder: Encoder) -> IndexChange:
    """Completes the change that is staged in `store`."""
    new, (count, cut) = store.new, _embed(store, encoder)
    change = IndexChange(
        kind=new["kind"],
        hybrid=new["hybrid"],
        passages=store.count_staying(),
        added=len(store.added()),
        removed=len(store.removed()),
        embedded=count,
        cut=cut,
        left_out=[{"file": file, "reason": reason} for file, reason, _ in store.left_out],
    )
    if new["kind"] != "exact" and change["passages"]:
        new["fitted_rows"] = write_lists(store, encoder.metric)
    store.publish()
    remove_unused_lists(store.folder, new)
    return change


def new_settings(encoder: Encoder, name: str, indexing: Indexing, old: IndexSettings) -> IndexSettings:
    """What `indexing` leaves open stays as it was. `overwrite` keeps only the kind and whether searches are hybrid."""
    kept = IndexSettings() if indexing.overwrite else old
    truncate = kept.get("truncate", False) if indexing.truncate is None else indexing.truncate
    made_by, (_, precision, backend) = encoder.facts.fingerprint, encoder.placement
    is_alike = kept.get("truncate") == truncate
    return IndexSettings(
        model=name,
        fingerprint=made_by,
        salt=kept["salt"] if is_alike else digest_of([made_by, truncate, precision, backend]).hex(),
        precision=str(precision),
        backend=str(backend),
        kind=indexing.kind or old.get("kind", "exact"),
        hybrid=old.get("hybrid", True) if indexing.hybrid is None else indexing.hybrid,
        keyword_weight=kept.get("keyword_weight"),
        truncate=truncate,
        terms=TERMS,
        generation=old.get("generation", 0) + 1,
        fitted_rows=0,
    )


@contextmanager
def updating(folder: PathLike, encoder: Encoder, name: str, indexing: Indexing) -> Iterator[StoreWriter]:
    """The block stages a change, and publishes it. `name` is where a search will find the model."""
    with writing(Path(folder), replace_damaged=indexing.overwrite) as store:
        if store.settings and not indexing.overwrite:
            store.require_model(encoder.facts.fingerprint)
        store.new = new_settings(encoder, name, indexing, store.settings)
        require_possible(store.new["kind"], encoder.metric)
        yield store
