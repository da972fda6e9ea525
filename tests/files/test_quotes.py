"""Quotes may wrap cells, as pandas writes them, or be text, as people type them. A file that could be either stops."""

import csv

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.errors import UserError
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


@pytest.mark.parametrize("separator", ["\t", ",", ";", "|", ", "])
@pytest.mark.parametrize(
    "rows",
    [
        [('"Broken screen', "a"), ("between", "b"), ("and", "c"), ('The screen is 15"', "d")],
        [('"Opens', "a"), ('ends with 5"', "c")],
        [("a", '"Opens'), ("b", 'ends with 5"')],
        [("a", '"Opens'), ('ends with 5"', "c")],
        [('"Opens', 'ends with 5"')],
        [('"Opens', ""), ("not labelled yet", ""), ('ends with 5"', "")],
        [('"Opens', "a"), (), ("after a blank line", "b"), ('ends with 5"', "c")],
        [('"Opens', "a"), ("too", "many", "cells"), ("between", "b"), ('ends with 5"', "c")],
        [*FILLER, *FILLER, ("x", "y"), ('"Opens', "a"), ('ends with 5"', "c")],
        [('"Opens', "a"), *FILLER, ('ends with 5"', "c")],
    ],
    ids=range(10),
)
def test_two_stray_quotes_swallow_no_rows(tmp_path, rows, separator):
    path = type_out(tmp_path, rows, "t.tsv" if separator == "\t" else "t.csv", separator)
    line = next(number for number, row in enumerate(rows, 2) if '"Opens' in row or '"Broken screen' in row)
    with pytest.raises(UserError, match=rf"line {line}: .*--quotes text"):
        read(path)
    if all(len(row) == 2 for row in rows):
        assert read(path, quotes="text") == rows


def test_stray_quotes_are_found_among_quotes_that_wrap_cells(tmp_path):
    (tmp_path / "t.csv").write_text('id,note,text\n0,"a ""b""",c\n1,"d, e","Broken screen\n2,f,g\n4,h,It is 15"\n')
    with pytest.raises(UserError, match="line 3: a quote opens here and closes on line 5"):
        list(Table(tmp_path / "t.csv").try_rows())


@pytest.mark.parametrize(
    "text", ["Hi,\nmy card is lost", "Hello, Kim\nI paid, twice\nBye", "\nA gap\n", "1,000\nor\nso"]
)
def test_a_real_cell_of_several_lines_needs_no_flag(tmp_path, text):
    pd.DataFrame([(text, "a"), ("next", "b")], columns=HEADER).to_csv(tmp_path / "t.csv", index=False)
    assert read(tmp_path / "t.csv") == [(text.strip(), "a"), ("next", "b")]


@pytest.mark.parametrize("first", [[('"Whole."', "a"), *FILLER], [('"""Hello,"" she said."', "a")]], ids=len)
def test_a_tsv_file_that_uses_quotes_in_both_ways_stops(tmp_path, first):
    rows = [*first, ('a 5" nail', "b")]
    with pytest.raises(UserError, match=f"line {len(rows) + 1}: a quote is text here.*--quotes"):
        read(type_out(tmp_path, rows))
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


@pytest.mark.slow
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=6))
def test_any_typed_file_with_one_plainly_typed_quote_comes_back(tmp_path_factory, rows):
    rows = [*rows, ('a 5" nail', "z")]
    assert read(type_out(tmp_path_factory.getbasetemp(), rows)) == rows
