"""The text of a PDF, page by page. Its headings are its bookmarks, or else its lines in large type."""

import atexit
import json
import logging
import re
import subprocess
import sys
import threading
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from triptych.errors import UserError
from triptych.files.text import MEBIBYTE, Json
from triptych.retrieval.documents.content import Content, Origin
from triptych.retrieval.documents.pdf.pdf_layout import Line

LIMITS = {"pages": 20_000, "characters": 64 * MEBIBYTE, "seconds": 20, "memory": 2048 * MEBIBYTE}
HEADING_SCALE = 1.15  # a heading's type is at least this many times the size of the body's
LONGEST_HEADING = 200
BROKEN_WORD = re.compile("(?<=(.))[\x02\ufffe](?=(.?))")  # PDFium's mark for a hyphen at the end of a line
# A ligature such as "ﬁ" is one character, which a search for "fi" would miss. Control characters are unmapped glyphs.
_SPELLED_OUT = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_SPELLED_OUT |= dict.fromkeys(range(32), " ")

logger = logging.getLogger(__name__)


class Page(NamedTuple):
    lines: list[Line]
    bookmarks: list[str]
    is_scan: bool  # it shows a picture or a drawing, with no text but a stamp
    has_body: bool  # some text lies between its margins


class _Worker:
    """Runs `pdf_worker.py`. One process serves all PDFs, until a file makes it fail."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def stop(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process as process:  # leaving closes its pipes, and waits
                process.kill()
            self._process = None

    def extract(self, path: Path) -> Json:
        """The worker's answer, or None if it ended before that."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                # -P keeps the files of the working directory, which may be a stranger's, from hiding the libraries.
                command, pipe = [sys.executable, "-P", "-m", f"{__package__}.pdf_worker"], subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
            assert self._process.stdin and self._process.stdout
            try:
                print(json.dumps([str(path.absolute()), LIMITS]), file=self._process.stdin, flush=True)
                return json.loads(self._process.stdout.readline())
            except BaseException as error:  # also after Ctrl-C, or the next file would get this one's answer
                self.stop()
                if not isinstance(error, json.JSONDecodeError):
                    raise


_WORKER = _Worker()


def _cleaned(line: str) -> str:
    """A word that was broken between lower-case letters is joined. Other hyphens may belong to a code, and stay."""
    joined = BROKEN_WORD.sub(lambda found: "" if found[1].islower() and found[2].islower() else "-", line)
    return joined.translate(_SPELLED_OUT).strip()


def _letters(text: str) -> str:
    """A bookmark and its heading often differ in numbering, case and spacing."""
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKC", text).casefold()))


def _bookmarked_headings(page: Page) -> dict[int, str]:
    """By the index of the line. A bookmark that matches no line stands for the top of its page."""
    places: dict[str, list[int]] = {}
    for index in reversed(range(len(page.lines))):
        text = page.lines[index].text
        places.setdefault(_letters(text), []).append(index)
        if following := page.lines[index + 1 : index + 2]:  # a heading may run over two lines
            places.setdefault(_letters(text + following[0].text), []).append(index)
    for indices in places.values():  # the largest type comes last, and is taken before a running header
        indices.sort(key=lambda index: page.lines[index].size)
    headings: dict[int, str] = {}
    for title in filter(None, map(_cleaned, page.bookmarks)):
        if found := places.get(_letters(title)):
            headings[found.pop()] = title
        else:
            headings.setdefault(0, title)
    return headings


def _large_headings(page: Page, body_size: float) -> dict[int, str]:
    headings, index = {}, 0
    for size, group in groupby(page.lines, key=lambda line: line.size):
        lines = [_cleaned(text) for text, _ in group]
        text = " ".join(lines)
        if size >= body_size * HEADING_SCALE > 0 and len(text) <= LONGEST_HEADING and len(_letters(text)) > 1:
            headings[index] = text
        index += len(lines)
    return headings


def _content(pages: Sequence[Page]) -> Content:
    characters_by_size: Counter[float] = Counter()
    for text, size in (line for page in pages for line in page.lines):
        characters_by_size[size] += len(text) if size else 0
    body_size = max(characters_by_size, key=characters_by_size.__getitem__, default=0)
    content, has_bookmarks = Content(), any(page.bookmarks for page in pages)
    for number, page in enumerate(pages, 1):
        headings = _bookmarked_headings(page) if has_bookmarks else _large_headings(page, body_size)
        content.open_section(headings.get(0))  # so that no passage lies on two pages
        for index, (text, _) in enumerate(page.lines):
            if index in headings:
                content.open_section(headings[index])
            content.add_line(f"{_cleaned(text)}\n", Origin(page=number))
    return content


def _ranges(numbers: Sequence[int]) -> str:
    """Such as `2, 5-9`."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def read(path: Path, encoding: str) -> Content:
    if (answer := _WORKER.extract(path)) is None:
        raise UserError(
            f"{path} made the PDF reader crash, or pass its limits of {LIMITS['seconds']} seconds a page and "
            f"{LIMITS['memory'] // MEBIBYTE:,} MiB of memory"
        )
    if isinstance(answer, str):
        raise UserError(answer.replace(str(path.absolute()), str(path), 1))
    pages, properties = [Page([Line(*line) for line in lines], *facts) for lines, *facts in answer[0]], answer[1]
    content = _content(pages)
    if scans := [number for number, page in enumerate(pages, 1) if page.is_scan]:
        if not any(page.has_body or (page.lines and not page.is_scan) for page in pages):
            stamp = " but a stamp" if content.lines else ""
            raise UserError(f"{path} is a scan or a drawing with no text{stamp}; run OCR on it first")
        logger.warning(
            "%s: these pages are scans or drawings, and need OCR for what they show: %s.", path, _ranges(scans)
        )
    content.describe(**{name: _cleaned(value) for name, value in properties.items()})
    content.title = ""  # a PDF's title is too often "untitled", or the name of its template
    return content
