"""Plain text, which has no headings."""

from pathlib import Path

from triptych.retrieval.documents.content import Content, file_lines


def read(path: Path, encoding: str) -> Content:
    return Content(file_lines(path, encoding))
