"""A folder means what is in it now, and an index outlives whatever else changes."""

import os
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from release.examples import DPR, unpack
from support import write_lines

from triptych.retrieval.documents.corpus import FolderReader
from triptych.retrieval.index import freshness, keywords
from triptych.retrieval.index.staging import StoreWriter
from triptych.retrieval.index.store import reading
from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import INDEX_KINDS, Indexing


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def held(index):
    with reading(index) as store:
        return {passage.id.removesuffix("#1"): passage.text for passage in store.passages()}


@pytest.fixture
def update(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(freshness, "FINE_TICK", 0)

    def run(corpus, index=tmp_path / "index", model=tiny["dpr"], **settings):
        time.sleep(0.01)  # a tick of the file system's clock
        build_index(model, corpus, index, indexing=Indexing(**settings))
        return held(index)

    return run


def test_vanished_files_and_rows_go_and_other_folders_stay(update, tmp_path):
    first = fill(tmp_path / "a", {"README.md": "first", "sub/x.md": "x", "t.csv": "id,text\n1,one\n2,two\n"})
    second = fill(tmp_path / "b", {"README.md": "second", "y.md": "y"})
    update(write_lines(tmp_path / "rows.jsonl", [{"id": "row", "text": "row"}]))
    update(first)
    assert len(update(second)) == 7
    (first / "sub/x.md").unlink()
    (second / "y.md").unlink()
    (first / "t.csv").write_text("id,text\n1,one\n")
    stays = {"row": "row", "README.md": "first", "t.csv": "one", "../b/README.md": "second"}
    assert update(first) == stays | {"../b/y.md": "y"} and update(second) == stays
    assert update(fill(tmp_path / "c", {"README.md": "third"}) / "README.md") == stays | {"../c/README.md": "third"}
    assert update(second, sync=True) == {"../b/README.md": "second"}
    assert len(update(first)) == 3


def test_a_file_has_one_name_whichever_folder_brings_it(update, tmp_path):
    top = fill(tmp_path / "top", {"mid/deep/a.md": "a", "mid/b.md": "b", "c.md": "c"})
    assert update(top / "mid") == update(top / "mid/deep") == {"deep/a.md": "a", "b.md": "b"}
    assert update(top) == {"deep/a.md": "a", "b.md": "b", "../c.md": "c"}
    (top / "mid/deep/a.md").unlink()
    assert update(top) == {"b.md": "b", "../c.md": "c"}


def test_a_folder_that_moves_with_its_index_is_the_same_folder(update, tmp_path):
    update(fill(tmp_path / "old/docs", {"a.md": "a", "b.md": "b"}), tmp_path / "old/index")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    (moved / "docs/b.md").unlink()
    assert update(moved / "docs", moved / "index") == {"a.md": "a"}


def test_a_narrower_include_removes_only_what_has_vanished(update, tmp_path):
    docs = fill(tmp_path / "docs", {"a.md": "a", "gone.md": "gone", "c.yml": "c: 1"})
    update(docs)
    (docs / "gone.md").unlink()
    for pattern in ("*.yml", "*.nothing"):
        assert list(update(docs, include=pattern, sync=True)) == ["a.md", "c.yml"]
    assert list(update(docs, exclude="a.md")) == ["a.md", "c.yml"]


@pytest.mark.parametrize("sync", [False, True])
def test_what_cannot_be_reached_is_kept(sync, update, tmp_path, monkeypatch):
    def refusing(path, scandir=os.scandir):
        if str(path).endswith("locked/"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    docs = fill(tmp_path / "docs", {"a.md": "a", "locked/b.md": "b"})
    before = update(docs)
    monkeypatch.setattr(os, "scandir", refusing)
    assert update(docs, sync=sync) == before


def test_a_file_is_read_again_after_its_removal_or_under_other_settings(update, tmp_path):
    docs = fill(tmp_path / "docs", {"a.md": "many short words make up this line", "t.csv": "id,text\n1,one\n2,two\n"})
    before = update(docs)
    assert list(update(docs, remove=("a.md", "t.csv#2"))) == ["t.csv"]
    assert update(docs) == before and len(update(docs, passage_characters=20)) == 4
    assert update(docs) == before == update(docs, truncate=True)


def test_a_file_that_was_just_written_is_not_trusted_to_be_unchanged(tmp_path):
    status = (fill(tmp_path, {"a": ""}) / "a").stat()
    assert not freshness._stamp(status, 0, status.st_ctime_ns + 1000)
    assert freshness._stamp(status, 0, status.st_ctime_ns + 3 * 10**9)


def test_files_with_no_record_of_their_folder_are_neither_replaced_nor_removed(update, tmp_path, caplog):
    first = fill(tmp_path / "a", {"README.md": "first", "x.md": "x", "y.md": "y"})
    before = update(first)
    with closing(sqlite3.connect(tmp_path / "index/passages.sqlite")) as connection, connection:
        connection.executescript("DELETE FROM files; DELETE FROM settings WHERE name LIKE 'root%'")
    second = fill(tmp_path.resolve() / "b", {"README.md": "second"})
    assert update(second) == before | {f"{second.as_posix()}/README.md": "second"}
    (first / "y.md").unlink()
    assert "y.md" in update(first) and "--sync or --remove" in caplog.text
    assert update(second) == before | {"../b/README.md": "second"}


@pytest.mark.parametrize("kind", INDEX_KINDS)
def test_a_long_row_is_found_by_its_end_and_is_one_hit(kind, tiny, update, tmp_path):
    ending = "9876 5432 1098 " * 80
    rows = [{"id": "long", "text": "the same old words " * 200 + ending}]
    rows += [{"id": str(number), "text": f"word {number} 987"} for number in range(60)]
    corpus = write_lines(tmp_path / "rows.jsonl", rows)
    assert build_index(tiny["dpr"], corpus, tmp_path / "index", indexing=Indexing(kind=kind))["cut"] == 0
    with Index(tmp_path / "index") as index:
        for k, where in ((5, None), (100, None), (5, {"id": ["long", "7"]})):
            ids = [hit.passage.id for hit in index.search(ending[:400], k, hybrid=False, where=where)]
            assert ids[0] == "long" and len(set(ids)) == len(ids) == min(k, 2 if where else 61)
        whole = index.search(ending[:400], 1, hybrid=False)[0].score
        update(corpus, truncate=True)
        assert 1 - index.search(ending[:400], 1, hybrid=False)[0].score > 3 * (1 - whole)
        update(corpus, truncate=False)
        index.remove("long")
        assert len(index.search(ending[:400], 100, hybrid=False)) == 60


@pytest.mark.parametrize("is_writable", [True, False])
def test_words_are_listed_again_for_another_stemmer(is_writable, update, tmp_path, monkeypatch):
    rows = [{"id": "wanted", "text": "internal"}, *({"id": str(n), "text": f"internal{n}"} for n in range(9))]
    with monkeypatch.context() as patch:
        patch.setattr("triptych.retrieval.index.writer.TERMS", "an earlier stemmer")
        patch.setattr(keywords, "passage_terms", lambda title, text: [text[:3]])
        update(write_lines(tmp_path / "rows.jsonl", rows))
    if not is_writable:
        monkeypatch.setattr("triptych.retrieval.searching.try_to_relist", lambda folder: None)
    (hit,) = Index(tmp_path / "index").search("internally", 1, keyword_weight=0.9)
    assert hit.passage.id == "wanted" and hit.score >= 0.9
    with reading(tmp_path / "index") as store:
        assert (store.settings["terms"] == keywords.TERMS) == is_writable
    assert keywords.Stemmer.version() in keywords.TERMS


@pytest.mark.slow
def test_no_reader_waits_for_a_writer(update, tmp_path, monkeypatch):
    def read_at_once():
        with closing(sqlite3.connect(tmp_path / "index/passages.sqlite", timeout=0)) as connection:
            seen.append(connection.execute("SELECT count(*) FROM passages WHERE live").fetchone()[0])

    def spilling(self, begin=StoreWriter.begin):
        begin(self)
        self.execute("PRAGMA cache_size = 1")  # as if the change were far larger than the cache

    update(fill(tmp_path / "docs", {"a.md": "a"}))
    seen, documents, relist = [], FolderReader.documents, keywords.update
    monkeypatch.setattr(StoreWriter, "begin", spilling)
    monkeypatch.setattr(FolderReader, "documents", lambda *given: read_at_once() or documents(*given))
    monkeypatch.setattr(keywords, "update", lambda *given, **named: relist(*given, **named) or read_at_once())
    update(fill(tmp_path / "docs", {f"{number}.md": f"{number} words " * 2000 for number in range(5)}))
    assert seen == [1] * 6
    with reading(tmp_path / "index") as store:  # at rest it has no log, so it opens in a read-only folder
        assert store.execute("PRAGMA journal_mode").fetchone() == ("delete",)


@pytest.mark.parametrize("damage", ["half", "header", "noise", "lists"])
def test_a_damaged_index_is_named_and_overwrite_makes_it_again(damage, update, cli, tmp_path):
    docs = fill(tmp_path / "docs", {"a.md": "a", "b.md": "b"})
    before = update(docs, kind="approximate")
    path = next((tmp_path / "index").glob("*.faiss" if damage == "lists" else "*.sqlite"))
    whole = path.read_bytes()
    path.write_bytes({"header": whole[:50], "noise": b"x" * len(whole)}.get(damage, whole[: len(whole) // 2]))
    status, _, err = cli("dpr", "search", tmp_path / "index", "a")
    assert status == 1 and "damaged" in err
    assert update(docs, overwrite=True) == before and cli("dpr", "search", tmp_path / "index", "a")[0] == 0


def test_the_graphs_are_a_cache_that_follows_the_model(tiny, update, tmp_path):
    model = shutil.copytree(tiny["dpr"], tmp_path / "model")
    update(fill(tmp_path / "docs", {"a.md": "a", "b.md": "b"}), model=model)
    before = Index(tmp_path / "index").search("a", hybrid=False)
    shutil.rmtree(tmp_path / "index/.graphs")
    assert Index(tmp_path / "index").search("a", hybrid=False) == before and (tmp_path / "index/.graphs").is_dir()
    (model / "config.json").write_text((model / "config.json").read_text().replace('"mean"', '"cls"'))
    with pytest.raises(ValueError, match="differs in pooler_type"):
        Index(tmp_path / "index")


def test_a_stored_index_keeps_its_own_settings(tmp_path):
    index = unpack("0.2.0", tmp_path) / "indexes" / "exact"
    build_index(tmp_path / DPR, write_lines(tmp_path / "new.jsonl", [{"text": "new"}]), index)
    with reading(index) as store:
        kept = [store.settings[name] for name in ("keyword_weight", "truncate", "precision", "backend")]
    assert kept == [0.5, True, "float32", "torch"]
