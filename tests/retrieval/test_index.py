import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pytest
from filelock import FileLock
from support import edit_json, write_lines

from triptych.initialising import initialise
from triptych.retrieval.index import vectors as vector_index
from triptych.retrieval.index import writer
from triptych.retrieval.index.store import StoreWriter
from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import INDEX_KINDS, Indexing


def contents(index):
    return {hit.passage.id: hit.passage.text for hit in index.search("anything", k=10_000)}


def corpus(tmp_path, **texts):
    return write_lines(tmp_path / "corpus.jsonl", ({"id": name, "text": text} for name, text in texts.items()))


@pytest.mark.parametrize("kind", INDEX_KINDS)
def test_documents_are_added_replaced_and_removed(kind, tiny, tmp_path):
    def update(path, **settings):
        return build_index(tiny["dpr"], path, tmp_path / "index", indexing=Indexing(**settings))

    texts = {f"d{n}": f"text {n}" for n in range(200)}
    update(corpus(tmp_path, **texts), kind=kind)
    reader = Index(tmp_path / "index")
    assert contents(reader) == texts  # k is larger than the corpus: all documents, and no filler
    counts = update(corpus(tmp_path, d0="text 0", d1="changed", new="added"), remove=("d2",))
    assert (counts["embedded"], counts["removed"], counts["kind"]) == (2, 2, kind)
    del texts["d2"]
    assert contents(reader) == texts | {"d1": "changed", "new": "added"}
    assert reader.search("changed", k=1)[0].passage.id == "d1"
    update(corpus(tmp_path, d0="text 0"), sync=True)
    assert contents(reader) == {"d0": "text 0"}
    update(None, remove=("d0",))
    assert contents(reader) == {} and len(list((tmp_path / "index").glob("*.faiss"))) == 1


def test_a_folder_of_files_keeps_file_and_line(tiny, cli, tmp_path):
    (tmp_path / "docs/sub").mkdir(parents=True)
    (tmp_path / "docs/sub/my notes.md").write_text("# Bees\nhoney\n\n# Cows\n\x1b[2Jmilk\n")
    (tmp_path / "docs/tides.txt").write_text("the moon")
    command = ("dpr", "index", tiny["dpr"], tmp_path / "docs", "--out", tmp_path / "index")
    assert cli(*command)[0] == 0
    hits = json.loads(cli("dpr", "search", tmp_path / "index", "milk", "--json")[1])
    assert {(hit["file"], hit["line"], hit["title"]) for hit in hits} == {
        ("sub/my notes.md", 1, "Bees"), ("sub/my notes.md", 4, "Cows"), ("tides.txt", 1, "tides"),
    }  # fmt: skip
    out = cli("dpr", "search", tmp_path / "index", "milk")[1]
    assert "sub/my notes.md:4" in out and "\x1b" not in out
    (tmp_path / "queries.tsv").write_text("q1\tmilk\n007\tmoon\n")
    run = [
        line.split()
        for line in cli("dpr", "search", tmp_path / "index", "--queries", tmp_path / "queries.tsv")[1].splitlines()
    ]
    assert [(row[0], row[3], len(row)) for row in run] == [(q, rank, 6) for q in ("q1", "007") for rank in "123"]
    (tmp_path / "docs/sub/my notes.md").write_text("")
    cli(*command)
    assert list(contents(Index(tmp_path / "index"))) == ["tides.txt#1"]


def test_dprs_passage_table_is_a_corpus(tiny, tmp_path):
    (tmp_path / "passages.tsv").write_text('id\ttext\ttitle\n007\t"a ""b"""\tT\n')
    build_index(tiny["dpr"], tmp_path / "passages.tsv", tmp_path / "index")
    assert Index(tmp_path / "index").search("a")[0].passage[:3] == ("007", "T", 'a "b"')


@pytest.mark.parametrize("victim", ["put_vectors", "publish"])
def test_an_interrupted_writer_leaves_the_index_and_a_rerun_continues(victim, tiny, tmp_path, monkeypatch):
    build_index(tiny["dpr"], corpus(tmp_path, a="old"), tmp_path / "index")
    texts, real, calls = {name: name * 3 for name in "abcdef"}, getattr(StoreWriter, victim), []

    def interrupted(*arguments):
        calls.append(None)
        if victim == "publish" or len(calls) == 3:
            raise KeyboardInterrupt
        real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "PASSAGES_AT_ONCE", 2)
        patch.setattr(StoreWriter, victim, interrupted)
        build_index(tiny["dpr"], corpus(tmp_path, **texts), tmp_path / "index")
    assert contents(Index(tmp_path / "index")) == {"a": "old"}
    counts = build_index(tiny["dpr"], corpus(tmp_path, **texts), tmp_path / "index")
    assert counts["embedded"] == (0 if victim == "publish" else 2) and contents(Index(tmp_path / "index")) == texts


def test_an_index_refuses_another_model_a_second_writer_and_a_repeated_id(tiny, cli, tmp_path):
    out, path = tmp_path / "index", corpus(tmp_path, a="one")
    build_index(tiny["dpr"], path, out)
    other = initialise("dpr", tmp_path / "other", preset="tiny", seed=1)
    assert "differs in weights" in cli("dpr", "index", other, path, "--out", out)[2]
    assert "differs in weights" in cli("dpr", "search", out, "one", "--model", other)[2]
    prefixed = shutil.copytree(tiny["dpr"], tmp_path / "prefixed")
    edit_json(prefixed / "config.json", passage_prefix="read: ")
    assert "differs in passage_prefix" in cli("dpr", "search", out, "one", "--model", prefixed)[2]
    with FileLock(out / writer.LOCK_FILE):
        assert "another process" in cli("dpr", "index", tiny["dpr"], path, "--out", out)[2]
    assert "is not an index" in cli("dpr", "index", tiny["dpr"], path, "--out", other)[2]
    twice = write_lines(tmp_path / "twice.jsonl", [{"id": 1, "text": "a"}, {"id": 1, "text": "b"}])
    assert "line 2: the id '1'" in cli("dpr", "index", tiny["dpr"], twice, "--out", out)[2]
    empty = write_lines(tmp_path / "empty.jsonl", [])
    assert "empty.jsonl has no passages" in cli("dpr", "index", tiny["dpr"], empty, "--out", out, "--sync")[2]
    assert build_index(other, path, out, indexing=Indexing(overwrite=True))["embedded"] == 1
    assert Index(out).search("one")[0].score == pytest.approx(1, abs=1e-5)


def test_several_threads_can_search(tiny, beir, tmp_path):
    build_index(tiny["dpr"], beir, tmp_path / "index")
    index, words = Index(tmp_path / "index"), ["apple", "koala", "ember"] * 10
    with ThreadPoolExecutor(4) as threads:
        assert [hits[0].passage.text for hits in threads.map(index.search, words)] == words


@pytest.mark.parametrize("count", [1, 400])
def test_int8_uses_its_saved_ranges_and_clamps(count):
    vectors = np.random.default_rng(0).uniform(-1, 1, (count, 8)).astype(np.float32)
    fitted = vector_index.new_index("compressed", 8, np.arange(count), vectors.__getitem__)
    index = faiss.deserialize_index(faiss.serialize_index(fitted))
    later = np.float32([-0.5 * vectors[0], [50] * 8, [-50] * 8])
    vector_index.add(index, np.arange(3), later.__getitem__)
    scores, rows = vector_index.search(index, np.eye(8, dtype=np.float32), 3)
    stored = np.take_along_axis(scores, rows.argsort(1), 1).T
    low, high = (vectors.min(0), vectors.max(0)) if count > 1 else (-np.abs(vectors).max(), np.abs(vectors).max())
    np.testing.assert_allclose(stored, later.clip(low, high), atol=0.01)
