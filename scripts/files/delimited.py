"""Splits the lines of a CSV or TSV file into cells.

In CSV, quotes wrap a cell that holds a separator, a line break or a quote, and a quote inside is doubled. TSV comes in
two kinds. pandas and Excel write it with CSV's quoting. People and simple scripts just join cells with tabs, so that a
quote is text like any other. `_TabSplitter` tells the two apart.
"""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from triptych.errors import UserError
from triptych.files.cells import Row
from triptych.files.text import MAX_LINE_CHARACTERS, PathLike, place

SAMPLE_LINES = 1000  # these show which kind of TSV a file is, before any row is handed on
_WRITTEN_CELL = r'(?: *+"(?:[^"]++|"")*+"|[^\t"]*+)'  # wrapped in quotes, or without any
_WRITTEN_ROW = re.compile(rf"{_WRITTEN_CELL}(?:\t{_WRITTEN_CELL})*+\n?")

logger = logging.getLogger(__name__)


class _EndOfSampleError(Exception):
    """The sample has ended but the file has not, so a quote that is still open may yet be closed."""


def _csv_reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    return csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)


def _csv_rows(lines: Iterable[str], delimiter: str, path: PathLike) -> Iterator[Row]:
    first_line, last_line = 1, 0

    def counted() -> Iterator[str]:
        nonlocal last_line
        for line in lines:
            last_line += 1
            yield line

    try:
        for cells in _csv_reader(counted(), delimiter):
            yield first_line, cells
            first_line = last_line + 1
    except csv.Error as error:
        raise UserError(
            f"{place(path, first_line)}: broken quoting ({error}); put the cell in quotes and double each quote in it, "
            "or pass --quotes text if no cell is wrapped in quotes"
        ) from None


class _TabSplitter:
    """Reads each row of a TSV file as typed or as quoted, by the row itself and by what the file has shown so far."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.seen_typed = False  # a quote where no CSV writer would put one
        self.seen_quoted = False  # a doubled quote, a quoted header, or a tab or line break that must be inside a cell
        self.unwrapped_line: int | None = None  # the first row that lost its quotes, for want of such evidence
        self.split_line: int | None = None  # the first row that was read as typed, for want of it

    def warn_of_guesses(self) -> None:
        """Once the whole file is read: names a row that was a guess, unless later rows bore the guess out."""
        if self.split_line and (self.seen_quoted or not self.seen_typed):
            logger.warning(
                "%s: a quote opens here and another ends a later cell. Both are read as text, so no cells are joined; "
                "pass --quotes csv if they wrap one cell.", place(self.path, self.split_line),
            )  # fmt: skip
        if self.unwrapped_line and self.seen_typed and not self.seen_quoted:
            logger.warning(
                "%s: the quotes around a cell were removed, but later lines use quotes as text; "
                "pass --quotes text to keep them all.", place(self.path, self.unwrapped_line),
            )  # fmt: skip

    def _is_quoted(self, lines: Sequence[str], cells: Sequence[str], width: int, number: int) -> bool:
        """`lines` can be read as one quoted row of `cells`. `width` is the number of cells in the row above."""
        typed_widths = {line.count("\t") + 1 for line in lines if line.strip()}
        joins_cells = len(lines) > 1 or typed_widths != {len(cells)}
        # A cell may open a quote, and a later cell happen to end with one, as in `"Hello` and `size 5"`.
        # Then each of the lines is a whole row as it stands.
        are_whole_rows = typed_widths == {width} or (
            len(lines) > 1 and len(typed_widths) == 1 and min(typed_widths) >= len(cells)
        )
        is_quoted_header = number == 1 and len(cells) > 1 and lines[0].count('"') == 2 * len(cells)
        if not _WRITTEN_ROW.fullmatch("".join(lines)):
            self.seen_typed = True
        elif any('"' in cell for cell in cells) or (joins_cells and not are_whole_rows) or is_quoted_header:
            self.seen_quoted = True
            return True

        no_evidence = not self.seen_typed and not self.seen_quoted
        if joins_cells and are_whole_rows and typed_widths != {1}:  # in a single column, any line is a whole row
            if no_evidence:
                self.split_line = self.split_line or number
            return self.seen_quoted and not self.seen_typed
        if no_evidence:
            self.unwrapped_line = self.unwrapped_line or number
        return self.seen_quoted or not self.seen_typed

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        source, put_back = iter(lines), deque[str]()
        number, width, searched_to, split_to = 1, 0, 0, 0

        def next_line() -> str:
            return put_back.popleft() if put_back else next(source, "")

        def take_into(taken: list[str]) -> Iterator[str]:
            for line in iter(next_line, ""):
                taken.append(line)
                yield line

        for line in iter(next_line, ""):
            cells, used, taken = line.split("\t"), 1, [line]
            if '"' in line and number > split_to:
                # No lines are searched twice for a closing quote, which could take quadratic time.
                following = take_into(taken) if number >= searched_to else ()
                try:
                    quoted = next(_csv_reader(chain([line], following), "\t"))
                    if self._is_quoted(taken, quoted, width, number):
                        cells, used = quoted, len(taken)
                    elif not self.seen_typed:
                        split_to = number + len(taken) - 1  # the closing quote must not count as evidence of typing
                except csv.Error:
                    self.seen_typed = True
                searched_to = max(searched_to, number + len(taken) - 1)
                put_back.extendleft(reversed(taken[used:]))
            yield number, cells
            number, width = number + used, len(cells) if line.strip() else width


class DelimitedFile:
    """Reads a file's lines once. It keeps the first of them, so that several separators can be tried on those."""

    def __init__(self, lines: Iterator[str], path: PathLike, quotes: str | None) -> None:
        self._path, self._quotes = path, quotes
        self._start, self._rest = list(islice(lines, SAMPLE_LINES)), lines
        self._tabs = _TabSplitter(path)
        if not any(map(str.strip, self._start)):
            raise UserError(f"{path} is empty")

    def _sample_lines(self) -> Iterator[str]:
        yield from self._start
        if len(self._start) == SAMPLE_LINES:
            raise _EndOfSampleError

    def _split(self, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
        rows: Iterable[Row]
        if self._quotes == "text":
            rows = enumerate((line.split(delimiter) for line in lines), 1)
        elif self._quotes is None and delimiter == "\t":
            rows = self._tabs.rows(lines)
        else:
            rows = _csv_rows(lines, delimiter, self._path)
        for number, cells in rows:
            if any(stripped := [cell.strip() for cell in cells]):
                yield number, stripped

    def sample(self, delimiter: str) -> list[Row]:
        """The first rows, as far as this separator can read them."""
        rows: list[Row] = []
        for _ in range(2 if delimiter == "\t" else 1):  # the first pass shows which kind of TSV this is
            rows.clear()
            with suppress(UserError, _EndOfSampleError):
                rows.extend(self._split(self._sample_lines(), delimiter))
        return rows

    def rows(self, delimiter: str) -> Iterator[Row]:
        """Each row that is not empty, from the top. Call it once, after `sample`."""
        self._tabs.split_line = self._tabs.unwrapped_line = None  # the sample's guesses are not final
        yield from self._split(chain(self._start, self._rest), delimiter)
        self._tabs.warn_of_guesses()
