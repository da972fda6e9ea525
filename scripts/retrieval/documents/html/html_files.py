"""The text that an HTML page shows, with its headings and the source line of each block."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from w3lib.encoding import html_body_declared_encoding

from triptych.files.text import MEBIBYTE, open_bytes, read_lines
from triptych.retrieval.documents.content import Content, Origin
from triptych.retrieval.documents.html import html_styles
from triptych.retrieval.documents.html.html_source import MAX_ELEMENTS, Source
from triptych.retrieval.documents.html.html_styles import Declarations, Style
from triptych.retrieval.documents.layout import notation
from triptych.retrieval.documents.layout.equations import tidy, web_equation
from triptych.retrieval.documents.layout.grids import CELL_SEPARATOR, Cell, table_lines
from triptych.retrieval.documents.layout.notation import LOWERED, RAISED, READING, STRUCK
from triptych.retrieval.documents.splitting import lines_of

MAX_LINE_CHARACTERS = 64 * MEBIBYTE  # a whole page may be one line
LONGEST_DATA_CELL = 2000  # a table with a longer cell lays out the page
LEAST_SHOWN_SHARE = 0.01  # if a page's style sheets leave less of its text, a script must be what shows the rest
HEADINGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
UNSHOWN = {
    "script", "style", "template", "noscript", "noembed", "noframes", "iframe", "nav", "del", "datalist", "rp", "audio",
    "video", "canvas", "desc", "defs", "metadata", "symbol",
}  # fmt: skip
BLOCKS = HEADINGS | {
    "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "dialog", "div", "dl",
    "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hgroup", "hr", "legend", "li", "main", "ol",
    "p", "pre", "section", "summary", "table", "title", "tr", "ul",
}  # fmt: skip
# What stands before and after an element's text. The spaces keep a box of its own from joining its neighbours.
AROUND = {
    "sup": RAISED, "sub": LOWERED, "s": STRUCK, "strike": STRUCK, "q": "“”", "button": "  ", "label": "  ",
    "textarea": "  ", "text": "  ", "rt": READING, "rb": READING[1],  # an `rb` ends an `rt` that was left open
}  # fmt: skip
INLINE = ("inline", "contents", "inherit", "initial", "unset")
PROPERTIES = ("author", "description", "keywords")
# The sign that Sphinx, MkDocs and Docusaurus put after a heading, and KaTeX's drawing of the MathML beside it.
UNSHOWN_CLASSES = {"headerlink", "hash-link", "katex-html"}
_LIST_TYPES = {"a": "lower-alpha", "A": "upper-alpha", "i": "lower-roman", "I": "upper-roman", "1": "decimal"}
BULLETS = ("none", "disc", "circle", "square")
_LIST_STYLE = re.compile("|".join(["(lower|upper)-(alpha|latin|roman)|decimal", *BULLETS]))
_WHOLE_NUMBER = re.compile(r"\s*-?\d{1,9}")


def _number(element: Element, name: str, default: int) -> int:
    found = _WHOLE_NUMBER.match(element.get(name, ""))
    return int(found[0]) if found else default


def _stand_in(element: Element) -> str | None:
    """The text of an element that shows something other than its content."""
    kind = element.get("type", "").lower()
    match element.tag.rpartition(":")[2]:
        case "math":
            return tidy(web_equation(element))
        case "script" if kind.startswith("math/tex"):  # MathJax
            return element.text
        case "iframe" if "srcdoc" in element.attrib:
            return f" {shown_text(element.attrib['srcdoc'], Path('srcdoc'))} "
        case "select":
            options = list(element.iter("option"))
            chosen = [option for option in options if "selected" in option.attrib]
            shown = chosen or (options if "multiple" in element.attrib else options[:1])
            return f" {', '.join(option.get('label') or (option.text or '').strip() for option in shown)} "
        case "input" if kind in ("checkbox", "radio"):
            return f" {notation.check_box('checked' in element.attrib)} "
        case "input":
            return "" if kind in ("hidden", "password") else f" {element.get('value') or element.get('alt', '')} "
    return None


def is_hidden(tag: str, attributes: Mapping[str, str], style: Style) -> bool:
    if tag in ("html", "body"):  # a page hides itself only until it has loaded
        return False
    is_closed = tag == "dialog" and "open" not in attributes
    is_closed |= attributes.get("hidden", "until-found") != "until-found"
    has_class = not UNSHOWN_CLASSES.isdisjoint(attributes.get("class", "").split())
    return tag in UNSHOWN or is_closed or has_class or html_styles.is_removed(style)


def _around(tag: str, style: Style) -> str:
    if "line-through" in style.get("text-decoration", "") + style.get("text-decoration-line", ""):
        return STRUCK
    if tag in BLOCKS or tag in ("td", "th"):
        return ""
    by_style = {"super": RAISED, "sub": LOWERED}.get(style.get("vertical-align", ""))
    is_box = style.get("display", "inline") not in INLINE and tag != "ruby"
    return by_style or AROUND.get(tag, "  " * is_box)


def _holds_data(table: Element) -> bool:
    """Any other table only lays out the page, and its paragraphs are read as paragraphs."""
    if any(one.tag in ("table", "pre", *HEADINGS) for part in table for one in part.iter()):
        return False
    return all(sum(map(len, cell.itertext())) <= LONGEST_DATA_CELL for cell in table.iter("td"))


def _list_style(element: Element, style: Style, default: str) -> str:
    found = _LIST_STYLE.search(f"{style.get('list-style-type', '')} {style.get('list-style', '')}")
    return found[0] if found else _LIST_TYPES.get(element.get("type", ""), default)


@dataclass
class _List:
    style: str
    next_number: int
    step: int


class _Open(NamedTuple):
    """An open element, and what the text in it inherits."""

    element: Element
    is_removed: bool = False
    is_visible: bool = True
    has_size: bool = True
    is_preformatted: bool = False
    is_struck: bool = False
    is_drawing: bool = False
    font: str = ""
    items: _List | None = None
    closing: str = ""
    spaces_children: bool = False


class _Page:
    def __init__(self, source: Source, sheets: Mapping[Element, Declarations]) -> None:
        self.content, self._sheets, self._open = Content(), sheets, [_Open(source.root)]
        self._parts: list[str] = []  # the block, or the table's cell, so far
        self._first_line = 1  # of that block
        self._label = ""  # the number of a list's item, until its first text comes
        self._in_heading = self._in_cell = False
        self._rows: list[tuple[list[Cell], Origin]] | None = None  # of the open table, if it holds data
        for self._line, event in source.events:
            if isinstance(event, str):
                self._text(event)
            elif event is None:
                self._end()
            else:
                self._start(event)
        self._end_block()

    def _add(self, text: str) -> None:
        if self._parts or text.strip():
            if not self._parts:
                self._first_line = self._line + text.count("\n", 0, len(text) - len(text.lstrip()))
            self._parts.append(self._label + (text if self._open[-1].is_preformatted else text.replace("\n", " ")))
            self._label = ""

    def _text(self, text: str) -> None:
        state = self._open[-1]
        if not state.is_removed and state.is_visible and state.has_size:
            self._add(notation.in_font(text, state.font))

    def _taken(self) -> str:
        """A mark may be open across blocks, as in a struck list. Each block is then marked whole."""
        text, self._parts = "".join(self._parts), []
        if self._open[-1].is_struck and text.strip():
            text = STRUCK[0] + text.replace(STRUCK[0], "").replace(STRUCK[1], "") + STRUCK[1]
        return notation.spelled(text)

    def _end_block(self, tag: str = "") -> None:
        if self._in_cell:
            self._add(" ")
        elif not (text := self._taken()).strip():
            return
        elif tag == "title":
            self.content.describe(title=self.content.title or text)
        elif self._open[-1].is_preformatted:
            for offset, line in enumerate(lines_of(text.strip() + "\n")):
                self.content.add_line(line, Origin(self._first_line + offset))
        else:
            if self._in_heading:
                self.content.open_section(text)
            shown = "\n".join(" ".join(line.split()) for line in text.split("\n"))
            self.content.add_paragraph(shown, Origin(self._first_line))

    def _is_block(self, tag: str) -> bool:
        return tag in HEADINGS or (tag in BLOCKS and not self._in_heading)

    def _start_table_part(self, element: Element) -> None:
        if element.tag == "table" and _holds_data(element):
            self._rows = []
        elif self._rows is not None and element.tag in ("tr", "td", "th"):
            self._end_block()
            if element.tag == "tr" or not self._rows:
                self._rows.append(([], Origin(self._line)))
            self._in_cell = element.tag != "tr"
        elif element.tag in ("td", "th") and self._parts:
            self._parts.append(CELL_SEPARATOR)

    def _end_table_part(self, element: Element) -> None:
        if self._rows and self._in_cell and element.tag in ("td", "th"):
            rows = _number(element, "rowspan", 1) or MAX_ELEMENTS  # 0 stands for all the rest
            self._rows[-1][0].append(Cell(self._taken(), _number(element, "colspan", 1), rows))
            self._in_cell = False
        elif self._rows is not None and element.tag == "table":
            lines = table_lines([cells for cells, _ in self._rows])
            self.content.add_table([(line, origin) for line, (_, origin) in zip(lines, self._rows)])
            self._rows = None

    def _items(self, element: Element, style: Style, items: _List | None) -> _List | None:
        """The list that the element's children are items of. An item takes its number from its parent's."""
        if element.tag in ("ol", "ul", "menu"):
            step = -1 if "reversed" in element.attrib else 1
            start = _number(element, "start", 1 if step > 0 else len(element.findall("li")))
            return _List(_list_style(element, style, "decimal" if element.tag == "ol" else "disc"), start, step)
        if element.tag == "li" and items:
            number = _number(element, "value", items.next_number)
            items.next_number = number + items.step
            shown_as = _list_style(element, style, items.style)
            self._label = "" if shown_as in BULLETS else f"{notation.counted(number, shown_as, repeats=False)}. "
        return items

    def _start(self, element: Element) -> None:
        tag, outer = element.tag, self._open[-1]
        if outer.is_removed:
            self._open.append(outer)
            return
        style = html_styles.style_of(element.get("style", ""), self._sheets.get(element, ()))
        is_gone = is_hidden(tag, element.attrib, style) or (tag == "title" and outer.is_drawing)
        is_visible = tag in ("html", "body") or html_styles.is_visible(style, outer.is_visible)
        stand_in = _stand_in(element) if is_visible and (not is_gone or tag in ("script", "iframe")) else None
        if is_gone or stand_in is not None:
            self._add(stand_in or "")
            self._open.append(outer._replace(is_removed=True))
            return
        if self._is_block(tag):
            self._end_block()
            self._in_heading = tag in HEADINGS
        elif tag == "br" and self._parts:
            self._parts.append("\n")
        elif tag == "img" and is_visible and not self._in_heading and element.get("alt"):
            self._add(f" {element.get('alt')} ")
        elif tag == "meta" and (name := element.get("name", "").lower()) in PROPERTIES:
            self.content.describe(**{name: element.get("content")})
        self._start_table_part(element)
        # The children of a flexible box lie apart, and so do the lines of a text in a drawing.
        is_apart = outer.spaces_children or (tag == "tspan" and "x" in element.attrib)
        around = _around(tag, style) or "  " * is_apart
        self._add(around[:1])
        self._open.append(
            _Open(
                element,
                is_visible=is_visible,
                has_size=not html_styles.is_zero(style, "font-size") if "font-size" in style else outer.has_size,
                is_preformatted=outer.is_preformatted or tag == "pre",
                is_struck=outer.is_struck or around == STRUCK,
                is_drawing=outer.is_drawing or tag == "svg",
                font=style.get("font-family", element.get("face", outer.font)).strip("'\""),
                items=self._items(element, style, outer.items),
                closing=around[1:],
                spaces_children=style.get("display", "").endswith(("flex", "grid")),
            )
        )

    def _end(self) -> None:
        state = self._open[-1]
        if not state.is_removed:
            self._add(state.closing)
            if self._is_block(state.element.tag):
                self._end_block(state.element.tag)
                self._in_heading = False
            self._end_table_part(state.element)
            if state.element.tag == "li":
                self._label = ""
        self._open.pop()


def _content(lines: Iterable[str], path: Path) -> Content:
    source = Source(lines, path)
    sheets = html_styles.sheet_declarations(source.root)
    content = _Page(source, sheets).content
    shown = sum(map(len, content.lines))
    if sheets and shown < LEAST_SHOWN_SHARE * sum(len(text) for _, text in source.events if isinstance(text, str)):
        plain = _Page(source, {}).content
        return plain if shown < LEAST_SHOWN_SHARE * sum(map(len, plain.lines)) else content
    return content


def shown_text(html: str, path: Path) -> str:
    """For HTML inside the file at `path`."""
    return "".join(_content(lines_of(html), path).lines).strip()


def read(path: Path, encoding: str) -> Content:
    with open_bytes(path) as file:  # HTML requires a page to name its encoding within its first 1,024 bytes
        encoding = html_body_declared_encoding(file.read(1024)) or encoding
    return _content(read_lines(path, encoding, MAX_LINE_CHARACTERS), path)
