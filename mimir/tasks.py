"""Saved tasks, which let a request leave its decision out and say which calibration it falls under.

`config.tasks` maps a name to:
    decision     the fields that every row of the task shares
    varying      the fields that differ by row
    columns      for a task that came from a table: its text columns, and the kind of each field column
    calibration  once fitted
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Request(NamedTuple):
    context: Any
    decision: Any
    task: str | None


def fits_task(decision: Any, task: Mapping[str, Any]) -> bool:
    """Order counts for options too, since levels are ordered and a map's order is the network's."""

    def ordered(value: Any) -> Any:
        if isinstance(value, Mapping):
            return list(value.items())
        return [(item, item) for item in value] if isinstance(value, list | tuple) else value

    return isinstance(decision, Mapping) and all(
        ordered(decision.get(name)) == ordered(value) for name, value in task["decision"].items() if name != "unit"
    )


def matching_task(decision: Any, tasks: Mapping[str, Any], name: str | None) -> str | None:
    """The named task if the decision fits it; with no name, the one task whose fixed wording it has."""
    if name is not None:
        return name if name in tasks and fits_task(decision, tasks[name]) else None
    # A claim is data, as a context is. Any other varying wording could be any question, so it must be named.
    matches = [key for key, task in tasks.items() if set(task["varying"]) <= {"claim"} and fits_task(decision, task)]
    return matches[0] if len(matches) == 1 else None


def _only_task(tasks: Mapping[str, Any]) -> str:
    if not tasks:
        raise ValueError('this model has no saved task, so a request needs a "decision"')
    if len(tasks) > 1:
        raise ValueError(f'a request needs a "decision", or a "task" out of {", ".join(tasks)}')
    return next(iter(tasks))


def context_of_row(row: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """A table's row as a context: text columns become passages, the others fields."""
    if missing := [name for name in (*columns["text"], *columns["fields"]) if name not in row]:
        raise ValueError(f'a request needs a "context", or the columns {", ".join(missing)}')
    fields = [
        {"key": name, "kind": "text", "value": "null"}
        if row[name] is None
        else {"key": name, "kind": kind, "value": row[name]}
        for name, kind in columns["fields"].items()
    ]
    return {"passages": [row[name] or "" for name in columns["text"]], "fields": fields}


def resolve_request(request: Any, tasks: Mapping[str, Any], task_name: str | None = None) -> Request:
    """Completes a request from its task, and names that task if there is one."""
    if isinstance(request, str):
        request = {"context": request}
    if not isinstance(request, Mapping):
        raise ValueError(f"a request must be a text or an object, not {type(request).__name__}")
    name, decision = request.get("task", task_name), request.get("decision")
    if name is not None and not isinstance(name, str):
        raise ValueError(f"task must be a name, not {type(name).__name__}")
    if decision is None:
        name = name or _only_task(tasks)
        if name not in tasks:
            raise ValueError(f"this model has no task {name!r}; it has {', '.join(tasks) or 'none'}")
        decision = tasks[name]["decision"] | {key: request[key] for key in tasks[name]["varying"] if key in request}
    else:
        name = matching_task(decision, tasks, name)
    if "context" in request:
        return Request(request["context"], decision, name)
    if name is None or "columns" not in tasks[name]:
        raise ValueError('a request needs a "context"')
    return Request(context_of_row(request, tasks[name]["columns"]), decision, name)
