"""The cells of a Jupyter notebook, with their text outputs. Nothing in it is run."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from triptych.errors import UserError, checking
from triptych.files.text import Json, read_json
from triptych.retrieval.documents.content import Content, Origin, require_few_lines
from triptych.retrieval.documents.markdown.markdown_files import markdown_content
from triptych.retrieval.documents.metadata import whole_characters
from triptych.retrieval.documents.splitting import lines_of

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")  # colours, and links


def _joined(text: str | list[str]) -> str:
    """The format allows any text to be stored as a list of its lines."""
    return whole_characters("".join(text))


def _on_a_terminal(text: str) -> str:
    """A progress bar redraws its line after a carriage return or backspaces, so only the last drawing shows."""
    lines = (line.rstrip("\r\b").rpartition("\r")[2] for line in _TERMINAL_CODE.sub("", text).split("\n"))
    shown = []
    for line in lines:
        kept: list[str] = []
        for character in line if "\b" in line else [line]:
            kept[len(kept) - (character == "\b") :] = [] if character == "\b" else [character]
        shown.append("".join(kept))
    return "\n".join(shown)


def _output_text(output: Json, path: Path) -> str:
    """An output comes in several forms, of which Jupyter shows the richest."""
    if output["output_type"] == "error":
        return _on_a_terminal(_joined(f"{output['ename']}: {output['evalue']}"))
    data = output.get("data", {})
    if "text/html" in data:
        from triptych.retrieval.documents.html.html_files import shown_text  # many notebooks have no need of it

        return shown_text(_joined(data["text/html"]), path)
    if "text/markdown" in data:
        return "".join(markdown_content(lines_of(_joined(data["text/markdown"]))).lines)
    if "text/latex" in data:
        return _joined(data["text/latex"])
    if "application/json" in data:
        return whole_characters(json.dumps(data["application/json"], ensure_ascii=False))
    if any(kind.startswith(("image/", "application/")) for kind in data):
        return ""  # its text is only a stand-in, such as "<Figure size 640x480>"
    return _on_a_terminal(_joined(data.get("text/plain", "")))


def _outputs(cell: Json, path: Path) -> Iterator[str]:
    """What a program prints may be stored in pieces that end anywhere."""
    for is_printed, outputs in groupby(cell.get("outputs", ()), lambda output: output["output_type"] == "stream"):
        if is_printed:
            for _, pieces in groupby(outputs, lambda output: output.get("name")):
                yield _on_a_terminal("".join(_joined(piece.get("text", "")) for piece in pieces))
        else:
            yield from (_output_text(output, path) for output in outputs)


def _content(notebook: Json, path: Path) -> Content:
    content = Content()
    for cell_number, cell in enumerate(notebook["cells"], 1):
        source, outputs = _joined(cell["source"]), list(_outputs(cell, path))
        require_few_lines(len(content.lines) + sum(text.count("\n") for text in (source, *outputs)), path)
        shown = markdown_content(lines_of(source)) if cell["cell_type"] == "markdown" else Content(lines_of(source))
        content.open_section()
        for number, line in enumerate([*shown.lines, "\n"], 1):
            if number in shown.headings:
                content.open_section(shown.headings[number])
            content.add_line(line, Origin(number, cell=cell_number))
        for output in outputs:
            content.add_paragraph(output, Origin(cell=cell_number))
    title = notebook.get("metadata", {}).get("title")
    content.describe(title=whole_characters(title) if isinstance(title, str) else None)
    return content


def read(path: Path, encoding: str) -> Content:
    notebook = read_json(path)  # always UTF-8, whatever --encoding says of the text files beside it
    if isinstance(notebook, dict) and "worksheets" in notebook:
        raise UserError(f"{path} is in a format older than version 4; open it in Jupyter and save it again")
    layout = f"{path} is JSON, but not a notebook, whose cells each have a cell_type and a source"
    with checking(layout, (KeyError, TypeError, AttributeError)):
        return _content(notebook, path)
