"""The passages that `eval`, `mine`, `adapt` and `train --eval` search: an existing index, or a temporary one."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.options import FileOptions
from triptych.retrieval.documents.passages import Document
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.staging import StoreWriter, writing
from triptych.retrieval.index.store import Store, reading
from triptych.retrieval.index.writer import embed_and_publish, new_settings
from triptych.retrieval.questions.datasets import Dataset, corpus_documents
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import Indexing, Sources

logger = logging.getLogger(__name__)


@dataclass
class Collection:
    """Its passages can be read without a model, so a faulty corpus is found before any training or embedding."""

    name: str  # for messages
    store: Store
    truncate: bool | None = None

    def engine(self, encoder: Encoder, keywords: bool = False) -> Index:
        """Embeds the passages, and lists their `keywords` if asked, unless they are an existing index's."""
        if isinstance(self.store, StoreWriter):
            self.store.new = new_settings(encoder, "", Indexing(hybrid=keywords, truncate=self.truncate), {})
            if not keywords:
                del self.store.new["terms"]
            embed_and_publish(self.store, encoder)
        return Index(self.store.folder, encoder)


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
        documents = corpus_documents(dataset, dataset.corpus, sources, files)
    elif not dataset.passages:
        raise UserError(f"the questions in {dataset.path} bring no passages; name some with --corpus or --index")
    name = str(dataset.corpus or dataset.path)
    with tempfile.TemporaryDirectory(prefix="triptych-index-") as scratch, writing(Path(scratch)) as writer:
        writer.stage(documents)
        if not writer.count_staying():
            raise UserError(f"{name} has no passages")
        yield Collection(name, writer, sources.truncate)
