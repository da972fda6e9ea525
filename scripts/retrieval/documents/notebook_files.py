"""The cells of a Jupyter notebook, with their text outputs. Nothing in it is run."""

import re
from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import Json, read_json
from triptych.retrieval.documents.content import Content, Origin, require_few_lines
from triptych.retrieval.documents.markdown_files import markdown_headings
from triptych.retrieval.documents.metadata import whole_characters
from triptych.retrieval.documents.splitting import lines_of

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def _joined(text: str | list[str]) -> str:
    """The format allows any text to be stored as a list of its lines."""
    return whole_characters("".join(text))


def _output_text(output: Json) -> str:
    if output["output_type"] == "error":
        return _joined(f"{output['ename']}: {output['evalue']}")
    data = output.get("data", {})
    if any(kind.startswith("image/") for kind in data):  # its text is only a stand-in, such as "<Figure size 640x480>"
        return ""
    text = _joined(output.get("text") or data.get("text/markdown") or data.get("text/plain") or "")
    # A progress bar redraws its line after a carriage return, so only the last drawing shows.
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return _COLOUR_CODE.sub("", "\n".join(shown))


def _content(notebook: Json, path: Path) -> Content:
    content = Content()
    for cell_number, cell in enumerate(notebook["cells"], 1):
        source, outputs = _joined(cell["source"]), [_output_text(output) for output in cell.get("outputs", ())]
        require_few_lines(len(content.lines) + sum(text.count("\n") for text in (source, *outputs)), path)
        lines = lines_of(source)
        headings = markdown_headings(lines) if cell["cell_type"] == "markdown" else {}
        content.open_section()
        for number, line in enumerate([*lines, "\n"], 1):
            if number in headings:
                content.open_section(headings[number])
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
    try:
        return _content(notebook, path)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is JSON, but not a notebook ({type(error).__name__}: {error})") from None
