"""`triptych dpr index`: makes an index of a corpus, or updates one."""

from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.options import FILE_DEFAULTS, FileOptions
from triptych.retrieval.data.corpus import read_corpus
from triptych.retrieval.index.fingerprint import load_for_index
from triptych.retrieval.index.store import STORE_FILE
from triptych.retrieval.index.writer import IndexChange, write_index
from triptych.retrieval.settings import INDEXING_DEFAULTS, Indexing


def build_index(
    model: PathLike,
    corpus: PathLike | None,
    out: PathLike,
    *,
    precision: str | None = None,
    device: str | None = None,
    indexing: Indexing = INDEXING_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> IndexChange:
    """Makes or updates the index in the folder `out`, and returns what changed.

    Only new and changed passages are embedded. `corpus` may be None when documents are only removed from an index, or
    only its kind changes.
    """
    if corpus is None and (indexing.sync or indexing.overwrite or not (Path(out) / STORE_FILE).exists()):
        raise UserError("name a CORPUS; it may be left out only for --remove or --kind on an existing index")
    if Path(out).is_file():
        raise UserError(f"{out} is a file, but an index is a folder")
    documents = () if corpus is None else read_corpus(corpus, files, indexing.passage_characters, indexing)
    checkpoint = load_for_index(model, None if indexing.overwrite else out, precision, device)
    return write_index(checkpoint, model_name(model), documents, out, indexing, corpus)


def model_name(model: PathLike) -> str:
    """How an index records its model: as a repo id, or as a path that works from any directory."""
    return str(Path(model).resolve() if Path(model).is_dir() else model)
