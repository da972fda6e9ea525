"""Excel workbooks and Parquet files, whose cells have types."""

import gzip
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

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
    return read_column(cells, column_kind(cells, options), name, table.delimiter, options)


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


def test_parquet_lists_and_structs_arrive_as_json_would(tmp_path):
    columns = {"query": ["[1]"], "neg": [["Cows", "Café"]], "pos": [[{"title": "Bees", "text": "Honey."}]]}
    path = parquet(tmp_path / "t.parquet", columns)
    assert list(Table(path).records()) == [(1, {name: cells[0] for name, cells in columns.items()})]
    assert Table(path).first_row()["neg"] == '["Cows", "Café"]'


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


def test_the_index_that_pandas_saves_is_no_field(tmp_path, caplog):
    pd.DataFrame({"text": ["one", "two", "three"]}, index=[5, 2, 9]).to_parquet(tmp_path / "t.parquet")
    assert [row for _, row in Table(tmp_path / "t.parquet").rows()] == [{"text": t} for t in ("one", "two", "three")]
    assert "has no name" in caplog.text


def test_naming_a_parquet_files_columns_loses_no_row_and_adds_none(tmp_path):
    path = parquet(tmp_path / "t.parquet", {"a": [f"q{n}" for n in range(2500)]})
    assert values(path, "query", columns=("query",)) == [f"q{n}" for n in range(2500)]
