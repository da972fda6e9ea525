"""Opens the zip file of XML parts that a Word or PowerPoint file is, within limits, in either flavour of Open XML."""

import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from lxml import etree

from triptych.errors import UserError
from triptych.files.archives import DAMAGE, check_unpacked_size
from triptych.files.text import MEBIBYTE, open_seekable, too_large
from triptych.retrieval.documents.content import Content

MAX_XML_BYTES = 64 * MEBIBYTE
MAX_NODES = 2_000_000  # elements and attributes. Each may be a few bytes of XML, but takes over a hundred once parsed
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # starts both a file in the old format and one with a password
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

Element: TypeAlias = Any  # lxml has no type annotations


@cache
def qualified(path: str) -> str:
    """lxml's spelling of a name such as `w:p`, or of a path of them."""
    return re.sub(r"(\w+):", lambda found: f"{{{NAMESPACES[found[1]]}}}", path)


def local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def find(element: Element, path: str) -> Element:
    return None if element is None else element.find(qualified(path))


def find_all(element: Element, path: str) -> list[Element]:
    return [] if element is None else element.findall(qualified(path))


def attribute(element: Element, path: str, name: str = "w:val") -> str | None:
    found = find(element, path)
    return None if found is None else found.get(qualified(name))


def is_true(value: str | None) -> bool:
    return value in ("1", "true", "on")


def is_on(switch: Element) -> bool:
    """An element such as `<w:vanish/>` is on unless its value says otherwise."""
    return switch is not None and is_true(next(iter(switch.values()), "1"))


class Link(NamedTuple):
    kind: str  # the last word of the relationship's type, such as `footnotes`
    part: str


class Package:
    """A part's name is in lower case, since case does not count in it. Pictures are never unpacked."""

    def __init__(self, archive: zipfile.ZipFile, path: Path, outer: "Package | None" = None) -> None:
        self.path, self._archive = path, archive
        self._spent: Counter[str] = outer._spent if outer else Counter()  # a file inside another shares its limits
        texts = check_unpacked_size(archive, path, MAX_XML_BYTES)
        self._parts = {part.filename.lower(): part for part in archive.infolist()}
        self._texts = {part.filename.lower().replace("\\", "/"): self._unpacked(part) for part in texts}
        self._parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True, huge_tree=True)
        self._links: dict[str, dict[str, Link]] = {}
        self._roots: dict[str, Element] = {}
        self._seen = {""}
        self.main = next(iter(self.linked("", "officeDocument")), "")

    def _unpacked(self, part: zipfile.ZipInfo) -> bytes:
        self._spent["bytes"] += part.file_size
        if self._spent["bytes"] > MAX_XML_BYTES:
            raise too_large(self.path, MAX_XML_BYTES)
        if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile("it is compressed in a way that Office does not use")
        with self._archive.open(part) as file:
            xml = file.read(part.file_size)  # a size bounds the work, even if it is a lie
        self._spent["nodes"] += xml.count(b"<") - xml.count(b"</") + xml.count(b"=")
        if self._spent["nodes"] > MAX_NODES:
            raise UserError(f"{self.path} has more than the limit of {MAX_NODES:,} XML elements and attributes")
        return xml

    def other_part(self, name: str) -> bytes:
        """One that need not be XML. It counts towards the same limits."""
        return self._unpacked(self._parts[name])

    def root(self, name: str) -> Element:
        """None if there is no such part."""
        if name in self._texts:
            xml = _STRICT.sub(rb"\1http://schemas.openxmlformats.org/\2/2006/", self._texts.pop(name))
            self._roots[name] = etree.fromstring(xml, self._parser)
            if self._roots[name].getroottree().docinfo.doctype:
                raise ValueError("a part has a DTD, which Open XML forbids")
        return self._roots.get(name)

    def links(self, name: str) -> dict[str, Link]:
        """The parts that this one refers to, by the id that it uses for each."""
        if name not in self._links:
            folder, file = posixpath.split(name)
            self._links[name] = {
                link.get("Id"): Link(
                    link.get("Type", "").rpartition("/")[2],
                    posixpath.normpath(posixpath.join("/", folder, unquote(link.get("Target", "")))).lower()[1:],
                )
                for link in find_all(self.root(posixpath.join(folder, "_rels", f"{file}.rels")), "*")
                if link.get("TargetMode") != "External"
            }
        return self._links[name]

    def linked(self, name: str, kind: str) -> list[str]:
        return list(dict.fromkeys(link.part for link in self.links(name).values() if link.kind == kind))

    def linked_root(self, name: str, kind: str) -> Element:
        return next(map(self.root, self.linked(name, kind)), None)

    def unseen(self, *names: str) -> list[str]:
        """Those that it has not given before. A part is read once, however often the file refers to it."""
        new = [name for name in names if name not in self._seen]
        self._seen.update(new)
        return new

    def target(self, name: str, element: Element, reference: str = "r:id") -> str:
        """The part that an element of the part `name` refers to, or an empty name."""
        return self.links(name).get(element.get(qualified(reference)), Link("", "")).part


def read_package(path: Path, program: str, noun: str, read: Callable[[Package], Content]) -> Content:
    with open_seekable(path) as file:
        if file.read(len(OLE_SIGNATURE)) == OLE_SIGNATURE:
            raise UserError(f"{path} is encrypted, or in {program}'s old format; save it anew with no password")
        try:
            with zipfile.ZipFile(file) as archive:
                package = Package(archive, path)
                content = read(package)
                found = {local_name(one): one.text for one in find_all(package.linked_root("", "core-properties"), "*")}
        except UserError:
            raise
        except RecursionError:
            raise UserError(f"{path} is nested too deeply") from None
        except (*DAMAGE, etree.LxmlError) as error:
            raise UserError(f"{path} is damaged, or not a {program} {noun} ({error})") from None
    found["author"] = found.get("creator")
    content.describe(**{name: found.get(name) for name in ("title", "author", "subject", "keywords")})
    return content
