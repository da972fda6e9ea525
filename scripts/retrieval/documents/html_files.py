"""The text that an HTML page shows, with its headings and the source line of each block."""

from collections.abc import Mapping
from pathlib import Path

from lxml import etree
from w3lib.encoding import html_body_declared_encoding

from triptych.errors import UserError
from triptych.files.text import MEBIBYTE, open_bytes, place, read_lines
from triptych.retrieval.documents.content import CELL_SEPARATOR, Content, Origin, require_few_lines
from triptych.retrieval.documents.splitting import lines_of

MAX_DEPTH = 2000
MAX_LINE_CHARACTERS = 64 * MEBIBYTE  # a whole page may be one line
HEADINGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
UNSHOWN = {"script", "style", "template", "noscript", "iframe", "svg", "nav"}
BLOCKS = HEADINGS | {
    "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "dialog", "div", "dl",
    "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main", "ol", "option",
    "p", "pre", "section", "summary", "table", "title", "tr", "ul",
}  # fmt: skip
PROPERTIES = ("author", "description", "keywords")
PERMALINK_CLASSES = {"headerlink", "hash-link"}  # the sign that Sphinx, MkDocs and Docusaurus put after a heading


class _Page:
    """Receives the parser's events. lxml's own tree would lose line numbers past 65,535, and text after </html>."""

    def __init__(self, path: Path) -> None:
        self.path, self.content = path, Content()
        self.fed_line = 1  # the last line that the parser was given
        self._line = 1  # where the next text starts
        self._open: list[tuple[bool, bool]] = []  # for each open element: whether it is unshown, and is preformatted
        self._parts: list[str] = []  # the block so far
        self._first_line = 1  # of that block
        self._in_heading = False

    def _state(self) -> tuple[bool, bool]:
        return self._open[-1] if self._open else (False, False)

    def _end_block(self, tag: str = "") -> None:
        text, self._parts = "".join(self._parts), []
        if not text:
            return
        if tag == "title":
            self.content.describe(title=self.content.title or text)
        elif self._state()[1]:
            for offset, line in enumerate(lines_of(text.strip() + "\n")):
                self.content.add_line(line, Origin(self._first_line + offset))
        else:
            if self._in_heading:
                self.content.open_section(text)
            shown = "\n".join(" ".join(line.split()) for line in text.split("\n"))
            self.content.add_paragraph(shown, Origin(self._first_line))

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._line = self.fed_line
        if len(self._open) >= MAX_DEPTH:
            raise UserError(f"{place(self.path, self._line)}: elements are nested more than {MAX_DEPTH:,} deep")
        unshown, preformatted = self._state()
        is_hidden = "hidden" in attributes and attributes["hidden"] != "until-found"
        is_permalink = not PERMALINK_CLASSES.isdisjoint(attributes.get("class", "").split())
        unshown = unshown or tag in UNSHOWN or is_hidden or is_permalink
        if not unshown:
            if tag in HEADINGS or (tag in BLOCKS and not self._in_heading):
                self._end_block()
                self._in_heading = tag in HEADINGS
            elif tag in ("td", "th", "br") and self._parts:
                self._parts.append("\n" if tag == "br" else CELL_SEPARATOR)
            elif tag == "img" and not self._in_heading and attributes.get("alt"):
                self.data(f" {' '.join(attributes['alt'].split())} ")
            elif tag == "meta" and (name := attributes.get("name", "").lower()) in PROPERTIES:
                self.content.describe(**{name: attributes.get("content")})
        self._open.append((unshown, preformatted or tag == "pre"))

    def end(self, tag: str) -> None:
        self._line = self.fed_line
        if not self._state()[0] and (tag in HEADINGS or (tag in BLOCKS and not self._in_heading)):
            self._end_block(tag)
            self._in_heading = False
        del self._open[-1:]

    def data(self, text: str) -> None:
        unshown, preformatted = self._state()
        if not unshown and (self._parts or text.strip()):
            if not self._parts:
                self._first_line = self._line + text.count("\n", 0, len(text) - len(text.lstrip()))
            self._parts.append(text if preformatted else text.replace("\n", " "))
        self._line += text.count("\n")

    def comment(self, _: str) -> None:
        self._line = self.fed_line

    def close(self) -> None:
        self._end_block()


def read(path: Path, encoding: str) -> Content:
    with open_bytes(path) as file:  # HTML requires a page to name its encoding within its first 1,024 bytes
        encoding = html_body_declared_encoding(file.read(1024)) or encoding
    page = _Page(path)
    parser = etree.HTMLParser(target=page, encoding="utf-8", huge_tree=True)
    parser.feed(b"<!---->")  # the parser reports nothing until it has had a few bytes
    for number, line in enumerate(read_lines(path, encoding, MAX_LINE_CHARACTERS), 1):
        require_few_lines(number, path)
        page.fed_line = number
        parser.feed(line.encode())
    parser.close()
    return page.content
