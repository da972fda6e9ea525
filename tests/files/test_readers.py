import csv
import io
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.cli.terminal import printable
from triptych.files.column_values import column_kind, parse_number, read_column
from triptych.files.tables import Table
from triptych.files.text import read_json_lines, read_lines
from triptych.options import FileOptions

CLEAN = 'id,the_text,label\n007,"one, two\nthree",NA\n8,"say ""hi""",None\n'
ROWS = [
    {"id": "007", "the_text": "one, two\nthree", "label": "NA"},
    {"id": "8", "the_text": 'say "hi"', "label": "None"},
]
SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";").replace("one;", "one,"),
    "tabs": CLEAN.replace(",", "\t").replace("one\t", "one,"),
    "a title": "Tickets, March\n\n" + CLEAN,
    "empty rows": CLEAN.replace("NA\n", "NA\n\n,,\n") + ",,\n",
    "header case and spaces": CLEAN.replace("id,the_text,label", " ID , The Text ,Label"),
    "a trailing separator": CLEAN.replace("label\n", "label,\n").replace("NA\n", "NA,\n").replace("None\n", "None,\n"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(name, tmp_path):
    (tmp_path / "t.csv").write_bytes(SAVED_AS[name].encode())
    assert [row for _, row in Table(tmp_path / "t.csv", ["label"]).rows()] == ROWS


cells = st.text('ab ,;"\t\n|é🚚', min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, delimiter):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "written.csv"
    csv.writer(text, delimiter=delimiter).writerows([("one", "two"), *rows])
    path.write_bytes(text.getvalue().encode())
    assert [tuple(row.values()) for _, row in Table(path, ["one", "two"]).rows()] == rows


@given(st.integers(-(10**11), 10**11))
def test_numbers_come_back_in_either_convention(cents):
    english = f"{cents / 100:,.2f}"
    assert parse_number(english, ".") == parse_number(english.translate(str.maketrans(",.", ".,")), ",") == cents / 100


@pytest.mark.parametrize(
    ("column", "flags", "values"),
    [
        (["1,5", "NA", "2"], {}, [1.5, None, 2]),
        (["1,234", "5.5"], {}, [1234, 5.5]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["04/03/2026", "13/03/2026"], {}, [datetime(2026, 3, 4), datetime(2026, 3, 13)]),
        (["04/03/2026"], {"date_order": "mdy"}, [datetime(2026, 4, 3)]),
        (["4 Mar 2026", ""], {}, [datetime(2026, 3, 4), None]),
        (["007", "12"], {}, ["007", "12"]),
    ],
)
def test_a_column_settles_its_own_spelling(column, flags, values):
    options = FileOptions(**flags)
    assert read_column(column, column_kind(column, options), "here", ",", options) == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": }', "line 3, column 7"),
        (b"[1]", "not an object"),
        (b'[{"a": 1}, {"a": 2}]', "jq -c"),
        (b'{\n  "a": 1\n}', "jq -c"),
        (b'{"a": 1, "a": 2}', "occurs twice"),
        (b"[" * 100_000, "nested too deeply"),
        ('{"a": 1}'.encode("utf-16"), "--encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_json_lines_are_named(content, message, tmp_path):
    (tmp_path / "t.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(read_json_lines(tmp_path / "t.jsonl"))


def test_a_line_past_the_limit_is_refused(tmp_path):
    (tmp_path / "t.txt").write_text("short\n" + "x" * 100)
    with pytest.raises(ValueError, match="line 2: longer than the limit"):
        list(read_lines(tmp_path / "t.txt", limit=50))


def test_control_characters_do_not_reach_a_terminal():
    assert printable("a\x1b[2J\u202e\r🚚\n") == "a\\u001b[2J\\u202e\\u000d🚚\n"
