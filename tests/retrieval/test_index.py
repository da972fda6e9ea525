import json
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from release.examples import unpack
from support import edit_json, edit_weights, write_lines

from triptych.initialising import initialise
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index import encoders
from triptych.retrieval.index.inverted_lists import InvertedLists
from triptych.retrieval.index.staging import StoreWriter, writing
from triptych.retrieval.index.store import reading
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
    assert contents(reader) == {} and not list((tmp_path / "index").glob("*.faiss"))
    update(corpus(tmp_path, d0="back"))
    assert contents(reader) == {"d0": "back"}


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
    assert Index(tmp_path / "index").passages() == [Passage("007", "T", 'a "b"')]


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
        patch.setattr(encoders, "PASSAGES_AT_ONCE", 2)
        patch.setattr(StoreWriter, victim, interrupted)
        build_index(tiny["dpr"], corpus(tmp_path, **texts), tmp_path / "index")
    assert contents(Index(tmp_path / "index")) == {"a": "old"}
    counts = build_index(tiny["dpr"], corpus(tmp_path, **texts), tmp_path / "index")
    assert counts["embedded"] == (0 if victim == "publish" else 2) and contents(Index(tmp_path / "index")) == texts


@pytest.mark.slow
def test_an_index_refuses_another_model_a_second_writer_and_a_repeated_id(tiny, cli, tmp_path):
    out, path = tmp_path / "index", corpus(tmp_path, a="one")
    build_index(tiny["dpr"], path, out)
    other = initialise("dpr", tmp_path / "other", preset="tiny", seed=1)
    assert "differs in weights" in cli("dpr", "index", other, path, "--out", out)[2]
    assert "differs in weights" in cli("dpr", "search", out, "one", "--model", other)[2]
    prefixed = shutil.copytree(tiny["dpr"], tmp_path / "prefixed")
    edit_json(prefixed / "config.json", passage_prefix="read: ")
    assert "differs in passage_prefix" in cli("dpr", "search", out, "one", "--model", prefixed)[2]
    with writing(out), ThreadPoolExecutor(1) as thread:
        assert "another command" in thread.submit(cli, "dpr", "index", tiny["dpr"], path, "--out", out).result()[2]
    assert "is not empty" in cli("dpr", "index", tiny["dpr"], path, "--out", other)[2]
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
def test_int8_uses_its_saved_ranges_and_clamps(count, tmp_path):
    vectors = np.random.default_rng(0).uniform(-1, 1, (count, 8)).astype(np.float32)
    InvertedLists.fitted("compressed", "dot", np.arange(count), vectors.__getitem__).write(tmp_path / "lists")
    index = InvertedLists.read(tmp_path / "lists")
    later = np.float32([-0.5 * vectors[0], [50] * 8, [-50] * 8])
    index.add(np.arange(3), later.__getitem__)
    scores, rows = index.search(np.eye(8, dtype=np.float32), 3)
    stored = np.take_along_axis(scores, rows.argsort(1), 1).T
    low, high = (vectors.min(0), vectors.max(0)) if count > 1 else (-np.abs(vectors).max(), np.abs(vectors).max())
    np.testing.assert_allclose(stored, later.clip(low, high), atol=0.01)


@pytest.mark.parametrize("kind", ["exact", "approximate"])
def test_an_open_index_follows_its_folder_being_deleted_and_rebuilt(kind, tiny, tmp_path):
    folder = tmp_path / "índice 青岛 #1?%41"
    build_index(tiny["dpr"], corpus(tmp_path, a="old", b="older"), folder, indexing=Indexing(kind=kind))
    with Index(folder) as index:
        assert contents(index) == {"a": "old", "b": "older"}
        shutil.rmtree(folder)
        with pytest.raises(ValueError, match="is not an index"):
            index.search("old")
        build_index(tiny["dpr"], corpus(tmp_path, c="new"), folder, indexing=Indexing(kind=kind))
        assert contents(index) == {"c": "new"} and index.search("new")[0].score == pytest.approx(1, abs=1e-5)
    with pytest.raises(ValueError, match="is closed"):
        index.passages()


def test_faiss_is_handed_open_files_and_never_a_path(tiny, beir, tmp_path, monkeypatch):
    import faiss

    sources, read_index = [], faiss.read_index
    monkeypatch.setattr(faiss, "read_index", lambda source: sources.append(type(source)) or read_index(source))
    build_index(tiny["dpr"], beir, tmp_path / "index", indexing=Indexing(kind="compressed"))
    assert len(contents(Index(tmp_path / "index"))) == 12 and sources == [faiss.PyCallbackIOReader]
    (path,) = (tmp_path / "index").glob("*.faiss")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="missing or damaged"):
        contents(Index(tmp_path / "index"))


@pytest.mark.slow
def test_exact_search_never_imports_faiss(tiny, beir, tmp_path):
    model, index = tiny["dpr"], tmp_path / "index"
    commands = [
        ("index", model, beir, "--out", index),
        ("search", index, "apple"),
        ("eval", model, beir),
        ("mine", model, beir, "--out", tmp_path / "mined"),
        ("train", beir, "--from", model, "--out", tmp_path / "out", "--max-steps", 1, "--eval", beir),
    ]
    script = f"""
import sys
from triptych.cli import main
for command in {[list(map(str, command)) for command in commands]}:
    assert main(["dpr", *command]) == 0
assert "faiss" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_version_1_exact_index_opens_and_is_upgraded_without_faiss(tmp_path, monkeypatch):
    unpack("0.1.0", tmp_path)
    monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.delitem(sys.modules, "triptych.retrieval.index.inverted_lists")
    folder, model = tmp_path / "indexes" / "exact", tmp_path / "released-dpr"

    def stored():
        with reading(folder) as store:
            return store.settings["version"], len(list(folder.glob("*.faiss")))

    content, index = (folder / "passages.sqlite").read_bytes(), Index(folder, model)
    before = contents(index)
    assert (folder / "passages.sqlite").read_bytes() == content  # so it may be read-only
    assert len(before) > 5 and stored() == (1, 1)
    assert build_index(model, corpus(tmp_path, new="added"), folder)["embedded"] == 1
    assert contents(index) == before | {"new": "added"} and stored() == (4, 0)
    with pytest.raises(ValueError, match="needs the package faiss-cpu"):
        build_index(model, None, folder, indexing=Indexing(kind="approximate"))


def test_rows_that_were_stored_under_digests_are_replaced_once_their_ids_are_read(tiny, cli, tmp_path):
    (tmp_path / "corpus.csv").write_text("doc_id,title,text\nA2,y,bar\nA3,y,bar\n")
    command = ("dpr", "index", tiny["dpr"], tmp_path / "corpus.csv", "--out", tmp_path / "index")
    assert "1 rows repeat an earlier row" in cli(*command, "--id-column", "none")[2]
    assert len(contents(Index(tmp_path / "index"))) == 1
    assert "text from text; title from title; id from doc_id." in cli(*command)[2]
    assert contents(Index(tmp_path / "index")) == {"A2": "bar", "A3": "bar"}
    (tmp_path / "corpus.csv").write_text("query_id,doc_id,text\nA2,A4,baz\n")  # its former id is another row's now
    cli(*command)
    assert contents(Index(tmp_path / "index")) == {"A2": "bar", "A3": "bar", "A4": "baz"}


def test_vectors_that_are_not_finite_are_never_indexed_or_printed(tiny, beir, cli, tmp_path):
    broken = shutil.copytree(tiny["dpr"], tmp_path / "broken")
    edit_weights(broken, lambda tensors: {name: tensor * 1e30 for name, tensor in tensors.items()})
    for command in (
        ("index", broken, beir, "--out", tmp_path / "index"),
        ("eval", broken, beir, "--json"),
        ("mine", broken, beir, "--out", tmp_path / "mined", "--margin", 0.1),
    ):
        status, out, err = cli("dpr", *command)
        assert (status, out) == (1, "") and "is not finite" in err
    build_index(tiny["dpr"], beir, tmp_path / "index")
    with closing(sqlite3.connect(tmp_path / "index/passages.sqlite")) as connection, connection:
        connection.execute("UPDATE vectors SET vector = ?", (np.full(32, np.nan, "<f4").tobytes(),))
    assert "a score is not finite" in cli("dpr", "search", tmp_path / "index", "apple")[2]


def test_questions_that_are_empty_or_no_text(tiny, beir, cli, tmp_path):
    build_index(tiny["dpr"], beir, tmp_path / "index")
    assert list(map(len, Index(tmp_path / "index").search_all([" ", "apple"], k=2))) == [0, 2]
    assert len(list(Index(tmp_path / "index").search_all("apple"))) == 1
    assert "is empty" in cli("dpr", "search", tmp_path / "index", "")[2]
    assert "surrogate" in cli("dpr", "search", tmp_path / "index", "\ud800")[2]


@pytest.mark.parametrize("field", [{"truncate_dim": 8}, {"similarity": "manhattan"}])
def test_an_optional_config_field_counts_in_the_fingerprint_once_it_is_set(field, tiny, beir, cli, tmp_path):
    build_index(tiny["dpr"], beir, tmp_path / "index")
    changed = shutil.copytree(tiny["dpr"], tmp_path / "changed")
    edit_json(changed / "config.json", **field)
    assert f"differs in {next(iter(field))}" in cli("dpr", "search", tmp_path / "index", "a", "--model", changed)[2]
