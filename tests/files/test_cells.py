"""Formulas and errors, which must read the same from every kind of table."""

import csv

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.files.cells import escape_formula, read_cell
from triptych.files.tables import Table


@pytest.fixture(params=["t.csv", "t.tsv", "t.xlsx", "t.parquet"])
def saved_and_read(request, tmp_path):
    path = tmp_path / request.param

    def save_and_read(header, *rows):
        if path.suffix == ".xlsx":
            book = openpyxl.Workbook()
            for row in (header, *rows):
                book.active.append(row)  # it stores #N/A as an error, as Excel does
            book.save(path)
        elif path.suffix == ".parquet":
            pq.write_table(pa.table(dict(zip(header, zip(*rows)))), path)
        else:
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows([header, *rows])
        return [row for _, row in Table(path).rows()]

    return save_and_read


def test_an_error_is_an_empty_cell_and_is_reported_once(saved_and_read, caplog):
    rows = saved_and_read(["text", "label"], ["#1 fan", "#N/A"], ["#REF!", "#NAME?"], ["#DIV/0!", "why #N/A"])
    assert rows == [{"text": "#1 fan", "label": ""}, {"text": "", "label": "why #N/A"}]
    assert ["#N/A and any other" in message for message in caplog.messages] == [True]


def test_escaped_text_comes_back_and_other_apostrophes_stay(saved_and_read):
    texts = ["@name hi", "=1+1", "- a list", "+49 30 1", "-5", "'-5", "'=1", "''@x", "#N/A", "'tis so", "'quoted'", "'"]
    rows = saved_and_read([escape_formula("@text"), "n"], *([escape_formula(text), "1"] for text in texts))
    assert [row["@text"] for row in rows] == texts


@given(st.lists(st.sampled_from([*"'=+-@＝ \t\na5.", "#N/A"]), max_size=5).map("".join).map(str.strip))
def test_reading_undoes_escaping(text):
    assert read_cell(escape_formula(text)) == text


def test_only_what_a_spreadsheet_would_run_is_escaped():
    assert [escape_formula(text) for text in ("=A1", " @x", "\tx", "-2+3")] == ["'=A1", "' @x", "'\tx", "'-2+3"]
    assert all(escape_formula(text) == text for text in ("-5", "+1.5e3", "-5%", "a=b", "'tis", "#1", ""))
