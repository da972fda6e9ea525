"""A TSV file may be typed, with quotes as text, or quoted as pandas writes it. Both must come back as they went in."""

import csv

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.files.delimited import SAMPLE_LINES
from triptych.files.tables import Table
from triptych.options import FileOptions

HEADER = ("text", "label")
FILLER = [("plain", "a")] * SAMPLE_LINES


def type_out(folder, rows, name="typed.tsv", separator="\t"):
    path = folder / name
    path.write_text("".join(separator.join(row) + "\n" for row in [HEADER, *rows]), encoding="utf-8")
    return path


def read(path, **flags):
    return [tuple(row.values()) for _, row in Table(path, ["text"], FileOptions(**flags)).rows()]


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello," she said.', "a")],
        [('"Never closed', "a"), ("next", "b"), ("last", "c")],
        [('"Never closed', "a"), ('"Nor this', "b"), ('a 5" nail', "c")],
        [("a", '"Never closed'), ("b", "next")],
        [('"Whole."', "a"), ('"Hello," she said.', "b")],
        [('"Opens', "a"), ("between", "b"), ('ends with 5"', "c"), ('a 5" nail', "d")],
        [('"Never closed', "a"), *FILLER, ("last", "b")],
        [*FILLER, ('"Hello," she said.', "b"), ('"Whole."', "a")],
    ],
    ids=range(8),
)
def test_typed_quotes_are_text(tmp_path, caplog, rows):
    path = type_out(tmp_path, rows)
    assert list(Table(path).rows()) == [(line, dict(zip(HEADER, row))) for line, row in enumerate(rows, 2)]
    assert not caplog.messages


@pytest.mark.parametrize(
    "rows",
    [
        [('"Opens', "a"), ("between", "b"), ('ends with 5"', "c")],
        [("a", '"Opens'), ('ends with 5"', "c")],
        [('"Opens', 'ends with 5"')],
    ],
)
def test_two_stray_quotes_join_no_cells(tmp_path, caplog, rows):
    assert read(type_out(tmp_path, rows)) == rows
    assert "line 2" in caplog.text and "--quotes csv" in caplog.text


def test_quotes_that_prove_to_be_text_only_far_down_are_reported(tmp_path, caplog):
    rows = [('"Whole."', "a"), *FILLER, ('a 5" nail', "b")]
    assert read(type_out(tmp_path, rows))[0] == ("Whole.", "a")
    assert "line 2" in caplog.text and "--quotes text" in caplog.text
    assert read(type_out(tmp_path, rows), quotes="text") == rows


def test_the_flag_settles_it(tmp_path):
    assert read(type_out(tmp_path, [('"one', "two"), ('three"', "a")]), quotes="csv") == [("one\ttwo\nthree", "a")]
    rows = [('"Hello" she said.', "a")]
    assert read(type_out(tmp_path, rows, "typed.csv", ","), quotes="text") == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "rows",
    [
        [('"Hello," she said.', "a"), ('"Never closed', "b"), ('"Whole."', "c"), ("plain", "")],
        [("two\nlines", "a"), ("a\ttab", "b"), ("a\n\nblank line", "c")],
        [("python", "def f():\n\treturn 1"), ("prose", 'She said "no".')],
        [*FILLER[3:], ('runs\npast\n"the"\nend of\nthe sample', "a"), ("last", "b")],
    ],
    ids=range(4),
)
def test_what_pandas_wrote_comes_back(tmp_path, caplog, rows, quoting):
    pd.DataFrame(rows, columns=HEADER).to_csv(tmp_path / "t.tsv", sep="\t", index=False, quoting=quoting)
    assert read(tmp_path / "t.tsv") == rows
    assert not caplog.messages


def test_a_single_quoted_column_keeps_its_line_breaks(tmp_path):
    pd.DataFrame({"text": ["two\nlines", "one"]}).to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    assert read(tmp_path / "t.tsv") == [("two\nlines",), ("one",)]


words = st.sampled_from(['"Hi', 'there"', '"so"', "a", "b,", '5"'])
cells = st.lists(words, min_size=1, max_size=3).map(" ".join)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=6))
def test_any_typed_file_with_one_plainly_typed_quote_comes_back(tmp_path_factory, rows):
    rows = [*rows, ('a 5" nail', "z")]
    assert read(type_out(tmp_path_factory.getbasetemp(), rows)) == rows


def test_lines_are_not_searched_again_and_again_for_a_closing_quote(tmp_path, monkeypatch):
    searched, reader = [], csv.reader
    monkeypatch.setattr(csv, "reader", lambda lines, **kw: reader((searched.append(x) or x for x in lines), **kw))
    rows = [('closes"', '"opens')] * 500
    assert read(type_out(tmp_path, rows), delimiter="tab") == rows
    assert len(searched) < 10 * len(rows)
