"""The text of a Word document, with its headings. A .docx file stores no pages, so its paragraphs are numbered."""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import docx
from docx.document import Document as WordDocument
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import qn
from lxml import etree

from triptych.errors import UserError
from triptych.files.archives import DAMAGE, check_unpacked_size
from triptych.files.text import MEBIBYTE, open_seekable
from triptych.retrieval.documents.content import CELL_SEPARATOR, Content, Origin

MAX_XML_BYTES = 64 * MEBIBYTE
MAX_NODES = 2_000_000  # elements and attributes. Each may be a few bytes of XML, but takes over a hundred once parsed
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # starts both an old .doc file and a .docx file with a password
BODY_TEXT_LEVEL = "9"  # outline levels 0 to 8 are headings
LONGEST_STYLE_CHAIN = 20
OTHER_PARTS = {
    RELATIONSHIP_TYPE.FOOTNOTES: "Footnotes",
    RELATIONSHIP_TYPE.ENDNOTES: "Endnotes",
    RELATIONSHIP_TYPE.COMMENTS: "Comments",
    RELATIONSHIP_TYPE.HEADER: "",
    RELATIONSHIP_TYPE.FOOTER: "",
}
_HEADING_STYLE = re.compile(r"heading \d|title", re.IGNORECASE)  # Word stores these names in English in any language
_PARAGRAPH, _ROW, _CELL, _TEXT, _VALUE = map(qn, ("w:p", "w:tr", "w:tc", "w:t", "w:val"))
_SIGNS = {qn("w:tab"): "\t", qn("w:ptab"): "\t", qn("w:br"): "\n", qn("w:cr"): "\n", qn("w:noBreakHyphen"): "-"}
_MATH_TEXT = qn("m:t")
# Settings, text that a tracked change has deleted or moved away, and a text box's second copy for older programs.
_UNSHOWN = {
    *map(qn, ("w:pPr", "w:del", "w:moveFrom")),
    "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback",
}

Element: TypeAlias = Any  # lxml has no type annotations


def _text_parts(packed: IO[bytes], path: Path) -> io.BytesIO:
    """The same archive, unpacked within our limits and with its pictures emptied. python-docx would unpack it all."""
    unpacked, nodes = io.BytesIO(), 0
    with zipfile.ZipFile(packed) as source, zipfile.ZipFile(unpacked, "w") as target:
        texts = {part.filename: part for part in check_unpacked_size(source, path, MAX_XML_BYTES)}
        for name in set(source.namelist()) - texts.keys():
            target.writestr(name, b"")
        for name, part in texts.items():
            with source.open(part) as file:
                xml = file.read(part.file_size)  # a size bounds the work, even if it is a lie
            if (nodes := nodes + xml.count(b"<") - xml.count(b"</") + xml.count(b"=")) > MAX_NODES:
                raise UserError(f"{path} has more than the limit of {MAX_NODES:,} XML elements and attributes")
            target.writestr(name, xml)
    return unpacked


def _setting(element: Element, *names: str) -> str | None:
    found = element.find("/".join(map(qn, names)))
    return None if found is None else found.get(_VALUE)


def _heading_styles(document: WordDocument) -> set[str]:
    styles = {style.get(qn("w:styleId")): style for style in document.styles.element.iter(qn("w:style"))}
    levels = {name: _setting(style, "w:pPr", "w:outlineLvl") for name, style in styles.items()}
    levels |= {name: "0" for name, style in styles.items() if _HEADING_STYLE.fullmatch(_setting(style, "w:name") or "")}
    bases = {name: _setting(style, "w:basedOn") for name, style in styles.items()}
    for _ in range(LONGEST_STYLE_CHAIN):  # a style without a level has that of the style that it is based on
        levels = {name: level or levels.get(bases[name]) for name, level in levels.items()}
    return {name for name, level in levels.items() if name and level not in (None, BODY_TEXT_LEVEL)}


def _text(element: Element) -> str:
    """python-docx's own `text` omits tracked insertions, content controls and text boxes."""
    if element.tag in (_TEXT, _MATH_TEXT):
        return element.text or ""
    if element.tag in _SIGNS:
        return _SIGNS[element.tag]
    inside = "".join(_text(child) for child in element if child.tag not in _UNSHOWN)
    return f"\n{inside}\n" if element.tag == _PARAGRAPH else inside


def _outermost(element: Element, *tags: str) -> Iterator[Element]:
    for child in element:
        if child.tag in tags:
            yield child
        elif child.tag not in _UNSHOWN:
            yield from _outermost(child, *tags)


def _blocks(part: Element, heading_styles: set[str]) -> Iterator[tuple[str, bool]]:
    """The text of each paragraph or table row that has any, and whether it is a heading."""
    for block in _outermost(part, _PARAGRAPH, _ROW):
        if block.tag == _ROW:
            cells = [" ".join(_text(cell).split()) for cell in _outermost(block, _CELL)]
            if any(cells):
                yield CELL_SEPARATOR.join(cells), False
        elif text := _text(block).strip():
            level = _setting(block, "w:pPr", "w:outlineLvl")
            yield text, level != BODY_TEXT_LEVEL if level else _setting(block, "w:pPr", "w:pStyle") in heading_styles


def _content(document: WordDocument) -> Content:
    content = Content()
    for number, (text, is_heading) in enumerate(_blocks(document.element, _heading_styles(document)), 1):
        if is_heading:
            content.open_section(text)
        content.add_paragraph(text, Origin(number))
    for kind, heading in OTHER_PARTS.items():
        links = [link for link in document.part.rels.values() if link.reltype == kind and not link.is_external]
        parts = dict.fromkeys(link.target_part for link in links)
        # Each section of a document may have its own copy of the same header.
        if texts := dict.fromkeys(text for part in parts for text, _ in _blocks(parse_xml(part.blob), set())):
            content.open_section(heading)
            for text in texts:
                content.add_paragraph(text, Origin())
    # For a file with no properties, python-docx would make some up.
    if any(link.reltype == RELATIONSHIP_TYPE.CORE_PROPERTIES for link in document.part.package.rels.values()):
        found = document.core_properties
        content.describe(title=found.title, author=found.author, subject=found.subject, keywords=found.keywords)
    return content


def read(path: Path, encoding: str) -> Content:
    with open_seekable(path) as file:
        if file.read(len(OLE_SIGNATURE)) == OLE_SIGNATURE:
            raise UserError(f"{path} is encrypted, or in Word's old format; save it as .docx with no password")
        try:
            return _content(docx.Document(_text_parts(file, path)))
        except UserError:
            raise
        except (*DAMAGE, etree.LxmlError) as error:
            raise UserError(f"{path} is damaged, or not a Word document ({error})") from None
