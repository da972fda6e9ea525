"""What other libraries hand over: a sentence-transformers folder, and LangChain's documents."""

from datetime import date, datetime
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import pytest
from langchain_core.documents import Document

from triptych import UserError
from triptych.retrieval.langchain import TriptychRetriever
from triptych.retrieval.searching import Index
from triptych.retrieval.sentence_folders import stated_fields

PREFIXES = {
    "intfloat/e5-small-v2": "query: ",
    "hub/models--intfloat--multilingual-e5-base/snapshots/0a1b/": "query: ",
    "C:\\hub\\models--intfloat--e5-small-v2\\snapshots\\0a1b": "query: ",
    "C:\\models\\E5-Large\\": "query: ",
    "sentence_transformers/intfloat_e5-base-v2": "query: ",
    "intfloat/multilingual-e5-large-instruct": "",
    "e5-small/other-model": "",
    "base5-small": "",
}


def test_e5_is_known_by_any_path_to_it(tmp_path):
    def prefix(folder, name):
        folder.mkdir(exist_ok=True)
        (folder / "modules.json").write_text("[]")
        return stated_fields(folder, name, SimpleNamespace(model_max_length=512), 32)["question_prefix"]

    assert {name: prefix(tmp_path, name) for name in PREFIXES} == PREFIXES
    assert prefix(tmp_path / "e5-small", ".") == "query: "


def test_langchain_documents_take_ids_and_dates(tiny):
    metadata = {"day": date(2024, 5, 3), "at": [datetime(2024, 5, 3, 9, 30)], "page": np.int64(2), "job": UUID(int=1)}
    documents = [Document("a", id="own", metadata=metadata), Document("b", id="kept"), Document("c")]
    with Index.create(tiny["dpr"]) as index:
        retriever = TriptychRetriever(index=index)
        retriever.add_documents(iter(documents), ids=["given", None, UUID(int=2)])
        with pytest.raises(UserError, match="1 ids for 3 documents"):
            retriever.add_documents(documents, ids=["x"])
        assert [passage.id for passage in index.passages()] == ["given", "kept", str(UUID(int=2))]
        (found,) = retriever.invoke("a", where={"day": "2024-05-03"})
        assert [found.metadata[name] for name in ("at", "page", "job")] == [
            ["2024-05-03T09:30:00"],
            2,
            str(UUID(int=1)),
        ]
