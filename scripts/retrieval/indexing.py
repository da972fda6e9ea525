"""`triptych dpr index`: makes an index of a corpus, or updates one."""

from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.options import FILE_DEFAULTS, FileOptions, Placement
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.index.freshness import stage_file, stage_folder
from triptych.retrieval.index.graph_cache import GRAPHS, read_graphs, save_graphs
from triptych.retrieval.index.models import load_encoder
from triptych.retrieval.index.sharing import Sharing, run_shared
from triptych.retrieval.index.store import is_index, reading
from triptych.retrieval.index.writer import IndexChange, check_index_output, embed_and_publish, updating
from triptych.retrieval.searching import model_name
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

    Of a folder, only the files that have changed are read, and those that have gone are removed.
    Only new and changed passages are embedded. `corpus` may be None when documents are only removed from an index, or
    only its settings change. With `distributed`, all the processes that torchrun started must make this same call,
    and they share the embedding.
    """

    def work(shared: Sharing) -> IndexChange:
        if corpus is None:
            if indexing.sync or indexing.overwrite or indexing.truncate is not None or not is_index(out):
                raise UserError(
                    "name a CORPUS; it may be left out only for --remove, --kind or --hybrid on an existing index"
                )
            with reading(out):  # which refuses an unfinished index, whose staged passages would be dropped
                pass
        check_index_output(out, indexing.overwrite)
        given = None if corpus is None else Corpus(corpus, files, indexing)
        encoder = load_encoder(model, Placement(device, precision, backend), None if indexing.overwrite else out)
        with updating(out, encoder, model_name(model), indexing) as store:
            if given is None:
                store.stage((), indexing)
            elif given.listing:
                stage_folder(store, given.listing, indexing, files)
            else:
                stage_file(store, given, indexing)
            change = embed_and_publish(store, shared(encoder))
        kept = read_graphs(Path(out, GRAPHS), model, ["question"])
        if kept is None or (kept.facts, kept.placement) != (encoder.facts, encoder.placement):
            save_graphs(encoder, model, Path(out, GRAPHS), ["question"])
        return change

    return run_shared(work, model, device, distributed)
