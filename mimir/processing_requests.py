"""What a request asks, and how the many things that a caller may pass become requests."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from datetime import UTC, date
from numbers import Integral, Real
from typing import NamedTuple

from torch.utils.data import Dataset

from .configuration_mimir import MimirConfig
from .pipeline_tasks import DecisionFields, TableLayout, Task, Tasks, matching_task, needed_columns
from .processing_context import (
    DataFrame,
    RequestError,
    as_moment,
    finite_number,
    frame_rows,
    write_datetime,
    write_number,
)

# ---- Decisions ----
# A request's *decision* is the part that says what to decide. The network knows only six types, DECISION_TYPES, onto
# which the seven are mapped.

# Each type's required fields. The first holds the wording, and the second the options, if there are any.
FIELDS = {
    "choice": ("question", "options"),
    "multi_choice": ("question", "options"),
    "yes_no": ("question",),
    "verify": ("claim",),
    "rank": ("question", "candidates"),
    "rate": ("question", "levels"),
    "estimate": ("question", "low", "high"),
}
NETWORK_TYPES = {
    "choice": "categorical",
    "multi_choice": "multilabel",
    "yes_no": "binary",
    "verify": "categorical",
    "rank": "ranking",
    "rate": "ordinal",
    "estimate": "continuous",
}
NULLABLE_TYPES = ("choice", "yes_no", "verify")  # these may answer None, for "none applies"
LARGEST_BOUND = 1e150  # of an estimate's range; beyond it, a squared error would be infinite
QUESTION = "What is this about?"
MATCH_QUESTION = "category?"  # the question is part of every vector that the match path compares, so it is kept short
VERIFY_PREFIX = "Judge this statement against the evidence: "
VERDICTS = {
    "supported": "the evidence supports the statement",
    "contradicted": "the evidence contradicts the statement",
    "not_enough_information": "the evidence neither supports nor contradicts the statement",
}


@dataclass(frozen=True)
class Decision:
    type: str
    question: str
    ids: tuple[str, ...] = ()  # what answers and labels call the options
    texts: tuple[str, ...] = ()  # what the network reads for each
    low: float = 0.0  # an estimate's range
    high: float = 1.0

    @property
    def network_type(self) -> str:
        return "binary" if self.type == "choice" and len(self.ids) == 2 else NETWORK_TYPES[self.type]

    def spell(self, index: int) -> str | bool | None:
        """The answer for an option's index; one past the last is "none applies"."""
        if index == len(self.ids):
            return None
        return bool(index) if self.type == "yes_no" else self.ids[index]

    def label_indices(self, label: object) -> list[int]:
        """The options that a label marks as right."""
        if label is None and self.type in (*NULLABLE_TYPES, "multi_choice"):
            return []
        if self.type == "yes_no":
            if not isinstance(label, bool):
                raise RequestError(f"a yes_no label must be true, false or null, not {label!r}")
            return [int(label)]
        names = [label]
        if isinstance(label, list | tuple) and self.type in ("multi_choice", "rank"):
            names = list(label)
        elif self.type == "multi_choice":
            raise RequestError(f"a multi_choice label must be a list of option ids, not {label!r}")
        if self.type == "rank" and not names:
            raise RequestError("a rank label must name at least one candidate")
        for name in names:
            if name not in self.ids:
                shown = ", ".join(map(repr, self.ids[:8])) + (", ..." if len(self.ids) > 8 else "")
                raise RequestError(f"the label {name!r} is not one of {shown}")
        return sorted({self.ids.index(name) for name in names})

    def label_position(self, label: object) -> float:
        """Where an estimate's label lies between low (0) and high (1)."""
        number = finite_number(label, "an estimate's label")
        if not self.low <= number <= self.high:
            raise RequestError(f"the label {number:g} is outside {self.low:g} to {self.high:g}")
        return (number - self.low) / (self.high - self.low)


def _options(given: object, field: str, fewest: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not isinstance(given, Mapping | list | tuple):
        raise RequestError(f"{field} must be a list of texts, or a map from id to text")
    ids = tuple(given)
    texts = tuple(given.values()) if isinstance(given, Mapping) else ids
    if len(ids) < fewest:
        raise RequestError(f"{field} needs at least {fewest} entries, but has {len(ids)}")
    for names in (ids, texts):
        seen = set()
        for name in names:
            if not isinstance(name, str) or not name.strip():
                raise RequestError(f"{field} must be texts that are not blank, but holds {name!r}")
            if name in seen:
                raise RequestError(f"{field} holds {name!r} twice")
            seen.add(name)
    return ids, texts


def parse_decision(given: object) -> Decision:
    kind = given.get("type") if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(kind, str) or kind not in FIELDS:
        raise RequestError(f"decision must be an object whose type is one of {', '.join(FIELDS)}; got {kind!r}")
    fields = FIELDS[kind]
    if missing := [name for name in fields if name not in given]:
        raise RequestError(f"a {kind} decision needs {' and '.join(missing)}")
    allowed = ("type", *fields, *(["unit"] if kind == "estimate" else []))
    if unknown := [name for name in given if name not in allowed]:
        raise RequestError(f"a {kind} decision has no field {unknown[0]!r}; it takes {', '.join(allowed)}")
    wording = given[fields[0]]
    if not isinstance(wording, str) or not wording.strip():
        raise RequestError(f"{fields[0]} must be a text that is not blank")
    if kind == "verify":
        return Decision(kind, VERIFY_PREFIX + wording, tuple(VERDICTS), tuple(VERDICTS.values()))
    if kind == "yes_no":
        return Decision(kind, wording, ("no", "yes"), ("no", "yes"))
    if kind == "estimate":
        low, high = finite_number(given["low"], "low"), finite_number(given["high"], "high")
        if low >= high:
            raise RequestError(f"low ({low:g}) must be below high ({high:g})")
        if max(-low, high) > LARGEST_BOUND:
            raise RequestError(f"low and high must lie within ±{LARGEST_BOUND:g}")
        return Decision(kind, wording, low=low, high=high)
    return Decision(kind, wording, *_options(given[fields[1]], fields[1], 3 if kind == "rate" else 2))


def default_question(config: MimirConfig) -> str:
    """What to ask where the caller gives only options."""
    return MATCH_QUESTION if config.match and not config.reader else QUESTION


# ---- Requests ----
# From what a caller passes (a text, an object, a table's row or a DataFrame) to complete requests.

REQUEST_KEYS = ("id", "label", "task", "decision")  # never part of a context, unless a task has such a column


class Request(NamedTuple):
    """A request with its gaps filled in from its task. The processor checks its context and its decision."""

    context: object
    decision: DecisionFields
    task: str | None
    unread: tuple[str, ...] = ()  # the caller's keys that play no part


def column_key(name: object) -> str:
    """A task saves its columns' names in lower case, with underscores for spaces."""
    return "_".join(str(name).casefold().split())


def series_as_row(given: object, tasks: Tasks) -> object:
    """A pandas Series is usually a column of texts. If its index names a task's columns, it is one row instead."""
    if hasattr(given, "to_frame") and hasattr(given, "index"):
        columns = {name for task in tasks.values() if "columns" in task for name in needed_columns(task["columns"])}
        if (columns | {"context", "text"}) & set(map(column_key, given.index)):
            return next(frame_requests(given.to_frame().T))
    return given


def many_requests(given: object) -> Iterable[object] | None:
    """The requests in a collection, or None if `given` is one request. Each row of a DataFrame is a request."""
    if isinstance(given, DataFrame):
        return frame_requests(given)
    if isinstance(given, Dataset) and isinstance(given, Sized) and not isinstance(given, Iterable):
        return (given[index] for index in range(len(given)))
    return given if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else None


def frame_requests(frame: DataFrame) -> Iterator[dict[object, object]]:
    names = list(frame.columns)
    if len(set(names)) < len(names):
        raise RequestError("two of the DataFrame's columns have the same name")
    return (dict(zip(names, row)) for row in frame_rows(frame))


def _as_text(cell: object) -> object:
    """pandas may have read a text column as numbers, booleans or dates. Other types are left to be refused."""
    if isinstance(cell, bool | Integral):
        return str(cell).lower()
    if isinstance(cell, Real):
        return write_number(float(cell))
    return write_datetime(as_moment(cell, "a cell")) if isinstance(cell, date) else cell


def _field(name: str, kind: str, cell: object, layout: TableLayout) -> dict[str, object]:
    if cell is None or cell == "":
        cell = None
    elif kind == "text":
        cell = _as_text(cell)
    elif kind == "datetime" and layout["spelling"]["date_rules"] > 1:
        moment = as_moment(cell, f"the column {name}")
        try:
            cell = write_datetime(moment.astimezone(UTC) if moment.tzinfo else moment)
        except OverflowError:
            raise RequestError(f"the column {name} holds a time outside the years 1 to 9999") from None
    return {"key": name, "kind": kind, "value": cell}


def row_request(row: Mapping[str, object], name: str, task: Task) -> Request:
    """A row of the task's table as a request. Its text columns become passages, and the others fields."""
    layout = task["columns"]
    if missing := [column for column in (*layout["text"], *layout["fields"]) if column not in row]:
        raise RequestError(f'a request needs a "context" alone, or a whole row; it lacks {", ".join(missing)}')
    context = {
        "passages": ["" if row[column] is None else _as_text(row[column]) for column in layout["text"]],
        "fields": [_field(column, kind, row[column], layout) for column, kind in layout["fields"].items()],
    }
    wording = {task["varying"][0]: row[layout["wording"]]} if "wording" in layout and layout["wording"] in row else {}
    return Request(context, task["decision"] | wording, name)


def _is_row(request: Mapping[str, object], layout: TableLayout) -> bool:
    """An object with a "context" is still a row if it has other columns of the table too, or if it needs no others."""
    if "context" not in request:
        return True
    columns = {*layout["text"], *layout["fields"]}
    if columns == {"context"}:
        return not isinstance(request["context"], Mapping | list | tuple | DataFrame)
    return bool(columns & set(map(column_key, request)) - {"context"})


def _as_only_field(request: Mapping[str, object], layout: TableLayout) -> Mapping[str, object]:
    """A table's one column of short texts was learned as a field, so a text alone is laid out as that field."""
    columns = needed_columns(layout)
    if list(layout["fields"].items()) != [(columns[0], "text")] or len(columns) > 1 or columns[0] in request:
        return request
    return {columns[0] if key == "context" else key: value for key, value in request.items()}


def _task_and_decision(
    request: Mapping[str, object], tasks: Tasks, default: str | None
) -> tuple[str | None, DecisionFields]:
    # A table may have a column called "task" or "decision". Its cells name neither a task nor a decision.
    usual = tasks.get(default or "") or (next(iter(tasks.values())) if len(tasks) == 1 else None)
    columns = [*needed_columns(usual["columns"]), usual["columns"]["label"]] if usual and "columns" in usual else []
    name, decision = None if "task" in columns else request.get("task"), request.get("decision")
    name = default if name is None else name
    if name is not None and not isinstance(name, str):
        raise RequestError(f"task must be a name, not {type(name).__name__}")
    if isinstance(decision, Mapping):
        fields = dict(decision)
        if fields.get("type") == "verify" and "question" in fields and "claim" not in fields:
            fields["claim"] = fields.pop("question")  # files of mixed types often give all of them a "question"
        return matching_task(fields, tasks, name), fields
    if decision is not None and "decision" not in columns:
        raise RequestError(f"decision must be an object with a type, not {type(decision).__name__}")
    if not name and not tasks:
        raise RequestError('this model has no saved task, so a request needs a "decision"')
    if not name and len(tasks) > 1:
        raise RequestError(f'a request needs a "decision", or a "task" out of {", ".join(tasks)}')
    name = name or next(iter(tasks))
    if name not in tasks:
        raise RequestError(f"this model has no task {name!r}; it has {', '.join(tasks) or 'none'}")
    return name, tasks[name]["decision"] | {key: request[key] for key in tasks[name]["varying"] if key in request}


def resolve_request(request: object, tasks: Tasks, task_name: str | None = None) -> Request:
    """Completes a request from its task, and names that task if there is one. `task_name` is the default task."""
    if isinstance(request, str):
        request = {"context": request}
    if not isinstance(request, Mapping):
        raise RequestError(f"a request must be a text or an object, not {type(request).__name__}")
    name, decision = _task_and_decision(request, tasks, task_name)
    known = {*REQUEST_KEYS, *(tasks[name]["varying"] if name else ())}
    if name and "columns" in tasks[name] and isinstance(request.get("context"), str):
        request = _as_only_field(request, tasks[name]["columns"])
    if name and "columns" in tasks[name] and _is_row(request, layout := tasks[name]["columns"]):
        row = row_request({column_key(key): cell for key, cell in request.items()}, name, tasks[name])
        context, decision = row.context, row.decision | decision
        known |= {*needed_columns(layout), layout["label"]}
    else:
        source = "context" if "context" in request else "text"  # the usual name of a DataFrame's one column
        if source not in request:
            raise RequestError('a request needs a "context"')
        context = request[source]
        if context is None and name and not tasks[name]["varying"]:
            context = ""  # an empty cell, which the pipeline answers with an error row
        known.add(source)
    return Request(context, decision, name, tuple(str(key) for key in request if column_key(key) not in known))
