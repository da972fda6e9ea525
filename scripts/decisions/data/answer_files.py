"""`--out`: the user's file as it was, with the answers in further columns.

A file that keeps its format is edited, and not written anew, so whatever we do not understand of it stays.
"""

import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

from triptych.decisions.data import review_files
from triptych.decisions.data.answer_columns import cells_of, columns_to_write
from triptych.decisions.data.review_files import guarded, spelled
from triptych.errors import UserError
from triptych.files.delimited import SpelledFile
from triptych.files.journals import Journal
from triptych.files.locks import only_writer
from triptych.files.tables import Table, column_key, stored_values
from triptych.files.text import WORKBOOK_SUFFIX, PathLike, hold, read_lines, try_json_lines
from triptych.files.writing import replacing_file
from triptych.options import FileOptions

ROOM_FACTOR = 2  # times the size of the file that is read: its copy and the journal need at least this much

Cells = dict[int, dict[str, object]]  # by line, and then by role or by column
Grid = dict[int, list[object]]  # rows by their line

logger = logging.getLogger(__name__)


def _state(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _edited(row: Sequence[object], edits: Mapping[int, object], empty: object) -> list[object]:
    padded = [*row, *[empty] * (max(edits, default=0) + 1 - len(row))]
    return [edits.get(index, cell) for index, cell in enumerate(padded)]


class AnswerFile:
    def __init__(self, path: PathLike, data: PathLike, files: FileOptions) -> None:
        self.path, self.suffix, self.files = Path(path), Path(path).suffix.lower(), files
        self.source, self._before = hold(data), _state(self.path)
        self.journal = Journal(self.path.with_name(f"{self.path.name}.unfinished"))
        self._cells: dict[tuple[str, str | None], Cells] = defaultdict(dict)

    def add(self, name: str, label: str | None, line: int, result: Mapping[str, object]) -> None:
        """`name` is that of the question, and `label` the column that its examples came from."""
        self._cells[name, label][line] = cells_of(result, self.suffix != ".jsonl")

    def _by_column(self, names: Sequence[str]) -> tuple[list[str], Cells]:
        """The columns to write beside these `names`, and each line's value in them."""
        written: list[str] = []
        values: Cells = defaultdict(dict)
        for (name, label), by_line in self._cells.items():
            roles = {"confidence", "answered_by"}.union(*by_line.values())
            columns = columns_to_write([*names, *written], name, label, roles)
            written += columns.values()
            for line, cells in by_line.items():
                values[line] |= {column: cells.get(role) for role, column in columns.items()}
        return written, values

    def _edits(self, table: Table, rows: Iterable[Sequence[object]]) -> dict[int, dict[int, object]]:
        """Values by line and place. New columns go after the longest row, so that a ragged one keeps its cells."""
        (columns, values), width = self._by_column(table.header), max(len(table.header), *map(len, rows))
        new = [name for name in columns if column_key(name) not in table.header]
        places = {name: width + new.index(name) if name in new else table.header.index(name) for name in columns}
        values[table.header_line] = {name: name for name in new}
        return {line: {places[name]: value for name, value in cells.items()} for line, cells in values.items()}

    def _write_grid(self, draft: Path, table: Table, grid: Grid, is_guarded: bool) -> None:
        """Into another format."""
        grid = {0: [*self.files.columns], **grid} if not table.header_line and self.files.columns else grid
        edits = self._edits(table, grid.values())
        if self.suffix == ".jsonl":
            header, *rows = (_edited(grid[line], edits[line], None) for line in sorted(edits))
            keys = [str(name or f"column {number}") for number, name in enumerate(header, 1)]
            return review_files.write_rows(draft, (dict(zip_longest(keys, row)) for row in rows), self.path)
        for line, row in grid.items():
            row = row if is_guarded or self.suffix == WORKBOOK_SUFFIX else [guarded(c, self.suffix) for c in row]
            grid[line] = _edited(row, {at: guarded(v, self.suffix) for at, v in edits.get(line, {}).items()}, None)
        review_files.write_table(draft, list(grid.values()), self.path)

    def _write_delimited(self, draft: Path, table: Table) -> None:
        lines = list(read_lines(self.source, self.files.encoding, newline=""))
        file = SpelledFile(lines, table.delimiter, self.files.quotes)
        if self.suffix != self.source.suffix:
            grid: Grid = {line: list(map(file.value, row)) for line, row in file.rows.items() if row != [""]}
            return self._write_grid(draft, table, grid, is_guarded=True)
        for line, values in self._edits(table, file.rows.values()).items():
            if line in file.rows:
                cells = {place: file.spell(spelled(guarded(value, self.suffix))) for place, value in values.items()}
                file.rows[line] = list(map(str, _edited(file.rows[line], cells, "")))
        # Excel needs a byte-order mark to know UTF-8. A file that was plain UTF-8 already stays without one.
        is_plain = self.source.content == "".join(lines).encode()
        draft.write_bytes(file.text().encode("utf-8" if is_plain else "utf-8-sig", "backslashreplace"))

    def _write_stored(self, draft: Path, table: Table) -> None:
        """From a workbook or a Parquet file. Only a workbook can keep its format."""
        grid = dict(stored_values(self.source, self.files.sheet))
        if self.suffix != self.source.suffix:
            return self._write_grid(draft, table, grid, is_guarded=False)
        from triptych.files.workbooks import copy_workbook  # slow to import

        edits = {
            line: {place: value if isinstance(value, float) else spelled(value) for place, value in values.items()}
            for line, values in self._edits(table, grid.values()).items()
            if line in grid
        }
        copy_workbook(self.source, self.files.sheet, edits, draft)

    def _write_objects(self, draft: Path) -> None:
        lines = dict(enumerate(map(str.strip, read_lines(self.source, self.files.encoding)), 1))
        objects: dict[int, Mapping[str, object]] = {line: {"context": text} for line, text in lines.items() if text}
        spelling = {}  # of the objects that stay as they are, since a parser rounds numbers
        for line, given in try_json_lines(self.source, self.files.encoding) if self.source.suffix != ".txt" else ():
            objects[line] = {"unread": lines[line]} if isinstance(given, ValueError) else given
            spelling[line] = lines[line].lstrip("\ufeff") if objects[line] is given and given else None
        names = list(dict.fromkeys(name for given in objects.values() for name in given))
        _, values = self._by_column(names)
        if self.suffix != ".jsonl":
            return review_files.write_rows(draft, ({**objects[n], **values[n]} for n in objects), self.path, names)
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            for line, row in objects.items():
                if (text := spelling.get(line)) and values[line].keys().isdisjoint(row):
                    file.write(f"{text[:-1]}, {json.dumps(values[line], ensure_ascii=False)[1:]}\n")
                else:
                    file.write(json.dumps({**row, **values[line]}, ensure_ascii=False) + "\n")

    def write(self, table: Table | None) -> None:
        """`table` is how the source was read, if as a table."""
        if _state(self.path) != self._before:
            raise UserError(f"{self.path} has changed since this command began, so it is not replaced")
        with replacing_file(self.path) as draft:
            if table is None:
                self._write_objects(draft)
            else:
                (self._write_delimited if table.delimiter else self._write_stored)(draft, table)
        self.journal.path.unlink(missing_ok=True)


@contextmanager
def answer_file(
    out: PathLike, data: PathLike, overwrite: bool, files: FileOptions, learns: bool
) -> Iterator[AnswerFile]:
    """Holds the lock on `out`. Until it is written, the answers are in its journal.

    A run that `learns` may answer a file in place, which is how its corrections are taken in.
    """
    in_place = learns and Path(out).is_file() and Path(data).is_file() and Path(out).samefile(data)
    try:
        review_files.check_review_file(out, "" if in_place else data, overwrite or in_place)
    except UserError as error:
        hint = ". To learn from your corrections in it, give it to `ask` as FILE, with --label answer"
        raise UserError(f"{error}{hint * Path(out).is_file()}") from None
    with only_writer(out):
        file = AnswerFile(out, data, files)
        if shutil.disk_usage(file.path.resolve().parent).free < ROOM_FACTOR * len(file.source.content):
            raise UserError(f"there is no room on the disk for {out}")
        if file.journal.earlier:
            logger.info("Going on from the answers in %s.", file.journal.path)
        try:
            yield file
        finally:
            if file.journal.path.exists():
                logger.warning("The answers so far are kept in %s. Repeat the command to go on.", file.journal.path)
