"""The XML of a Word or PowerPoint file, parsed within limits, in either flavour of Open XML."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO

from lxml import etree

from triptych.errors import UserError
from triptych.files.open_xml import Archive, open_office_file
from triptych.files.text import MEBIBYTE, PathLike, too_large
from triptych.retrieval.documents.content import Content

MAX_XML_BYTES = 64 * MEBIBYTE
MAX_NODES = 2_000_000  # elements and attributes. Each may be a few bytes of XML, but takes over a hundred once parsed
NAMESPACES = {
    prefix: f"http://schemas.openxmlformats.org/{ending}"
    for prefix, ending in {
        "a": "drawingml/2006/main",
        "c": "drawingml/2006/chart",
        "dgm": "drawingml/2006/diagram",
        "m": "officeDocument/2006/math",
        "mc": "markup-compatibility/2006",
        "p": "presentationml/2006/main",
        "r": "officeDocument/2006/relationships",
        "w": "wordprocessingml/2006/main",
        "wp": "drawingml/2006/wordprocessingDrawing",
    }.items()
}
# Strict Open XML has the same elements under other namespaces.
_STRICT = re.compile(rb"""(xmlns[:\w]{0,30}\s?=\s?["'])http://purl\.oclc\.org/ooxml/(\w+)/""")


@cache
def _qualified(path: str) -> str:
    """lxml's spelling of a name such as `w:p`, or of a path of them."""
    return re.sub(r"(\w+):", lambda found: f"{{{NAMESPACES[found[1]]}}}", path)


class Node(etree.ElementBase):
    """An element. Most are optional, so one that is not there is `MISSING`, which is false and holds nothing."""

    def __bool__(self) -> bool:
        return self is not MISSING

    @property
    def name(self) -> str:
        return self.tag.rpartition("}")[2]

    def is_of(self, prefix: str) -> bool:
        return self.tag.startswith(_qualified(f"{prefix}:"))

    def first(self, path: str) -> "Node":
        return self.find(_qualified(path)) or MISSING

    def all(self, path: str) -> list["Node"]:
        return self.findall(_qualified(path))

    def value(self, name: str = "w:val", default: str = "") -> str:
        return self.get(_qualified(name), default)

    def is_on(self, name: str = "", default: str = "") -> bool:
        """Whether an attribute is true. With no `name`, a switch such as `<w:vanish/>` is on by default."""
        stated = self.value(name, default) if name else next(iter(self.values()), "1" if self else "")
        return stated in ("1", "true", "on")


MISSING = Node()


class Package(Archive):
    """Pictures are never unpacked."""

    def __init__(self, file: IO[bytes], path: PathLike, outer: "Package | None" = None) -> None:
        super().__init__(file, path, MAX_XML_BYTES)
        self._spent: Counter[str] = outer._spent if outer else Counter()  # a file inside another shares its limits
        self._texts = {name: self.unpacked(name) for name in self.xml_parts}
        self._parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True, huge_tree=True)
        self._parser.set_element_class_lookup(etree.ElementDefaultClassLookup(Node))
        self._roots: dict[str, Node] = {}
        self._seen = {""}

    def unpacked(self, name: str) -> bytes:
        """Any part, which then counts towards the limits."""
        self._spent["bytes"] += self.parts[name].file_size
        if self._spent["bytes"] > self.limit:
            raise too_large(self.path, self.limit)
        with self.open(name) as file:
            xml = file.read(self.parts[name].file_size)
        self._spent["nodes"] += xml.count(b"<") - xml.count(b"</") + xml.count(b"=")
        if self._spent["nodes"] > MAX_NODES:
            raise UserError(f"{self.path} has more than the limit of {MAX_NODES:,} XML elements and attributes")
        return xml

    def root(self, name: str) -> Node:
        if name in self._texts:
            xml = _STRICT.sub(rb"\1http://schemas.openxmlformats.org/\2/2006/", self._texts.pop(name))
            self._roots[name] = etree.fromstring(xml, self._parser)
            if self._roots[name].getroottree().docinfo.doctype:
                raise ValueError("a part has a DTD, which Open XML forbids")
        return self._roots.get(name, MISSING)

    def linked_root(self, name: str, kind: str) -> Node:
        return next(map(self.root, self.linked(name, kind)), MISSING)

    def unseen(self, *names: str) -> list[str]:
        """Those that it has not given before. A part is read once, however often the file refers to it."""
        new = [name for name in names if name not in self._seen]
        self._seen.update(new)
        return new

    def target(self, name: str, element: Node, reference: str = "r:id") -> str:
        """The part that an element of the part `name` refers to, or an empty name."""
        return self.links(name).get(element.value(reference), "")


def read_package(path: Path, kind: str, read: Callable[[Package], Content]) -> Content:
    with open_office_file(path, kind) as file:
        content = read(package := Package(file, path))
        found = {one.name: one.text for one in package.linked_root("", "core-properties").all("*")}
    found["author"] = found.get("creator")
    content.describe(**{name: found.get(name) for name in ("title", "author", "subject", "keywords")})
    return content
