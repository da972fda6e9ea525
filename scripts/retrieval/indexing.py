"""Writes an index: adds, replaces and removes documents, one writer at a time."""

import hashlib
import json
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import faiss
from filelock import FileLock, Timeout

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import replacing_file
from triptych.hub import checkpoints
from triptych.hub.checkpoints import Checkpoint
from triptych.hub.devices import place_model
from triptych.mimir.fingerprint import weights_digest
from triptych.options import FILE_DEFAULTS, FileOptions
from triptych.retrieval.data.corpus import Document, read_corpus
from triptych.retrieval.index import vectors as vector_index
from triptych.retrieval.index.store import STORE_FILE, Store, StoreWriter
from triptych.retrieval.kind import DPR
from triptych.retrieval.settings import INDEXING_DEFAULTS, Indexing

LOCK_FILE = "writer.lock"
PASSAGES_AT_ONCE = 512  # what a kill can cost
LOG_SECONDS = 15
REFIT_FACTOR = 2  # lists and ranges are fitted anew once the index has grown or shrunk this much
# An index's fingerprint is made from exactly these, so the list is part of its format.
VECTOR_FIELDS = (
    "pooler_type", "pooler_activation", "normalize", "question_prefix", "passage_prefix", "max_question_length",
    "max_passage_length", "title_format", "lower_case",
)  # fmt: skip

logger = logging.getLogger(__name__)


def fingerprint(checkpoint: Checkpoint) -> dict[str, Any]:
    """All that the vectors depend on."""
    vocabulary = json.dumps(sorted(checkpoint.tokenizer.get_vocab().items()))
    return {
        "weights": weights_digest(checkpoint.model),
        "vocabulary": hashlib.sha256(vocabulary.encode()).hexdigest(),
        "precision": checkpoint.model.precision,
        **{name: getattr(checkpoint.model.config, name) for name in VECTOR_FIELDS},
    }


def require_same_model(folder: Path, settings: dict[str, Any], given: dict[str, Any]) -> None:
    changed = [name for name, value in settings["fingerprint"].items() if given[name] != value]
    if changed == ["precision"]:
        raise UserError(
            f"{folder} was made in {settings['fingerprint']['precision']}, not {given['precision']}; "
            "leave --precision out, or index again with --overwrite"
        )
    if changed:
        raise UserError(
            f"{folder} was made by another model ({settings['model']}, as it was then; it differs in "
            f"{', '.join(changed)}). Use that model, or index again with --overwrite"
        )


def load_for_index(model: PathLike, folder: PathLike | None, precision: str | None) -> Checkpoint:
    """The model, in the index's number format unless another is named."""
    checkpoint, made_with = checkpoints.load(DPR, model), None
    if folder is not None and (Path(folder) / STORE_FILE).is_file():
        with closing((store := Store(Path(folder))).connection), suppress(ValueError):  # whoever opens it reports that
            made_with = store.settings().get("fingerprint", {}).get("precision")
    place_model(checkpoint.model, None, precision, made_with)
    return checkpoint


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


def build_index(
    model: PathLike,
    corpus: PathLike | None,
    out: PathLike,
    *,
    precision: str | None = None,
    indexing: Indexing = INDEXING_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> dict[str, Any]:
    """Makes the index or updates it; only new and changed passages are embedded. Returns what changed."""
    if corpus is None and (indexing.sync or indexing.overwrite or not (Path(out) / STORE_FILE).exists()):
        raise UserError("name a CORPUS; only --remove and --kind, on an existing index, go without one")
    if corpus is not None and not Path(corpus).exists():
        raise UserError(f"{corpus} does not exist")
    documents = () if corpus is None else read_corpus(corpus, files, indexing.passage_characters)
    checkpoint = load_for_index(model, None if indexing.overwrite else out, precision)
    return write_index(checkpoint, model_name(model), documents, out, indexing, corpus)


def model_name(model: PathLike) -> str:
    return str(Path(model).resolve() if Path(model).is_dir() else model)
