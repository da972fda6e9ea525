import csv
import gzip
import io
import os
import threading
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.cli.terminal import printable
from triptych.errors import UserError
from triptych.files.column_values import column_kind, parse_number, read_column
from triptych.files.tables import Table, is_table
from triptych.files.text import find_file, format_suffix, read_json, read_json_lines, read_lines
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


@pytest.mark.slow
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, delimiter):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "written.csv"
    csv.writer(text, delimiter=delimiter).writerows([("one", "two"), *rows])
    path.write_bytes(text.getvalue().encode())
    try:
        table = list(Table(path, ["one", "two"]).rows())
    except UserError as error:  # a cell with both a separator and a line break can look like two rows
        assert "--quotes csv" in str(error) and any(delimiter in cell and "\n" in cell for row in rows for cell in row)
        table = list(Table(path, ["one", "two"], FileOptions(quotes="csv")).rows())
    assert [tuple(row.values()) for _, row in table] == rows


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
        (["1.234", "5"], {}, [1.234, 5]),
        (["1.234", "1.234.567"], {}, [1234, 1234567]),
    ],
)
def test_a_column_settles_its_own_spelling(column, flags, values):
    options = FileOptions(**flags)
    assert read_column(column, column_kind(column), "here", ",", options).values == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": }', "line 3, column 7"),
        (b"[1]", "not an object"),
        (b'[{"a": 1}, {"a": 2}]', "jq -c"),
        (b'{\n  "a": 1\n}', "jq -c"),
        (b'{"a": 1, "a": 2}', "occurs twice"),
        (b"[" * 100_000, "nested too deeply"),
        ('{"a": 1}'.encode("utf-16-le"), "line 1: not utf-8 text; .* --encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_json_lines_are_named(content, message, tmp_path):
    (tmp_path / "t.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_json_lines(tmp_path / "t.jsonl"))


def test_a_line_past_the_limit_is_refused(tmp_path):
    (tmp_path / "t.txt").write_text("short\n" + "x" * 100)
    with pytest.raises(UserError, match="line 2: longer than the limit"):
        list(read_lines(tmp_path / "t.txt", limit=50))


def test_control_characters_do_not_reach_a_terminal():
    assert printable("a\x1b[2J\u202e\r🚚\n") == "a\\u001b[2J\\u202e\\u000d🚚\n"


def write(path, content, encoding="utf-8"):
    data = content.encode(encoding)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def rows_of(*arguments, **settings):
    return [row for _, row in Table(*arguments, **settings).rows()]


@pytest.mark.parametrize("name", ["t.csv", "t.CSV.gz"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("flag", ["utf-8", "cp1252"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, name, encoding, flag):
    path = write(tmp_path / name, "\ufeff" + CLEAN.replace("\n", "\r\n"), encoding)
    assert is_table(path)
    assert rows_of(path, ["label"], FileOptions(encoding=flag)) == ROWS


def test_gzipped_json_and_text(tmp_path):
    assert read_json(write(tmp_path / "a.json.gz", '{"é": [1]}')) == {"é": [1]}
    assert list(read_json_lines(write(tmp_path / "a.jsonl.gz", '\n{"a": 1}\n', "utf-16"))) == [(2, {"a": 1})]
    assert list(read_lines(write(tmp_path / "a.txt.gz", "one\r\ntwo"))) == ["one\n", "two"]
    assert [format_suffix(name) for name in ("a.JSONL.GZ", "a.b.txt", "a.gz", "-")] == [".jsonl", ".txt", "", ""]
    assert find_file(tmp_path / "a.jsonl").name == "a.jsonl.gz"
    assert find_file(write(tmp_path / "a.jsonl", "")).name == "a.jsonl"


WHOLE_GZIP = gzip.compress(bytes(range(32, 127)) * 50, mtime=0)


@pytest.mark.parametrize("content", [b"plain text", WHOLE_GZIP[:-30], WHOLE_GZIP[:12] + b"\xff" * 40], ids=len)
def test_a_broken_gzip_file_is_named(tmp_path, content):
    (tmp_path / "t.txt.gz").write_bytes(content)
    with pytest.raises(UserError, match=r"t\.txt\.gz is cut short, damaged or not a gzip file"):
        list(read_lines(tmp_path / "t.txt.gz"))


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"fine\n" * 5000 + b"caf\xe9\nfine\n", "utf-8", "line 5001: not utf-8 text; .* --encoding"),
        (b"fine\r\n\x81\r\n", "cp1252", "line 2: not cp1252 text"),
        (b"fine\ncaf\xc3", "utf-8", "line 2: not utf-8 text"),
        ("a\nb\nc".encode("utf-16") + b"\x00\xd8x\x00", "utf-8", "line 1 or later: not utf-16 text, though"),
        ("a\n".encode("utf-16-le"), "utf-16", "line 1 or later: not utf-16 text"),
        (b"a", "rot13", "--encoding rot13 is not a text encoding"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_decoding_error_names_its_line(tmp_path, content, encoding, message):
    (tmp_path / "t.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_lines(tmp_path / "t.txt", encoding))


def test_excels_unicode_text_is_a_table_and_other_text_is_not(tmp_path):
    saved = write(tmp_path / "excel.txt", SAVED_AS["tabs"].replace("\n", "\r\n"), "utf-16")
    assert is_table(saved) and rows_of(saved, ["label"]) == ROWS
    assert not is_table(write(tmp_path / "notepad.txt", "\tAn indented line.\nAnother\tone.\n", "utf-16"))
    plain = write(tmp_path / "plain.txt", SAVED_AS["tabs"])
    assert not is_table(plain) and not is_table(plain, FileOptions(delimiter=";"))
    assert is_table(plain, FileOptions(delimiter="tab"))
    assert not is_table(write(tmp_path / "rows.jsonl", '{"a": 1, "b": 2}'), FileOptions(delimiter=","))


@pytest.mark.parametrize(
    ("content", "rows", "warning"),
    [
        (",a,b\n0,x,y\n1,z,w\n", ["xy", "zw"], "line 2: column 1 holds '0', but has no name"),
        ("a,b,\nx,y,\nz,w,note\nu,v,more\n", ["xy", "zw", "uv"], "line 3: column 3 holds 'note', but has no name"),
        ("March\n\na,b\nx,y\n", ["xy"], "above it is left out: 1 row(s), starting with 'March'"),
        ("a,b\nx,y\n\ufeffA,b\nz,w\n", ["xy", "zw"], "line 3 repeats the column names"),
        ("a,b,\nx,y,\n", ["xy"], None),
    ],
)
def test_whatever_is_left_out_is_reported_once(tmp_path, caplog, content, rows, warning):
    assert [row["a"] + row["b"] for row in rows_of(write(tmp_path / "t.csv", content), ["a"])] == rows
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nx,y\nx,y,z\n", "line 3: 3 cells, but 2 columns"),
        ("a,b\nx,y\nx\n", "line 3: 1 cells, but 2 columns"),
        ("a,b,A\nx,y,z\n", "names the column 'a' twice"),
        ('a,b\nx,y\n"open,y\nx,y\n', "line 3: broken quoting .* --quotes text"),
        ("\n \n", "is empty"),
    ],
)
def test_a_broken_table_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        rows_of(write(tmp_path / "t.csv", content), ["a"])


def test_a_likely_name_finds_the_header_but_takes_no_data_row_for_it(tmp_path):
    one_column = write(tmp_path / "one.csv", "My corpus\ntext\nBees, mostly\nCows, too\n")
    assert Table(one_column, likely=["text", "body"]).columns == ["text"]
    words = write(tmp_path / "words.csv", "".join(f"{n},{word}\n" for n, word in enumerate([*"abcdefg", "text"])))
    assert Table(words, likely=["text"]).columns == ["0", "a"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_table_is_read_once_so_it_can_come_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    content = "same\tsame\n" + "".join(f"q{n}\tp{n}\n" for n in range(3000))
    threading.Thread(target=pipe.write_text, args=[content], daemon=True).start()
    options = FileOptions(delimiter="tab")
    assert is_table(pipe, options) and not is_table(pipe)
    table = Table(pipe, (), options, likely=["query"])
    with pytest.raises(UserError, match="no column 'query'"):
        table.require(["query"])
    table.read_without_header(["query", "positive"])
    rows = list(table.rows())
    assert len(rows) == 3001 and rows[-1] == (3001, {"query": "q2999", "positive": "p2999"})
    with pytest.raises(RuntimeError, match="only once"):
        list(table.rows())
