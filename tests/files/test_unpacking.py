"""Workbooks as their XML spells them, and small files that unpack to a great deal."""

import gzip
import struct
import subprocess
import sys
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from triptych.errors import UserError
from triptych.files import text
from triptych.files.open_xml import OLE_SIGNATURE
from triptych.files.tables import Table
from triptych.files.text import MEBIBYTE, read_json

LINKS = "http://purl.oclc.org/ooxml/officeDocument/relationships"
MAIN = 'xmlns="http://purl.oclc.org/ooxml/spreadsheetml/main"'  # the strict spelling; openpyxl writes the usual one
LONG = "word " * 6400


def links(**targets):
    listed = (f'<Relationship Id="{kind}" Type="{LINKS}/{kind}" Target="{to}"/>' for kind, to in targets.items())
    return f"<Relationships>{''.join(listed)}</Relationships>"


def workbook(path, rows, texts=(), after="", method=zipfile.ZIP_DEFLATED):
    """`rows` are pieces of XML, which follow a header with the one column `text`."""
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        archive.writestr("_rels/.rels", links(officeDocument="xl/workbook.xml"))
        archive.writestr("xl/_rels/workbook.xml.rels", links(worksheet="/xl/Sheet.xml", sharedStrings="texts.xml"))
        sheets = '<sheets><sheet name="Data" r:id="worksheet"/></sheets>'
        archive.writestr("xl/workbook.xml", f'<workbook {MAIN} xmlns:r="{LINKS}">{sheets}</workbook>')
        archive.writestr("xl/texts.xml", f"<sst {MAIN}>{''.join(f'<si>{each}</si>' for each in texts)}</sst>")
        with archive.open("xl/sheet.xml", "w") as sheet:
            sheet.write(f"<worksheet {MAIN}><sheetData><row>{inline('text')}</row>".encode())
            sheet.writelines(row.encode() for row in rows)
            sheet.write(f"</sheetData>{after}</worksheet>".encode())
    return path


def inline(content, place=None):
    return f"""<c t="inlineStr" {f'r="{place}"' if place else ""}><is><t>{content}</t></is></c>"""


def texts_of(path):
    return {line: row["text"] for line, row in Table(path, ["text"]).rows()}


def test_each_way_to_store_a_text(tmp_path):
    rich = "<r><t>two </t></r><r><rPr><b/></rPr><t>fonts</t></r><rPh><t>a reading aid</t></rPh>"
    cells = [
        '<c t="s"><v>0</v></c>',
        '<c t="s"><v>1</v></c>',
        '<c t="str"><f>A2&amp;"!"</f><v>a result</v></c>',
        "<c><f>1+1</f></c>",
        '<c t="e"><f>1/0</f><v>#DIV/0!</v></c>',
    ]
    rows = [*(f"<row>{cell}</row>" for cell in cells), f'<row r="9">{inline("last")}</row>']
    path = workbook(tmp_path / "t.xlsx", rows, [rich, "<t>a_x000A_b _x005F_x000A_</t>"])
    assert texts_of(path) == {2: "two fonts", 3: "a\nb _x000A_", 4: "a result", 9: "last"}


@pytest.mark.parametrize("cell", ['<c t="s"><v>7</v></c>', "<c><v>x</v></c>", '<c r="7"><v>1</v></c>', "<c>"])
def test_a_damaged_cell_is_named_as_damage(tmp_path, cell):
    with pytest.raises(UserError, match=r"t\.xlsx is damaged"):
        Table(workbook(tmp_path / "t.xlsx", [f"<row>{cell}</row>"]))


def test_a_workbook_with_a_password_is_named_as_one(tmp_path):
    (tmp_path / "t.xlsx").write_bytes(OLE_SIGNATURE + bytes(600))
    with pytest.raises(UserError, match="is encrypted, or in Office's old format"):
        Table(tmp_path / "t.xlsx")


def test_a_method_of_packing_that_cannot_be_bounded_is_refused(tmp_path):
    with pytest.raises(UserError, match="compressed in a way"):
        Table(workbook(tmp_path / "t.xlsx", [], method=zipfile.ZIP_BZIP2))


def shared_text(path):
    return workbook(path, ['<row><c t="s"><v>0</v></c></row>'] * 200_000, [f"<t>{LONG}</t>"])


def large_cell(path, mebibytes):
    return workbook(path, ['<row><c t="inlineStr"><is><t>', *["x" * MEBIBYTE] * mebibytes, "</t></is></c></row>"])


def false_size(path):
    content = bytearray(large_cell(path, 300).read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 1000)  # the last part's unpacked size
    path.write_bytes(content)


def merged_text(path):
    rows = [f"<row>{inline(LONG)}</row>", *(f'<row><c r="B{row}"><v>1</v></c></row>' for row in range(3, 20_000))]
    workbook(path, rows, after='<mergeCells><mergeCell ref="A2:A1048576"/></mergeCells>')


def repeated(path, content, rows, **how):
    column = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), rows), [content])
    pq.write_table(pa.table({"text": column}), path, compression="zstd", **how)


BOMBS = {
    "shared-text.xlsx": (shared_text, "limit of 256 MiB by row 8,"),
    "past-the-limit.xlsx": (lambda path: large_cell(path, 300), "limit of 256 MiB"),
    "large-cell.xlsx": (lambda path: large_cell(path, 200), "too large"),
    "false-size.xlsx": (false_size, "damaged"),
    "merged-text.xlsx": (merged_text, "limit of 256 MiB"),
    "wide.xlsx": (
        lambda path: workbook(path, (f"<row>{inline('x', f'XFD{row}')}</row>" for row in range(2, 50_000))),
        "reach column XFD",
    ),
    "stray-cell.xlsx": (
        lambda path: workbook(path, [f"<row>{inline('one')}</row><row>{inline('x', 'CQ1048576')}</row>"]),
        "{2: 'one', 1048576: ''}",
    ),
    "merged-everywhere.xlsx": (
        lambda path: workbook(path, [f"<row>{inline('one')}</row>"], after='<mergeCell ref="A2:XFD1048576"/>'),
        "{2: 'one'}",
    ),
    "category.parquet": (lambda path: repeated(path, LONG, 200_000), "limit of 256 MiB"),
    "repeated.parquet": (lambda path: repeated(path, LONG, 200_000, store_schema=False), "limit of 256 MiB"),
    "many-rows.parquet": (lambda path: repeated(path, "x", 40_000_000), "limit of 256 MiB"),
    "large-cell.parquet": (lambda path: repeated(path, "x" * 20 * MEBIBYTE, 2), "row 1: longer than the limit"),
}
READ_ALL = """
import re, sys
from triptych import UserError
from triptych.files.tables import Table
for path in sys.argv[1:]:
    try:
        print({line: row["text"] for line, row in Table(path, ["text"]).rows()})
    except UserError as error:
        print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_a_small_file_takes_little_memory_whatever_it_holds(tmp_path):
    for name, (write, _) in BOMBS.items():
        write(tmp_path / name)
    command = [sys.executable, "-c", READ_ALL, *(tmp_path / name for name in BOMBS)]
    *outcomes, peak_kibibytes = subprocess.check_output(command, text=True, timeout=120).splitlines()
    for (name, (_, expected)), outcome in zip(BOMBS.items(), outcomes, strict=True):
        assert expected in outcome, name
    assert int(peak_kibibytes) < 600 * 1024


@pytest.mark.parametrize("name", ["t.csv.gz", "t.json.gz", "t.xlsx.gz", "t.parquet.gz"])
def test_a_gzip_file_has_the_same_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "ALWAYS_UNPACKED_BYTES", MEBIBYTE)
    (tmp_path / name).write_bytes(gzip.compress(f"{LONG}\n".encode() * 100))
    with pytest.raises(UserError, match="unpacks to more than the limit of 1 MiB"):
        (read_json if "json" in name else Table)(tmp_path / name)


def test_a_file_that_is_large_itself_may_unpack_to_more(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "ALWAYS_UNPACKED_BYTES", 1000)
    rows = [f"{number**5}" for number in range(1000)]
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress("\n".join(["text", *rows]).encode()))
    assert list(texts_of(tmp_path / "t.csv.gz").values()) == rows
    path = workbook(tmp_path / "t.xlsx", [f"<row>{inline(row)}</row>" for row in rows])
    assert list(texts_of(path).values()) == rows
