"""Source code, with a section for each function, class and method."""

from collections.abc import Sequence
from pathlib import Path

from triptych.files.text import format_suffix
from triptych.retrieval.documents.content import Content, file_lines
from triptych.retrieval.documents.file_kinds import LANGUAGES, script_language
from triptych.retrieval.documents.plain.definitions import Line, outline

DECORATING = ("@", "#", "//", "/*", "*", "--", "[")  # how comments and attributes above a definition start


def _section_start(lines: Sequence[str], index: int) -> int:
    """A definition's section takes in the comments and decorators right above it."""
    while index > 0 and lines[index - 1].lstrip().startswith(DECORATING):
        index -= 1
    return index


def read(path: Path, encoding: str) -> Content:
    """A section's heading is its name, such as `Store.close`. Indentation shows what lies inside what."""
    lines = file_lines(path, encoding)
    headings: dict[int, str] = {}
    around: list[Line] = []  # the definitions that the line lies in, outermost first
    for line in outline("".join(lines), LANGUAGES.get(format_suffix(path)) or script_language(path) or ""):
        depth = len(around)
        while around and around[-1].indent >= line.indent:
            around.pop()
        opens = bool(line.defined) and (not around or around[-1].is_container)
        if opens:
            around.append(line)
        if opens or len(around) < depth:
            headings[_section_start(lines, line.index_in_file) + 1] = ".".join(outer.defined for outer in around)
    return Content(lines, headings, title=path.name)
