"""What the reader of each kind of file gives: its text, its headings, and where each line came from."""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from triptych.errors import UserError
from triptych.files.text import read_lines
from triptych.retrieval.documents.passages import Metadata
from triptych.retrieval.documents.splitting import lines_of

MAX_LINES = 5_000_000  # a line costs far more memory than its characters do
CELL_SEPARATOR = " | "  # between the cells of a table's row in HTML or DOCX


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

    def origin(self, line: int) -> Origin:
        return self.origins[line - 1] if self.origins else Origin(line)

    def describe(self, **fields: str | None) -> None:
        """Keeps the filled ones of a file's properties as metadata. A `title` also titles what has no heading."""
        filled = {name: " ".join(value.split()) for name, value in fields.items() if value and value.strip()}
        self.metadata |= filled
        self.title = filled.get("title", self.title)
