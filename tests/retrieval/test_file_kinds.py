import gzip
import io
import json
import subprocess
import sys
import zipfile
import zlib

import docx
import pytest
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from markdown_it.rules_block import blockquote
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.pdfgen.canvas import Canvas

from triptych import UserError
from triptych.files.open_xml import OLE_SIGNATURE
from triptych.options import FILE_DEFAULTS, FileOptions
from triptych.retrieval.documents import content
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.documents.markdown import markdown_files
from triptych.retrieval.documents.office import package as office
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.documents.pdf import pdf_files
from triptych.retrieval.settings import CorpusColumns

BODY = "Plain words that fill a line of the page."


@pytest.fixture
def read(tmp_path):
    def passages(name, written=None, files=FILE_DEFAULTS, limit=800):
        if written is not None:
            (tmp_path / name).write_bytes(written.encode() if isinstance(written, str) else written)
        (document,) = Corpus(tmp_path / name, files, CorpusColumns(passage_characters=limit))
        return document.passages

    return passages


def outline(passages):
    return [(passage.line, passage.title) for passage in passages]


MARKDOWN = {
    "inline code in three backticks": ("# A\n```x``` is code\n\n# B\n", [(1, "A"), (4, "B")]),
    "tildes inside a fence": ("# A\n```\n~~~^~\n```\n# B\n", [(1, "A"), (5, "B")]),
    "a fence inside a longer fence": ("# A\n````\n```\n# comment\n```\n````\n# B\n", [(1, "A"), (7, "B")]),
    "a comment in front matter": ("---\n# draft only\ntag: x\n---\nIntro\n\n# B\n", [(1, "a"), (7, "B")]),
    "only a comment in front matter": ("---\n# draft only\n---\n# B\n", [(1, "a"), (4, "B")]),
    "broken front matter": ("---\n# draft only\ntitle: a: b\n---\n# B\n", [(1, "a"), (5, "B")]),
    "TOML front matter": ("+++\n# draft only\nday = 2026-01-02\n+++\n# B\n", [(1, "a"), (5, "B")]),
    "rules that are not front matter": ("---\n\n# A\n\nwords\n\n---\n", [(1, "a"), (3, "A")]),
    "underlined": ("A\n===\nwords\n\nB\nb\n---\n", [(1, "A"), (5, "B b")]),
    "closing signs and markup": ("# C#\n## *B* `b` ##\n", [(1, "C#"), (2, "*B* `b`")]),
    "quoted, commented out, or a table": ("# A\n> # x\n\n<!--\n# y\n-->\n\n|z|\n|-|\n|z|\n---\n", [(1, "A")]),
    "after a long quotation": ("> a\n" * 45 + "b\n---\n" + "> ```\n" * 45 + "# B\n", [(1, "a"), (93, "B")]),
    "Windows": ("\ufeff---\r\n# draft only\r\na: b\r\n---\r\n# B\r\n", [(1, "a"), (5, "B")]),
    "after a deep list": ("".join(" " * 2 * n + "- x\n" for n in range(15)) + "\n# B\n", [(1, "a"), (17, "B")]),
}


@pytest.mark.parametrize(("text", "expected"), MARKDOWN.values(), ids=MARKDOWN)
def test_markdown_headings_are_commonmarks(text, expected, read):
    assert outline(read("a.md", text)) == expected


def test_quotations_do_not_make_the_parser_read_the_file_again_and_again(read, monkeypatch):
    looks = []
    monkeypatch.setattr(markdown_files, "blockquote", lambda *a: looks.append(a[2] - a[1]) or blockquote(*a))
    read("a.md", "> # a\nb\n" * 100)
    assert looks and max(looks) <= markdown_files.QUOTATION_LINES


def test_front_matter_is_metadata_as_typed_and_moves_no_passage(read):
    front = "---\ntitle: Keys\nversion: 1.10\ntags: [NO, b]\n---"
    first, second = read("a.md", f"{front}\n# B\nwords\n")
    assert (first, second) == (
        Passage("a.md#1", "a", front, "a.md", 1),
        Passage("a.md#2", "B", "# B\nwords", "a.md", 6),
    )
    assert second.metadata == {"title": "Keys", "version": "1.10", "tags": ["NO", "b"]}


@pytest.mark.parametrize("front", ["a: &a [x, x]\nb: [*a, *a]", "a: " + "[" * 500, "a: " + "x" * 70_000], ids="abc")
def test_costly_front_matter_is_named_and_the_text_is_still_read(front, read, caplog):
    assert read("a.md", f"---\n{front}\n---\n# B\n")[-1].metadata == {}
    assert "the front matter gives no metadata" in caplog.text


def test_html_gives_what_the_page_shows(read):
    page = """<!doctype html><title>The  guide</title><meta name="Author" content="Ops">
<style>p {}</style><script>let a = "<p>no</p>"</script><nav><h2>Menu</h2></nav>
<p>Fish &amp;
<b>chi</b>ps<p hidden>no</p><!-- no
-->
<h2><div>Keys</div><a class="headerlink">¶</a></h2>
<ul><li>one<li>two<br>three <img alt="a key"></ul>
<table><tr><th>code</th> <td>23505</td></table>
<pre>if a:
    b()</pre></body></html><p>late"""
    first, second = read("a.html", page)
    assert first == Passage("a.html#1", "The guide", "Fish & chips", "a.html", 3)
    assert second.text == "Keys\n\none\n\ntwo\nthree a key\n\ncode | 23505\n\nif a:\n    b()\n\nlate"
    assert (second.title, second.line, second.metadata) == ("Keys", 6, {"title": "The guide", "author": "Ops"})


def test_html_lines_are_right_in_a_long_file(read):
    passages = read("a.html", "<h1>A</h1>" + "\n" * 70_000 + "<h1\n>\nB</h1>")
    assert outline(passages) == [(1, "A"), (70_003, "B")]


def test_html_encodings(read):
    for written in (
        "<p>café €".encode(),
        "<p>café €".encode("utf-16"),
        '<meta http-equiv="Content-Type" content="text/html; charset=ISO-8859-1"><p>café €'.encode("cp1252"),
        '<?xml version="1.0" encoding="windows-1252"?><p>café €'.encode("cp1252"),
    ):
        assert read("a.html", written)[0].text == "café €"
    assert read("a.html", "<p>café".encode("cp1252"), FileOptions(encoding="cp1252"))[0].text == "café"
    assert read("a.html", "") == []
    with pytest.raises(UserError, match="nested more than"):
        read("a.html", "<div>" * 3000)


def pdf(pages, **options):
    """A page is a list of lines. A line is a text, or a text with its size and perhaps its bookmark."""
    canvas = Canvas(file := io.BytesIO(), **options)
    canvas.setAuthor("Ops")
    for page in pages:
        if not page:
            canvas.rect(10, 10, 100, 100, fill=1)
        for number, line in enumerate(page):
            text, size, *bookmark = (line, 10) if isinstance(line, str) else line
            canvas.setFont("Helvetica", size)
            canvas.drawString(50, 750 - 24 * number, text)
            if bookmark:
                canvas.bookmarkPage(text)
                canvas.addOutlineEntry(bookmark[0], text)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def test_pdf_passages_have_their_page_and_large_type_is_a_heading(read, caplog):
    pages = [[BODY, ("Lost keys", 16), "Revoke the creden-", "tials on ERR-", "X9."], [], [], [BODY]]
    passages = read("a.pdf", pdf(pages))
    assert [(p.page, p.title, p.text) for p in passages] == [
        (1, "a", BODY),
        (1, "Lost keys", "Lost keys\nRevoke the credentials on ERR-X9."),
        (4, "Lost keys", BODY),
    ]
    assert (passages[2].place, passages[2].line, passages[2].metadata["author"]) == ("a.pdf, page 4", None, "Ops")
    assert "need OCR for what they show: 2-3." in caplog.text
    assert read("a.pdf.gz", gzip.compress(pdf(pages)))[1].text == passages[1].text


def test_pdf_bookmarks_are_its_headings(read):
    pages = [[("Large", 20), BODY, ("1.2 KEYS", 10, "Keys"), BODY], [(BODY, 10, "Appendix")]]
    found = [(p.page, p.title, p.text.split()[0]) for p in read("a.pdf", pdf(pages))]
    assert found == [(1, "a", "Large"), (1, "Keys", "1.2"), (2, "Appendix", "Plain")]


def test_pdfs_that_cannot_be_read_say_why(read, monkeypatch):
    for written, reason in [
        (pdf([[]]), "a scan or a drawing with no text"),
        (pdf([[BODY]], encrypt="secret"), "is encrypted"),
        (pdf([[BODY]])[:300], "damaged, or not a PDF"),
        (b"", "damaged, or not a PDF"),
    ]:
        with pytest.raises(UserError, match=reason):
            read("a.pdf", written)
    assert read("a.pdf", pdf([[BODY]], encrypt=StandardEncryption("", "owner", canPrint=0)))[0].text == BODY
    for limit in ("characters", "pages"):
        monkeypatch.setitem(pdf_files.LIMITS, limit, 1)
        with pytest.raises(UserError, match=f"limit of 1 {limit}"):
            read("a.pdf", pdf([[BODY], [BODY]]))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
def test_a_pdf_that_ends_its_reader_does_not_stop_the_next(tmp_path, monkeypatch):
    stream = zlib.compress(b"BT /F 9 Tf (a) Tj ET\n" * 1_000_000, 1)
    (tmp_path / "a.pdf").write_bytes(
        b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/Contents 4 0 R>>endobj\n"
        + b"4 0 obj<</Filter/FlateDecode/Length %d>>stream\n%b\nendstream endobj\n" % (len(stream), stream)
        + b"trailer<</Root 1 0 R>>"
    )
    (tmp_path / "b.pdf").write_bytes(pdf([[BODY]]))
    monkeypatch.setitem(pdf_files.LIMITS, "memory", 200 * 2**20)
    corpus = Corpus(tmp_path, FILE_DEFAULTS)
    assert [document.id for document in corpus] == ["b.pdf"]
    assert "made the PDF reader crash" in corpus.left_out[0].reason


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def test_docx_has_headings_tables_tracked_changes_and_notes(read):
    document = docx.Document()
    document.core_properties.title, document.core_properties.author = "Handbook", "Ops"
    document.add_paragraph("Intro")
    document.add_paragraph("")
    document.add_heading("Keys", 2)
    row = document.add_table(1, 3).rows[0]
    row.cells[0].merge(row.cells[1]).text, row.cells[2].text = "code", "23505"
    changes = "<w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>new</w:t></w:r></w:ins>"
    control = f"<w:sdt {nsdecls('w')}><w:sdtContent><w:p>{changes}</w:p></w:sdtContent></w:sdt>"
    document.element.body.insert(4, parse_xml(control))
    document.styles.add_style("Ours", 1).base_style = document.styles["Heading 1"]
    document.add_paragraph("Billing", "Ours")
    notes = f"<w:footnotes {nsdecls('w')}><w:footnote><w:p><w:r><w:t>Note</w:t></w:r></w:p></w:footnote></w:footnotes>"
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes.encode(), document.part.package)
    document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    document.sections[0].footer.paragraphs[0].text = "Internal"
    passages = read("a.docx", saved(document))
    assert [(p.place, p.title, p.text) for p in passages] == [
        ("a.docx, paragraph 1", "Handbook", "Intro"),
        ("a.docx, paragraph 2", "Keys", "Keys\n\ncode | 23505\n\nnew"),
        ("a.docx, paragraph 5", "Billing", "Billing"),
        ("a.docx", "Footnotes", "Note"),
        ("a.docx", "Handbook", "Internal"),
    ]
    assert passages[0].metadata == {"title": "Handbook", "author": "Ops"}


def test_docx_files_that_cannot_be_read_say_why(read):
    with zipfile.ZipFile(bomb := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", bytes(office.MAX_XML_BYTES + 1))
    understated = bomb.getvalue().replace((office.MAX_XML_BYTES + 1).to_bytes(4, "little"), b"\x09\0\0\0")
    with zipfile.ZipFile(crowded := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", b"<p/>" * (office.MAX_NODES + 1))
    for written, reason in [
        (crowded.getvalue(), "limit of 2,000,000 XML elements"),
        (bomb.getvalue(), "unpacks to more than the limit of 64 MiB"),
        (understated, "damaged"),
        (OLE_SIGNATURE + bytes(600), "is encrypted"),
        (saved(docx.Document())[:999], "damaged, .* not a Word document"),
    ]:
        with pytest.raises(UserError, match=reason):
            read("a.docx", written)


def test_a_notebook_gives_its_cells_and_their_text_outputs(read):
    outputs = [
        {"output_type": "stream", "text": ["10%\r", "\x1b[1m100%\x1b[0m\r\n"]},
        {"output_type": "display_data", "data": {"image/png": "AAAA", "text/plain": "<Figure>"}},
        {"output_type": "execute_result", "data": {"text/plain": ["42"]}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'k'", "traceback": []},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["Intro\n", "# Keys\n"]},
        {"cell_type": "code", "source": "# comment\nrun()", "outputs": outputs},
    ]
    assert [(p.place, p.line, p.title, p.text) for p in read("a.ipynb", json.dumps({"cells": cells}))] == [
        ("a.ipynb, cell 1", 1, "a", "Intro"),
        ("a.ipynb, cell 1", 2, "Keys", "# Keys"),
        ("a.ipynb, cell 2", 1, "Keys", "# comment\nrun()\n\n100%\n\n42\n\nKeyError: 'k'"),
    ]
    for written, reason in [("[1]", "not a notebook"), ('{"worksheets": []}', "older than"), ("{", "not valid JSON")]:
        with pytest.raises(UserError, match=reason):
            read("a.ipynb", written)


def test_files_past_a_limit_are_refused(read, tmp_path, monkeypatch):
    with (tmp_path / "a.pdf").open("wb") as file:
        file.truncate(513 * 2**20)
    with pytest.raises(UserError, match="limit of 512 MiB for PDF"):
        read("a.pdf")
    with pytest.raises(UserError, match="limit of 4 MiB for source code"):
        read("a.py.gz", gzip.compress(b"\n" * 5 * 2**20))
    monkeypatch.setattr(content, "MAX_LINES", 3)
    notebook = json.dumps({"cells": [{"cell_type": "raw", "source": "a\n" * 4}]})
    for name, written in {"a.txt": "a\n" * 4, "a.html": "a\n" * 4, "a.ipynb": notebook}.items():
        with pytest.raises(UserError, match="limit of 3 lines"):
            read(name, written)


@pytest.mark.slow
def test_a_kinds_library_is_imported_only_for_such_a_file(tmp_path):
    (tmp_path / "a.txt").write_text("words")
    program = (
        "import sys; from triptych.options import FILE_DEFAULTS;"
        "from triptych.retrieval.documents.corpus import Corpus;"
        "list(Corpus(sys.argv[1], FILE_DEFAULTS)); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split()
    assert not {"docx", "lxml", "markdown_it", "pygments", "pypdfium2", "torch"} & set(loaded)


def test_a_file_that_is_too_deep_for_its_reader_is_refused_by_name(read):
    equation = "<math>" + "<mrow>" * 1500
    output = {"output_type": "display_data", "data": {"text/html": equation}}
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": "", "outputs": [output]}]})
    for name, written in {"a.html": equation, "b.html": f'<iframe srcdoc="{equation}">', "a.ipynb": notebook}.items():
        with pytest.raises(UserError, match=f"{name} is nested too deeply"):
            read(name, written)
