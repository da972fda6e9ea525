"""The one record that every command works on: a row of a user's file, laid out for the network."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from triptych.files.journals import key_of
from triptych.files.tables import column_key
from triptych.files.text import PathLike, place
from triptych.mimir.pipeline_mimir import Prepared
from triptych.mimir.pipeline_tasks import DecisionFields
from triptych.mimir.processing_mimir import Record

NO_LABEL = object()  # None is a label too: it means "none applies"


@dataclass
class Row:
    record: Record
    decision: DecisionFields
    task: str | None
    label: object = NO_LABEL
    path: PathLike = ""
    line: int = 0
    given: Mapping[str, object] = field(default_factory=dict)  # its cells or keys, as the file has them
    context: object = None
    group: str | None = None  # rows with the same group are related, and count as one in calibration
    time: float | None = None  # a later row has a larger one
    answered_by: str | None = None  # the teacher that gave the label, which is then the row's answer too
    is_hard: bool = False  # it was labelled because the model was unsure, so it is no fair test of the model

    def teach(self, label: object, teacher: str) -> None:
        self.label, self.answered_by = label, None if label is NO_LABEL else teacher

    @property
    def text(self) -> str:
        return "\n".join(segment.text for segment in self.record.segments)

    @cached_property
    def teacher_key(self) -> str:
        """The same for rows that a teacher is asked the same about."""
        return key_of(self.text, self.decision)

    @property
    def where(self) -> str:
        return place(self.path, self.line)

    @property
    def prepared(self) -> Prepared:
        return Prepared(self.record, self.task)

    @cached_property
    def digest(self) -> str:
        """The same for *copies*: rows with the same context and question, whatever their labels."""
        texts = [self.record.decision.question, *(segment.text for segment in self.record.segments)]
        own_options = sorted(self.record.decision.texts) if self.decision["type"] == "rank" else []
        return hashlib.blake2b(json.dumps([texts, own_options]).encode(), digest_size=8).hexdigest()

    def value_at(self, key: str) -> object:
        """The row's value under a JSON key or in a table's column, or None."""
        return self.given.get(key, self.given.get(column_key(key)))


class BadRow(NamedTuple):
    """Stands in for a row that cannot be read, so that the rest can go on."""

    line: int
    given: Mapping[str, object]
    error: str  # it names the file and the line


def by_task(rows: Iterable[Row]) -> dict[str, list[Row]]:
    members: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        members[str(row.task)].append(row)
    return dict(members)
