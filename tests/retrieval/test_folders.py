import json
import os
import zipfile

import pytest

from triptych import UserError
from triptych.options import FILE_DEFAULTS
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.documents.listing.globs import Globs
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.documents.tables.rows import given_documents
from triptych.retrieval.questions.datasets import Dataset, read_training_set
from triptych.retrieval.questions.locating import locate_positives
from triptych.retrieval.questions.records import Question
from triptych.retrieval.settings import CorpusColumns, Sources

LONG = " ".join(f"word{n}" for n in range(30))


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(path, questions=None, **flags):
    corpus = Corpus(path, FILE_DEFAULTS, CorpusColumns(**flags), questions=questions)
    return [passage for document in corpus for passage in document.passages], corpus


def test_every_file_left_out_is_named_and_none_stops_the_rest(tmp_path, caplog):
    written = {"z.md": "words", "README": "words", "empty.txt": " \n", "latin.txt": b"caf\xe9", "bad.docx": "words"}
    fill(tmp_path, written | {".env": "x", ".git/a.md": "x", "~$a.docx": "x", "sums.csv": "a,b\n1,2\n"})
    fill(tmp_path, {f"pictures/{n}.png": "x" for n in range(9)} | {os.fsdecode(b"\xff.md"): "x"})
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.md").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "pipe.txt")
    with caplog.at_level("INFO", "triptych"):
        passages, corpus = read(tmp_path)
    assert [passage.id for passage in passages] == ["README#1", "z.md#1"]
    skipped = {".env": "passwords", ".git/": "hidden", "~$a.docx": "lock file", "empty.txt": "no text", "loop/": "link"}
    skipped |= {"pipe.txt": "not a regular file", "gone.md": "link to nothing", "sums.csv": "no column 'text'"} | {
        f"pictures/{n}.png": "unknown kind" for n in range(9)
    }
    failed = {"latin.txt": "not utf-8 text", "bad.docx": "damaged"}
    failed |= {"\\xff.md": "the file's name"}
    assert {entry.file for entry in corpus.left_out} == {*skipped, *failed}
    for file, reason, _ in corpus.left_out:
        assert (skipped | failed)[file] in reason and ((file, reason, True) in corpus.left_out) == (file in failed)
    summary, failures = caplog.messages
    assert "pictures/0.png, pictures/1.png and 7 more (unknown kind" in summary and ".git/ (hidden)" in summary
    assert all(f"{file}: " in failures and reason in failures for file, reason in failed.items())


def test_a_folder_with_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"no file that can be read \(such as b.txt: line 1: not utf-8"):
        read(fill(tmp_path, {"a.png": "x", "b.txt": b"\xff"}))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "a.md b.TXT docs/c.md docs/old/d.md docs.md"),
        ({"include": "*.txt"}, "b.TXT"),
        ({"include": "docs/*.md"}, "docs/c.md"),
        ({"include": "docs"}, "docs/c.md docs/old/d.md"),
        ({"include": "docs/**", "exclude": "old/"}, "docs/c.md"),
        ({"include": "*", "exclude": ("./docs", "{a,b}.*")}, "docs.md"),
        ({"include": "*.{note,txt}"}, "b.TXT docs/e.note"),
        ({"include": (".github/**", "a.*")}, ".github/f.md a.md"),
    ],
)
def test_globs_choose_the_files(flags, expected, tmp_path, caplog):
    names = "a.md b.TXT docs.md docs/c.md docs/old/d.md docs/e.note .github/f.md .github/.g.md .git/h.md"
    passages, _ = read(fill(tmp_path, dict.fromkeys(names.split(), "x")), **flags)
    assert [passage.file for passage in passages] == expected.split()
    assert "matches nothing" not in caplog.text


def test_globs_that_cannot_be_meant(tmp_path, caplog):
    read(fill(tmp_path, {"a.md": "x"}), exclude="*.dm")
    assert "--exclude '*.dm' matches nothing" in caplog.text
    with pytest.raises(UserError, match="is not a folder"):
        read(tmp_path / "a.md", include="*.md")
    for patterns in ([""], ["{1..99999}"], [f"{number}{{1..400}}" for number in range(64)]):
        with pytest.raises(UserError, match="glob"):
            Globs(patterns)
    assert Globs([*(f"{number}.md" for number in range(1100)), "*.{a,b}"]).matching("x.b") == ["*.{a,b}"]


def test_tables_in_a_folder_keep_their_ids_apart_and_lose_only_bad_rows(tmp_path):
    rows = json_lines({"id": 1, "text": "c"}, {"id": 1, "text": "d"}, {"id": 2}) + "{\n" + json_lines({"text": "e"})
    fill(tmp_path, {"a.csv": "id,answer,team\n1,b,ops\n1,b,ops\n", "b.jsonl": rows, "pairs.csv": "query,text\nq,b\n"})
    passages, corpus = read(tmp_path, tmp_path / "pairs.csv", text_column="answer")
    assert [(p.text, p.place) for p in passages] == [("b", "a.csv:2"), ("c", "b.jsonl:1"), ("e", "b.jsonl:5")]
    assert [(p.id, p.document) for p in passages[:2]] == [("a.csv#1", "a.csv#1"), ("b.jsonl#1", "b.jsonl#1")]
    assert passages[0].metadata == {"team": "ops"}
    questions, bad = corpus.left_out
    assert bad.failed and all(f"line {line}" in bad.reason for line in (2, 3, 4))
    assert questions == ("pairs.csv", "holds the questions", False)


def test_a_beir_folder_names_what_lies_beside_its_corpus(beir):
    passages, corpus = read(fill(beir, {"notes.md": "x"}))
    assert passages[0].id == "0" and [entry.file for entry in corpus.left_out] == ["notes.md"]
    assert [passage.id for passage in read(beir, include="*.md")[0]] == ["notes.md#1"]


def test_other_fields_are_metadata(tmp_path):
    rows = [
        {"text": "a", "year": 2024, "tags": ["x"], "score": float("nan"), "metadata": {"url": "u\ud800"}},
        {"text": "b", "url": "outer", "metadata": {"url": "inner"}},
    ]
    first, second = read(fill(tmp_path, {"a.jsonl": json_lines(*rows)}) / "a.jsonl")[0]
    assert first.metadata == {"year": 2024, "tags": ["x"], "score": None, "url": "u?"}
    assert second.metadata == {"url": "outer", "metadata": {"url": "inner"}}
    given = [document.passages[0].as_json() for document in given_documents([*rows, "c"], CorpusColumns())]
    assert given[:2] == [first.as_json(), second.as_json()] and given[2]["text"] == "c"
    with pytest.raises(UserError, match="document 1: metadata must be JSON values, but it holds a set"):
        list(given_documents([{"text": "a", "tags": {1}}], CorpusColumns()))


@pytest.fixture
def long_rows(tmp_path):
    rows = json_lines({"id": "a", "title": "T", "text": LONG, "k": 1}, {"id": "b", "text": "short"})
    return fill(tmp_path, {"docs/rows.jsonl": rows}) / "docs/rows.jsonl"


def test_long_rows_are_cut_on_request_and_ranked_as_one(long_rows):
    assert [passage.text for passage in read(long_rows, passage_characters=50)[0]] == [LONG, "short"]
    *parts, short = read(long_rows, cut_rows=True, passage_characters=50)[0]
    assert " ".join(part.text for part in parts) == LONG and max(len(part.text) for part in parts) <= 50
    assert [part.id for part in parts[:2]] == ["a#1", "a#2"] and short.id == short.ranked_id == "b"
    assert all((part.ranked_id, part.title, part.metadata) == ("a", "T", {"k": 1}) for part in parts)
    in_folder = read(long_rows.parent, cut_rows=True, passage_characters=50)[0][1]
    assert (in_folder.id, in_folder.ranked_id) == ("rows.jsonl#a#2", "rows.jsonl#a")


def test_positives_are_found_in_cut_rows_and_whole_files(long_rows):
    passages = [*read(long_rows, cut_rows=True, passage_characters=50)[0], Passage("f.md#1", "", "x", "f.md")]
    by_id = Dataset("", [Question("q", "", grades={"a": 1, "f.md": 1})], {}, None, inline=False)
    assert locate_positives(by_id, lambda: passages) == {"a": {"a"}, "f.md": {"f.md#1"}}
    by_text = Dataset("", [Question("q", "", grades={"p": 1})], {"p": Passage("p", "", LONG)}, None, inline=True)
    assert locate_positives(by_text, lambda: passages) == {"p": {"a"}}


def test_training_by_judgements_takes_rows_whole(long_rows, tmp_path):
    fill(tmp_path, {"queries.jsonl": json_lines({"id": "q", "text": "why"}), "qrels": "q 0 a 1\n"})
    sources = Sources(corpus=str(long_rows), qrels=str(tmp_path / "qrels"), cut_rows=True, passage_characters=50)
    assert read_training_set(tmp_path / "queries.jsonl", sources, FILE_DEFAULTS).passages["a"].text == LONG


def test_long_metadata_is_not_copied_to_every_passage(tmp_path, caplog):
    fill(tmp_path, {"a.jsonl": json_lines({"text": LONG, "html": "x" * 20_000, "k": 1})})
    assert set(read(tmp_path)[0][0].metadata) == {"html", "k"}
    assert read(tmp_path, cut_rows=True, passage_characters=50)[0][0].metadata == {"k": 1}
    assert "kept without html" in caplog.text


def test_a_workbook_or_word_file_past_the_limit_is_left_out_and_the_rest_is_indexed(tiny, cli, tmp_path):
    docs = fill(tmp_path / "docs", {"notes.txt": "Bees make honey."})
    for name in ("bomb.xlsx", "bomb.docx"):
        with zipfile.ZipFile(docs / name, "w") as archive:
            archive.writestr("part.xml", "<a/>")
            archive.infolist()[0].file_size = 2**31 - 1  # which the archive then declares
    status, out, _ = cli("dpr", "index", tiny["dpr"], docs, "--out", tmp_path / "index", "--json")
    change = json.loads(out)
    assert (status, change["passages"]) == (0, 1)
    assert [item["file"] for item in change["left_out"] if "limit" in item["reason"]] == ["bomb.docx", "bomb.xlsx"]
