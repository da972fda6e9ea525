"""An `Index` as a LangChain retriever. It needs the extra `langchain`."""

from collections.abc import Iterable
from typing import Any
from uuid import UUID

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import run_in_executor
from pydantic import ConfigDict

from triptych.errors import UserError
from triptych.retrieval.index.writer import IndexChange
from triptych.retrieval.searching import Hit, Index


def _document(hit: Hit) -> Document:
    """The passage's own fields and the score join its metadata, except where that has a key of the same name."""
    fields: dict[str, Any] = {**hit.passage.as_json(), "score": hit.score}
    text, metadata = fields.pop("text"), fields.pop("metadata")
    known = {name: value for name, value in fields.items() if value is not None}
    return Document(text, id=hit.passage.id, metadata=known | metadata)


class TriptychRetriever(BaseRetriever):
    """The fields after `index` are arguments of `Index.search`. A call of `invoke` may override them by name."""

    model_config = ConfigDict(extra="forbid")  # a misspelt filter must not be taken for no filter

    index: Index
    k: int = 4
    hybrid: bool | None = None
    where: dict[str, Any] | None = None
    path: str | list[str] | None = None

    def add_documents(
        self, documents: Iterable[Document], ids: Iterable[str | UUID | None] | None = None
    ) -> IndexChange:
        """Each replaces the one with its id: that in `ids`, or else its own, if it has one."""
        documents = list(documents)
        given = [None] * len(documents) if ids is None else [ids] if isinstance(ids, str) else list(ids)
        if len(given) != len(documents):
            raise UserError(f"there are {len(given)} ids for {len(documents)} documents")
        rows = (
            {"id": item.id if name is None else str(name), "text": item.page_content, "metadata": item.metadata}
            for name, item in zip(given, documents)
        )
        return self.index.add(rows)

    def _get_relevant_documents(self, query: str, *, run_manager: object, **overrides: Any) -> list[Document]:
        settings: dict[str, Any] = {"k": self.k, "hybrid": self.hybrid, "where": self.where, "path": self.path}
        overrides.pop("verbose", None)  # LangChain's own
        return [_document(hit) for hit in self.index.search(query, **settings | overrides)]

    async def _aget_relevant_documents(self, query: str, **overrides: Any) -> list[Document]:
        return await run_in_executor(None, self._get_relevant_documents, query, **overrides)
