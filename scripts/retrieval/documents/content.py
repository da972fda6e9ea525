"""What the reader of each kind of file gives: its text, its headings, and where each line came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from triptych.errors import UserError
from triptych.files.text import MEBIBYTE, is_packed, open_bytes, read_lines
from triptych.retrieval.documents.file_kinds import Kind
from triptych.retrieval.documents.layout.grids import CELL_SEPARATOR
from triptych.retrieval.documents.passages import Metadata
from triptych.retrieval.documents.splitting import lines_of

MAX_LINES = 5_000_000  # a line costs far more memory than its characters do
LONGEST_TABLE_HEAD = 200


def require_few_lines(count: int, path: Path) -> None:
    if count > MAX_LINES:
        raise UserError(f"{path} has more than the limit of {MAX_LINES:,} lines")


def file_lines(path: Path, encoding: str) -> list[str]:
    lines = list(islice(read_lines(path, encoding), MAX_LINES + 1))
    require_few_lines(len(lines), path)
    return lines


class Origin(NamedTuple):
    line: int | None = None
    page: int | None = None
    cell: int | None = None  # of a notebook


@dataclass
class Content:
    lines: list[str] = field(default_factory=list)
    headings: dict[int, str] = field(default_factory=dict)  # by the number of a section's first line, from 1
    origins: list[Origin] = field(default_factory=list)  # one for each line, or none if the lines are the file's own
    title: str = ""  # for passages under no heading
    metadata: Metadata = field(default_factory=dict)
    table_heads: dict[int, str] = field(default_factory=dict)  # by the number of a line in a table, its first row

    def open_section(self, heading: str | None = None) -> None:
        """The next line starts a passage. Without a new heading, it stays under the last one."""
        last = next(reversed(self.headings.values()), "")
        self.headings[len(self.lines) + 1] = last if heading is None else " ".join(heading.split())

    def add_line(self, line: str, origin: Origin) -> None:
        self.lines.append(line)
        self.origins.append(origin)

    def add_paragraph(self, text: str, origin: Origin) -> None:
        if text.strip():
            for line in [*lines_of(text.strip()), "\n"]:
                self.add_line(line, origin)

    def add_table(self, rows: Sequence[tuple[str, Origin]]) -> None:
        head = ""  # the first row of several cells
        for text, origin in rows:
            if head:
                self.table_heads[len(self.lines) + 1] = head
            elif CELL_SEPARATOR in text:
                head = text[:LONGEST_TABLE_HEAD]
            self.add_paragraph(text, origin)

    def origin(self, line: int) -> Origin:
        return self.origins[line - 1] if self.origins else Origin(line)

    def describe(self, **fields: str | None) -> None:
        """Keeps the filled ones of a file's properties as metadata. A `title` also titles what has no heading."""
        filled = {name: " ".join(value.split()) for name, value in fields.items() if value and value.strip()}
        self.metadata |= filled
        self.title = filled.get("title", self.title)


def read(path: Path, encoding: str) -> Content:
    """Plain text, which has no headings."""
    return Content(file_lines(path, encoding))


def content_of(path: Path, kind: Kind, encoding: str) -> Content:
    """What the kind's own reader gives, if the file is within the limits."""
    size, limit = path.stat().st_size, kind.max_mebibytes * MEBIBYTE
    if size <= limit and is_packed(path) and path.is_file():
        with open_bytes(path) as file:
            size = file.seek(limit + 1)  # this unpacks no further than that, and keeps nothing
    if size > limit:
        raise UserError(f"{path} is larger than the limit of {kind.max_mebibytes} MiB for {kind.name} files")
    try:
        return import_module(f".{kind.reader}", __package__).read(path, encoding)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
