"""Writes an index: adds, replaces and removes documents, one writer at a time."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TypedDict

import numpy as np

from triptych.errors import UserError
from triptych.files.progress import progress
from triptych.files.text import PathLike
from triptych.files.writing import check_output
from triptych.retrieval.documents.passages import Document, Passage
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.fingerprint import require_same_model
from triptych.retrieval.index.keywords import TERMS
from triptych.retrieval.index.kinds import remove_unused_lists, require_possible, write_lists
from triptych.retrieval.index.staging import StoreWriter, digest_of, writing
from triptych.retrieval.index.store import IndexSettings, is_index
from triptych.retrieval.index.windows import window_rows
from triptych.retrieval.settings import Indexing

# By each process. Their vectors are stored together, so a kill loses no more work than this.
PASSAGES_AT_ONCE, GPU_PASSAGES_AT_ONCE = 64, 512
FEW_PASSAGES = 200  # cached graphs are done with so many before torch has started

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


class Source:
    """What a change adds: any documents. `sources.py` has those that come from files."""

    def __init__(self, documents: Iterable[Document] = ()) -> None:
        self.documents = documents
        self.left_out: list[dict[str, str]] = []

    def stage(self, store: StoreWriter, indexing: Indexing) -> IndexSettings:
        """Returns the settings that the index is to record of this source."""
        store.stage(self.documents, indexing.remove, indexing.sync or indexing.overwrite)
        return {}


def check_index_output(folder: PathLike, overwrite: bool) -> None:
    """An update replaces no index, and an empty folder is written into, so the rule for outputs covers the rest."""
    if not is_index(folder) and not (Path(folder).is_dir() and not any(Path(folder).iterdir())):
        check_output(folder, overwrite)


def for_passages(encoder: Encoder, count: int) -> Encoder:
    """Cached graphs give way to the model if they lack its passage tower, or if it is faster at a large job."""
    is_slower = count > FEW_PASSAGES and encoder.placement.backend != "onnx"
    if not count or encoder.load is None or ("passage" in encoder.towers and not is_slower):
        return encoder
    loaded = encoder.load()
    if loaded.facts.fingerprint != encoder.facts.fingerprint:
        raise UserError("the index was made by another model than is now in its model's place; index it again")
    return loaded


def batch_size(encoder: Encoder) -> int:
    return encoder.processes * (PASSAGES_AT_ONCE if encoder.placement.device == "cpu" else GPU_PASSAGES_AT_ONCE)


def embedded(passages: Iterable[Passage], encoder: Encoder, truncate: bool = False) -> tuple[list[np.ndarray], int]:
    """For each passage, the vectors of its windows. Also returns how many passages were truncated."""
    if truncate:
        rows, cut = encoder.tokenize((passage.for_model() for passage in passages), "passage")
        return list(encoder.encode(rows, "passage")[:, None]), cut
    windows = ((number, ids) for number, one in enumerate(passages) for ids in window_rows(one.for_model(), encoder))
    vectors = defaultdict(list)
    while some := list(islice(windows, 2 * batch_size(encoder))):
        for (number, _), vector in zip(some, encoder.encode([ids for _, ids in some], "passage")):
            vectors[number].append(vector)
    return list(map(np.stack, vectors.values())), 0


def _embed(store: StoreWriter, encoder: Encoder, truncate: bool) -> tuple[int, int]:
    """Gives vectors to each passage that has none. Returns how many those were, and how many were truncated."""
    waiting, cut = store.unembedded(), 0
    encoder = for_passages(encoder, len(waiting))
    step = batch_size(encoder)
    with progress("Embedding", len(waiting), "passages") as advance:
        for start in range(0, len(waiting), step):
            rows = waiting[start : start + step].tolist()
            vectors, newly_cut = embedded(map(store.passage, rows), encoder, truncate)
            store.put_vectors(rows, vectors)
            cut += newly_cut
            advance(len(rows))
    if cut:
        logger.warning("%d of %d passages were cut to %d tokens.", cut, len(waiting), encoder.facts.limits["passage"])
    return len(waiting), cut


def embed_and_publish(store: StoreWriter, encoder: Encoder, new: IndexSettings, defers: bool = False) -> IndexChange:
    """Completes the change that is staged in `store`. `new` has the settings that the caller chooses.

    With `defers`, the new passages are left for a `FolderIndex` to embed.
    """
    count, cut = (0, 0) if defers else _embed(store, encoder, new["truncate"])
    change = IndexChange(
        kind=new["kind"],
        hybrid=new["hybrid"],
        passages=store.count_staying(),
        added=len(store.added()),
        removed=len(store.removed()),
        embedded=count,
        cut=cut,
        left_out=[],
    )
    new = {**new, "generation": store.settings.get("generation", 0) + 1, "fitted_rows": 0}
    if new["kind"] != "exact" and change["passages"]:
        new["fitted_rows"] = write_lists(store, new, encoder.metric)
    store.publish(new, defers)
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
    )


def write_index(
    encoder: Encoder, name: str, source: Source, out: PathLike, indexing: Indexing, defers: bool = False
) -> IndexChange:
    """`name` is where a search will find the model."""
    folder = Path(out)
    with writing(folder, replace_damaged=indexing.overwrite) as store:
        if (old := store.settings) and not indexing.overwrite:
            require_same_model(folder, old, encoder.facts.fingerprint)
        new = new_settings(encoder, name, indexing, old)
        require_possible(new["kind"], encoder.metric)
        store.salt = new["salt"]
        change = embed_and_publish(store, encoder, {**new, **source.stage(store, indexing)}, defers)
    return {**change, "left_out": source.left_out}
