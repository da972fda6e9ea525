"""What a corpus is made of: documents, and the passages that are embedded and found."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from triptych.errors import UserError
from triptych.files.text import Json, format_suffix

Metadata = dict[str, Json]


@dataclass(frozen=True)
class Passage:
    """What is embedded, and found."""

    id: str
    title: str
    text: str
    file: str | None = None
    line: int | None = None
    page: int | None = None  # in a PDF, or the number of a slide, from 1. Such a passage has no `line`
    document: str = ""  # the id of the file or the row that it comes from; by default its file, or else its own id
    metadata: Metadata = field(default_factory=dict, compare=False)  # a row's other fields, or a file's properties

    def __post_init__(self) -> None:
        object.__setattr__(self, "document", self.document or self.file or self.id)

    def as_json(self) -> dict[str, Json]:
        return dict(vars(self))

    @property
    def ranked_id(self) -> str:
        """The id that it is ranked and judged under. All the passages that were cut from one row share the row's."""
        return self.id if self.document == self.file else self.document

    @property
    def number(self) -> int:
        """Its place among its document's passages, from 1."""
        ending = self.id.rpartition("#")[2]
        return int(ending) if self.id != self.document and ending.isdecimal() else 1

    @property
    def place(self) -> str:
        """Where a reader finds it, such as `keys.md:5` or `manual.pdf, page 3`."""
        if self.file is None:
            return self.id
        suffix = format_suffix(self.file)
        if self.page is not None:
            return f"{self.file}, {'slide' if suffix.startswith('.pp') else 'page'} {self.page}"
        if suffix == ".ipynb" and "cell" in self.metadata:
            return f"{self.file}, cell {self.metadata['cell']}"
        if self.line is None:
            return self.file
        unit = {".docx": ", paragraph ", ".xlsx": ", row ", ".parquet": ", row "}.get(suffix, ":")
        return f"{self.file}{unit}{self.line}"

    def for_model(self) -> dict[str, str]:
        return {"title": self.title, "text": self.text}

    def content_id(self) -> str:
        """A digest of the title and the text. It is the id of a passage that was given none."""
        return hashlib.blake2b(json.dumps([self.title, self.text]).encode(), digest_size=12).hexdigest()


class Document(NamedTuple):
    """What is added, replaced and removed as one: a row or a file, with all its passages."""

    id: str
    passages: Sequence[Passage]
    where: str = ""  # for messages
    row: Mapping[str, object] | None = None  # the row as it was read, if the document is one


def checked_text(value: object, what: str, where: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{where}: {what} must be a text, not {json.dumps(value, default=str)[:60]}")
    try:
        value.encode()
    except UnicodeError:
        raise UserError(f"{where}: {what} holds half of a surrogate pair, which is not a character") from None
    return str(value)


def checked_id(value: object, where: str) -> str | None:
    if value == "":
        raise UserError(f"{where}: the id is empty")
    return None if value is None else checked_text(str(value) if type(value) is int else value, "the id", where)


def new_passage(title: object, text: object, where: str) -> Passage:
    """Its id is its digest."""
    text = checked_text(text, 'a passage\'s "text"', where)
    title = checked_text(title or "", "a title", where)
    return Passage(Passage("", title, text).content_id(), title, text)
