"""Excel workbooks and Parquet files, whose cells have types."""

import gzip
import json
import subprocess
import sys
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from triptych.errors import UserError
from triptych.files.column_values import column_kind, read_column
from triptych.files.tables import Table, is_table
from triptych.options import FileOptions

COLUMNS = {
    "ID": [7, 8],
    "code": ["007", "NA"],
    "price": [1.234, 2.0],
    "day": [date(2026, 3, 4), None],
    "sent": [datetime(2026, 3, 4, 23, 0, 1), datetime(1965, 3, 5)],
    "paid": [True, False],
}
ROWS = [
    {"id": "7", "code": "007", "price": "1.234", "day": "2026-03-04", "sent": "2026-03-04 23:00:01", "paid": "true"},
    {"id": "8", "code": "NA", "price": "2", "day": "", "sent": "1965-03-05", "paid": "false"},
]


def workbook(path, merged=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(path)  # with its first sheet empty, as many workbooks have one
    return path


def parquet(path, columns):
    pq.write_table(pa.table(columns), path)
    return path


@pytest.fixture(params=["t.xlsx", "t.parquet", "t.xlsx.gz", "t.parquet.gz"])
def saved(request, tmp_path):
    path = tmp_path / request.param
    if "xlsx" in path.name:
        workbook(path, data=[list(COLUMNS), *zip(*COLUMNS.values())])
    else:
        parquet(path, COLUMNS)
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


def values(path, name, **flags):
    options = FileOptions(**flags)
    table = Table(path, [name], options)
    cells = [row[name] for _, row in table.rows()]
    return read_column(cells, column_kind(cells), name, table.delimiter, options).values


def test_cells_are_text_and_whole_numbers_have_no_point(saved, caplog):
    assert is_table(saved)
    assert [row for _, row in Table(saved, ["id"]).rows()] == ROWS
    assert not caplog.messages


def test_numbers_and_dates_need_no_flag_and_heed_none(saved):
    for flags in ({}, {"decimal": ",", "date_order": "mdy", "first_year": 2000}):
        assert values(saved, "price", **flags) == [1.234, 2]
        assert values(saved, "day", **flags) == [datetime(2026, 3, 4), None]
        assert values(saved, "sent", **flags) == COLUMNS["sent"]


def test_a_damaged_file_is_named(saved):
    saved.write_bytes(saved.read_bytes()[:-100])
    with pytest.raises(UserError, match=rf"{saved.name} is .*damaged"):
        list(Table(saved).rows())


def test_text_cells_among_number_cells_follow_the_decimal_mark(tmp_path):
    path = workbook(tmp_path / "t.xlsx", data=[["price"], [1.234], ["1.234"], ["2,5"]])
    assert values(path, "price") == [1.234, 1234, 2.5]


def test_rows_are_numbered_as_in_excel_and_a_title_is_skipped(tmp_path):
    rows = [[], [None, "March"], [], [None, "text", "label"], [None, "one", "a"], [], [None, "two", None]]
    table = Table(workbook(tmp_path / "t.xlsx", data=rows))
    assert list(table.rows()) == [(5, {"text": "one", "label": "a"}), (7, {"text": "two", "label": ""})]


def test_a_cell_merged_down_counts_for_each_of_its_rows(tmp_path):
    rows = [[None, "text", "label"], [None, "one", "a"], [None, "two"], [None, "three"]]
    assert values(workbook(tmp_path / "t.xlsx", merged=["C2:C3"], data=rows), "label") == ["a", "a", None]


def test_a_cell_beside_the_table_is_reported(tmp_path, caplog):
    path = workbook(tmp_path / "t.xlsx", data=[["text", "label"], ["one", "a", "check this"]])
    assert [row for _, row in Table(path).rows()] == [{"text": "one", "label": "a"}]
    assert "row 2: column 3 holds 'check this'" in caplog.text


def test_a_formula_that_was_never_worked_out_is_reported(tmp_path, caplog):
    path = workbook(tmp_path / "t.xlsx", data=[["price", "twice"], [2, "=A2*2"]])
    assert [row for _, row in Table(path).rows()] == [{"price": "2", "twice": ""}]
    assert "formulas with no saved result" in caplog.text


def test_no_sheet_is_dropped_in_silence(tmp_path, caplog):
    path = workbook(tmp_path / "t.xlsx", March=[["text"], ["one"]], April=[["text"], ["two"]])
    with pytest.raises(UserError, match="several sheets; choose one with --sheet: 'March', 'April'"):
        Table(path)
    with pytest.raises(UserError, match="no sheet 'May'"):
        Table(path, (), FileOptions(sheet="May"))
    with pytest.raises(UserError, match="is empty"):
        Table(path, (), FileOptions(sheet="Sheet"))
    assert values(path, "text", sheet="april") == ["two"]
    assert values(workbook(tmp_path / "one.xlsx", Only=[["text"], ["three"]]), "text", sheet="April") == ["three"]
    assert "its only sheet, 'Only', is read" in caplog.text


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_by_name(tmp_path, caplog, state):
    path = workbook(tmp_path / "t.xlsx", Lists=[["text"], ["hidden"]], Data=[["text"], ["shown"]])
    book = openpyxl.load_workbook(path)
    book["Lists"].sheet_state = state
    book.save(path)
    assert values(path, "text") == ["shown"]
    assert "hidden sheets are left out, unless --sheet names one: 'Lists'" in caplog.text
    assert values(path, "text", sheet="lists") == ["hidden"]


@pytest.mark.parametrize("epoch", [WINDOWS_EPOCH, MAC_EPOCH])
@pytest.mark.parametrize("iso_dates", [False, True])
def test_a_workbooks_number_is_a_time_only_if_its_format_says_so(tmp_path, epoch, iso_dates):
    book = openpyxl.Workbook(iso_dates=iso_dates)
    book.epoch = epoch
    book.active.append(list("abcdef"))
    book.active.append([date(2026, 3, 4), time(9, 30), timedelta(hours=30), 5, 0.05, 1e9])
    for cell, code in {"D2": '0 "days"', "E2": "0%", "F2": "yyyy-mm-dd"}.items():
        book.active[cell].number_format = code
    book.save(tmp_path / "t.xlsx")
    cells = ["2026-03-04", "09:30:00", "1 day, 6:00:00", "5", "0.05", "1000000000"]
    assert list(next(Table(tmp_path / "t.xlsx").rows())[1].values()) == cells


def test_parquet_lists_and_structs_arrive_as_json_would(tmp_path):
    columns = {"query": ["[1]"], "neg": [["Cows", "Café"]], "pos": [[{"title": "Bees", "text": "Honey."}]]}
    path = parquet(tmp_path / "t.parquet", columns)
    assert list(Table(path).try_records()) == [(1, {name: cells[0] for name, cells in columns.items()})]
    assert next(Table(path).rows())[1]["neg"] == '["Cows", "Café"]'


def test_parquets_other_types(tmp_path, caplog):
    columns = {
        "narrow": pa.array([0.1, float("nan")], pa.float32()),
        "exact": [Decimal("1.50"), None],
        "long": [2**62 + 1, None],
        "zoned": pa.array([1772694000_000000001, None], pa.timestamp("ns", "-08:00")),
        "team": pa.array(["a", "b"]).dictionary_encode(),
        "image": [{"bytes": b"\xff"}, None],
    }
    path = parquet(tmp_path / "t.parquet", columns)
    assert Table(path).columns == list(columns)[:-1]
    assert "'image' holds raw bytes" in caplog.text
    assert values(path, "narrow") == [0.1, None]
    assert values(path, "exact", decimal=",") == [1.5, None]
    assert values(path, "long") == [str(2**62 + 1), None]
    assert values(path, "zoned") == [datetime(2026, 3, 5, 7), None]
    assert values(path, "team") == ["a", "b"]


WITHOUT_PANDAS_OR_ZONES = """
import json, sys, zoneinfo

class Absent:
    def find_spec(self, name, *_):
        if name in ("pandas", "pytz", "tzdata", "dateutil"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
zoneinfo.reset_tzpath([])
from triptych.files.tables import Table
print(json.dumps([row for _, row in Table(sys.argv[1]).try_records()]))
"""


@pytest.mark.slow
def test_parquet_needs_neither_pandas_nor_a_database_of_zones(tmp_path):
    moment, zoned, instant = 1772694000_000000001, pa.timestamp("ns", "Europe/Paris"), "2026-03-05 07:00:00+00:00"
    columns = {
        "utc": (moment // 10**6, pa.timestamp("ms", "UTC"), instant),
        "zoned": (moment, zoned, instant),
        "wait": (1_000_000_001, pa.duration("ns"), "0:00:01"),
        "clock": (1_000_000_001, pa.time64("ns"), "00:00:01"),
        "list": ([moment], pa.list_(zoned), [instant]),
        "struct": ({"at": [moment]}, pa.struct({"at": pa.list_(zoned, 1)}), {"at": [instant]}),
        "map": ([("at", moment)], pa.map_(pa.string(), zoned), [["at", instant]]),
    }
    path = parquet(
        tmp_path / "t.parquet", {name: pa.array([value], kind) for name, (value, kind, _) in columns.items()}
    )
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_PANDAS_OR_ZONES, path])
    assert json.loads(output) == [{name: read for name, (*_, read) in columns.items()}]


def test_the_index_that_pandas_saves_is_no_field(tmp_path, caplog):
    pd.DataFrame({"text": ["one", "two", "three"]}, index=[5, 2, 9]).to_parquet(tmp_path / "t.parquet")
    assert [row for _, row in Table(tmp_path / "t.parquet").rows()] == [{"text": t} for t in ("one", "two", "three")]
    assert "has no name" in caplog.text


def test_naming_a_parquet_files_columns_loses_no_row_and_adds_none(tmp_path):
    path = parquet(tmp_path / "t.parquet", {"a": [f"q{n}" for n in range(2500)]})
    assert values(path, "query", columns=("query",)) == [f"q{n}" for n in range(2500)]


def test_a_percentage_reads_the_same_from_a_workbook_and_from_its_csv(tmp_path):
    (tmp_path / "t.csv").write_text("share\n5%\n#DIV/0!\n1.1%\n")
    path = workbook(tmp_path / "t.xlsx", data=[["share"], [0.05], ["#DIV/0!"], [0.011]])
    assert values(path, "share") == values(tmp_path / "t.csv", "share") == [0.05, 0.011]
