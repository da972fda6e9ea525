"""`--out` gives the user's file back, and loses no work. Lists, DataFrames and Datasets are read as files are."""

import csv
import io
import json
import threading
import zipfile
from datetime import datetime

import pytest

from triptych.decisions import serving
from triptych.decisions.asking import ask
from triptych.decisions.serving import decide
from triptych.errors import UserError
from triptych.files.locks import only_writer
from triptych.files.tables import Table
from triptych.options import FileOptions

MELON = 'Is there a "melon"?'
pytestmark = pytest.mark.usefixtures("keyword_reader")


@pytest.fixture
def answered(tiny_reading, tmp_path):
    def run(name, content, out=None, question=MELON, **settings):
        source, target = tmp_path / name, tmp_path / (out or f"out-{name}")
        source.write_bytes(content.encode() if isinstance(content, str) else content)
        ask(question, source, model=tiny_reading, out=target, **settings)
        return target

    return run


def cells(path, **dialect):
    return list(csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""), **dialect))


AWKWARD = (
    "Export of March\r\n"
    ',Ticket ID,Text,Sum\r\n0,01234,"a melon\r\n""ripe""", =1+1 \r\n\r\n'
    "1,2\r\n2,3,a grape,#N/A,one,too many\r\n3,4,a grape,'-"
)


def test_a_csv_file_keeps_every_byte_of_every_row(answered):
    out = answered("in.csv", AWKWARD)
    before, after = list(csv.reader(io.StringIO(AWKWARD, newline=""))), cells(out)
    assert [row[: len(old)] for row, old in zip(after, before, strict=True)] == before
    assert after[1][6:] == ["answer", "confidence", "error", "answered_by"]
    assert [row[6] for row in after[2:] if row] == ["true", "", "", "false"] and "2 cells" in after[4][8]
    assert (
        out.read_bytes().startswith(b"Export of March\r\n,Ticket ID,Text,Sum,,,answer,")
        and b'""", =1+1 ,' in out.read_bytes()
    )


@pytest.mark.parametrize(
    ("name", "content", "files", "start"),
    [
        ("in.tsv", 'text\tsize\n"A melon," she said\t15"\n', {}, '"A melon," she said\t15"\ttrue\t'),
        ("in.csv", "text;Größe\nmelon;1,5\n".encode("cp1252"), {"encoding": "cp1252"}, "melon;1,5;true;"),
        ("in.csv", "7,melon\n", {"columns": ("id", "text")}, "7,melon,true,"),
        (
            "in.jsonl",
            '{"context":"melon","n":1.10,"big":1e400}\n',
            {},
            '{"context":"melon","n":1.10,"big":1e400, "answer": true',
        ),
        ("in.jsonl", '{"context": "melon"}\n{"context": \n', {}, '{"unread": "{\\"context\\":", "answer": null'),
    ],
)
def test_other_spellings_stay(answered, name, content, files, start):
    assert answered(name, content, files=FileOptions(**files)).read_text("utf-8-sig").splitlines()[-1].startswith(start)


def workbook():
    from openpyxl import Workbook

    book = Workbook()
    book.create_sheet("Notes")["A1"] = "kept"
    sheet = book.active
    sheet.append([None, "Ticket ID", "Text", "Day", "Paid", "Twice"])
    sheet.append([None, "01234", " a melon ", datetime(2026, 3, 4), True, "=2*21"])
    sheet.append([None, 7, "=a grape", None, False, "=1", "=2"])
    sheet["C3"].data_type = "s"
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(saved := io.BytesIO(), "w") as new:
        for name in old.namelist():  # Excel saves a formula's result with it
            new.writestr(name, old.read(name).replace(b"<f>2*21</f><v></v>", b"<f>2*21</f><v>42</v>"))
    return saved.getvalue()


def test_a_workbook_keeps_its_types_formulas_and_other_sheets(answered):
    from openpyxl import load_workbook

    out = answered("in.xlsx", workbook(), files=(files := FileOptions(sheet="Sheet")))
    book = load_workbook(out)
    header, first, second = book["Sheet"].values
    assert header[1:] == ("Ticket ID", "Text", "Day", "Paid", "Twice", None, "answer", "confidence", "answered_by")
    assert first[1:8] == ("01234", " a melon ", datetime(2026, 3, 4), True, "=2*21", None, "true") and first[8] > 0.5
    assert second[6:8] == ("=2", "false") and book["Notes"]["A1"].value == "kept"
    assert next(Table(out, (), files).rows())[1]["twice"] == "42"


def test_another_format_gets_the_same_cells(answered):
    from openpyxl import load_workbook

    files = FileOptions(sheet="Sheet")
    _, first, second = cells(answered("in.xlsx", workbook(), "out.csv", files=files))
    assert first[:6] == ["01234", " a melon ", "2026-03-04", "true", "42", "true"] and second[1] == "'=a grape"
    first = json.loads(answered("in.xlsx", workbook(), "out.jsonl", files=files).read_text().splitlines()[0])
    assert (first["Ticket ID"], first["Paid"], first["answer"]) == ("01234", True, True)
    row = load_workbook(answered("in.csv", AWKWARD, "out.xlsx")).active[3]
    assert [(cell.value, cell.data_type) for cell in (row[1], row[3])] == [("01234", "s"), (" =1+1 ", "s")]
    assert cells(answered("in.txt", "a melon\n\na grape\n", "out.tsv"), delimiter="\t")[2][:2] == ["a grape", "false"]


def test_a_stopped_run_goes_on_where_it_was(tiny_reading, tmp_path, monkeypatch, keyword_reader, cli):
    monkeypatch.setattr(serving, "READ_AT_ONCE", 2)
    (data := tmp_path / "in.txt").write_text("".join(f"melon {number}\n" for number in range(6)))
    words, answer = (
        ("ask", MELON, data, "--model", tiny_reading, "--out", tmp_path / "out.csv"),
        serving.DecisionPipeline.answer,
    )
    batches = []

    def stopping(pipeline, prepared, *rest):
        batches.append([item.record.segments[0].text for item in prepared])
        if len(batches) == 3:
            raise KeyboardInterrupt
        return answer(pipeline, prepared, *rest)

    monkeypatch.setattr(serving.DecisionPipeline, "answer", stopping)
    status, _, err = cli(*words)
    assert status == 130 and "Repeat the command" in err
    with (tmp_path / "out.csv.unfinished").open("a") as journal:
        journal.write('{"version": 1, "key": "cut sh')
    data.write_text(data.read_text().replace("melon 0", "grape 0"))
    assert cli(*words)[0] == 0 and batches[3:] == [["grape 0"], [], ["melon 4", "melon 5"]]
    assert [row[1] for row in cells(tmp_path / "out.csv")] == ["answer", "false", *["true"] * 5]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.txt", "out.csv"]


def test_a_closed_pipe_does_not_cost_the_file(tiny_reading, tmp_path, monkeypatch, cli):
    def closed(_):
        raise BrokenPipeError

    monkeypatch.setattr("triptych.cli.ask_command.print_json", closed)
    monkeypatch.setattr("triptych.cli.ask_command.stop_printing", lambda: None)
    (tmp_path / "in.txt").write_text("melon\ngrape\n")
    assert (
        cli("ask", MELON, tmp_path / "in.txt", "--model", tiny_reading, "--json", "--out", tmp_path / "o.csv")[0] == 0
    )
    assert len(cells(tmp_path / "o.csv")) == 3


def test_a_second_run_onto_one_file_is_refused(tiny_reading, tmp_path, cli):
    (tmp_path / "in.txt").write_text("melon\n")
    words, outcomes = ("ask", MELON, tmp_path / "in.txt", "--model", tiny_reading, "--out", tmp_path / "o.csv"), []
    with only_writer(tmp_path / "o.csv"):
        (thread := threading.Thread(target=lambda: outcomes.append(cli(*words)))).start()
        thread.join()
    assert "another command is writing" in outcomes[0][2]


def test_decide_has_the_same_out(tiny_reading, tmp_path, cli):
    (tmp_path / "in.csv").write_text("Text,status\na melon,open\n")
    decide(tiny_reading, tmp_path / "in.csv", question=MELON, out=tmp_path / "a.csv")
    printed = cli(
        "mimir", "decide", tiny_reading, tmp_path / "in.csv", "--question", MELON, "--out", tmp_path / "b.csv"
    )[1]
    assert not printed and cells(tmp_path / "a.csv") == cells(tmp_path / "b.csv")
    assert cells(tmp_path / "a.csv")[1][:3] == ["a melon", "open", "true"]


def test_several_questions_each_get_a_column(answered, tmp_path, cli, tiny_reading):
    (questions := tmp_path / "questions.yaml").write_text(
        f"melon: '{MELON}'\nfruit:\n  question: Which?\n  options: {{no: grape, 007: melon}}\n"
    )
    header, first, _ = cells(answered("in.csv", "text\na melon\na grape\n", question=questions))
    assert (
        dict(zip(header, first)).items() >= {"melon": "true", "fruit": "007", "fruit_answered_by": "model: 007"}.items()
    )
    assert ask(questions, ["a grape"], model=tiny_reading)[0]["answers"]["fruit"]["answer"] == "no"
    for text, message in (("a: So?\nA: And?", "each name once"), ("a: {question: So, option: [x]}", "options_file")):
        questions.write_text(text)
        assert message in cli("ask", questions, tmp_path / "in.csv")[2]


def test_data_in_memory_gets_a_result_for_every_row(tiny_reading):
    import pandas as pd
    from datasets import Dataset

    texts = ["a melon", None, "a grape"]
    frame = pd.DataFrame({"Text": texts, "mixed": [1, None, "x"]}, index=[5, 3, 1])
    for data in (texts, frame, frame["Text"], Dataset.from_dict({"text": texts}), [{"context": t} for t in texts]):
        assert [result.get("answer") for result in ask(MELON, data, model=tiny_reading)] == [True, None, False]
    with pytest.raises(UserError, match="one Dataset"):
        ask(MELON, {"train": texts}, model=tiny_reading)


def test_a_column_or_key_that_the_question_names_is_compared_exactly(tiny_reading):
    rows = [{"amount": "1,000.5", "share": "7%", "note": "x"}, {"amount": "999", "share": "3%", "note": "y"}]
    objects = [{"context": "An order.", "amount": amount} for amount in (1000.5, 999)]
    for question, data in (("amount over 1000", rows), ("share over 5%", rows), ("amount over 1000", objects)):
        assert [result["answer"] for result in ask(f"Is the {question}?", data, model=tiny_reading)] == [True, False]
