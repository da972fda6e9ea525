"""The settings of `triptych ask`: its teachers, and a file of several questions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from triptych.decisions.settings import Question
from triptych.errors import UserError, checking
from triptych.files.tables import column_key
from triptych.files.text import read_lines
from triptych.options import Options, option

QUESTION_FILE = re.compile(r".*\.ya?ml", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Asking(Question):
    """One question."""

    label: str | None = option(None, "learn from the filled cells here, and answer the other rows", metavar="COLUMN")


@dataclass(frozen=True, kw_only=True)
class Teaching(Options):
    """Learning from a teacher."""

    teacher: str | None = option(None, "an OpenAI-compatible server; its key is $OPENAI_API_KEY", metavar="URL")
    teacher_model: str | None = option(None, "the language model to ask there", metavar="NAME")
    risk: float = option(0.05, "how often the model's own answers may differ from the teacher's", above=0, below=1)
    max_calls: int | None = option(None, "ask the teacher about at most this many rows", type=int, above=0, metavar="N")
    save: str | Path | None = option(None, "keep what was learned, as a MIMIR folder", metavar="DIR")  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.teacher) != bool(self.teacher_model) or (self.max_calls and not self.teacher):
            raise UserError("a language model needs both --teacher URL and --teacher-model NAME")
        if self.teacher and not re.match(r"https?://[^/\s]", self.teacher):
            raise UserError("--teacher must be a URL, such as http://localhost:11434/v1")


def _asking(given: Any, flags: Asking, folder: Path) -> Asking:
    given = {"question": given} if isinstance(given, str) else given
    defaults = {item.name: item.default for item in fields(Asking)}
    if not isinstance(given, dict) or not given.get("question") or given.keys() - defaults.keys():
        raise UserError(f"give its question, and perhaps some of {', '.join(sorted(defaults.keys() - {'question'}))}")
    for key, value in given.items():
        items = [f"{name}={text}" for name, text in value.items()] if isinstance(value, Mapping) else value
        is_list = isinstance(defaults[key], tuple)
        if not isinstance(value, str) and not (is_list and all(isinstance(item, str) for item in items)):
            raise UserError(f"{key} must be {'a list of texts, or a map from id to text' if is_list else 'a text'}")
        given[key] = folder / value if key == "options_file" else items
    return replace(flags, **given)


def questions_of(flags: Asking, encoding: str) -> dict[str | None, Asking]:
    """The questions by their names, if the question is the path of a YAML file. Any other has no name."""
    if not QUESTION_FILE.fullmatch(path := flags.question or ""):
        return {None: flags}
    import yaml  # slow to import

    if flags != Asking(question=path, text=flags.text):
        raise UserError(f"each question's options, type and label belong in {path}, and not in flags")
    # BaseLoader makes nothing but texts, lists and maps. So `no` and `007` stay as they are written.
    with checking(path, yaml.YAMLError):
        text = "".join(read_lines(path, encoding))
        given, tree = yaml.load(text, yaml.BaseLoader), yaml.compose(text, yaml.BaseLoader)
    if not isinstance(given, dict) or not given or len(set(map(column_key, given)) - {""}) < len(tree.value):
        raise UserError(f"{path} must map names to questions, with each name once")
    questions: dict[str | None, Asking] = {}
    for name, entry in given.items():
        with checking(f"{path}, {name!r}", UserError):
            questions[name] = _asking(entry, flags, Path(path).parent)
    return questions
