"""The passages that `eval`, `mine`, `adapt` and `train --eval` search: an existing index, or a temporary one."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub.kinds import Checkpoint
from triptych.options import FileOptions
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.documents.passages import Document, Passage
from triptych.retrieval.index.engine import SearchEngine
from triptych.retrieval.index.fingerprint import fingerprint
from triptych.retrieval.index.sharing import ALONE, Team
from triptych.retrieval.index.staging import StoreWriter, writing
from triptych.retrieval.index.store import IndexSettings, Store, reading
from triptych.retrieval.index.terms import TERMS_VERSION
from triptych.retrieval.index.writer import embed_and_publish
from triptych.retrieval.questions.datasets import Dataset
from triptych.retrieval.settings import Sources

logger = logging.getLogger(__name__)


@dataclass
class Collection:
    """Its passages can be read without a model, so a faulty corpus is found before any training or embedding."""

    name: str  # for messages
    store: Store

    def passages(self) -> Iterator[Passage]:
        return self.store.passages()

    @property
    def is_hybrid(self) -> bool:
        """Whether it is an index that is searched with keywords too, unless a search says otherwise."""
        return self.store.settings.get("hybrid", False)

    def engine(self, checkpoint: Checkpoint[DPRModel], keywords: bool = False, team: Team = ALONE) -> SearchEngine:
        """Embeds the passages, and lists their `keywords` if asked, unless they are an existing index's."""
        if isinstance(self.store, StoreWriter):
            new = IndexSettings(model="", fingerprint=fingerprint(checkpoint), kind="exact", hybrid=False)
            embed_and_publish(self.store, checkpoint, {**new, "terms": TERMS_VERSION} if keywords else new, team)
        return SearchEngine(self.store.folder, checkpoint)


@contextmanager
def open_collection(
    dataset: Dataset, index: PathLike | None, sources: Sources, files: FileOptions
) -> Iterator[Collection]:
    """The passages of `index`; without one, of the data set's corpus; without that, those that its questions bring."""
    if index is not None:
        if sources.corpus:
            logger.info("Searching the index %s, and not %s.", index, sources.corpus)
        with reading(index, hold_still=False) as store:
            yield Collection(str(index), store)
        return
    documents: Iterable[Document] = (Document(passage.id, [passage]) for passage in dataset.passages.values())
    if dataset.corpus is not None:
        documents = Corpus(dataset.corpus, files, sources, dataset.path)
    elif not dataset.passages:
        raise UserError(f"the questions in {dataset.path} bring no passages; name some with --corpus or --index")
    name = str(dataset.corpus or dataset.path)
    with tempfile.TemporaryDirectory(prefix="triptych-index-") as scratch, writing(Path(scratch)) as writer:
        writer.stage(documents, remove=(), sync=False, fingerprint={})
        if not len(writer.staying()):
            raise UserError(f"{name} has no passages")
        yield Collection(name, writer)
