import json
import os
import sys

import pytest

from triptych.cli import dpr_search
from triptych.retrieval.indexing import build_index


@pytest.fixture
def pipe(monkeypatch):
    """What is written to it is the command's standard input."""
    reading, writing = os.pipe()
    with open(reading) as source, open(writing, "wb", buffering=0) as sink:
        monkeypatch.setattr(sys, "stdin", source)
        yield sink


def test_each_line_is_answered_before_the_next_is_read(tiny, beir, cli, pipe, tmp_path, monkeypatch):
    build_index(tiny["dpr"], beir, tmp_path / "index")
    waiting, print_json = [b"\n", b"koala\r\n"], dpr_search.print_json

    def answer_and_ask(hits):
        print_json(hits)
        pipe.write(waiting.pop(0)) if waiting else pipe.close()

    monkeypatch.setattr(dpr_search, "print_json", answer_and_ask)
    pipe.write(b"\xef\xbb\xbfapple\n")
    status, out, _ = cli("dpr", "search", tmp_path / "index", "-k", 1, "--json")
    answers = [[hit["text"] for hit in json.loads(line)] for line in out.splitlines()]
    assert (status, answers) == (0, [["apple"], [], ["koala"]])


def test_piped_questions_are_printed_above_their_hits(tiny, beir, cli, pipe, tmp_path):
    build_index(tiny["dpr"], beir, tmp_path / "index")
    pipe.write(b"apple\n\nbrick")
    pipe.close()
    blocks = cli("dpr", "search", tmp_path / "index", "-k", 1)[1].strip().split("\n\n")
    assert [block.split() for block in blocks] == [
        ["apple", "1.", "1.000", "0", "apple"], ["brick", "1.", "1.000", "1", "brick"],
    ]  # fmt: skip
