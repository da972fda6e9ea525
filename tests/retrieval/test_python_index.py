import asyncio
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from langchain_core.documents import Document

from triptych.retrieval.langchain import TriptychRetriever
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import Indexing


def texts(index):
    return {passage.id: passage.text for passage in index.passages()}


def test_documents_in_memory_are_added_replaced_and_removed(tiny):
    with Index.create(tiny["dpr"]) as index:
        assert index.search("anything") == []
        assert index.add("a plain text")["added"] == 1
        index.remove(texts(index))
        index.add({"id": name, "text": f"text {name}"} for name in ("ab", "cd"))
        index.add(pd.DataFrame({"id": [1, 2], "text": ["one", "two"], "year": [2024, None]}))
        index.add({"id": "ab", "text": "changed"})
        index.remove("cd")
        assert texts(index) == {"1": "one", "2": "two", "ab": "changed"}
        assert [hit.passage.id for hit in index.search("two", where={"year": 2024})] == ["1"]
        for change, message in (
            (lambda: index.remove(["ab", "cd"]), "no document 'cd'"),
            (lambda: index.add([{"id": "x", "text": "fine"}, {"id": "y", "text": 5}]), "document 2"),
        ):
            with pytest.raises(ValueError, match=message):
                change()
        index.add([])
        assert list(texts(index)) == ["1", "2", "ab"]
        folder = index.folder
    assert not folder.exists()
    with pytest.raises(ValueError, match="is closed"):
        index.add("late")


def test_an_index_in_a_folder_stays_and_threads_can_add_to_it(tiny, tmp_path):
    with Index.create(tiny["dpr"], tmp_path / "index") as index, ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda word: index.add(word) and index.search(word), "abcdef"))
    with Index(tmp_path / "index") as index:
        assert sorted(texts(index).values()) == list("abcdef")
    with pytest.raises(ValueError, match="is an index already"):
        Index.create(tiny["dpr"], tmp_path / "index")


def test_a_long_document_can_be_cut_and_ranked_once(tiny):
    with Index.create(tiny["dpr"]) as index:
        documents = [{"id": "long", "text": "the same words. " * 40}, {"id": "short", "text": "other"}]
        assert index.add(documents, Indexing(cut_rows=True, passage_characters=16))["passages"] == 41
        assert [hit.passage.document for hit in index.search("the same words.", k=2)] == ["long", "long"]
        (hits,) = index.search_all("the same words.", k=2, by_document=True)
        assert [hit.passage.document for hit in hits] == ["long", "short"]
        assert index.remove("long")["passages"] == 1


def test_the_langchain_retriever(tiny):
    with Index.create(tiny["dpr"]) as index:
        retriever = TriptychRetriever(index=index, k=1, where={"team": "db"})
        retriever.add_documents(
            [
                Document("error 23505", id="a", metadata={"team": "db", "page": "iv"}),
                Document("error 404", metadata={"team": "web"}),
                Document("error 42601", id="c", metadata={"team": "db"}),
            ]
        )
        (found,) = retriever.invoke("23505")
        assert (found.id, found.page_content) == ("a", "error 23505")
        assert found.metadata == {"id": "a", "document": "a", "title": "", "team": "db", "page": "iv"} | {
            "score": index.search("23505", where={"team": "db"})[0].score
        }
        assert {document.id for document in retriever.invoke("404", k=5)} == {"a", "c"}
        assert asyncio.run(retriever.ainvoke("23505", where={"team": "web"}))[0].page_content == "error 404"
        with pytest.raises(ValueError, match="filter"):
            TriptychRetriever(index=index, filter={"team": "db"})
