"""`triptych dpr index`: makes an index of a corpus, or updates one."""

from pathlib import Path
from typing import Any

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.options import FILE_DEFAULTS, FileOptions
from triptych.retrieval.data.corpus import read_corpus
from triptych.retrieval.index.fingerprint import load_for_index
from triptych.retrieval.index.store import STORE_FILE
from triptych.retrieval.index.writer import write_index
from triptych.retrieval.settings import INDEXING_DEFAULTS, Indexing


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
