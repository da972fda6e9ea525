"""Word and PowerPoint files give the text that their pages show."""

import io
import re
import zipfile

import docx
import pptx
import pytest
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from reportlab.pdfbase.rl_codecs import RL_Codecs

from triptych import UserError
from triptych.retrieval.documents.corpus import file_document
from triptych.retrieval.documents.layout.notation import in_font
from triptych.retrieval.documents.office.package import NAMESPACES

DECLARED = " ".join(f'xmlns:{prefix}="{name}"' for prefix, name in NAMESPACES.items()) + ' xmlns:v="urn:vml"'


@pytest.fixture
def read(tmp_path):
    def passages(name, written, limit=800):
        if not isinstance(written, bytes):
            written.save(file := io.BytesIO())
            written = file.getvalue()
        (tmp_path / name).write_bytes(written)
        return file_document(tmp_path / name, name, "utf-8", limit).passages

    return passages


def word(body, **parts):
    """Each keyword is a kind of part, with its content. Its name is also the id of the link to it."""

    def links(targets):
        base = NAMESPACES["r"]
        inside = "".join(f'<Relationship Id="{k}" Type="{base}/{k}" Target="{to}"/>' for k, to in targets.items())
        return f"<Relationships>{inside}</Relationships>"

    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("_rels/.rels", links({"officeDocument": "word/document.xml"}))
        archive.writestr("word/_rels/document.xml.rels", links({kind: f"{kind}.xml" for kind in parts}))
        for kind, inside in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            archive.writestr(f"word/{kind}.xml", f"<w:{kind} {DECLARED}>{inside}</w:{kind}>")
    return file.getvalue()


def run(text, look=""):
    inside = text if text.startswith("<") else f"<w:t>{text}</w:t>"
    return f"<w:r><w:rPr>{look}</w:rPr>{inside}</w:r>"


def paragraph(inside, look=""):
    return f"<w:p><w:pPr>{look}</w:pPr>{inside if inside.startswith('<') else run(inside)}</w:p>"


def setting(name, value):
    return f'<w:{name} w:val="{value}"/>'


def field(code, result="", form=""):
    def mark(kind, inside=""):
        return run(f'<w:fldChar w:fldCharType="{kind}">{inside}</w:fldChar>')

    code = code if code.startswith("<") else run(f"<w:instrText>{code}</w:instrText>")
    shown = mark("separate") + run(result) if result else ""
    return mark("begin", form and f"<w:ffData>{form}</w:ffData>") + code + shown + mark("end")


def math(name, settings="", **parts):
    held = {key: text if text.startswith("<") else f"<m:r><m:t>{text}</m:t></m:r>" for key, text in parts.items()}
    inside = "".join(f"<m:{key}>{text}</m:{key}>" for key, text in held.items())
    return f"<m:{name}><m:{name}Pr>{settings}</m:{name}Pr>{inside}</m:{name}>"


def equation(*parts):
    return f"<m:oMath>{''.join(parts)}</m:oMath>"


def texts(passages):
    return "\n".join(passage.text for passage in passages).replace("\n\n", "\n")


UP, DOWN = setting("vertAlign", "superscript"), setting("vertAlign", "subscript")
BOX = f"<w:txbxContent>{paragraph('boxed')}</w:txbxContent>"
COLOURS = setting("listEntry", "Red") + setting("listEntry", "Blue")
STYLES = (
    f'<w:style w:styleId="Up"><w:rPr>{UP}</w:rPr></w:style>'
    '<w:style w:styleId="Gone"><w:rPr><w:vanish/></w:rPr></w:style>'
    f'<w:style w:styleId="AlsoGone">{setting("basedOn", "Gone")}</w:style>'
)
RUNS = {
    "50 μg ☑": run("50 ") + run('<w:sym w:font="Symbol" w:char="F06D"/>') + run("g ")
    + run('<w:sym w:font="Wingdings" w:char="F0FE"/>'),
    "α≤±": run("a\uf0a3\uf0b1", '<w:rFonts w:ascii="Symbol"/>'),
    "10⁻¹² H₂O": run("10") + run("-1", UP) + run("2", setting("rStyle", "Up")) + run(" H") + run("2", DOWN) + run("O"),
    "2^(n+1) 21st": run("2") + run("n", UP) + run("+1", UP) + run(" 21") + run("st", UP),
    "10⁶": run("10") + run("6", setting("position", 6)),
    "~~50~~40": run("50", "<w:strike/>") + run("40", setting("strike", 0)),
    "shown": run("a", "<w:vanish/>") + run("b", setting("rStyle", "AlsoGone"))
    + run("shown", setting("rStyle", "Gone") + setting("vanish", "false")),
    "40": f"<w:del>{run('50')}</w:del><w:moveFrom>{run('60')}</w:moveFrom><w:moveTo>{run('40')}</w:moveTo>",
    "Sir": field(run("<w:instrText>IF </w:instrText>") + field("MERGEFIELD sex", "M"), "Sir"),
    "never ended": run('<w:fldChar w:fldCharType="begin"/>') + run("never ended"),
    "☒☐Blue": field("FORMCHECKBOX", form="<w:checkBox><w:checked/></w:checkBox>")
    + field("FORMCHECKBOX", form=f"<w:checkBox>{setting('default', 1)}{setting('checked', 0)}</w:checkBox>")
    + field("", form=f"<w:ddList>{setting('result', 1)}{COLOURS}</w:ddList>"),
    "μ 1/2": field(r'SYMBOL 109 \f "Symbol" \s 12') + field(r"EQ \f(1,2)"),
    "Name:": run("Name:")
    + f"<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{run('Click')}</w:sdtContent></w:sdt>",
    "地震 (じしん)": field(r'EQ \* jc2 \* "Font:MS Mincho" \* hps10 \o\ad(\s\up 9(じ),地)')
    + field(r"EQ \* jc0 \o(\s\up 9(しん);震)"),
    "東 (ひがし)": run(f"<w:ruby><w:rt>{run('ひがし')}</w:rt><w:rubyBase>{run('東')}</w:rubyBase></w:ruby>"),
    "a\nboxed\nb": run("a")
    + run(f"<mc:AlternateContent><mc:Choice>{BOX}</mc:Choice><mc:Fallback>{BOX}</mc:Fallback></mc:AlternateContent>")
    + run("b"),
    "😀": run("<mc:AlternateContent><mc:Choice/><mc:Fallback><w:t>😀</w:t></mc:Fallback></mc:AlternateContent>"),
    "DRAFT": run('<w:pict><v:shape><v:textpath string="DRAFT"/></v:shape></w:pict>'),
    "1 1/2": run("1") + equation(math("f", num="1", den="2")),
    "Give 1/2 now": run("Give ") + equation(math("f", num="1", den="2")) + run(" now"),
    "y": equation(math("d", "<m:ctrlPr><w:del/></m:ctrlPr>", e="<m:r><w:del><m:t>x</m:t></w:del></m:r>"))
    + equation("<m:r><w:ins><m:t>y</m:t></w:ins></m:r>"),
    "(a+b)/x²": equation(math("f", num="a+b", den=math("sSup", e="x", sup="2"))),
    "³√27 (x)": equation(math("rad", deg="3", e="27"), math("d", e="x")),
    "∑_(i=1)^n a_i": equation(math("nary", '<m:chr m:val="∑"/>', sub="i=1", sup="n", e=math("sSub", e="a", sub="i"))),
    "1, 2; 3, 4": equation("<m:m>" + "".join(
        "<m:mr>" + "".join(f"<m:e><m:r><m:t>{n}</m:t></m:r></m:e>" for n in row) + "</m:mr>" for row in ("12", "34")
    ) + "</m:m>"),
}  # fmt: skip


@pytest.mark.parametrize("shown", RUNS, ids=range(len(RUNS)))
def test_a_word_paragraph_says_what_the_page_shows(shown, read):
    assert texts(read("a.docx", word(paragraph(RUNS[shown]), styles=STYLES))) == shown


def test_the_symbol_font_agrees_with_another_table():
    RL_Codecs.register()
    for code in (*range(0x21, 0x60), *range(0x61, 0x7F), *range(0xA0, 0xBD), *range(0xBF, 0xD2), 0xD5, 0xE5, 0xF2):
        theirs = bytes([code]).decode("symbol").translate(str.maketrans("\u2206\u2126\u00b5", "ΔΩμ"))
        assert in_font(chr(0xF000 + code), "Symbol") == theirs, hex(code)


def test_word_counts_its_numbered_paragraphs(read):
    def level(index, form, text, more=""):
        rule = setting("start", 1) + setting("numFmt", form) + setting("lvlText", text) + more
        return f'<w:lvl w:ilvl="{index}">{rule}</w:lvl>'

    def item(text, list_id, index=0, more=""):
        return paragraph(text, f"<w:numPr>{setting('ilvl', index)}{setting('numId', list_id)}</w:numPr>{more}")

    levels = level(0, "upperRoman", "Article %1") + level(
        1, "decimal", "%1.%2", "<w:isLgl/>" + setting("pStyle", "Clause")
    )
    levels += level(2, "lowerLetter", "(%3)", setting("lvlRestart", 0)) + level(3, "bullet", "o")
    again = f'<w:lvlOverride w:ilvl="0">{setting("startOverride", 7)}</w:lvlOverride>'
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>' + "".join(
        f'<w:num w:numId="{n}">{setting("abstractNumId", 0)}{more}</w:num>' for n, more in ((1, ""), (2, again))
    )
    styles = f'<w:style w:styleId="Clause"><w:pPr><w:numPr>{setting("numId", 1)}</w:numPr></w:pPr></w:style>'
    clause, deleted = setting("pStyle", "Clause"), "<w:rPr><w:del/></w:rPr>"
    body = [
        item("A", 1, more=setting("outlineLvl", 0)), paragraph("B", clause), item("C", 1, 2),
        item(f"<w:del>{run('old')}</w:del>", 1, 1, deleted), item("D", 1, 1), item("E", 1, 2), item("F", 1, 3),
        item("G", 0, more=clause), item("H", 1), paragraph("I", clause), item("J", 2), item("K", 2),
        paragraph("run", deleted), paragraph("on"),
    ]  # fmt: skip
    (passage,) = read("a.docx", word("".join(body), numbering=numbering, styles=styles))
    assert passage.title == "Article I A"
    assert passage.text.split("\n\n") == [
        "Article I A", "1.1 B", "(a) C", "1.2 D", "(b) E", "F", "G", "Article II H", "2.1 I", "Article VII J",
        "Article VIII K", "runon",
    ]  # fmt: skip


def test_notes_have_their_numbers_and_unused_ones_are_left_out(read):
    def refer(name):
        return run(f'<w:footnoteReference w:id="{name}"/>', UP)

    notes = "".join(f'<w:footnote w:id="{n}">{paragraph(f"note {n}")}</w:footnote>' for n in (5, 6, 7))
    margins = '<w:sectPr><w:headerReference w:type="first" r:id="header"/><w:footerReference r:id="footer"/></w:sectPr>'
    body = paragraph(run("100") + refer(5) + f"<w:del>{refer(6)}</w:del>" + run(" or 200") + refer(7)) + margins
    body += paragraph("<w:del>" + run('<w:commentReference w:id="1"/>') + "</w:del>")
    comments = "".join(f'<w:comment w:id="{n}">{paragraph(f"remark {n}")}</w:comment>' for n in (1, 2))
    written = word(body, footnotes=notes, comments=comments, header=paragraph("unused"), footer=paragraph("used"))
    assert texts(read("a.docx", written)) == "100[1] or 200[2]\n[1] note 5\n[2] note 7\nremark 2\nused"


def test_a_word_table_keeps_each_value_under_its_column(read):
    document = docx.Document()
    table = document.add_table(4, 3)
    for row, values in zip(table.rows, (("", "2024", ""), ("North", "1", "2"), ("", "", "4"), ("gone", "5", "6"))):
        for cell, value in zip(row.cells, values):
            cell.text = value
    table.cell(0, 1).merge(table.cell(0, 2))
    table.cell(1, 0).merge(table.cell(2, 0))
    table.rows[3]._tr.get_or_add_trPr().append(parse_xml(f"<w:del {nsdecls('w')}/>"))
    document.core_properties.title = "Sales"
    assert texts(read("a.docx", document)) == "| 2024 | 2024\nNorth | 1 | 2\nNorth |  | 4"
    assert [passage.title for passage in read("a.docx", document, 25)] == ["Sales", *["Sales: | 2024 | 2024"] * 2]


def test_smart_art_and_inserted_files_are_read(read):
    art = "<dgm:pt><dgm:t><a:p><a:r><a:t>Plan</a:t></a:r></a:p></dgm:t></dgm:pt>"
    assert texts(read("a.docx", word(paragraph(run('<dgm:relIds r:dm="art"/>')), art=art))) == "Plan"
    document = docx.Document()
    for name, held in (("/word/a.htm", "<p>10<sup>6</sup> €".encode()), ("/word/b.docx", word(paragraph("inner")))):
        link = document.part.relate_to(Part(PackURI(name), "text/html", held), RELATIONSHIP_TYPE.A_F_CHUNK)
        document.element.body.insert(0, parse_xml(f'<w:altChunk {nsdecls("w", "r")} r:id="{link}"/>'))
    assert texts(read("a.docx", document)) == "inner\n10⁶ €"


@pytest.fixture(scope="module")
def deck():
    deck, box = pptx.Presentation(), (0, 0, 10**6, 10**6)
    first, hidden, last = (deck.slides.add_slide(deck.slide_layouts[1]) for _ in range(3))
    first.shapes.title.text, hidden.shapes.title.text = "Doses", "Withdrawn"
    hidden.element.set("show", "0")
    body = first.placeholders[1].text_frame
    body.text = "Mix\nWait\nCount 10"
    for number, line in enumerate(body.paragraphs):
        line.level = int(number == 1)
        kind = "alphaLcParenR" if line.level else "arabicPeriod"
        line._p.pPr.append(parse_xml(f'<a:buAutoNum {nsdecls("a")} type="{kind}"/>'))
    for text, look in (("6", 'baseline="30000">'), (" \uf06d", '><a:sym typeface="Symbol"/>')):
        body.paragraphs[2]._p.append(parse_xml(f"<a:r {nsdecls('a')}><a:rPr {look}</a:rPr><a:t>{text}</a:t></a:r>"))
    first.notes_slide.notes_text_frame.text = "Speak slowly"
    first.shapes.add_group_shape().shapes.add_textbox(*box).text = "Grouped"
    first.shapes.add_textbox(-(10**7), *box[1:]).text = "Off the slide"
    unseen = first.shapes.add_textbox(*box)
    unseen.text = "Unseen"
    unseen.element.nvSpPr.cNvPr.set("hidden", "1")
    table = last.shapes.add_table(2, 2, *box).table
    table.cell(0, 0).merge(table.cell(1, 0))
    table.cell(0, 0).text, table.cell(0, 1).text, table.cell(1, 0).text, table.cell(1, 1).text = "North", "1", "x", "2"
    figures = CategoryChartData(number_format="0%")
    figures.categories = ["May", "June"]
    figures.add_series("Share", (0.07, 0.5))
    last.shapes.add_chart(XL_CHART_TYPE.LINE, *box, figures).chart.chart_title.text_frame.text = "Growth"
    deck.save(file := io.BytesIO())
    return file.getvalue()


def test_a_deck_is_read_slide_by_slide(deck, read, caplog):
    with caplog.at_level("INFO", "triptych"):
        assert [(passage.place, passage.title, texts([passage])) for passage in read("a.pptx", deck)] == [
            ("a.pptx, slide 1", "Doses", "Doses\n1. Mix\na) Wait\n2. Count 10⁶ μ\nGrouped\nSpeak slowly"),
            ("a.pptx, slide 3", "a", "North | 1\nNorth | 2\nGrowth\nShare: May 7%, June 50%"),
        ]
    assert "hidden, and are left out: 2." in caplog.text
    for name, written in (("a.docx", deck), ("a.pptx", word("")), ("a.pptx", deck[:999])):
        with pytest.raises(UserError, match=r"damaged, .* not a"):
            read(name, written)


def test_strict_open_xml_reads_the_same(deck, read):
    for name, usual in (
        ("a.pptx", deck),
        ("a.docx", word(paragraph(RUNS["1 1/2"] + RUNS["10⁻¹² H₂O"]), styles=STYLES)),
    ):
        with zipfile.ZipFile(io.BytesIO(usual)) as source, zipfile.ZipFile(strict := io.BytesIO(), "w") as target:
            for part in source.namelist():
                old = rb"http://schemas.openxmlformats.org/(\w+ml|officeDocument)/2006/"
                xml = re.sub(old, rb"http://purl.oclc.org/ooxml/\1/", source.read(part))
                target.writestr(part, xml.replace(b'baseline="30000"', b'baseline="30%"'))
        assert b"purl.oclc.org" in strict.getvalue() and read(name, strict.getvalue()) == read(name, usual) != []
