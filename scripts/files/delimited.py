"""Splits the lines of a CSV or TSV file into cells.

In CSV, quotes wrap a cell that holds a separator, a line break or a quote, and a quote inside is doubled. TSV comes in
two kinds. pandas and Excel write it with CSV's quoting. People and simple scripts *type* it: they just join cells with
tabs, so that a quote is text like any other.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice

from triptych.errors import UserError
from triptych.files.cells import Row
from triptych.files.text import MAX_LINE_CHARACTERS, PathLike, place

SAMPLE_LINES = 1000  # so many, from a TSV file's first quote on, show which kind it is
WHOLE_SHARE = 0.75  # of a row's lines; if so many are whole rows, they may have been swallowed by a stray quote
_WRITTEN_CELL = r'(?: *+"(?:[^"]++|"")*+"|[^\t\n"]*+)'  # wrapped in quotes, or without any
_WRITTEN_ROWS = re.compile(rf"(?:{_WRITTEN_CELL}(?:\t{_WRITTEN_CELL})*+(?:\n|\Z))*+")
_DOUBLED_QUOTE = re.compile(r'(?:^|\t)"[^"\t\n]*+(?:""[^"\t\n]*+)++"(?:\t|$)', re.MULTILINE)


def _is_typed(lines: Sequence[str]) -> bool:
    """Whether a TSV's first lines have a quote where no CSV writer would put one, and none that a writer has doubled.

    The lines past SAMPLE_LINES serve only to end a cell that is still open there.
    """
    sample, written = "".join(lines[:SAMPLE_LINES]), _WRITTEN_ROWS.match("".join(lines))
    return written is not None and written.end() < len(sample) and not _DOUBLED_QUOTE.search(sample)


def _swallows_rows(text: str, cells: Sequence[str], delimiter: str, width: int) -> bool:
    """Whether one row's lines are whole rows themselves, as when a cell opens a quote and a later one ends in 15".

    `text` is the row as the file has it, and `width` the number of cells in the row above.
    """
    long_cells = [cell if "\n" in cell else "" for cell in cells]
    lines = [line for line in delimiter.join(long_cells).split("\n") if line.strip(" ")]
    whole = max(sum(line.count(delimiter) + 1 == count for line in lines) for count in (width, len(cells)))
    if width == 1 or whole < max(2, WHOLE_SHARE * len(lines)):  # in a single column, any line is a whole row
        return False
    # Prose has a space after its commas, and code has tabs before its lines. Neither is like a row's separators.
    separator = re.compile(r"(?<![\n\t])\t" if delimiter == "\t" else rf"{re.escape(delimiter)}(?=\S)")
    is_prose = separator.search(text) and not any(map(separator.search, long_cells))
    return len(cells) != width or not is_prose


def _quoted_rows(
    lines: Iterable[str], delimiter: str, path: PathLike, is_sure: bool, number: int, width: int
) -> Iterator[Row]:
    """Unless the user `is_sure` that quotes wrap cells, this stops where they could well be text."""
    taken: list[str] = []  # the lines of the current row

    def taking() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    doubt = "pass --quotes text if quotes are text, or --quotes csv if they wrap cells"
    try:
        for cells in csv.reader(taking(), delimiter=delimiter, strict=True, skipinitialspace=True):
            text = "".join(taken)
            if not is_sure and len(taken) > 1 and _swallows_rows(text, cells, delimiter, width or len(cells)):
                raise UserError(
                    f"{place(path, number)}: a quote opens here and closes on line {number + len(taken) - 1}, "
                    f"but those lines look like rows of their own; {doubt}"
                )
            if not is_sure and delimiter == "\t" and '"' in text and not _WRITTEN_ROWS.fullmatch(text):
                raise UserError(f"{place(path, number)}: a quote is text here, but others seem to wrap cells; {doubt}")
            yield number, cells
            number, width = number + len(taken), len(cells) or width
            taken.clear()
    except csv.Error as error:
        raise UserError(
            f"{place(path, number)}: broken quoting ({error}); put the cell in quotes and double each quote in it, "
            "or pass --quotes text if no cell is wrapped in quotes"
        ) from None


def split_rows(
    lines: Iterator[str], delimiter: str, path: PathLike, quotes: str | None, is_sure: bool
) -> Iterator[Row]:
    """`quotes` is the user's flag. Both kinds of TSV read alike up to the first quote, so the kind is settled there."""
    width, may_be_typed = 0, quotes is None and delimiter == "\t"
    for number, line in enumerate(lines, 1):
        if quotes == "text" or (may_be_typed and '"' not in line):
            yield number, line.split(delimiter)
            width = line.count(delimiter) + 1 if line.strip() else width
            continue
        ahead = [line, *islice(lines, 2 * SAMPLE_LINES)]
        if may_be_typed and _is_typed(ahead):
            yield from enumerate((line.split(delimiter) for line in chain(ahead, lines)), number)
        else:
            yield from _quoted_rows(chain(ahead, lines), delimiter, path, is_sure, number, width)


class SpelledFile:
    """A file that `split_rows` has accepted, in cells that keep their quotes and spaces, for editing."""

    def __init__(self, lines: Sequence[str], delimiter: str, quotes: str | None) -> None:
        """The `lines` have their own line ends."""
        quoted = dropwhile(lambda line: '"' not in line, lines)
        from_quote = [line.rstrip("\r\n") + "\n" for line in islice(quoted, 2 * SAMPLE_LINES)]
        self.is_typed = quotes == "text" or (quotes is None and delimiter == "\t" and _is_typed(from_quote))
        self.delimiter, separator = delimiter, re.escape(delimiter)
        wrapped = "" if self.is_typed else r' *+(?:"(?:[^"]++|"")*+")?'
        self.rows: dict[int, list[str]] = {}  # by the line that each starts on
        self.ends: dict[int, str] = {}
        first = line = 1
        for cell, end in re.findall(rf"({wrapped}[^{separator}\r\n]*+)({separator}|\r\n?|\n|\Z)", "".join(lines)):
            self.rows.setdefault(first, []).append(cell)
            line += len(re.findall(r"\r\n?|\n", cell))
            if end != delimiter:
                self.ends[first] = end
                first = line = line + 1

    def value(self, cell: str) -> str:
        is_wrapped = not self.is_typed and cell.lstrip(" ").startswith('"')
        return cell.lstrip(" ")[1:-1].replace('""', '"') if is_wrapped else cell

    def spell(self, value: str) -> str:
        breaking = rf"[{re.escape(self.delimiter)}\r\n]"
        if self.is_typed:
            return re.sub(breaking, " ", value)
        return '"' + value.replace('"', '""') + '"' if re.search(f'"|{breaking}', value) else value

    def text(self) -> str:
        return "".join(self.delimiter.join(cells) + self.ends[line] for line, cells in self.rows.items())
