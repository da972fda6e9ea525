"""A program that extracts the text of PDFs. Each line of its input names one, and it answers in lines of JSON.

It is a process of its own because PDFium is native code: a small file can make it crash, hang or fill the memory, and
no exception would tell of that. It imports nothing of ours, so it starts quickly.
"""

import ctypes
import faulthandler
import gzip
import json
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c

PROPERTIES = ("Title", "Author", "Subject", "Keywords")
TURNS = {0: 1 + 0j, 90: -1j, 180: -1 + 0j, 270: 1j}  # a point x + iy, times this, lies where the turned page has it
SAMPLED_CHARACTERS = 100  # they tell which way up a page's text is
MAX_COVERS = 200  # of a page's filled shapes, the last so many are tried as covers of its text
DRAWING_PIXELS = 1200  # along a page's longer side, when it is drawn to see what shows
NEARLY_WHITE = 250
UNSHOWN_ANNOTATION = pdfium_c.FPDF_ANNOT_FLAG_HIDDEN | pdfium_c.FPDF_ANNOT_FLAG_NOVIEW
PASSWORD_FIELD = 1 << 13

Box = tuple[float, float, float, float]  # left, bottom, right, top


class Run(TypedDict):
    """Text in one type on one baseline, with the white space after it. Places are in points, on the upright page."""

    text: str
    left: float
    right: float
    y: float
    size: float
    font: str  # its name, if the text has codes that only the font explains
    is_ocr: bool  # it lies unseen on a picture of itself
    marks: str  # for the layout to fill


class Page(TypedDict):
    runs: list[Run]
    values: list[Run]  # what was typed into a form or onto the page. `y` is the middle of its box, `size` the height
    comments: list[str]
    bookmarks: list[str]
    box: Box
    picture_share: float  # how much of it pictures cover
    is_drawn_on: bool


class Extracted(TypedDict, total=False):
    """One line of an answer: a page, or at the end one of the other two."""

    page: Page
    properties: dict[str, str]
    refusal: str  # it continues a sentence that starts with the file's name


def _numbers(getter: Callable[..., Any], *arguments: Any, kind: Any = ctypes.c_double, count: int = 4) -> Any:
    """Calls a function of PDFium that answers through pointers."""
    answers = [kind() for _ in range(count)]
    getter(*arguments, *answers)
    return tuple(answer.value for answer in answers)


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


def _fill(item: Any) -> tuple[int, int, int, int]:
    """Red, green, blue and opacity. A pattern has none, and counts as black."""
    channels = [ctypes.c_uint() for _ in range(4)]
    red, green, blue, opacity = channels
    found = pdfium_c.FPDFPageObj_GetFillColor(item, *channels)
    return (red.value, green.value, blue.value, opacity.value) if found else (0, 0, 0, 255)


def _is_in_a_layer(item: Any) -> bool:
    for index in range(pdfium_c.FPDFPageObj_CountMarks(item)):
        name, length = (ctypes.c_ushort * 4)(), ctypes.c_ulong()
        pdfium_c.FPDFPageObjMark_GetName(pdfium_c.FPDFPageObj_GetMark(item, index), name, ctypes.sizeof(name), length)
        if bytes(name).decode("utf-16-le", "replace").rstrip("\0") == "OC":
            return True
    return False


class _Item(NamedTuple):
    """Something that a page draws."""

    raw: Any
    kind: int
    box: Box
    is_in_a_layer: bool


def _items(parent: Any, matrix: pdfium.PdfMatrix | None = None, is_in_a_layer: bool = False) -> Iterator[_Item]:
    """In the order of drawing. `parent` is a page, or else a group that `matrix` puts on the page."""
    count, get = pdfium_c.FPDFPage_CountObjects, pdfium_c.FPDFPage_GetObject
    if matrix is not None:
        count, get = pdfium_c.FPDFFormObj_CountObjects, pdfium_c.FPDFFormObj_GetObject
    for index in range(count(parent)):
        raw = get(parent, index)
        kind, is_layered = pdfium_c.FPDFPageObj_GetType(raw), is_in_a_layer or _is_in_a_layer(raw)
        if kind == pdfium_c.FPDF_PAGEOBJ_FORM:
            pdfium_c.FPDFPageObj_GetMatrix(raw, own := pdfium_c.FS_MATRIX())
            yield from _items(raw, pdfium.PdfMatrix.from_raw(own).multiply(matrix or pdfium.PdfMatrix()), is_layered)
        else:
            box = _numbers(pdfium_c.FPDFPageObj_GetBounds, raw, kind=ctypes.c_float)
            yield _Item(raw, kind, matrix.on_rect(*box) if matrix else box, is_layered)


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
        self._page, self._text, self._turn, self._box = page, text.raw, TURNS[page.get_rotation()], page.get_bbox()
        items = list(_items(page))
        self._pictures = [item.box for item in items if item.kind == pdfium_c.FPDF_PAGEOBJ_IMAGE]
        self._is_drawn_on = any(item.kind != pdfium_c.FPDF_PAGEOBJ_TEXT for item in items)
        # By their addresses: the texts that OCR has laid on a picture, the unseen ones, and those that may be unseen.
        self._ocr: set[int] = set()
        self._unseen: set[int] = set()
        self._doubtful: dict[int, Any] = {}
        covers: list[Box] = []
        for item in reversed(items):
            if item.kind == pdfium_c.FPDF_PAGEOBJ_TEXT:
                self._judge(item, covers)
            elif item.kind == pdfium_c.FPDF_PAGEOBJ_PATH and len(covers) < MAX_COVERS:
                is_filled = _numbers(pdfium_c.FPDFPath_GetDrawMode, item.raw, kind=ctypes.c_int, count=2)[0]
                if is_filled and min(item.box[2] - item.box[0], item.box[3] - item.box[1]) > 4:  # and is not a rule
                    covers.append(item.box)
        if self._is_drawn_on and len(self._unseen) == sum(item.kind == pdfium_c.FPDF_PAGEOBJ_TEXT for item in items):
            self._ocr, self._unseen = self._unseen, set()  # the letters that show must be drawn as shapes

    def _judge(self, item: _Item, covers: list[Box]) -> None:
        *colour, opacity = _fill(item.raw)
        mode, address = pdfium_c.FPDFTextObj_GetTextRenderMode(item.raw), _address(item.raw)
        is_clear = opacity == 0 and mode == pdfium_c.FPDF_TEXTRENDERMODE_FILL
        if is_clear or mode == pdfium_c.FPDF_TEXTRENDERMODE_INVISIBLE:
            left, bottom, right, top = item.box  # which has no height, if the font's letters are blank
            is_on_a_picture = any(_overlap((left, bottom - 1, right + 1, top + 1), box) for box in self._pictures)
            (self._ocr if is_on_a_picture else self._unseen).add(address)
        elif item.is_in_a_layer or min(colour) >= NEARLY_WHITE or any(_overlap(item.box, box) for box in covers):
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

    def _character_box(self, index: int) -> Box:
        left, right, bottom, top = _numbers(pdfium_c.FPDFText_GetCharBox, self._text, index)
        return left, bottom, right, top

    def _shows(self, index: int) -> bool:
        without, drawn = self._drawings
        box, page = _turned(self._character_box(index), self._turn), _turned(self._box, self._turn)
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
        start, end = self._character_box(indices[0]), self._character_box(indices[-1])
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
        name, is_ocr = font.value.decode("latin-1"), address in self._ocr
        return Run(text=text, left=left, right=right, y=origin.imag, size=size, font=name, is_ocr=is_ocr, marks="")

    def _pieces(self, by_word: bool) -> Iterator[tuple[int, int, str]]:
        """The address of each run's text object, the index of its first character, and its characters."""
        address, first, held = 0, 0, [""]
        for index in range(pdfium_c.FPDFText_CountChars(self._text)):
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

    def _annotations(self) -> tuple[list[Run], list[str]]:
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
                    y, size = (bottom + top) / 2, top - bottom
                    values.append(
                        Run(text=f" {text} ", left=left, right=right, y=y, size=size, font="", is_ocr=False, marks="")
                    )
                else:
                    comments.append(text)
            pdfium_c.FPDFPage_CloseAnnot(annotation)
        return values, comments

    def read(self, bookmarks: list[str]) -> Page:
        values, comments = self._annotations()
        runs: list[Run] = []
        for address, first, characters in self._pieces(by_word=bool(values)):  # a value may lie between any two words
            if run := self._run(address, first, characters):
                runs.append(run)
            elif runs and not runs[-1]["text"].endswith("\n"):  # what is left out still parts its neighbours
                runs[-1]["text"] += "\r\n" if characters.endswith("\n") else " "
        covered = sum(_overlap(box, self._box) for box in self._pictures)
        return Page(
            runs=runs,
            values=values,
            comments=comments,
            bookmarks=bookmarks,
            box=_turned(self._box, self._turn),
            picture_share=covered / max(_overlap(self._box, self._box), 1),
            is_drawn_on=self._is_drawn_on,
        )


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
        if pdf.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:
            return {"refusal": "is an XFA form, whose pages only Adobe's programs lay out; print it to a new PDF"}
        pdf.init_forms()
        if len(pdf) > limits["pages"]:
            return {"refusal": f"has more than the limit of {limits['pages']:,} pages"}
        bookmarks, characters = _bookmarks(pdf), 0
        for index in range(len(pdf)):
            faulthandler.dump_traceback_later(limits["seconds"], exit=True)
            with closing(pdf[index]) as page:  # which closes its texts too
                text = page.get_textpage()
                characters += text.count_chars()
                if characters > limits["characters"]:
                    return {"refusal": f"has more than the limit of {limits['characters']:,} characters"}
                if (rotation := _upright_rotation(page, text)) != page.get_rotation():
                    page.set_rotation(rotation)
                    text = page.get_textpage()
                page_read = _PageReader(page, text).read(bookmarks[index])
            print(json.dumps({"page": page_read}), flush=True)
        return {"properties": {name.lower(): pdf.get_metadata_value(name) for name in PROPERTIES}}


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
