"""What a corpus is made of: documents, and the passages that are embedded and found."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from triptych.errors import UserError
from triptych.files.text import Json

Metadata = dict[str, Json]


class _PassageTuple(NamedTuple):
    id: str
    title: str
    text: str
    file: str | None = None
    line: int | None = None


class Passage(_PassageTuple):
    """What is embedded, and found. It unpacks and compares as `(id, title, text, file, line)`.

    Programs unpack those five, so the rest are attributes outside the tuple, as in `os.stat_result`:

    page: its page in a PDF, from 1. Such a passage has no `line`.
    document: the id of the file or the row that it comes from.
    metadata: the row's other fields, or what the file says of itself, as JSON values.
    """

    page: int | None
    document: str
    metadata: Metadata

    def __new__(
        cls,
        id: str,
        title: str,
        text: str,
        file: str | None = None,
        line: int | None = None,
        *,
        page: int | None = None,
        document: str | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> Self:
        passage = super().__new__(cls, id, title, text, file, line)
        passage.page, passage.document, passage.metadata = page, document or file or id, dict(metadata or {})
        return passage

    @classmethod
    def _make(cls, iterable: Any) -> Self:  # type: ignore[override]
        return cls(*iterable)

    def _replace(self, **changes: Any) -> Self:  # type: ignore[override]
        fields = self.as_json()
        if self.document == (self.file or self.id):  # the default, which follows a new id or file
            del fields["document"]
        return type(self)(**fields | changes)

    def as_json(self) -> dict[str, Json]:
        """All eight fields. `_asdict` has only the tuple's five."""
        return self._asdict() | {"page": self.page, "document": self.document, "metadata": self.metadata}

    @property
    def ranked_id(self) -> str:
        """The id that it is ranked and judged under. All the passages that were cut from one row share the row's."""
        return self.id if self.document == self.file else self.document

    @property
    def place(self) -> str:
        """Where a reader finds it, such as `keys.md:5` or `manual.pdf, page 3`."""
        if self.file is None:
            return self.id
        if self.page is not None:
            return f"{self.file}, page {self.page}"
        suffix = PurePosixPath(self.file.lower().removesuffix(".gz")).suffix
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
    former_id: str | None = None  # another id that an index may hold this document under, and so must replace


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
