"""Writes a table's rows as lines, so that each value stays in its column and beside its row's label."""

from collections.abc import Sequence
from typing import NamedTuple

CELL_SEPARATOR = " | "
LONGEST_REPEAT = 100  # of a merged cell's text, this much is said again in the other places that it covers
MAX_COLUMNS = 64  # merging is followed this far, so that a small file cannot unfold into a huge one
MAX_REPEATS = 100_000


class Cell(NamedTuple):
    text: str | None  # None: it is the lower part of the cell above
    columns: int = 1
    rows: int = 1  # HTML's way to merge, where the rows below have no cell for it


def table_lines(rows: Sequence[Sequence[Cell]]) -> list[str]:
    """One for each row, and an empty one for a row with no text of its own."""
    grid: list[dict[int, str]] = []
    starts, repeats = set(), 0  # the columns in which some cell begins
    alone = set()  # rows of one cell, such as a title across the table, which is said once
    covered: dict[int, int] = {}  # by column, the first row that a cell from above leaves free
    for number, row in enumerate(rows):
        above = grid[-1] if grid and repeats < MAX_REPEATS else {}
        covered = {column: end for column, end in covered.items() if end > number}
        placed, column = {column: above.get(column, "")[:LONGEST_REPEAT] for column in covered}, 0
        if len(row) == 1 and not placed:
            alone.add(number)
        for cell in row:
            while column in placed:
                column += 1
            starts.add(column)
            text = above.get(column, "")[:LONGEST_REPEAT] if cell.text is None else " ".join(cell.text.split())
            for offset in range(max(1, min(cell.columns, MAX_COLUMNS - column if repeats < MAX_REPEATS else 1))):
                placed[column] = text[:LONGEST_REPEAT] if offset else text
                if cell.rows > 1 and column < MAX_COLUMNS and repeats < MAX_REPEATS:
                    covered[column] = number + cell.rows
                column += 1
        repeats += len(placed) - len(row)
        grid.append(placed)
    lines = []
    for number, (row, placed) in enumerate(zip(rows, grid)):
        columns = range(1 if number in alone else max(placed, default=0) + 1)
        texts = [placed.get(column, "") for column in columns if column in starts]
        lines.append(CELL_SEPARATOR.join(texts).strip() if any((cell.text or "").strip() for cell in row) else "")
    return lines
