"""`triptych dpr index`: makes an index of a corpus, or updates one."""

from contextlib import closing
from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.options import FILE_DEFAULTS, FileOptions
from triptych.retrieval.documents.corpus import read_corpus
from triptych.retrieval.index.fingerprint import load_for_index
from triptych.retrieval.index.sharing import Team, run_shared
from triptych.retrieval.index.store import STORE_FILE, Store
from triptych.retrieval.index.writer import IndexChange, write_index
from triptych.retrieval.settings import INDEXING_DEFAULTS, Indexing


def build_index(
    model: PathLike,
    corpus: PathLike | None,
    out: PathLike,
    *,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    distributed: bool = False,
    indexing: Indexing = INDEXING_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> IndexChange:
    """Makes or updates the index in the folder `out`, and returns what changed.

    Only new and changed passages are embedded. `corpus` may be None when documents are only removed from an index, or
    only its settings change. With `distributed`, all the processes that torchrun started must make this same call,
    and they share the embedding.
    """

    def work(team: Team) -> IndexChange:
        if corpus is None:
            if indexing.sync or indexing.overwrite or not (Path(out) / STORE_FILE).exists():
                raise UserError(
                    "name a CORPUS; it may be left out only for --remove, --kind or --hybrid on an existing index"
                )
            with closing(Store(Path(out))) as store:
                store.finished_settings()
        if Path(out).is_file():
            raise UserError(f"{out} is a file, but an index is a folder")
        documents = () if corpus is None else read_corpus(corpus, files, indexing.passage_characters, indexing)
        checkpoint = load_for_index(model, None if indexing.overwrite else out, precision, device, backend)
        return write_index(checkpoint, model_name(model), documents, out, indexing, corpus, team=team)

    return run_shared(work, model, device, distributed)


def model_name(model: PathLike) -> str:
    """How an index records its model: as a repo id, or as a path that works from any directory."""
    return str(Path(model).resolve() if Path(model).is_dir() else model)
