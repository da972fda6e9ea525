"""The limit on zip files of XML, such as workbooks and Word documents. A small one can unpack to gigabytes."""

import zipfile
import zlib

from triptych.errors import UserError
from triptych.files.text import PathLike, too_large

MAX_PARTS = 10_000
# What zipfile raises for a damaged file. KeyError is a missing part, and RuntimeError an encrypted one.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


def check_unpacked_size(archive: zipfile.ZipFile, path: PathLike, limit: int) -> list[zipfile.ZipInfo]:
    """Returns the XML parts, unless they unpack to more than `limit` bytes in all. Nothing is unpacked to tell.

    The sizes are those that the archive declares, which may be false. So read a part through `archive.open`, and give
    `read` a size: zipfile then stops at the declared end. `archive.read` and other zip libraries go on past it.
    """
    if len(archive.infolist()) > MAX_PARTS:
        raise UserError(f"{path} has more than the limit of {MAX_PARTS:,} parts")
    parts = [part for part in archive.infolist() if part.filename.lower().endswith((".xml", ".rels"))]
    if sum(part.file_size for part in parts) > limit:
        raise too_large(path, limit)
    # With any other method, zipfile unpacks all that it has read, whatever size was asked for.
    if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
        raise zipfile.BadZipFile("it is compressed in a way that Excel and Word do not use")
    return parts
