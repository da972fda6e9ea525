"""Saved tasks, and how a request is matched to one.

A *task* is a decision that the model was trained or calibrated on, saved by name in `config.tasks`. It lets a request
leave its decision out, and it holds the calibration that applies to its requests.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

from .errors import RequestError

DecisionFields = dict[str, Any]  # a decision as JSON; decisions.FIELDS lists its keys


class Conditions(TypedDict):
    """Everything but the request that changes a model's scores. A calibration holds only while these stay the same."""

    weights: str  # their digest
    precision: str
    question_cap: int
    chunk_tokens: int
    crossing_tokens: int
    use_typed_values: bool
    serving_step: int | None


class Calibration(TypedDict):
    version: int
    fitted_on: Conditions
    temperature: float  # divides the logits
    bias: float  # is added to the logits of a multi_choice
    threshold: float | None  # an answer with this confidence or more is decided; with None, all are deferred
    cutoff: float  # an option with this probability or more is in the prediction set
    risk: float  # the bound on the error rate among decided answers
    coverage: float  # how often a prediction set or interval holds the label
    tolerance: float | None  # how far off an estimate may be and count as right
    wrong_means: str  # in words
    temperature_rows: int  # how many rows fitted the temperature
    threshold_rows: int  # how many other rows tested the threshold
    decided_rows: int  # how many of those reached it
    decided_wrong_rows: int  # and how many of those were wrong


class TableLayout(TypedDict):
    """What each column of a task's table is used for."""

    text: list[str]  # the columns that become passages
    fields: dict[str, str]  # the columns that become fields, each with its kind: text, number or datetime
    label: str
    label_separators: str  # the characters between several labels in one cell
    wording: NotRequired[str]  # the column with each row's question or claim


class Task(TypedDict):
    decision: DecisionFields  # the fields that all of the task's requests share
    varying: list[str]  # the names of the fields that each request supplies itself
    columns: NotRequired[TableLayout]  # only for a task that was learned from a table
    calibration: NotRequired[Calibration]


Tasks = dict[str, Task]


class Request(NamedTuple):
    """A request with its gaps filled in from its task. Its context and decision have not been checked yet."""

    context: object
    decision: DecisionFields
    task: str | None


def same_field(one: object, other: object) -> bool:
    """Compares a field of two decisions. Options must be in the same order, and a list equals a map onto itself."""

    def ordered(value: object) -> object:
        if isinstance(value, Mapping):
            return list(value.items())
        return [(item, item) for item in value] if isinstance(value, list | tuple) else value

    return ordered(one) == ordered(other)


def fits_task(decision: object, task: Task) -> bool:
    """Whether the decision has all the fields that the task fixes. The network never sees a unit, so that is free."""
    return isinstance(decision, Mapping) and all(
        same_field(decision.get(name), value) for name, value in task["decision"].items() if name != "unit"
    )


def matching_task(decision: object, tasks: Tasks, name: str | None) -> str | None:
    """The task whose calibration applies to a request that brings its own decision, if there is one."""
    if name is not None:
        return name if name in tasks and fits_task(decision, tasks[name]) else None
    # A task whose question or options differ by row would fit unrelated requests too, so it applies only when named.
    # A verify task always asks the same thing, whether the context supports the claim, so it needs no name.
    matches = [key for key, task in tasks.items() if set(task["varying"]) <= {"claim"} and fits_task(decision, task)]
    return matches[0] if len(matches) == 1 else None


def _only_task(tasks: Tasks) -> str:
    if not tasks:
        raise RequestError('this model has no saved task, so a request needs a "decision"')
    if len(tasks) > 1:
        raise RequestError(f'a request needs a "decision", or a "task" out of {", ".join(tasks)}')
    return next(iter(tasks))


def context_of_row(row: Mapping[str, object], columns: TableLayout) -> dict[str, object]:
    """A table's row as a context: text columns become passages, the others fields."""
    if missing := [name for name in (*columns["text"], *columns["fields"]) if name not in row]:
        raise RequestError(f'a request needs a "context", or the columns {", ".join(missing)}')
    fields = [
        {"key": name, "kind": "text", "value": "null"}
        if row[name] is None
        else {"key": name, "kind": kind, "value": row[name]}
        for name, kind in columns["fields"].items()
    ]
    return {"passages": [row[name] or "" for name in columns["text"]], "fields": fields}


def resolve_request(request: object, tasks: Tasks, task_name: str | None = None) -> Request:
    """Completes a request from its task, and names that task if there is one."""
    if isinstance(request, str):
        request = {"context": request}
    if not isinstance(request, Mapping):
        raise RequestError(f"a request must be a text or an object, not {type(request).__name__}")
    name, decision = request.get("task", task_name), request.get("decision")
    if name is not None and not isinstance(name, str):
        raise RequestError(f"task must be a name, not {type(name).__name__}")
    if decision is None:
        name = name or _only_task(tasks)
        if name not in tasks:
            raise RequestError(f"this model has no task {name!r}; it has {', '.join(tasks) or 'none'}")
        decision = tasks[name]["decision"] | {key: request[key] for key in tasks[name]["varying"] if key in request}
    else:
        name = matching_task(decision, tasks, name)
    if "context" in request:
        return Request(request["context"], decision, name)
    if name is None or "columns" not in tasks[name]:
        raise RequestError('a request needs a "context"')
    return Request(context_of_row(request, tasks[name]["columns"]), decision, name)
