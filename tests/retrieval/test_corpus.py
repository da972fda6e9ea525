import gzip
from dataclasses import astuple

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.options import FILE_DEFAULTS
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.documents.markdown.markdown_files import markdown_content
from triptych.retrieval.documents.splitting import split_text
from triptych.retrieval.settings import CorpusColumns

DIGEST = "a0ea53b6e0b0ee204344b3be"  # the id of the title y and the text bar


def passages(path, **flags):
    return [astuple(d.passages[0])[:3] for d in Corpus(path, FILE_DEFAULTS, CorpusColumns(**flags))]


@pytest.mark.parametrize("name", ["id", "_id", "docid", "doc_id", "Doc ID", "corpus-id", "pid", "articleId", "qid"])
def test_ids_are_kept_under_their_usual_names(name, tmp_path):
    table = pd.DataFrame({name: ["A2", "A3"], "title": "y", "text": "bar"})
    table.to_csv(tmp_path / "corpus.csv", index=False)
    table.to_json(tmp_path / "corpus.jsonl", orient="records", lines=True)
    for path in tmp_path.iterdir():
        assert passages(path) == [("A2", "y", "bar"), ("A3", "y", "bar")]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("title,text\ny,bar\n", DIGEST),
        ("Our notes,from May\n\nTitle,Text\ny,bar\n", DIGEST),
        ("author_id,title,text\n7,y,bar\n", DIGEST),
        ("product_id,title,text\n7,y,bar\n7,z,baz\n", DIGEST),
        ("doc_id,id,title,text,body\nA2,007,y,bar,baz\n", "007"),
    ],
)
def test_a_column_that_is_not_the_rows_own_id_is_not_taken_for_it(content, expected, tmp_path):
    (tmp_path / "corpus.csv").write_text(content)
    assert passages(tmp_path / "corpus.csv")[0] == (expected, "y", "bar")


def test_flags_settle_a_corpus_and_the_log_says_what_was_read(tmp_path, caplog):
    path = tmp_path / "corpus.csv"
    path.write_text("doc_id,chunk_id,name,body,abstract\nA,1,y,bar,baz\n")
    with pytest.raises(ValueError, match="body or abstract; name the column with --text-column"):
        passages(path)
    with pytest.raises(ValueError, match="doc_id or chunk_id; name the column with --id-column"):
        passages(path, text_column="body")
    assert passages(path, text_column="body", title_column="name", id_column="none") == [(DIGEST, "y", "bar")]
    with caplog.at_level("INFO", "triptych"):
        assert passages(path, text_column=("abstract", "body"), id_column="chunk_id") == [("1", "", "baz\n\nbar")]
    assert caplog.messages[-1].endswith("text from abstract, body; id from chunk_id; metadata from doc_id, name.")


def test_workbooks_parquet_and_gzip(tmp_path):
    table = pd.DataFrame({"doc_id": [7, 8], "title": ["y", None], "text": ["bar", "baz"]})
    table.to_excel(tmp_path / "corpus.xlsx", index=False)
    table.to_parquet(tmp_path / "corpus.parquet")
    table.to_csv(tmp_path / "corpus.tsv.gz", index=False, sep="\t")
    table.to_json(tmp_path / "corpus.jsonl.gz", orient="records", lines=True)
    for path in [tmp_path, *tmp_path.iterdir()]:
        assert passages(path) == [("7", "y", "bar"), ("8", "", "baz")]


def test_a_folder_reads_gzipped_files_and_names_those_it_leaves_out(tmp_path, caplog):
    (tmp_path / "bees.md.gz").write_bytes(gzip.compress(b"honey"))
    (tmp_path / "cows.png").write_bytes(b"PNG")
    with caplog.at_level("INFO", "triptych"):
        assert passages(tmp_path) == [("bees.md.gz#1", "bees", "honey")]
    assert "cows.png" in caplog.text


@given(st.text("ab #`\n", max_size=300), st.integers(16, 60), st.booleans())
def test_splitting_loses_nothing_and_keeps_to_the_limit(text, limit, markdown):
    lines = text.splitlines(keepends=True)
    pieces = list(split_text(lines, limit, markdown_content(lines).headings if markdown else {}))
    assert "".join("".join(piece.text for piece in pieces).split()) == "".join(text.split())
    assert all(0 < len(p.text) <= limit and p.text.split()[0] in lines[p.line - 1] for p in pieces)


def test_headings_start_and_title_passages_outside_code():
    lines = ["# One\n", "text\n", "```\n", "# comment\n", "```\n", "\n", "## Two\n", "more\n"]
    assert [piece[:2] for piece in split_text(lines, 800, markdown_content(lines).headings)] == [(1, "One"), (7, "Two")]


def test_a_long_line_is_not_read_again_for_each_of_its_parts():
    reads = []

    class Line(str):
        def strip(self):
            reads.append(None)
            return super().strip()

    pieces = list(split_text([Line("word " * 4000 + "\n")], 20))
    assert len(pieces) == 1000 and len(reads) == 1
