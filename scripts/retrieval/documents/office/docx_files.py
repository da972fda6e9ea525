"""The text of a Word document, with its headings. A .docx file stores no pages, so its paragraphs are numbered."""

import email
import email.policy
import io
import logging
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from w3lib.encoding import html_to_unicode

from triptych.retrieval.documents.content import Content, Origin
from triptych.retrieval.documents.html import html_files
from triptych.retrieval.documents.layout.equations import office_equation
from triptych.retrieval.documents.layout.grids import Cell, table_lines
from triptych.retrieval.documents.layout.notation import LOWERED, RAISED, READING, STRUCK, in_font, marked, spelled
from triptych.retrieval.documents.office import drawings
from triptych.retrieval.documents.office.docx_fields import Field
from triptych.retrieval.documents.office.docx_styles import Nodes, Numbering, Styles, formatted, is_heading
from triptych.retrieval.documents.office.package import Node, Package, read_package

NOTES = {"footnote": "decimal", "endnote": "lowerRoman"}  # with the way that each kind is counted by default
DEEPEST_FIELD = 20  # Word's own limit
SMALLEST_SHIFT = 4  # in half points. A number that is raised by less is only being aligned
_SIGNS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Settings, and text that a tracked change has deleted or moved away.
_UNSHOWN = {"pPr", "rPr", "sdtPr", "sectPr", "tblPr", "trPr", "tcPr", "del", "moveFrom"}

logger = logging.getLogger(__name__)


class _Block(NamedTuple):
    texts: list[str]  # a paragraph's text, or each row of a table
    is_heading: bool = False


def _is_shown(element: Node) -> bool:
    if (name := element.name) == "sdt":  # an unfilled control holds its prompt, such as "Click here to enter text"
        return not element.first("w:sdtPr/w:showingPlcHdr").is_on() or bool(element.first(".//w:tc"))
    if name == "tr":
        return not element.first("w:trPr/w:del") and not element.first("w:trPr/w:hidden").is_on()
    if name == "tc":
        return not element.first("w:tcPr/w:cellDel")
    if name in ("anchor", "inline"):
        return not element.first("wp:docPr").is_on("hidden")
    return name not in _UNSHOWN and "visibility:hidden" not in element.get("style", "")


def _outermost(parent: Node, *names: str) -> Iterator[Node]:
    for child in parent.all("*"):
        if _is_shown(child):
            if child.name in names:
                yield child
            else:  # the same content may be stored twice, for newer and for older programs
                yield from _outermost(child[0] if child.name == "AlternateContent" and len(child) else child, *names)


def _positioned(text: str, look: Nodes) -> str:
    shift = look["position"].value() or "0"
    points = float(shift[:-2]) * 2 if shift.endswith("pt") else float(shift) if shift[-1].isdigit() else 0
    if (align := look["vertAlign"].value()) in ("superscript", "subscript"):
        text = marked(text, RAISED if align == "superscript" else LOWERED)
    elif abs(points) >= SMALLEST_SHIFT and len(text) <= 3:
        text = marked(text, RAISED if points > 0 else LOWERED)
    return marked(text, STRUCK) if look["strike"].is_on() or look["dstrike"].is_on() else text


class _Document:
    """Reads in the order of the page, since numbers and fields depend on what came before."""

    def __init__(self, package: Package, is_inserted: bool = False) -> None:
        self._package, self._part, self._is_inserted = package, package.main, is_inserted
        self._body = package.root(package.main).first("w:body")
        if not self._body:
            raise ValueError("it has no document part")
        self._settings = package.linked_root(package.main, "settings")
        self._styles = Styles(package.linked_root(package.main, "styles"))
        self._numbering = Numbering(package.linked_root(package.main, "numbering"), self._styles)
        self._fields: list[Field] = []  # the open ones, outermost first
        self._style = ""  # of the paragraph that is being read
        self._note_labels: dict[str, dict[str, str]] = {kind: {} for kind in NOTES}  # by the note's id
        self._note_counts = {kind: count() for kind in NOTES}
        self._note_rules = {
            kind: [*self._settings.all(f"w:{kind}Pr"), *self._body.all(f"w:sectPr/w:{kind}Pr")] for kind in NOTES
        }

    def _note_reference(self, kind: str, reference: Node) -> str:
        labels, form, start = self._note_labels[kind], NOTES[kind], 1
        for rule in self._note_rules[kind]:
            form, start = rule.first("w:numFmt").value() or form, int(rule.first("w:numStart").value() or start)
        has_own_mark = reference.is_on("w:customMarkFollows")
        label = "" if has_own_mark else f"[{formatted(start + next(self._note_counts[kind]), form)}]"
        return labels.setdefault(reference.value("w:id"), label)

    def _field_mark(self, mark: Node) -> str:
        kind = mark.value("w:fldCharType")
        if kind == "begin":
            self._fields.append(Field(mark.first("w:ffData")))
        elif self._fields and kind == "separate":
            self._fields[-1].has_result = True
        elif self._fields:
            field = self._fields.pop()
            return "" if field.shows_result else field.drawn()
        return ""

    def _run(self, run: Node) -> str:
        look = self._styles.of_run(run.first("w:rPr"), self._style)
        font, is_hidden, parts = look["rFonts"].value("w:ascii"), look["vanish"].is_on(), []
        for child in run:
            name = child.name
            if name == "fldChar":
                text = self._field_mark(child)
            elif name == "instrText" and self._fields:
                self._fields[-1].code += child.text or ""
                continue
            elif is_hidden:
                continue
            else:
                text = in_font(child.text or "", font) if name == "t" else self._inline(child)
            # A field inside another's code is not shown. One that a damaged file never ends must not hide the rest.
            around = self._fields[-DEEPEST_FIELD : None if name == "fldChar" else -1]
            if text and not is_hidden and all(field.has_result for field in around):
                parts.append(text)
                if self._fields:
                    self._fields[-1].shows_result = True
        return _positioned("".join(parts), look)

    def _inline(self, element: Node) -> str:
        if (name := element.name) == "r" and not element.is_of("a"):
            return self._run(element)
        if not _is_shown(element):
            return ""
        if name == "t":  # not directly in a run: it stands in for an emoji, or was inserted into an equation
            return element.text or ""
        if element.is_of("m"):
            return office_equation(element, self._inside)
        match name:
            case "sym":
                code, font = int(element.value("w:char", "20"), 16), element.value("w:font")
                text = in_font(chr(code), font)
                return chr(code - 0xF000) if "\uf020" <= text <= "\uf0ff" else text
            case "footnoteReference" | "endnoteReference":
                return self._note_reference(name.removesuffix("Reference"), element)
            case "fldSimple":
                return self._inside(element) or Field(code=element.value("w:instr")).drawn()
            case "ruby":
                return self._inside(element.first("w:rubyBase")) + marked(self._inside(element.first("w:rt")), READING)
            case "AlternateContent":
                return next(filter(None, map(self._inside, element)), "")
            case "txbxContent":
                outer, self._fields = (self._fields, self._style), []
                texts = self._texts(element)
                self._fields, self._style = outer
            case "chart" | "relIds":
                texts = drawings.graphic_texts(self._package, self._part, element)
            case "txBody":
                texts = drawings.paragraphs(element)
            case "textpath":  # WordArt, and watermarks
                texts = [element.get("string", "")]
            case _:
                return _SIGNS.get(name) or self._inside(element)
        return "".join(f"\n{text}\n" for text in texts if text).replace("\n\n", "\n")

    def _inside(self, parent: Node) -> str:
        return "".join(map(self._inline, parent))

    def _cells(self, row: Node) -> list[Cell]:
        skipped = int(row.first("w:trPr/w:gridBefore").value() or 0)
        cells = [Cell("", skipped)] if skipped else []
        for cell in _outermost(row, "tc"):
            text, columns = " ".join(self._texts(cell)), int(cell.first("w:tcPr/w:gridSpan").value() or 1)
            merges = cell.first("w:tcPr/w:hMerge"), cell.first("w:tcPr/w:vMerge")
            across, down = (merge and merge.value() != "restart" for merge in merges)
            if across and cells:
                cells[-1] = cells[-1]._replace(columns=cells[-1].columns + columns)
            else:
                cells.append(Cell(None if down else text, columns))
        return cells

    def _inserted(self, reference: Node) -> Iterator[_Block]:
        """A file that a program has put in whole. Word converts it on opening."""
        part, path = self._package.target(self._part, reference), self._package.path
        held = self._package.unpacked(part)
        if held.startswith(b"PK") and not self._is_inserted:
            inner = _Document(Package(io.BytesIO(held), path, self._package), is_inserted=True)
            yield from inner._blocks(inner._body)
            return
        if held.startswith((b"PK", b"{\\rtf")) or part.endswith(".xml"):
            logger.warning("%s: the inserted file %s is left out; open and save the document in Word.", path, part)
            return
        if part.endswith((".mht", ".mhtml")):
            page = email.message_from_bytes(held, policy=email.policy.default).get_body(("html", "plain"))
            text = page.get_content() if page else ""
        else:
            text = html_to_unicode(None, held)[1]
        texts = text.splitlines() if part.endswith(".txt") else html_files.shown_text(text, Path(path)).split("\n\n")
        yield from (_Block([text]) for text in texts)

    def _blocks(self, parent: Node) -> Iterator[_Block]:
        carried = ""  # from a paragraph whose end is deleted or hidden, so that it runs on into the next
        for block in _outermost(parent, "p", "tbl", "altChunk"):
            if block.name != "p":
                yield _Block([spelled(carried)])
                carried = ""
                if block.name == "tbl":
                    yield _Block(table_lines([self._cells(row) for row in _outermost(block, "tr")]))
                else:
                    yield from self._inserted(block)
                continue
            look = self._styles.of_paragraph(block)
            self._style = look["pStyle"].value()
            end = self._styles.of_run(block.first("w:pPr/w:rPr"), self._style)
            text, carried = carried + self._inside(block), ""
            if "del" in end or "moveFrom" in end or (end["vanish"].is_on() and not text.strip()):
                carried = text
            else:
                label, text = self._numbering.next_label(look), spelled(text).strip()
                yield _Block([f"{label} {text}".strip() if text else ""], is_heading(look))
        yield _Block([spelled(carried)])

    def _texts(self, parent: Node) -> list[str]:
        return [text for block in self._blocks(parent) for text in block.texts if text.strip()]

    def _notes(self, kind: str) -> Iterator[str]:
        """Footnotes, endnotes or comments, without those whose reference is deleted or hidden."""
        labels = self._note_labels.get(kind, {})
        # Word may hide a comment's mark, so only its deletion counts. Other notes have a label if theirs was shown.
        marks = self._body.all(f".//w:{kind}Reference" if kind in NOTES else ".//w:del//w:commentReference")
        gone = {mark.value("w:id") for mark in marks} - labels.keys()
        for part in self._package.linked(self._package.main, f"{kind}s"):
            self._part = part
            for note in self._package.root(self._part).all(f"w:{kind}"):
                name, self._fields = note.value("w:id"), []
                if name not in gone and (texts := self._texts(note)):
                    yield f"{labels.get(name, '')} " + "\n".join(texts)

    def _margins(self, kind: str) -> Iterator[str]:
        """Headers or footers. Those for a first page, or for even pages, stay in the file when they are turned off."""
        is_used = {
            "first": any(one.is_on() for one in self._body.all(".//w:sectPr/w:titlePg")),
            "even": self._settings.first("w:evenAndOddHeaders").is_on(),
        }
        references = self._body.all(f".//w:sectPr/w:{kind}Reference")
        used = (one for one in references if is_used.get(one.value("w:type"), True))
        for part in dict.fromkeys(self._package.target(self._package.main, one) for one in used):
            self._part, self._fields = part, []
            yield from self._texts(self._package.root(self._part))

    def read(self) -> Content:
        content, number = Content(), 1
        for block in self._blocks(self._body):
            rows = [(text, Origin(n)) for n, text in enumerate(filter(str.strip, block.texts), number)]
            if block.is_heading and rows:
                content.open_section(rows[0][0])
            content.add_table(rows)
            number += len(rows)
        others = [(f"{kind.title()}s", self._notes(kind)) for kind in (*NOTES, "comment")]
        for heading, found in (*others, ("", self._margins("header")), ("", self._margins("footer"))):
            if texts := dict.fromkeys(found):  # each section of a document may have its own copy of the same header
                content.open_section(heading)
                for text in texts:
                    content.add_paragraph(text, Origin())
        return content


def read(path: Path, encoding: str) -> Content:
    return read_package(path, "a Word document", lambda package: _Document(package).read())
