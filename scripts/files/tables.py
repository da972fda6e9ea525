"""The one reader of tables: CSV, TSV, Excel and Parquet. It finds the header and gives each row's cells by column.

Cells stay text here. `column_values` reads numbers and dates from them.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from triptych.errors import UserError
from triptych.files import text
from triptych.files.cells import ERROR_CELLS, Row, cell_value, read_cell, to_cell
from triptych.files.delimited import SAMPLE_LINES, split_rows
from triptych.files.text import PARQUET_SUFFIX, WORKBOOK_SUFFIX, Json, PathLike, format_suffix, place, read_lines
from triptych.options import FILE_DEFAULTS, FileOptions

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", WORKBOOK_SUFFIX, PARQUET_SUFFIX)
DELIMITERS = ",\t;|"
NO_DELIMITER = ""  # of a workbook or a Parquet file
HEADER_SEARCH_ROWS = 100
LONGEST_PREAMBLE = 5  # with more rows of its own width above it, a row is data, even if a cell is a likely name

logger = logging.getLogger(__name__)


def _given_delimiter(options: FileOptions) -> str | None:
    if options.delimiter in ("tab", "\\t"):
        return "\t"
    if options.delimiter is not None and (len(options.delimiter) != 1 or options.delimiter in '"\r\n'):
        raise UserError(f"--delimiter must be 'tab' or one character other than a quote, not {options.delimiter!r}")
    return options.delimiter


def is_table(path: PathLike, options: FileOptions = FILE_DEFAULTS) -> bool:
    """Whether to read this file as a table. Its suffix says so, except for a pipe and for a `.txt` file."""
    suffix, delimiter = format_suffix(path), _given_delimiter(options)
    if suffix in TABLE_SUFFIXES:
        return True
    if path == text.STANDARD_INPUT or Path(path).is_fifo():  # looking into a pipe would use it up
        return delimiter is not None and suffix in ("", ".txt")
    if suffix != ".txt" or not Path(path).is_file():
        return False
    if delimiter is None:
        with text.open_bytes(path) as file:
            if text.marked_encoding(file) != "utf-16":  # Excel's "Unicode Text" is UTF-16 with tabs, in a .txt file
                return False
    first = next(filter(str.strip, read_lines(path, options.encoding)), "")
    return (delimiter or "\t") in first.lstrip()  # a tab that only indents a line makes no table


def column_key(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(name.removeprefix("\ufeff").casefold().split())


def stored_values(path: PathLike, sheet: str | None) -> Iterator[tuple[int, list[object]]]:
    """Of a workbook or a Parquet file, whose cells are apart already. The two libraries load only when needed."""
    if format_suffix(path) == WORKBOOK_SUFFIX:
        from triptych.files.workbooks import workbook_values

        return workbook_values(path, sheet)
    from triptych.files.parquet import parquet_values

    return parquet_values(path)


def _stored_rows(path: PathLike, sheet: str | None) -> Iterator[Row]:
    for number, values in stored_values(path, sheet):
        cells = list(map(to_cell, values))
        if sum(map(len, cells)) > text.MAX_LINE_CHARACTERS:
            raise UserError(f"{place(path, number)}: longer than the limit of {text.MAX_LINE_CHARACTERS:,} characters")
        if any(cells) or not number:
            yield number, cells


class Table:
    """Opens a table, finds its separator and its header, and then streams the rows below. The file is read only once.

    required: columns that the table must have. They also show which row is the header, where a title stands above it.
    options: with `options.columns`, the table has no header, and those are its columns.
    likely: names that a header probably has. They help to find it as `required` does, but none has to be there.
    """

    def __init__(
        self,
        path: PathLike,
        required: Sequence[str] = (),
        options: FileOptions = FILE_DEFAULTS,
        likely: Sequence[str] = (),
    ) -> None:
        self.path, self._quotes, self._is_read, suffix = path, options.quotes, False, format_suffix(path)
        is_stored = suffix in (WORKBOOK_SUFFIX, PARQUET_SUFFIX)
        self._rest = _stored_rows(path, options.sheet) if is_stored else read_lines(path, options.encoding)
        self._start: list[Any] = list(islice(self._rest, 2 * SAMPLE_LINES))  # several separators are tried on it
        if not any(is_stored or line.strip() for line in self._start):
            raise UserError(f"{path} is empty")
        likeliest_first = _given_delimiter(options) or (DELIMITERS if suffix == ".csv" else "\t" + DELIMITERS)
        self._samples: dict[str, list[Row]] = {one: [] for one in ([NO_DELIMITER] if is_stored else likeliest_first)}
        for delimiter, sample in self._samples.items():
            with suppress(UserError):  # as far as this separator can read. Doubts about quotes wait until it is chosen
                sample.extend(islice(self._split(iter(self._start), delimiter, is_sure=True), HEADER_SEARCH_ROWS))
        if options.columns:
            self.read_without_header(options.columns)
        else:
            self._use_header(*self._find_header(set(map(column_key, required)), set(map(column_key, likely))))
        self.require(required)

    def _split(self, lines: Iterator[Any], delimiter: str, is_sure: bool) -> Iterator[Row]:
        """The rows that are not empty."""
        if delimiter == NO_DELIMITER:
            return lines
        rows = split_rows(lines, delimiter, self.path, self._quotes, is_sure)
        return ((line, stripped) for line, cells in rows if any(stripped := [cell.strip() for cell in cells]))

    def _use_header(self, delimiter: str, line: int, names: Sequence[str]) -> None:
        self.delimiter, self.header_line = delimiter, line
        self.header = [column_key(read_cell(name)) for name in names]  # "" where a column has no name
        self.columns = [name for name in self.header if name]

    def _find_header(self, required: set[str], likely: set[str]) -> tuple[str, int, list[str]]:
        """The separator, the line and the cells of the row that looks most like a header."""
        candidates = [(delimiter, *row) for delimiter, rows in self._samples.items() for row in rows]
        if not candidates:
            raise UserError(f"{self.path}: the first row has broken quoting; if quotes are text, pass --quotes text")
        if format_suffix(self.path) == PARQUET_SUFFIX:
            return candidates[0]

        def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int, int]:
            delimiter, line, cells = candidate
            names = {column_key(read_cell(cell)) for cell in cells}
            as_wide = [other_line for other_line, other in self._samples[delimiter] if len(other) == len(cells)]
            has_likely_name = bool(likely & names) and as_wide.index(line) <= LONGEST_PREAMBLE
            rows_like_it = len(as_wide) if len(cells) > 1 else 0  # a wrong separator leaves every row one cell
            filled_cells = min(2, sum(map(bool, cells)))  # a title fills only one
            return len(required & names), has_likely_name, rows_like_it, filled_cells

        return max(candidates, key=merit)  # of equals, max takes the first

    def read_without_header(self, names: Sequence[str]) -> None:
        """Takes the first row as data after all, under these column names. A Parquet file's columns are renamed."""
        fitting_rows = {
            delimiter: sum(len(cells) == len(names) for _, cells in rows) for delimiter, rows in self._samples.items()
        }
        self._use_header(max(fitting_rows, key=fitting_rows.__getitem__), 0, names)

    def require(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if column_key(name) not in self.columns]:
            raise UserError(
                f"{self.path} has no column {missing[0]!r}; it has {', '.join(self.columns[:30])}. "
                "If it has no header, name its columns with --columns"
            )

    def _by_column(self, line: int, cells: list[str]) -> dict[str, str] | UserError:
        width = len(self.header)
        if any(self.header[len(cells) :]) or any(cells[width:]):  # a named cell is lacking, or one has no column
            remedy = (
                f"; a cell that holds {self.delimiter!r} needs quotes, and an empty cell its separator. "
                "If quotes are misread, pass --quotes text or --quotes csv"
            )
            return UserError(
                f"{place(self.path, line)}: {len(cells)} cells, but {width} columns{remedy if self.delimiter else ''}"
            )
        return {name: cell for name, cell in zip(self.header, cells) if name}

    def _check_header(self) -> None:
        where = place(self.path, self.header_line) if self.header_line else self.path
        if not self.columns:
            raise UserError(f"{where}: no column has a name")
        if repeated := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise UserError(f"{where}: the header names the column {repeated[0]!r} twice")
        if above := [cells for line, cells in self._samples[self.delimiter] if line < self.header_line]:
            logger.warning(
                "%s is taken as the header, so what stands above it is left out: %d row(s), starting with %r.",
                where, len(above), next(filter(None, above[0]))[:60],
            )  # fmt: skip

    def _is_header_again(self, cells: list[str]) -> bool:
        """As in files that were joined end to end. In a single column, such a row could well be data."""
        same_names = (column_key(cell) == name for cell, name in zip(cells, self.header))
        return len(self.columns) > 1 and len(cells) == len(self.header) and all(same_names)

    def _body(self) -> Iterator[Row]:
        """The rows below the header that are not empty."""
        has_warned = False
        for line, cells in self._split(chain(self._start, self._rest), self.delimiter, self._quotes is not None):
            if line <= self.header_line:
                continue
            if not has_warned and (errors := ERROR_CELLS.intersection(cells)):
                has_warned = True
                logger.warning(
                    "%s: %s and any other spreadsheet errors are read as empty cells. To keep one as text, put an "
                    "apostrophe in front of it.", place(self.path, line), min(errors),
                )  # fmt: skip
            if any(cells := list(map(read_cell, cells))):
                yield line, cells

    def try_rows(self) -> Iterator[tuple[int, dict[str, str] | UserError]]:
        """The line and the cells of each row that is not empty. A broken row gives its error, and the rest go on."""
        if self._is_read:
            raise RuntimeError(f"the rows of {self.path} can be read only once; keep them in a list")
        self._is_read = True
        self._check_header()
        unnamed = [index for index, name in enumerate(self.header) if not name]
        for line, cells in self._body():
            if self._is_header_again(cells):
                logger.warning("%s repeats the column names, and is left out.", place(self.path, line))
                continue
            for index in [index for index in unnamed if index < len(cells) and cells[index]]:
                unnamed.remove(index)  # so that each column is reported once
                logger.warning(
                    "%s: column %d holds %r, but has no name, so the column is left out. Name it to have it read.",
                    place(self.path, line), index + 1, cells[index][:60],
                )  # fmt: skip
            yield line, self._by_column(line, cells)

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        return text.until_error(self.try_rows())

    def try_records(self) -> Iterator[tuple[int, dict[str, Json] | UserError]]:
        """Like `try_rows`, but a Parquet file's list and struct cells are lists and dicts, as in JSON Lines."""
        for line, row in self.try_rows():
            yield line, row if isinstance(row, UserError) else {name: cell_value(cell) for name, cell in row.items()}
