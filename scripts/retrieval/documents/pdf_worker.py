"""A program that extracts the lines of PDFs. Each line of its input names one, and it answers in a line of JSON.

It is a process of its own because PDFium is native code: a small file can make it crash, hang or fill the memory, and
no exception would tell of that. It imports nothing of ours, so it starts quickly.
"""

import ctypes
import faulthandler
import gzip
import json
import signal
import sys
from collections import defaultdict
from contextlib import closing
from typing import Any, TypedDict

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

PROPERTIES = ("Title", "Author", "Subject", "Keywords")


class Page(TypedDict):
    lines: list[tuple[str, float]]  # each line's text, and the size of its type in points
    bookmarks: list[str]
    is_picture: bool  # it has no text, but something is drawn on it


class Extracted(TypedDict, total=False):
    pages: list[Page]
    properties: dict[str, str]
    refusal: str  # in place of the other two; it continues a sentence that starts with the file's name


def _type_size(text_page: pdfium.PdfTextPage, offset: int) -> float:
    """Some programs set all type at size 1, and scale it with a matrix."""
    index, matrix = pdfium_c.FPDFText_GetCharIndexFromTextIndex(text_page, offset), pdfium_c.FS_MATRIX()
    pdfium_c.FPDFText_GetMatrix(text_page, index, ctypes.byref(matrix))
    return round(pdfium_c.FPDFText_GetFontSize(text_page, index) * abs(complex(matrix.c, matrix.d)), 1)


def _lines(text_page: pdfium.PdfTextPage) -> list[tuple[str, float]]:
    lines, offset = [], 0
    for line in text_page.get_text_range(errors="replace").split("\r\n"):
        length = len(line.encode("utf-16-le")) // 2  # as PDFium counts
        if line.strip():
            first, last = offset + len(line) - len(line.lstrip()), offset + length - 1 - len(line) + len(line.rstrip())
            # The smaller of the two, so that a large initial letter does not make a heading of its line.
            lines.append((line, min(_type_size(text_page, first), _type_size(text_page, last))))
        offset += length + 2
    return lines


def _bookmarks(pdf: pdfium.PdfDocument) -> dict[int | None, list[str]]:
    by_page = defaultdict(list)
    for bookmark in pdf.get_toc():
        if destination := bookmark.get_dest():
            by_page[destination.get_index()].append(bookmark.get_title())
    return by_page


def _extract(path: str, limits: dict[str, Any]) -> Extracted:
    # After the given time, faulthandler ends the process, even while native code is running.
    faulthandler.dump_traceback_later(limits["seconds"], exit=True)
    with (gzip.open if path.lower().endswith(".gz") else open)(path, "rb") as file:
        content = file.read()
    with closing(pdfium.PdfDocument(content)) as pdf:
        if len(pdf) > limits["pages"]:
            return {"refusal": f"has more than the limit of {limits['pages']:,} pages"}
        bookmarks, pages, characters = _bookmarks(pdf), [], 0
        for index in range(len(pdf)):
            faulthandler.dump_traceback_later(limits["seconds"], exit=True)
            with closing(pdf[index]) as page, closing(page.get_textpage()) as text_page:
                characters += text_page.count_chars()
                if characters > limits["characters"]:
                    return {"refusal": f"has more than the limit of {limits['characters']:,} characters"}
                lines = _lines(text_page)
                is_picture = not lines and pdfium_c.FPDFPage_CountObjects(page) > 0
            pages.append(Page(lines=lines, bookmarks=bookmarks[index], is_picture=is_picture))
        return {"pages": pages, "properties": {name.lower(): pdf.get_metadata_value(name) for name in PROPERTIES}}


def _answer(path: str, limits: dict[str, Any]) -> Extracted:
    try:
        return _extract(path, limits)
    except (pdfium.PdfiumError, UnicodeError, OSError) as error:
        if getattr(error, "err_code", None) in (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY):
            return {"refusal": "is encrypted; save a copy with no password"}
        return {"refusal": f"is damaged, or not a PDF ({error})"}
    finally:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches this process too, and should end it at once
    for request in sys.stdin:
        path, limits = json.loads(request)
        if sys.platform == "linux":  # other systems do not enforce this limit
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            _, hard = resource.getrlimit(resource.RLIMIT_AS)
            if hard == resource.RLIM_INFINITY or limits["memory"] < hard:
                resource.setrlimit(resource.RLIMIT_AS, (limits["memory"], hard))
        print(json.dumps(_answer(path, limits)), flush=True)


if __name__ == "__main__":
    main()
