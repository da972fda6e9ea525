"""The one reader of CSV and TSV files. Cells stay text here; `column_values` reads numbers and dates."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import MAX_LINE_CHARACTERS, PathLike, place, read_lines
from triptych.options import FILE_DEFAULTS, FileOptions

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
DELIMITERS = ",\t;|"
HEADER_SEARCH_LINES = 100

Row = tuple[int, list[str]]  # the line that it starts on, and its cells


def is_table(path: PathLike) -> bool:
    return Path(path).suffix.lower() in TABLE_SUFFIXES


def column_key(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(name.casefold().split())


def _rows(lines: Iterable[str], delimiter: str, path: PathLike) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{place(path, line)}: broken quoting ({error}); put the cell in quotes and double each quote in it"
        ) from None


class Table:
    """Finds the separator and the header by the `required` columns, and streams the rows below.

    With `options.columns` the file has no header, and those are its columns. A first row that alone has one of the
    `likely` names is the header: in a table of one column, a cell with a comma would look more like it.
    """

    def __init__(
        self,
        path: PathLike,
        required: Sequence[str] = (),
        options: FileOptions = FILE_DEFAULTS,
        likely: Sequence[str] = (),
    ) -> None:
        self.path = path
        lines = read_lines(path, options.encoding)
        start = list(islice(lines, HEADER_SEARCH_LINES))
        samples = {delimiter: self._sample(start, delimiter) for delimiter in self._delimiters(options)}
        if not any(map(str.strip, start)):
            raise UserError(f"{path} is empty")
        if options.columns:
            widths = {
                key: sum(len(cells) == len(options.columns) for _, cells in rows) for key, rows in samples.items()
            }
            self.delimiter, header_line, header = max(widths, key=widths.__getitem__), 0, list(options.columns)
        else:
            self.delimiter, header_line, header = self._find_header(
                samples, set(map(column_key, required)), set(likely)
            )
        self._header = [column_key(name) for name in header]
        self.columns = [name for name in self._header if name]
        if repeated := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise UserError(f"{place(path, header_line)}: the header names the column {repeated[0]!r} twice")
        if missing := [name for name in required if column_key(name) not in self.columns]:
            raise UserError(
                f"{path} has no column {missing[0]!r}; it has {', '.join(self.columns[:30])}. "
                "If it has no header, name its columns with --columns"
            )
        self._rows = (row for row in _rows(chain(start, lines), self.delimiter, path) if row[0] > header_line)

    def _delimiters(self, options: FileOptions) -> str:
        if options.delimiter is None:
            return DELIMITERS if Path(self.path).suffix.lower() == ".csv" else "\t" + DELIMITERS
        if options.delimiter not in ("tab", "\\t") and len(options.delimiter) != 1:
            raise UserError(f"--delimiter must be one character or 'tab', not {options.delimiter!r}")
        return options.delimiter if len(options.delimiter) == 1 else "\t"

    def _sample(self, lines: list[str], delimiter: str) -> list[Row]:
        rows: list[Row] = []
        with suppress(ValueError):  # a wrong separator, or a quoted cell that runs past the sample
            rows.extend(_rows(lines, delimiter, self.path))
        return rows

    def _find_header(
        self, samples: dict[str, list[Row]], required: set[str], likely: set[str]
    ) -> tuple[str, int, list[str]]:
        candidates = [(delimiter, *row) for delimiter, rows in samples.items() for row in rows]
        if not candidates:
            raise UserError(f"{self.path}: the first row has broken quoting")
        named = [candidate for candidate in candidates if likely & set(map(column_key, candidate[2]))]
        if {line for _, line, _ in named} == {candidates[0][1]}:
            candidates = named

        def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, int, int]:
            delimiter, _, cells = candidate
            like_it = sum(len(other) == len(cells) for _, other in samples[delimiter]) if len(cells) > 1 else 0
            return len(required & set(map(column_key, cells))), like_it, min(2, sum(map(bool, cells)))

        return max(candidates, key=merit)  # the first of equals

    def try_rows(self) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
        """Each row that is not empty, by column, or what is wrong with it. Columns with no name are left out."""
        width = len(self._header)
        last_named = max(index for index, name in enumerate(self._header) if name)
        for line, cells in self._rows:
            if len(cells) <= last_named or any(cells[width:]):
                yield (
                    line,
                    UserError(
                        f"{place(self.path, line)}: {len(cells)} cells, but {width} columns; "
                        f"a cell that holds {self.delimiter!r} needs quotes, and an empty cell its separator"
                    ),
                )
            else:
                yield line, {name: cell for name, cell in zip(self._header, cells) if name}

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        for line, row in self.try_rows():
            if isinstance(row, ValueError):
                raise row
            yield line, row
