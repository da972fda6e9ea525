"""Writes an index: adds, replaces and removes documents, one writer at a time."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import faiss
from filelock import FileLock, Timeout

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import replacing_file
from triptych.hub.checkpoints import Checkpoint
from triptych.retrieval.data.corpus import Document
from triptych.retrieval.index import vectors as vector_index
from triptych.retrieval.index.fingerprint import fingerprint, require_same_model
from triptych.retrieval.index.store import STORE_FILE, StoreWriter
from triptych.retrieval.settings import Indexing

LOCK_FILE = "writer.lock"
PASSAGES_AT_ONCE = 512  # what a kill can cost
LOG_SECONDS = 15
REFIT_FACTOR = 2  # lists and ranges are fitted anew once the index has grown or shrunk this much
logger = logging.getLogger(__name__)


def read_vector_file(folder: Path, settings: dict[str, Any]) -> Any:
    path = folder / f"vectors-{settings['generation']}.faiss"
    try:
        return faiss.read_index(str(path))
    except RuntimeError:
        raise UserError(f"{path} is missing or damaged; delete it, and `triptych dpr index` makes it again") from None


@contextmanager
def _only_writer(folder: Path, overwrite: bool) -> Iterator[None]:
    ours = any((folder / name).exists() for name in (STORE_FILE, LOCK_FILE))
    if folder.exists() and any(folder.iterdir()) and not ours and not overwrite:
        raise UserError(f"{folder} is not an index; choose another folder, or pass --overwrite")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / LOCK_FILE, blocking=False):
            yield
    except Timeout:
        raise UserError(f"another process is writing to {folder}; run this again when it has ended") from None


def _embed(store: StoreWriter, checkpoint: Checkpoint) -> dict[str, int]:
    model, tokenizer, _ = checkpoint
    waiting, cut = store.unembedded(), 0
    started = logged = time.monotonic()
    for start in range(0, len(waiting), PASSAGES_AT_ONCE):
        rows = waiting[start : start + PASSAGES_AT_ONCE]
        tokenized = model.tokenize([store.passage(row).for_model() for row in rows.tolist()], tokenizer, "passage")
        store.put_vectors(rows, model.encode_tokens(tokenized.rows, "passage").numpy())
        cut, done = cut + tokenized.cut, start + len(rows)
        if time.monotonic() - logged > LOG_SECONDS:
            logged = time.monotonic()
            left = round((logged - started) * (len(waiting) / done - 1))
            logger.info("%d of %d passages  %d:%02d left", done, len(waiting), *divmod(left, 60))
    if cut:
        logger.warning("%d of %d passages were cut to %d tokens.", cut, len(waiting), model.length_limit("passage"))
    return {"embedded": len(waiting), "cut": cut}


def _publish(store: StoreWriter, folder: Path, kind: str | None, size: int, origin: dict[str, Any]) -> dict[str, Any]:
    settings, rows, added, removed = store.settings(), store.staying(), store.added(), store.removed()
    kind = kind or settings.get("kind", "exact")
    fitted, generation = settings.get("fitted_rows", 0), settings.get("generation", 0)
    fits = kind == "exact" or fitted / REFIT_FACTOR < len(rows) < fitted * REFIT_FACTOR
    same = kind == settings.get("kind") and origin["fingerprint"] == settings["fingerprint"]
    if same and fits and (folder / f"vectors-{generation}.faiss").exists():
        index = read_vector_file(folder, settings)
        index.remove_ids(removed)
        vector_index.add(index, added, store.vectors)
    else:
        index, fitted = vector_index.new_index(kind, size, rows, store.vectors), len(rows)
        vector_index.add(index, rows, store.vectors)
        vector_index.tune_probes(index, rows, store.vectors)
    path = folder / f"vectors-{generation + 1}.faiss"
    with replacing_file(path) as draft, draft.open("wb") as file:
        faiss.write_index(index, faiss.PyCallbackIOWriter(lambda data: file.write(data)))
    store.publish(origin | {"kind": kind, "fitted_rows": fitted, "generation": generation + 1})
    for old in set(folder.glob("vectors-*.faiss")) - {path}:
        old.unlink()
    return {"kind": kind, "passages": len(rows), "added": len(added), "removed": len(removed)}


def write_index(
    checkpoint: Checkpoint,
    name: str,
    documents: Iterable[Document],
    out: PathLike,
    indexing: Indexing,
    source: PathLike | None = None,
) -> dict[str, Any]:
    """`name` is where a search finds the model again, and `source` where the documents come from."""
    folder, made_by = Path(out), fingerprint(checkpoint)
    with _only_writer(folder, indexing.overwrite), closing((store := StoreWriter(folder)).connection):
        settings = store.settings()
        if "generation" in settings and not indexing.overwrite:
            require_same_model(folder, settings, made_by)
        store.stage(documents, indexing.remove, indexing.sync or indexing.overwrite, made_by)
        if not len(store.staying()) and not indexing.remove:
            raise UserError(f"{source or 'the corpus'} has no passages")
        counts = _embed(store, checkpoint)
        size = checkpoint.model.config.embedding_size
        return _publish(store, folder, indexing.kind, size, {"model": name, "fingerprint": made_by}) | counts
