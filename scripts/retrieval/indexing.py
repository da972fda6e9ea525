"""`triptych dpr index`: makes an index of a corpus, or updates one."""

from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.index.fingerprint import load_for_index
from triptych.retrieval.index.sharing import Team, run_shared
from triptych.retrieval.index.store import is_index, reading
from triptych.retrieval.index.writer import IndexChange, check_index_output, write_index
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
            if indexing.sync or indexing.overwrite or not is_index(out):
                raise UserError(
                    "name a CORPUS; it may be left out only for --remove, --kind or --hybrid on an existing index"
                )
            with reading(out):  # which refuses an unfinished index, whose staged passages would be dropped
                pass
        check_index_output(out, indexing.overwrite)
        documents = () if corpus is None else Corpus(corpus, files, indexing)
        checkpoint = load_for_index(model, None if indexing.overwrite else out, Placement(device, precision, backend))
        return write_index(checkpoint, model_name(model), documents, out, indexing, corpus, team=team)

    return run_shared(work, model, device, distributed)


def model_name(model: PathLike) -> str:
    """How an index records its model: as a repo id, or as a path that works from any directory."""
    return str(Path(model).resolve() if Path(model).is_dir() else model)
