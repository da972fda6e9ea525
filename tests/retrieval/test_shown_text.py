"""HTML, Markdown, notebooks and PDFs give the text that their pages show."""

import base64
import io
import json
import random
import textwrap

import pypdfium2
import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfgen.canvas import Canvas

from triptych import UserError
from triptych.retrieval.documents.corpus import file_document

DATA = base64.b64encode(random.Random(0).randbytes(3001)).decode()


@pytest.fixture
def passages(tmp_path):
    def read(name, written, limit=800):
        (tmp_path / name).write_bytes(written.encode() if isinstance(written, str) else written)
        return file_document(tmp_path / name, name, "utf-8", limit).passages

    return read


@pytest.fixture
def shown(passages):
    return lambda name, written: "\n".join(passage.text for passage in passages(name, written)).replace("\n\n", "\n")


HTML = {
    "10<sup>6</sup> H<sub>2</sub>O e<sup>x<sup>2</sup></sup> 1<sup>st</sup> a<sup>[1]</sup>": "10⁶ H₂O e^x² 1st a[1]",
    '<style>.up{vertical-align:super}</style>10<span class="up">6</span>': "10⁶",
    "<del>50</del><ins>40</ins> <s>9</s>8": "40 ~~9~~8",
    '<div style="text-decoration:line-through"><p>a<p>b</div>c': "~~a~~\n~~b~~\nc",
    'a<b style="DISPLAY: none">x</b><b style="opacity:0.0">x</b><b style="font-size:0px">x</b><dialog>x</dialog>': "a",
    '<p style="visibility:hidden">x<b style="visibility:visible">a</b>': "a",
    '<style>.t, #b i{display:none} .t.on{display:block} @media print{p{display:none}}</style><p class="t">x'
    '<p class="t on">a<p id="b"><i>x</i>b<p class="t" style="display:block">c': "a\nb\nc",
    "<style>body,main{display:none}</style><main>A script shows this</main>": "A script shows this",
    '<ol start="7"><li>a<ol type="a"><li><p>b<li value="27">c</ol><li hidden>x<li>d<ul><li>e</ul></ol>':
        "7. a\na. b\naa. c\n8. d\ne",
    '<ol reversed style="list-style:upper-roman"><li>a<li>b</ol>': "II. a\nI. b",
    'No.<input value="KX-4"><input type="hidden" value="x"><input type="password" value="x"><input type="checkbox" '
    "checked><select><option>x<option selected>Blue</select><textarea>Hi</textarea>": "No. KX-4 ☒ Blue Hi",
    "1<math><semantics><mrow><mfrac><mn>1</mn><mn>2</mn></mfrac><mo>+</mo><msup><mi>x</mi><mn>2</mn></msup></mrow>"
    '<annotation>x</annotation></semantics></math><span class="katex-html">21</span>': "1 1/2 +x²",
    "<table><caption>Sales</caption><tr><td><th colspan=2>2024<tr><th rowspan=2>North<td><p>1<p>kg<td>2<tr><td><td>4"
    "<tr><td colspan=3>All</table>": "Sales\n| 2024 | 2024\nNorth | 1 kg | 2\nNorth |  | 4\nAll",
    "<table><tr><td rowspan=2>a<td>b<tr><td colspan=100>c</table>": "a | b\na | c",
    "<table><tr><td><h1>A</h1><table><tr><td>1<td>2</table></table>": "A\n1 | 2",
    "<svg><title>x</title><defs><text>x</text></defs><text>10</text><text>20</text></svg>": "10 20",
    '<p style="display:flex"><b>10</b><b>20</b><p><ruby>東<rp>(</rp><rt>ひがし</rt><rp>)</rp></ruby>':
        "10 20\n東 (ひがし)",
    "<ruby>\n地 <rt>じ</rt>\n震 <rt>しん</rt>\n</ruby>で<ruby>食<rt>た</ruby>べる": "地震で食べる (じしん た)",
    "<ruby><rb>地<rt>じ<rb>震<rt>しん</ruby>だ<p><ruby><rb>北</rb><rb>京</rb><rtc><rt>běi<rt>jīng</rtc></ruby>人":
        "地震だ (じしん)\n北京人 (běi jīng)",
    '50 <font face="Symbol">m</font>g<video>x</video><iframe srcdoc="<p>in">x</iframe>': "50 μg in",
}  # fmt: skip


@pytest.mark.parametrize("page", HTML, ids=range(len(HTML)))
def test_html(page, shown):
    assert shown("a.html", page) == HTML[page]


MARKDOWN = {
    f"![a](data:image/png;base64,{DATA}) b": "![a](data:image/png;base64,…) b",
    f"[a]: <data:image/png;base64,{DATA}>\nwords": "[a]: <data:image/png;base64,…>\nwords",
    f'<img src="data:image/svg+xml,{"%3Csvg" * 9}"> b': '<img src="data:image/svg+xml…"> b',
    "10<sup>6</sup> &micro;g <del>50</del>40 NO\\_KEY": "10⁶ µg 40 NO_KEY",
    'a<!-- x --><span style="display:none">x<span>x</span>x</span><b hidden>x</b>b\n[//]: # (x)': "ab",
    "`<!-- a -->` and <script> stay\n```\n<!-- b --> &amp;\n```":
        "`<!-- a -->` and <script> stay\n```\n<!-- b --> &amp;\n```",
    "7. a\n7. b\n   1) c\n   1) d\n7. e": "7. a\n8. b\n   1) c\n   2) d\n9. e",
    "<ruby>地<rp>(</rp><rt>じ</rt><rp>)</rp>震<rt>しん</ruby>だ\nb": "地震だ (じしん)\nb",
    "After ;base64, comes the data": "After ;base64, comes the data",
    "-" * 300 + "\n" + "ACGT" * 90: "-" * 300 + "\n" + "ACGT" * 90,
}  # fmt: skip


@pytest.mark.parametrize("text", MARKDOWN, ids=range(len(MARKDOWN)))
def test_markdown(text, shown):
    assert shown("a.md", text) == MARKDOWN[text]


def test_what_is_taken_out_moves_no_line(passages):
    wrapped = "\n".join(textwrap.wrap(DATA, 76))
    text = f'<!--\nx\n-->\n<div hidden>\n\n# X\n\n</div>\n\n<img src="data:a/b;base64,{wrapped}">\n\n# m<sup>2</sup>\n'
    first, second = passages("a.md", text)
    assert (first.line, first.title, second.line, second.title) == (10, "a", text.count("\n"), "m²")
    assert len(first.text) < 100
    (passage,) = passages("a.yaml", f"logo: |\n{textwrap.indent(wrapped, '  ')}\nname: b\n")
    assert passage.text.split() == ["logo:", "|", "…", "name:", "b"]


def test_the_rest_of_a_long_table_is_titled_with_its_columns(passages):
    found = passages("a.md", "# T\n| size | price |\n|-|-|\n" + "| 1 | 2 |\n" * 5, 40)
    assert [passage.title for passage in found] == ["T", "T: size | price"]


def test_a_notebook_gives_the_form_that_jupyter_shows(shown):
    outputs = [
        {"output_type": "stream", "name": "stdout", "text": "10%"},
        {"output_type": "stream", "name": "stdout", "text": "\r50%\b\b\b99%\n"},
        {"output_type": "display_data", "data": {"text/html": "10<sup>6</sup>", "text/plain": "<HTML object>"}},
        {"output_type": "display_data", "data": {"text/latex": "$x^2$", "text/plain": "<Math object>"}},
        {"output_type": "display_data", "data": {"application/json": {"a": 1}, "text/plain": "<JSON object>"}},
    ]
    cells = [
        {"cell_type": "markdown", "source": f"a<!-- x --> ![](data:image/png;base64,{DATA})"},
        {"cell_type": "code", "source": "'<!-- b -->'", "outputs": outputs},
    ]
    assert shown("a.ipynb", json.dumps({"cells": cells})).split("\n") == [
        "a ![](data:image/png;base64,…)", "'<!-- b -->'", "99%", "10⁶", "$x^2$", '{"a": 1}'
    ]  # fmt: skip


def write(canvas, y, *runs, mode=0):
    """A run is a text, or a text with its size and its rise."""
    line = canvas.beginText(72, y)
    line.setTextRenderMode(mode)
    for run in runs:
        text, size, rise = (run, 12, 0) if isinstance(run, str) else run
        line.setFont("Helvetica", size)
        line.setRise(rise)
        line.textOut(text)
    line.setRise(0)
    line.setTextRenderMode(0)
    canvas.drawText(line)


@pytest.mark.parametrize("drawn", [0, 90, 180, 270])
def test_a_pdf_page_reads_forwards_however_it_is_turned(drawn, shown):
    canvas = Canvas(None, pagesize=(600, 600))
    canvas.translate(300, 300)
    canvas.rotate(drawn)
    canvas.translate(-300, -300)
    write(canvas, 500, "First 10", ("6", 8, 5), " cells")
    write(canvas, 485, "Then ", "wait")
    write(canvas, 470, "Last")
    pdf = pypdfium2.PdfDocument(canvas.getpdfdata())
    for turned in (0, 90, 180, 270):
        pdf[0].set_rotation(turned)
        pdf.save(file := io.BytesIO())
        assert shown("a.pdf", file.getvalue()) == "First 10⁶ cells\nThen wait\nLast"


def test_raised_and_lowered_text_in_a_pdf(shown):
    canvas = Canvas(None)
    write(canvas, 700, "H", ("2", 8, -2), "O and 10", ("-", 7, 7), ("12", 7, 7), " or 2", ("8", 12, 5), ".")
    write(canvas, 686, ("1", 7, 5), "20 people")
    write(canvas, 676, ("small print", 8, 0))
    write(canvas, 650, "Z¨urich")
    assert shown("a.pdf", canvas.getpdfdata()) == "H₂O and 10⁻¹² or 2⁸.\n¹20 people\nsmall print\nZürich"


@pytest.mark.parametrize("order", ["01234", "02143", "02413", "13024"])
def test_furigana_in_a_pdf_split_no_word(order, shown):
    registerFont(UnicodeCIDFont("HeiseiMin-W3"))
    canvas = Canvas(None)
    runs = [("この", 12, 48, 700), ("じしん", 6, 75, 711), ("地震", 12, 72, 700)]
    runs += [("そくほう", 6, 96, 711), ("速報です", 12, 96, 700)]
    for text, size, x, y in [*(runs[int(n)] for n in order), ("つぎの行", 12, 48, 680), ("ちいさい", 6, 48, 660)]:
        canvas.setFont("HeiseiMin-W3", size)
        canvas.drawString(x, y, text)
    assert shown("a.pdf", canvas.getpdfdata()) == "この地震速報です (じしん そくほう)\nつぎの行\nちいさい"


def test_an_empty_cell_of_a_pdfs_table_keeps_its_place(shown):
    canvas = Canvas(None)
    for row, cells in enumerate([("", "Debit", "Credit"), ("Rent", "500", ""), ("Pay", "", "900"), ("Sum", "5", "9")]):
        for column, text in enumerate(cells):
            canvas.drawRightString(100 + 100 * column, 700 - 15 * row, text)
    assert shown("a.pdf", canvas.getpdfdata()) == "| Debit | Credit\nRent | 500\nPay | | 900\nSum | 5 | 9"


def test_a_forms_values_stand_beside_their_labels(shown):
    canvas = Canvas(None)
    write(canvas, 700, "Name:" + " " * 40 + "Insured:")
    write(canvas, 650, "Colour:")
    write(canvas, 550, "End")
    form, box = canvas.acroForm, {"width": 90, "height": 20}
    form.checkbox(name="insured", checked=True, x=300, y=695)
    form.textfield(name="name", value="Zoë", x=115, y=695, **box)
    form.choice(name="colour", value="b", options=[("Red", "r"), ("Blue", "b")], x=115, y=645, **box)
    form.textfield(name="alone", value="KX-4", x=72, y=600, **box)
    form.textfield(name="pin", value="x", fieldFlags="password", x=72, y=500, **box)
    form.textfield(name="unseen", value="x", annotationFlags="hidden", x=72, y=450, **box)
    canvas.textAnnotation("Ask again", Rect=(0, 0, 20, 20))
    assert shown("a.pdf", canvas.getpdfdata()) == "Name: Zoë Insured: ☒\nColour: Blue\nKX-4\nEnd\nAsk again"


def test_text_that_a_pdf_does_not_show_is_left_out(shown):
    canvas = Canvas(None)
    write(canvas, 700, "Agent Smith left.")
    canvas.rect(105, 695, 34, 17, fill=1, stroke=0)
    write(canvas, 680, "invisible", mode=3)
    write(canvas, -50, "off the page")
    canvas.rect(70, 630, 200, 25, fill=1)
    canvas.setFillGray(1)
    write(canvas, 660, "white on white")
    write(canvas, 640, "white on black")
    canvas.setFillGray(0)
    write(canvas, 600, "under a marker")
    canvas.setFillColorRGB(1, 1, 0, alpha=0.4)
    canvas.rect(70, 595, 200, 20, fill=1, stroke=0)
    assert shown("a.pdf", canvas.getpdfdata()) == "Agent left.\nwhite on black\nunder a marker"


def test_a_layer_that_is_turned_off_is_left_out(shown):
    stream = b"/OC /Off BDC BT /F 12 Tf 72 700 Td (off) Tj ET EMC /OC /On BDC BT /F 12 Tf 72 600 Td (on) Tj ET EMC"
    written = (
        b"%PDF-1.5\n1 0 obj<</Type/Catalog/Pages 2 0 R/OCProperties<</OCGs[5 0 R 6 0 R]/D<</OFF[5 0 R]>>>>>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n3 0 obj<</Type/Page/Parent 2 0 R/Contents 4 0 R/Resources"
        b"<</Properties<</Off 5 0 R/On 6 0 R>>/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj\n"
        + b"4 0 obj<</Length %d>>stream\n%b\nendstream endobj\n" % (len(stream), stream)
        + b"5 0 obj<</Type/OCG/Name(a)>>endobj\n6 0 obj<</Type/OCG/Name(b)>>endobj\ntrailer<</Root 1 0 R>>"
    )
    assert shown("a.pdf", written) == "on"


def test_a_stamp_does_not_hide_that_a_page_is_a_scan(shown, caplog):
    def scan(y, mode=0):
        canvas = Canvas(None)
        canvas.beginForm("scan")
        for bottom in (0, 42):  # in strips, and in a group that is scaled
            canvas.drawImage(ImageReader(Image.new("L", (8, 8), 200)), 0, bottom, 59, 42)
        canvas.endForm()
        canvas.saveState()
        canvas.scale(10, 10)
        canvas.doForm("scan")
        canvas.restoreState()
        write(canvas, y, "Received 3 May", mode=mode)
        return canvas.getpdfdata()

    with pytest.raises(UserError, match="scan or a drawing with no text but a stamp; run OCR"):
        shown("a.pdf", scan(20))
    assert shown("a.pdf", scan(400, mode=3)) == "Received 3 May" and not caplog.text
    assert shown("a.pdf", scan(400)) == "Received 3 May" and "need OCR for what they show: 1." in caplog.text
