"""Makes a PDF page's lines from its runs of text. Only their places tell an exponent, or which label a value has."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from triptych.retrieval.documents.layout.grids import CELL_SEPARATOR, MAX_COLUMNS
from triptych.retrieval.documents.layout.notation import LOWERED, RAISED, READING, in_font, marked, spelled

LINE_END = "\r\n"  # PDFium's
LONGEST_SCRIPT = 30  # characters in an exponent or an index
CELL_GAP = 1.5  # times the size of the type. Words lie closer, even in a justified line
_PRIVATE_SYMBOLS = re.compile("[\uf020-\uf0ff]+")
_SYMBOL_FONT = re.compile("symbol|wingdings( ?[23])?|webdings", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"[-+−]?\d{0,3}")  # in type of full size, only this is taken for an exponent
_KANA = re.compile(r"[\u3041-\u30ff\s]+")
_ACCENTS = dict(zip("¨´ˆ˜ˇ˘˚˝", "\u0308\u0301\u0302\u0303\u030c\u0306\u030a\u030b"))
_LOOSE_ACCENT = re.compile(f"([{''.join(_ACCENTS)}])([A-Za-zı])")  # TeX draws an accent, and then its letter


@dataclass(eq=False)
class Run:
    """Text in one type on one baseline, with the white space after it. Places are in points, on the upright page."""

    text: str
    left: float
    right: float
    y: float
    size: float
    font: str = ""  # its name, if the text has codes that only the font explains
    is_ocr: bool = False  # it lies unseen on a picture of itself
    marks: str = ""


class Line(NamedTuple):
    text: str
    size: float  # of its type, in points


def _script(run: Run, base: Run, right: float) -> str:
    """The marks for a run that is raised or lowered beside `base`. The line has come as far as `right`."""
    if not base.size or run.is_ocr or len(run.text.strip()) > LONGEST_SCRIPT:
        return ""
    rise, scale = (run.y - base.y) / base.size, run.size / base.size
    gap = (run.left - right) / base.size
    if run.left < base.right - base.size / 2 or gap > 0.5:
        return ""
    if 0.4 < scale < 0.92:
        return RAISED if 0.15 < rise < 0.8 else LOWERED if -0.55 < rise < -0.07 else ""
    if 0.92 <= scale < 1.05 and gap < 0.15 and _SMALL_NUMBER.fullmatch(run.text.strip()):
        return RAISED if 0.24 < rise < 0.6 else LOWERED if -0.45 < rise < -0.19 else ""
    return ""


def _with_readings(runs: Sequence[Run]) -> list[Run]:
    """Furigana are small kana just above larger text. Each moves into the run that it stands on."""
    kept, largest = list(runs), max((run.size for run in runs), default=0)
    for small in (run for run in runs if run.size < 0.65 * largest and _KANA.fullmatch(run.text)):
        middle, size = (small.left + small.right) / 2, small.size
        near = (run for run in kept if size < 0.65 * run.size and 0.6 < (small.y - run.y) / run.size < 1.3)
        if base := next((run for run in near if run.left - size < middle < run.right + size / 2), None):
            kept.remove(small)
            word = base.text.rstrip()
            base.text = word + marked(small.text.strip(), READING) + base.text[len(word) :]
    for last, run in pairwise(kept if len(kept) < len(runs) else ()):  # PDFium ends the line to go up to a reading
        if abs(run.y - last.y) < 1 and abs(run.left - last.right) < run.size:
            last.text = last.text.removesuffix(LINE_END)
    return kept


def _grouped(runs: Sequence[Run]) -> list[list[Run]]:
    """PDFium may end a line at an exponent, or between cells. Such a line is joined again here."""
    lines: list[list[Run]] = []
    base = None  # the last run on the line's own baseline
    for run in runs:
        if base is None:
            lines.append([base := run])
            continue
        last = lines[-1][-1]
        gap, words = run.left - last.right, last.text.strip()
        run.marks = _script(run, base, last.right)
        may_be_a_note = last is base and len(words) <= 3 and run.size > last.size  # its number opens the line
        if may_be_a_note and len(lines[-1]) == 1 and abs(gap) < run.size / 2:
            last.marks = _script(replace(last, left=run.right), run, run.right)
        goes_on = bool(last.marks) and gap > -run.size / 2 and (last is base or abs(run.y - base.y) < 1)
        if run.marks or goes_on:
            is_spaced = " " in last.text[len(last.text.rstrip()) :] and gap > 0.1 * run.size
            last.text = last.text.rstrip() + " " * (is_spaced or gap > 0.2 * max(run.size, base.size))
        if last.text.endswith(LINE_END) and not (gap > 0 and abs(run.y - base.y) < 0.1 * run.size):
            lines.append([])
        lines[-1].append(run)
        base = base if run.marks else run
    return lines


def _place_value(value: Run, lines: list[list[Run]]) -> None:
    """A form's value goes into the nearest line at its height, or else into a line of its own."""
    beside = [line for line in lines if abs(line[0].y + line[0].size / 3 - value.y) <= value.size / 2]
    if not beside:
        lines.insert(next((n for n, line in enumerate(lines) if line[0].y < value.y), len(lines)), [value])
        return
    line = min(beside, key=lambda one: max(one[0].left - value.right, value.left - one[-1].right))
    line.insert(next((n for n, run in enumerate(line) if run.left >= value.left), len(line)), value)


def _cells(line: list[Run]) -> list[list[Run]]:
    cells = [[line[0]]]
    for last, run in pairwise(line):
        if run.left - last.right > CELL_GAP * max(run.size, last.size):
            cells.append([])
        cells[-1].append(run)
    return cells


def _mark_empty_cells(rows: list[list[list[Run]]]) -> None:
    """Where neighbouring lines form columns and one has a gap, spaces alone would not say whose value is whose."""
    fullest = max(rows, key=len)
    if len(rows) < 3 or not 3 <= len(fullest) <= MAX_COLUMNS or all(len(row) == len(fullest) for row in rows):
        return

    def column(cell: list[Run]) -> int:
        """The nearest one."""
        gaps = [max(one[0].left - cell[-1].right, cell[0].left - one[-1].right) for one in fullest]
        return gaps.index(min(gaps))

    columns = [[column(cell) for cell in row] for row in rows]
    if all(left < right for row in columns for left, right in pairwise(row)):
        for row, places in zip(rows, columns):
            for cell, (last, place) in zip(row, pairwise([0, *places])):
                cell[0].text = CELL_SEPARATOR * (place - last) + cell[0].text


def _text(run: Run) -> str:
    text = run.text.replace(LINE_END, " ")
    if font := _SYMBOL_FONT.search(run.font):
        name = re.sub("(?<=s)(?=[23])", " ", font[0])
        text = _PRIVATE_SYMBOLS.sub(lambda found: in_font(found[0], name), text)
    return marked(text, run.marks) if run.marks else text


def _accented(found: re.Match[str]) -> str:
    letter = unicodedata.normalize("NFC", found[2].replace("ı", "i") + _ACCENTS[found[1]])
    is_apostrophe = found[1] == "´" and found[2].lower() not in "aeiouıy"  # some type it as one
    return letter if len(letter) == 1 and not is_apostrophe else found[0]


def page_lines(runs: list[Run], values: list[Run]) -> list[Line]:
    """`values` were typed into a form or onto the page. The `y` of one is the middle of its box, `size` the height."""
    lines = _grouped(_with_readings(runs))
    for is_table, rows in groupby(map(_cells, lines), lambda cells: len(cells) > 1):
        if is_table and not values:
            _mark_empty_cells(list(rows))
    for value in sorted(values, key=lambda value: (-value.y, value.left)):
        _place_value(value, lines)
    for value in values:  # the height of its box must not make a heading of it
        value.size = 0
    result = []
    for line in lines:
        text = re.sub(" +", " ", _LOOSE_ACCENT.sub(_accented, spelled("".join(map(_text, line)))))
        text = text.replace("L^(A)TEX", "LaTeX")  # its logo has a raised letter
        sizes = [run.size for run in line if not run.marks] or [0]
        # The smaller of the two, so that a large initial letter does not make a heading of its line.
        result.append(Line(text, min(sizes[0], sizes[-1])))
    return result
