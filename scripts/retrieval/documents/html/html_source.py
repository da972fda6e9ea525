"""Parses HTML into a tree, and into a list of what opens, what is said and what ends, each with its line."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from lxml import etree

from triptych.errors import UserError
from triptych.files.text import place
from triptych.retrieval.documents.content import require_few_lines

MAX_DEPTH = 2000
MAX_ELEMENTS = 2_000_000

Event = tuple[int, Element | str | None]  # a line, and the element that opens or the text there. None ends an element


class Source:
    """Receives the parser's events. lxml's own tree would lose line numbers past 65,535, and text after </html>."""

    def __init__(self, lines: Iterable[str], path: Path) -> None:
        self.root, self._path = Element("document"), path
        self.events: list[Event] = []
        self._open: list[tuple[Element, list[str]]] = [(self.root, [])]  # each with the text that lies directly in it
        self._elements = 0
        self._fed_line = self._line = 1  # the last line that the parser was given, and where the next text starts
        parser = etree.HTMLParser(target=self, encoding="utf-8", huge_tree=True)
        parser.feed(b"<!---->")  # the parser reports nothing until it has had a few bytes
        for self._fed_line, line in enumerate(lines, 1):
            require_few_lines(self._fed_line, path)
            parser.feed(line.encode())
        parser.close()

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._line, self._elements = self._fed_line, self._elements + 1
        if len(self._open) > MAX_DEPTH:
            raise UserError(f"{place(self._path, self._line)}: elements are nested more than {MAX_DEPTH:,} deep")
        if self._elements > MAX_ELEMENTS:
            raise UserError(f"{self._path} has more than the limit of {MAX_ELEMENTS:,} elements")
        element = SubElement(self._open[-1][0], tag, dict(attributes))
        self._open.append((element, []))
        self.events.append((self._line, element))

    def end(self, tag: str) -> None:
        self._line = self._fed_line
        if len(self._open) > 1:
            element, texts = self._open.pop()
            element.text = "".join(texts)
            self.events.append((self._line, None))

    def data(self, text: str) -> None:
        self.events.append((self._line, text))
        self._open[-1][1].append(text)
        self._line += text.count("\n")

    def comment(self, _: str) -> None:
        self._line = self._fed_line

    def close(self) -> None:
        """The parser calls this at the end."""
