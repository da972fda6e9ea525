"""A program that extracts the text of PDFs. Each line of its input names one, and gets one line of JSON back.

It is a process of its own because PDFium is native code: a small file can make it crash, hang or fill the memory, and
no exception would tell of that.
"""

import ctypes
import faulthandler
import json
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

from triptych.errors import UserError
from triptych.files.text import hold
from triptych.retrieval.documents.pdf.pdf_files import Page
from triptych.retrieval.documents.pdf.pdf_layout import LINE_END, Line, Run, page_lines

PROPERTIES = ("Title", "Author", "Subject", "Keywords")
TURNS = {0: 1 + 0j, 90: -1j, 180: -1 + 0j, 270: 1j}  # a point x + iy, times this, lies where the turned page has it
SAMPLED_CHARACTERS = 100  # they tell which way up a page's text is
MAX_COVERS = 200  # of a page's filled shapes, the last so many are tried as covers of its text
DRAWING_PIXELS = 1200  # along a page's longer side, when it is drawn to see what shows
NEARLY_WHITE = 250
PATTERN = (0, 0, 0, 255)  # it has no colour, and counts as opaque black
DEEPEST_GROUP = 64
MARGIN = 0.12  # of the page's width or height. A scanner's or a court's stamp lies there
SCAN_SHARE = 0.5  # of the page, which pictures cover
FEWEST_CHARACTERS = 80  # with fewer between its margins, such a page has had no OCR
UNSHOWN_ANNOTATION = pdfium_c.FPDF_ANNOT_FLAG_HIDDEN | pdfium_c.FPDF_ANNOT_FLAG_NOVIEW
PASSWORD_FIELD = 1 << 13

Box = tuple[float, float, float, float]  # left, bottom, right, top


def _numbers(getter: Callable[..., Any], *arguments: Any, kind: Any = ctypes.c_double, count: int = 4) -> Any:
    """Calls a function of PDFium that answers through pointers. It gives nothing if the call fails."""
    answers = [kind() for _ in range(count)]
    return tuple(answer.value for answer in answers) if getter(*arguments, *answers) else ()


def _string(getter: Callable[..., Any], *arguments: Any) -> str:
    """Calls one that fills a buffer with UTF-16."""
    buffer = ctypes.create_string_buffer(max(getter(*arguments, None, 0), 2))
    getter(*arguments, ctypes.cast(buffer, pdfium_c.FPDF_WIDESTRING), len(buffer))
    return " ".join(buffer.raw[:-2].decode("utf-16-le", "replace").split())


def _turned(box: Box, turn: complex) -> Box:
    one, other = complex(*box[:2]) * turn, complex(*box[2:]) * turn
    return min(one.real, other.real), min(one.imag, other.imag), max(one.real, other.real), max(one.imag, other.imag)


def _overlap(one: Box, other: Box) -> float:
    width, height = (min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis]) for axis in (0, 1))
    return max(width, 0) * max(height, 0)


def _is_in_a_layer(item: pdfium.PdfObject) -> bool:
    for index in range(pdfium_c.FPDFPageObj_CountMarks(item)):
        name, length = (ctypes.c_ushort * 4)(), ctypes.c_ulong()
        pdfium_c.FPDFPageObjMark_GetName(pdfium_c.FPDFPageObj_GetMark(item, index), name, ctypes.sizeof(name), length)
        if bytes(name).decode("utf-16-le", "replace").rstrip("\0") == "OC":
            return True
    return item.container is not None and _is_in_a_layer(item.container)


def _box_of(item: pdfium.PdfObject) -> Box:
    """Each group that holds it has coordinates of its own."""
    box = item.get_bounds()
    while item := item.container:
        box = item.get_matrix().on_rect(*box)
    return box


def _address(pointer: Any) -> int:
    return ctypes.addressof(pointer.contents) if pointer else 0


def _upright_rotation(page: pdfium.PdfPage, text: pdfium.PdfTextPage) -> int:
    """PDFium orders the text as the page is turned, so a page that was turned in a viewer would come backwards."""
    votes, matrix, count = Counter({page.get_rotation(): 0}), pdfium_c.FS_MATRIX(), text.count_chars()
    for index in range(0, count, count // SAMPLED_CHARACTERS + 1):
        if not pdfium_c.FPDFText_IsGenerated(text, index) and pdfium_c.FPDFText_GetMatrix(text, index, matrix):
            direction = complex(matrix.a, matrix.b) * pdfium_c.FPDFText_GetFontSize(text, index)
            votes[max(TURNS, key=lambda rotation: (direction * TURNS[rotation]).real)] += 1
    return votes.most_common(1)[0][0]


class _PageReader:
    def __init__(self, page: pdfium.PdfPage, text: pdfium.PdfTextPage) -> None:
        self._page, self._text, self._turn, self._box = page, text, TURNS[page.get_rotation()], page.get_bbox()
        items = [item for item in page.get_objects(max_depth=DEEPEST_GROUP) if item.type != pdfium_c.FPDF_PAGEOBJ_FORM]
        self._pictures = [_box_of(item) for item in items if item.type == pdfium_c.FPDF_PAGEOBJ_IMAGE]
        self._is_drawn_on = any(item.type != pdfium_c.FPDF_PAGEOBJ_TEXT for item in items)
        # By their addresses: the texts that OCR has laid on a picture, the unseen ones, and those that may be unseen.
        self._ocr: set[int] = set()
        self._unseen: set[int] = set()
        self._doubtful: dict[int, Any] = {}
        covers: list[Box] = []
        for item in reversed(items):
            if item.type == pdfium_c.FPDF_PAGEOBJ_TEXT:
                self._judge(item, covers)
            elif item.type == pdfium_c.FPDF_PAGEOBJ_PATH and len(covers) < MAX_COVERS:
                is_filled = _numbers(pdfium_c.FPDFPath_GetDrawMode, item.raw, kind=ctypes.c_int, count=2)[0]
                left, bottom, right, top = box = _box_of(item)
                if is_filled and min(right - left, top - bottom) > 4:  # and is not a rule
                    covers.append(box)
        if self._is_drawn_on and len(self._unseen) == sum(item.type == pdfium_c.FPDF_PAGEOBJ_TEXT for item in items):
            self._ocr, self._unseen = self._unseen, set()  # the letters that show must be drawn as shapes

    def _judge(self, item: pdfium.PdfObject, covers: list[Box]) -> None:
        *colour, opacity = _numbers(pdfium_c.FPDFPageObj_GetFillColor, item, kind=ctypes.c_uint) or PATTERN
        mode, address = pdfium_c.FPDFTextObj_GetTextRenderMode(item.raw), _address(item.raw)
        left, bottom, right, top = own = _box_of(item)  # which has no height, if the font's letters are blank
        is_clear = opacity == 0 and mode == pdfium_c.FPDF_TEXTRENDERMODE_FILL
        if is_clear or mode == pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE:
            is_on_a_picture = any(_overlap((left, bottom - 1, right + 1, top + 1), box) for box in self._pictures)
            (self._ocr if is_on_a_picture else self._unseen).add(address)
        elif _is_in_a_layer(item) or min(colour) >= NEARLY_WHITE or any(_overlap(own, box) for box in covers):
            self._doubtful[address] = item.raw

    @cached_property
    def _drawings(self) -> list[pdfium.PdfBitmap]:
        """The page with its doubtful texts and without. What makes no difference is not shown."""
        drawings = []
        for is_active in (False, True):
            for raw in self._doubtful.values():
                pdfium_c.FPDFPageObj_SetIsActive(raw, is_active)
            scale = DRAWING_PIXELS / max(*self._page.get_size(), 1)
            drawings.append(self._page.render(scale, grayscale=True, draw_annots=False, may_draw_forms=False))
        return drawings

    def _shows(self, index: int) -> bool:
        without, drawn = self._drawings
        box, page = _turned(self._text.get_charbox(index), self._turn), _turned(self._box, self._turn)
        scale = drawn.width / (page[2] - page[0])
        left, right = (min(max(int((x - page[0]) * scale), 0), drawn.width - 1) for x in box[::2])
        bottom, top = (min(max(int((page[3] - y) * scale), 0), drawn.height - 1) for y in box[1::2])
        rows = (slice(y * drawn.stride + left, y * drawn.stride + right + 1) for y in range(top, bottom + 1))
        return any(drawn.buffer[row] != without.buffer[row] for row in rows)

    def _run(self, address: int, first: int, characters: str) -> Run | None:
        """None if the page does not show it."""
        indices = [first + offset for offset, character in enumerate(characters) if not character.isspace()]
        if address in self._unseen or not indices:
            return None
        start, end = self._text.get_charbox(indices[0]), self._text.get_charbox(indices[-1])
        whole = min(start[0], end[0]), min(start[1], end[1]), max(start[2], end[2]) + 0.1, max(start[3], end[3]) + 0.1
        if not _overlap(whole, self._box):
            return None
        if address in self._doubtful and 2 * sum(map(self._shows, indices)) < len(indices):
            return None
        origin = complex(*_numbers(pdfium_c.FPDFText_GetCharOrigin, self._text, indices[0], count=2)) * self._turn
        # Some programs set all type at size 1, and scale it with a matrix.
        pdfium_c.FPDFText_GetMatrix(self._text, indices[0], matrix := pdfium_c.FS_MATRIX())
        size = round(abs(pdfium_c.FPDFText_GetFontSize(self._text, indices[0]) * complex(matrix.c, matrix.d)), 1)
        font = ctypes.create_string_buffer(128)
        if not characters.isascii():
            pdfium_c.FPDFText_GetFontInfo(self._text, indices[0], font, len(font), None)
        left, _, right, _ = _turned(whole, self._turn)
        text = characters.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        return Run(text, left, right, origin.imag, size, font.value.decode("latin-1"), address in self._ocr)

    def _pieces(self, by_word: bool) -> Iterator[tuple[int, int, str]]:
        """The address of each run's text object, the index of its first character, and its characters."""
        address, first, held = 0, 0, [""]
        for index in range(self._text.count_chars()):
            character = chr(min(pdfium_c.FPDFText_GetUnicode(self._text, index), sys.maxunicode))
            if not character.isspace():
                owner = _address(pdfium_c.FPDFText_GetTextObject(self._text, index))
                ends_word = held[-1].isspace() and (by_word or owner in self._doubtful)
                if owner != address or held[-1] == "\n" or ends_word:
                    yield address, first, "".join(held)
                    address, first, held = owner, index, []
            held.append(character)
        yield address, first, "".join(held)

    def _field_value(self, annotation: Any) -> str:
        if not self._page.formenv:
            return _string(pdfium_c.FPDFAnnot_GetStringValue, annotation, b"V")
        field = (self._page.formenv.raw, annotation)
        kind = pdfium_c.FPDFAnnot_GetFormFieldType(*field)
        if kind in (pdfium_c.FPDF_FORMFIELD_CHECKBOX, pdfium_c.FPDF_FORMFIELD_RADIOBUTTON):
            return "☒" if pdfium_c.FPDFAnnot_IsChecked(*field) else "☐"
        if kind == pdfium_c.FPDF_FORMFIELD_TEXTFIELD and pdfium_c.FPDFAnnot_GetFormFieldFlags(*field) & PASSWORD_FIELD:
            return ""
        options = range(pdfium_c.FPDFAnnot_GetOptionCount(*field))  # a list shows a label, and stores a code
        chosen = [index for index in options if pdfium_c.FPDFAnnot_IsOptionSelected(*field, index)]
        labels = ", ".join(_string(pdfium_c.FPDFAnnot_GetOptionLabel, *field, index) for index in chosen)
        return labels or _string(pdfium_c.FPDFAnnot_GetFormFieldValue, *field)

    def _annotations(self) -> tuple[list[Run], list[Line]]:
        values, comments = [], []
        for index in range(pdfium_c.FPDFPage_GetAnnotCount(self._page)):
            annotation = pdfium_c.FPDFPage_GetAnnot(self._page, index)
            kind, text = pdfium_c.FPDFAnnot_GetSubtype(annotation), ""
            if kind == pdfium_c.FPDF_ANNOT_WIDGET:
                text = self._field_value(annotation)
            elif kind not in (pdfium_c.FPDF_ANNOT_POPUP, pdfium_c.FPDF_ANNOT_LINK):
                text = _string(pdfium_c.FPDFAnnot_GetStringValue, annotation, b"Contents")
            if text and not pdfium_c.FPDFAnnot_GetFlags(annotation) & UNSHOWN_ANNOTATION:
                if kind in (pdfium_c.FPDF_ANNOT_WIDGET, pdfium_c.FPDF_ANNOT_FREETEXT):
                    pdfium_c.FPDFAnnot_GetRect(annotation, box := pdfium_c.FS_RECTF())
                    left, bottom, right, top = _turned((box.left, box.bottom, box.right, box.top), self._turn)
                    values.append(Run(f" {text} ", left, right, y=(bottom + top) / 2, size=top - bottom))
                else:
                    comments.append(Line(text, 0))
            pdfium_c.FPDFPage_CloseAnnot(annotation)
        return values, comments

    def _is_between_margins(self, run: Run) -> bool:
        left, bottom, right, top = _turned(self._box, self._turn)
        is_inside = abs(run.left + run.right - left - right) < (1 - 2 * MARGIN) * (right - left) or run.is_ocr
        return is_inside and abs(2 * run.y - bottom - top) < (1 - 2 * MARGIN) * (top - bottom)

    def read(self, bookmarks: list[str]) -> Page:
        values, comments = self._annotations()
        runs: list[Run] = []
        for address, first, characters in self._pieces(by_word=bool(values)):  # a value may lie between any two words
            if run := self._run(address, first, characters):
                runs.append(run)
            elif runs and not runs[-1].text.endswith("\n"):  # what is left out still parts its neighbours
                runs[-1].text += LINE_END if characters.endswith("\n") else " "
        body = sum(len(run.text.strip()) for run in (*runs, *values) if self._is_between_margins(run))
        covered = sum(_overlap(box, self._box) for box in self._pictures)
        is_picture = covered >= SCAN_SHARE * _overlap(self._box, self._box)
        is_scan = is_picture and body < FEWEST_CHARACTERS and not any(run.is_ocr for run in runs)
        lines = page_lines(runs, values) + comments
        return Page(lines, bookmarks, is_scan if runs else self._is_drawn_on, has_body=body > 0)


def _bookmarks(pdf: pdfium.PdfDocument) -> dict[int | None, list[str]]:
    by_page = defaultdict(list)
    for bookmark in pdf.get_toc():
        if destination := bookmark.get_dest():
            by_page[destination.get_index()].append(bookmark.get_title())
    return by_page


def _extract(path: Path, limits: dict[str, int]) -> tuple[list[Page], dict[str, str]]:
    """The pages and the properties."""
    # After the given time, faulthandler ends the process, even while native code is running.
    faulthandler.dump_traceback_later(limits["seconds"], exit=True)
    with closing(pdfium.PdfDocument(hold(path).content)) as pdf:
        if pdf.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:
            raise UserError(f"{path} is an XFA form, whose pages only Adobe's programs lay out; print it to a new PDF")
        pdf.init_forms()
        if len(pdf) > limits["pages"]:
            raise UserError(f"{path} has more than the limit of {limits['pages']:,} pages")
        pages, bookmarks, characters = [], _bookmarks(pdf), 0
        for index in range(len(pdf)):
            faulthandler.dump_traceback_later(limits["seconds"], exit=True)
            with closing(pdf[index]) as page:  # which closes its texts too
                text = page.get_textpage()
                characters += text.count_chars()
                if characters > limits["characters"]:
                    raise UserError(f"{path} has more than the limit of {limits['characters']:,} characters")
                if (rotation := _upright_rotation(page, text)) != page.get_rotation():
                    page.set_rotation(rotation)
                    text = page.get_textpage()
                pages.append(_PageReader(page, text).read(bookmarks[index]))
        return pages, {name.lower(): pdf.get_metadata_value(name) for name in PROPERTIES}


def _answer(path: Path, limits: dict[str, int]) -> object:
    """What was extracted, or the message that refuses the file."""
    try:
        return _extract(path, limits)
    except UserError as error:
        return str(error)
    except (pdfium.PdfiumError, UnicodeError, OSError) as error:
        if getattr(error, "err_code", None) in (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY):
            return f"{path} is encrypted; save a copy with no password"
        return f"{path} is damaged, or not a PDF ({error})"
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
        print(json.dumps(_answer(Path(path), limits)), flush=True)


if __name__ == "__main__":
    main()
