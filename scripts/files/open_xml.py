"""The zip file of XML parts that an Excel, Word or PowerPoint file is. A small one can unpack to gigabytes."""

import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeAlias
from urllib.parse import unquote

from lxml import etree

from triptych.errors import UserError
from triptych.files.text import PathLike, open_seekable, too_large

MAX_PARTS = 10_000
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # starts both a file in the old format and one with a password
# LookupError is a missing part or shared text, and RuntimeError an encrypted part.
_DAMAGE = (zipfile.BadZipFile, zlib.error, etree.Error, EOFError, LookupError, ValueError, OverflowError, RuntimeError)

Element: TypeAlias = Any  # lxml has no type annotations


def _part_name(path: str) -> str:
    return posixpath.normpath(unquote(path).replace("\\", "/")).lstrip("/").lower()


class Archive:
    """Refuses XML that would unpack to more than `limit` bytes. A part's name is in lower case here."""

    def __init__(self, file: IO[bytes], path: PathLike, limit: int) -> None:
        self.path, self.limit, self.zip = path, limit, zipfile.ZipFile(file)
        if len(self.zip.infolist()) > MAX_PARTS:
            raise UserError(f"{path} has more than the limit of {MAX_PARTS:,} parts")
        self.parts = {_part_name(part.filename): part for part in self.zip.infolist()}
        self.xml_parts = [name for name in self.parts if name.endswith((".xml", ".rels"))]
        if sum(self.parts[name].file_size for name in self.xml_parts) > limit:
            raise too_large(path, limit)
        self._links: dict[str, dict[str, dict[str, str]]] = {}  # by the part, the kind and the id
        self.main = next(iter(self.linked("", "officeDocument")), "")

    def open(self, name: str) -> IO[bytes]:
        """A part's declared size may be false. So give `read` a size: zipfile then stops at the declared end."""
        # With any other method, zipfile unpacks all that it has read, whatever size was asked for.
        if self.parts[name].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile("it is compressed in a way that Office does not use")
        return self.zip.open(self.parts[name])

    def elements(self, name: str, *tags: str) -> Iterator[Element]:
        """Each is freed when the next is asked for. lxml itself refuses a text of over ten million bytes."""
        with self.open(name) as file:
            for _, element in etree.iterparse(file, tag=[f"{{*}}{tag}" for tag in tags], resolve_entities=False):
                yield element
                element.clear()
                while element.getprevious() is not None:
                    del element.getparent()[0]

    def links(self, name: str, kind: str = "any") -> dict[str, str]:
        """The parts that this one refers to, by its id for each. A `kind`, such as `footnotes`, ends a link's type."""
        if name not in self._links:
            folder, file = posixpath.split(name)
            listing, by_kind = posixpath.join(folder, "_rels", f"{file}.rels"), self._links.setdefault(name, {})
            for link in self.elements(listing, "Relationship") if listing in self.parts else ():
                if link.get("TargetMode") != "External":
                    part = _part_name(posixpath.join("/", folder, link.get("Target", "")))
                    for own in ("any", link.get("Type", "").rpartition("/")[2]):
                        by_kind.setdefault(own, {})[link.get("Id")] = part
        return self._links[name].get(kind, {})

    def linked(self, name: str, kind: str) -> list[str]:
        """Some writers refer to a part, such as the styles, that they leave out."""
        return [part for part in dict.fromkeys(self.links(name, kind).values()) if part in self.parts]


@contextmanager
def open_office_file(path: PathLike, kind: str) -> Iterator[IO[bytes]]:
    """Names the file for whatever damage the block finds in it. `kind` is such as `a Word document`."""
    with open_seekable(path) as file:
        if file.read(len(OLE_SIGNATURE)) == OLE_SIGNATURE:
            raise UserError(f"{path} is encrypted, or in Office's old format; save it anew with no password")
        try:
            yield file
        except (UserError, RecursionError):  # these are no damage, though their base classes are
            raise
        except _DAMAGE as error:
            raise UserError(f"{path} is damaged, too large, or not {kind} ({error})") from None
