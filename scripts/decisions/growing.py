"""Adds a training file's new labels to the options of a saved task, so that the old options stay."""

import logging
from collections.abc import Iterable, Mapping

from triptych.decisions.asking import option_texts
from triptych.mimir.decisions import parse_decision
from triptych.mimir.errors import RequestError
from triptych.mimir.resolving import resolve_request
from triptych.mimir.tasks import Task, Tasks

logger = logging.getLogger(__name__)


def can_grow(task: Task | None) -> bool:
    return task is not None and task["decision"]["type"] in ("choice", "multi_choice") and not task["varying"]


def _options(decision: Mapping[str, object]) -> dict[str, str]:
    parsed = parse_decision(decision)
    return dict(zip(parsed.ids, parsed.texts))


def grown(name: str, task: Task, offered: Mapping[str, str]) -> Task:
    """`offered` maps ids to texts. Those that the task lacks are added after its own."""
    options = _options(task["decision"])
    if not (new := {option: text for option, text in offered.items() if option not in options}):
        return task
    logger.info("The task %r keeps its %d options, and gains %s.", name, len(options), ", ".join(map(repr, new)))
    larger = task.copy()
    larger["decision"] = task["decision"] | {"options": options | new}
    return larger


def grown_by_objects(tasks: Tasks, objects: Iterable[object], default: str | None) -> Tasks:
    """For JSON Lines. A row adds its label if it has no decision, and its options if it lists the task's and more."""
    offered: dict[str, dict[str, str]] = {name: {} for name, task in tasks.items() if can_grow(task)}
    for given in objects if offered else ():
        try:
            request = resolve_request(given, tasks, default)
            options = _options(request.decision)
        except RequestError:
            continue  # it is reported, with its line, when the rows are read
        row = given if isinstance(given, Mapping) else {}
        if request.task in offered and "decision" not in row:
            labels = row["label"] if isinstance(row.get("label"), list) else [row.get("label")]
            offered[request.task] |= option_texts([text for text in labels if isinstance(text, str) and text.strip()])
        for name in offered if request.task is None else ():
            saved = tasks[name]["decision"]
            asks_the_same = all(request.decision.get(field) == saved[field] for field in ("type", "question"))
            starts_the_same = list(options.items())[: len(saved["options"])] == list(_options(saved).items())
            if asks_the_same and starts_the_same and row.get("task", default) in (None, name):
                offered[name] |= options
    return tasks | {name: grown(name, tasks[name], options) for name, options in offered.items()}
