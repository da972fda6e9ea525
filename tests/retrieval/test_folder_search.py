"""`triptych search`, with a tiny model in the default one's place."""

import json
import os
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from triptych.hub.encoders import MULTILINGUAL_ENCODER
from triptych.retrieval import folder_search, presets
from triptych.retrieval.documents.corpus import FolderReader
from triptych.retrieval.folder_search import open_folder
from triptych.retrieval.index import freshness, vector_cache
from triptych.retrieval.index.encoders import Encoder, Scale
from triptych.retrieval.index.staging import writing
from triptych.retrieval.searching import Index
from triptych.retrieval.user_cache import default_model_folder, index_of


@pytest.fixture
def built(tmp_path, monkeypatch):
    """The encoders that were asked for."""
    asked, build = [], presets.build

    def tiny_one(preset, encoder):
        torch.manual_seed(bool(encoder))
        return asked.append(encoder) or build("tiny")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(presets, "build", tiny_one)
    monkeypatch.setattr(freshness, "FINE_TICK", 0)
    return asked


@pytest.fixture
def docs(tmp_path, built):
    folder = tmp_path / "docs"
    (folder / "sub").mkdir(parents=True)
    (folder / "sub/keys.md").write_text("# Lost\nTell the team.\nRevoke the keys at once.\n\n# Cows\n\x1b[2Jmilk\n")
    (folder / "tides.txt").write_text("the moon")
    return folder


@pytest.fixture
def found(cli, docs):
    def search(*flags, question="anything"):
        status, out, err = cli("search", question, docs, "--json", *flags)
        assert status == 0, err
        return {hit["file"]: hit["text"] for hit in json.loads(out)}

    return search


@pytest.fixture
def reads(monkeypatch):
    names, documents = [], FolderReader.documents
    monkeypatch.setattr(FolderReader, "documents", lambda *given: names.append(given[1]) or documents(*given))
    return names


def test_hits_show_their_place_and_mark_their_matching_lines(docs, cli, monkeypatch):
    monkeypatch.chdir(docs.parent)
    status, out, err = cli("search", "revoking a key", "docs", "-k", 1)
    assert status == 0 and "Indexing 2 files" in err
    assert out == "docs/sub/keys.md:1  Lost\n    1   # Lost\n    2   Tell the team.\n    3 > Revoke the keys at once.\n"
    monkeypatch.chdir(docs)
    _, out, err = cli("search", "-k", 1, "2Jmilk")
    assert out.startswith("sub/keys.md:5  Cows\n") and "\x1b" not in out and not err
    assert cli("search", "moon", "--path", "*.txt")[1] == "tides.txt:1  tides\n    1 > the moon\n"
    assert sorted(path.name for path in docs.rglob("*")) == ["keys.md", "sub", "tides.txt"]


def test_it_is_fresh_and_reads_only_what_changed(docs, found, reads):
    assert len(found()) == len(reads) == 2
    assert len(found()) == len(reads) == 2
    before = (docs / "tides.txt").stat()
    time.sleep(0.02)
    (docs / "tides.txt").write_text("the SUN!")  # the same size, and then the same time
    os.utime(docs / "tides.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    (docs / "sub/keys.md").unlink()
    (docs / "new.yml").write_text("a: b")
    assert found() == {"tides.txt": "the SUN!", "new.yml": "a: b"} and reads[2:] == ["new.yml", "tides.txt"]
    for path in docs.glob("*.*"):
        path.unlink()
    assert found() == {}


def test_a_damaged_file_is_named_each_time_and_read_once(docs, cli, reads):
    (docs / "bad.txt").write_bytes(b"\xff")
    assert all("Could not read bad.txt" in cli("search", "moon", docs)[2] for _ in range(2))
    assert reads.count("bad.txt") == 1


def test_a_table_with_no_text_is_named_only_at_first(docs, cli):
    (docs / "sums.csv").write_text("a,b\n1,2\n")
    assert "sums.csv (no column 'text'" in cli("search", "moon", docs)[2]
    assert not cli("search", "moon", docs)[2]
    (docs / "tides.txt").write_text("the sun")
    assert not cli("search", "sun", docs)[2]


def test_what_git_ignores_leaves_the_index(docs, found):
    (docs / "notes.txt").write_text("the password is hunter2")
    assert "notes.txt" in found()
    (docs / ".gitignore").write_text("notes.txt\n")
    assert "notes.txt" not in found()
    assert "notes.txt" in found("--no-ignore") and "notes.txt" not in found()


@pytest.mark.parametrize("how", ["deleted", "ignored", "unreadable", "edited"])
def test_text_that_has_gone_is_neither_found_nor_left_in_the_cache(how, docs, found, tmp_path):
    def traces():
        return [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and b"unter2" in path.read_bytes()]

    (docs / "notes.txt").write_text("the password is zhunter2")
    assert "notes.txt" in found() and traces()
    if how == "deleted":
        (docs / "notes.txt").unlink()
    else:
        changes = {"ignored": (".gitignore", "notes.txt"), "unreadable": ("notes.txt", "café")}
        name, text = changes.get(how, ("notes.txt", "another"))
        (docs / name).write_text(text, encoding="cp1252")
    assert "unter2" not in str(found(question="password")) and not traces()


def test_a_narrower_choice_hides_files_and_keeps_their_vectors(found, reads):
    assert len(found()) == 2
    assert list(found("--include", "*.txt")) == ["tides.txt"] == list(found("--exclude", "sub"))
    assert len(found()) == len(reads) == 2


def test_only_its_owner_can_read_the_index_and_forget_removes_it(docs, found, cli):
    found()
    index = index_of(docs)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (index.parent, index, index / "passages.sqlite")]
    assert modes == [0o700, 0o700, 0o600]
    shutil.rmtree(docs)
    assert "no such folder" in cli("search", "moon", docs)[2]
    assert "Removed" in cli("search", "--forget", docs)[1] and not index.exists()
    assert "has no index" in cli("search", "--forget", docs)[1]


@pytest.fixture
def embedded(monkeypatch):
    """The texts that were embedded. A search embeds two candidates, and two other passages."""
    texts, compute = [], Encoder.embed_windows

    def counting(encoder, passages):
        texts.extend(passage.text for passage in passages)
        return compute(encoder, passages)

    monkeypatch.setattr(Encoder, "embed_windows", counting)
    monkeypatch.setattr(folder_search, "SHARE_STEP", 2)
    monkeypatch.setattr(folder_search, "time", SimpleNamespace(monotonic=count(0, 0.6).__next__))
    monkeypatch.setattr("triptych.retrieval.index.ranking.CANDIDATES", 2)
    return texts


def test_a_search_answers_first_and_embeds_later(docs, cli, embedded):
    for number in range(9):
        (docs / f"{number}.txt").write_text(f"note {number}")
    _, out, err = cli("search", "moon", docs, "--json")
    best = json.loads(out)[0]
    assert (best["file"], best["embedded"]) == ("tides.txt", 0.25) and embedded[0] == "the moon"
    assert "3 of 12 passages" in err and "5 of 12 passages" in cli("search", "moon", docs)[2]
    assert "keys.md" in cli("search", "zebra", docs, "--path", "sub")[1]  # no keyword, and nothing embedded there
    assert "12 of 12 passages" in cli("search", "--embed-all", docs)[2]
    assert not cli("search", "moon", docs)[2] and len(set(embedded)) == len(embedded) == 12


def test_no_passage_is_embedded_twice_until_it_is_forgotten(docs, cli, embedded, tmp_path):
    def hits(folder):
        with open_folder(folder) as index:
            return [(hit.score, hit.passage.text) for hit in index.search("moon")]

    first, copy = hits(docs), shutil.copytree(docs, tmp_path / "copy")
    assert hits(copy) == first and len(hits(docs / "sub")) == 2 and len(embedded) == 3
    for text in ("another branch", "the moon", "another branch"):
        (copy / "tides.txt").write_text(text)
        assert text in str(hits(copy)) and len(embedded) == 4
    cli("search", "--forget", copy)
    assert hits(copy) and embedded[4:] == ["another branch"]


@pytest.mark.parametrize("fault", ["one vector", "the file", "too large"])
def test_the_cache_of_vectors_is_checked_and_bounded(fault, tmp_path, built, monkeypatch):
    cache, vectors = vector_cache.VectorCache(7, "a"), {key: bytes([key]) * 2000 for key in range(16)}
    cache.put(vectors)
    assert cache.get(vectors) == vectors and not vector_cache.VectorCache(2**40, "a").get(vectors)
    (path,) = (tmp_path / "cache/triptych/vectors").iterdir()
    if fault == "too large":
        monkeypatch.setattr(vector_cache, "MOST_BYTES", 1)
        cache.get(range(2, 16))
        cache.put({})
        assert vectors.keys() - cache.get(vectors) == {0, 1}
        return
    path.write_bytes(path.read_bytes().replace(b"\5" * 2000, b"\6" * 2000) if fault == "one vector" else b"x" * 5000)
    assert cache.get([5]) == {}
    cache.put(vectors)
    assert cache.get(vectors) == vectors


def test_several_folders_are_searched_as_one(docs, cli, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/bees.txt").write_text("honey")
    for question, best in (("honey", ["bees.txt", str(tmp_path / "more")]), ("moon", ["tides.txt", str(docs)])):
        hits = json.loads(cli("search", question, "--json", docs, tmp_path / "more", docs / "sub")[1])
        assert [hits[0]["file"], hits[0]["folder"]] == best and len(hits) == 4


def test_an_excerpt_shows_its_gaps(docs, cli):
    (docs / "long.py").write_text("a = 1\n" * 9 + "zebra = 2\n")
    assert cli("search", "zebra", docs, "-k", 1)[1].endswith("    3   a = 1\n    …\n   10 > zebra = 2\n")


def test_hits_that_have_nothing_to_do_with_the_question_are_marked(docs, cli, monkeypatch):
    monkeypatch.setattr(Encoder, "scale", Scale(1, 2))  # no vector of the tiny model is then close
    _, out, err = cli("search", "billing invoice", docs)
    assert out.count("(weak match)") == 3 and "Nothing matches" in err
    assert [hit["weak"] for hit in json.loads(cli("search", "moon", docs, "--json")[1])] == [False, True, True]


def test_the_index_keeps_its_model_until_another_is_named(docs, found, built, reads, tiny):
    found("--multilingual")
    found()
    assert built == [MULTILINGUAL_ENCODER] and len(reads) == 2
    found("--no-multilingual")
    assert built == [MULTILINGUAL_ENCODER, None] and len(reads) == 4
    found("--model", tiny["dpr"])
    assert len(found()) == 2 and Index(index_of(docs)).search("moon")
    with Index.create() as index:
        assert index.add("honey")["hybrid"] and len(built) == 2


GRAPH_FILES = [f"english.graphs/{name}" for name in ("question.onnx", "both.words.npy", "tokenizer.json")]


@pytest.mark.parametrize("name", [*GRAPH_FILES, "english/model.safetensors", "english/tokenizer.json"])
def test_a_cached_file_with_one_wrong_byte_is_made_again(name, found):
    before, path = found(), default_model_folder(False).parent / name
    whole = path.read_bytes()
    time.sleep(0.01)  # a tick of the file system's clock
    path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert found() == before and path.read_bytes() == whole


def test_a_damaged_index_is_made_again(docs, found):
    before, path = found(), index_of(docs) / "passages.sqlite"
    os.truncate(path, path.stat().st_size // 2)
    assert found() == before


def test_a_search_goes_on_while_another_command_updates(docs, found, monkeypatch):
    found()
    (docs / "tides.txt").unlink()
    monkeypatch.setattr("triptych.retrieval.folder_search.PATIENCE_SECONDS", 0)
    with writing(index_of(docs)), ThreadPoolExecutor(1) as thread:
        assert list(thread.submit(found).result()) == ["sub/keys.md"]


def test_refusals(docs, cli, tmp_path):
    (tmp_path / "empty").mkdir()
    for words, cause in (
        (("word " * 8000, docs), "may have 512 tokens"),
        ((), "give a question"),
        (("a", docs / "tides.txt"), "is a file"),
        (("a", tmp_path / "empty"), "has no file that can be read"),
        (("a", docs, "--forget"), "no question"),
        (("a", docs, "--where", "team"), "KEY=VALUE"),
        (("a", docs, "--model", docs, "--multilingual"), "does not go with"),
    ):
        status, _, err = cli("search", *words)
        assert status == 1 and cause in err


@pytest.mark.slow
def test_neither_a_search_nor_a_small_update_imports_torch(docs, found):
    found()
    (docs / "tides.txt").write_text("the sun")
    program = "import sys; from triptych.cli import main; main(['search', 'sun', sys.argv[1]]); print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", program, docs], capture_output=True, text=True, timeout=60).stdout
    assert "> the sun" in out and not {"torch", "transformers", "huggingface_hub", "onnx"} & set(out.split())
