"""Tasks that come from --options or from JSON Lines, and how a new task or option joins those of a model."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import count

from triptych.decisions.data.labels import new_options
from triptych.decisions.data.rows import Row
from triptych.decisions.settings import Question
from triptych.errors import UserError, checking
from triptych.files.text import read_lines
from triptych.mimir.pipeline_tasks import DecisionFields, Task, Tasks, fits_task, fixed_options, same_field
from triptych.mimir.processing_context import RequestError
from triptych.mimir.processing_requests import FIELDS, NETWORK_TYPES, VERDICTS, parse_decision, resolve_request
from triptych.options import FileOptions

ROWS_OF_A_FIXED_TASK = 10  # decisions with fewer rows than this each, on average, are one task whose wording varies

logger = logging.getLogger(__name__)


def option_texts(ids: Sequence[str]) -> dict[str, str]:
    texts = [name.replace("_", " ") for name in ids]  # the encoder knows words better than identifiers
    return dict(zip(ids, texts if len(set(texts)) == len(ids) and all(map(str.strip, texts)) else ids))


def options_given(asked: Question, files: FileOptions) -> dict[str, str]:
    """Each option's text by its id, from whichever of the three flags has them."""
    if sum(map(bool, (asked.options, asked.options_file, asked.levels))) > 1:
        raise UserError("--options, --options-file and --levels each list the answers; give one of them")
    listed = asked.options or asked.levels
    parts = [(item, "", listed[item]) if isinstance(listed, Mapping) else item.partition("=") for item in listed]
    if asked.options_file:
        lines = [line.strip() for line in read_lines(asked.options_file, files.encoding) if line.strip()]
        parts = [line.partition("\t") for line in dict.fromkeys(lines)]
        if len(parts) < len(lines):
            logger.info("%d lines of %s repeat an earlier one.", len(lines) - len(parts), asked.options_file)
        if not parts:
            raise UserError(f"{asked.options_file} lists no options")
    texts = option_texts([name for name, _, _ in parts])
    if len(texts) < len(parts):
        raise UserError(f"the option {Counter(name for name, _, _ in parts).most_common(1)[0][0]!r} is named twice")
    return texts | {name: description.strip() for name, _, description in parts if description.strip()}


def task_of_question(asked: Question, default_question: str, files: FileOptions) -> Task:
    """With no options it is a yes_no, with options a choice, and with levels a rating, unless the type is given."""
    options = options_given(asked, files)
    kind = asked.type or ("rate" if asked.levels else "choice" if options else "yes_no")
    wording, *others = FIELDS[kind]
    if kind == "estimate":
        raise UserError("an estimate needs training on labels; to ask without any, give it --levels")
    if bool(options) != bool(others):
        raise UserError(f"the type {kind} needs --options" if others else f"the type {kind} takes no options")
    if not options and not asked.question:
        raise UserError(f"the type {kind} needs --question")
    decision = {"type": kind, wording: asked.question or default_question} | dict.fromkeys(others, options)
    with checking(refusal=RequestError):
        parse_decision(decision)
    return Task(decision=decision, varying=[])


def _task_of(rows: Sequence[Row]) -> Task:
    """The fields that all of the rows' decisions share are the task's, and the others vary."""
    first = rows[0].decision
    if any(row.decision["type"] != first["type"] for row in rows):
        raise UserError(f"{rows[0].where}: this row's task also has rows of another type; a task has one type")
    fields = FIELDS[first["type"]]
    shared = [key for key in fields if key != "claim" and all(same_field(r.decision[key], first[key]) for r in rows)]
    decision = {name: first[name] for name in ("type", *shared, "unit") if name in first}
    return {"decision": decision, "varying": [name for name in fields if name not in shared]}


def assign_tasks(rows: Sequence[Row], tasks: Tasks, default: str | None) -> Tasks:
    """Gives every row a task, and returns `tasks` with the new ones. Those with no name get that of their type."""
    tasks = dict(tasks)
    named: dict[str, list[Row]] = defaultdict(list)
    unnamed: dict[str, dict[Hashable, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in (row for row in rows if row.task is None):
        kind, name = row.decision["type"], row.given.get("task") or default
        if not isinstance(name, str):
            # Rows are grouped by their decision. Every claim is a decision of its own, so all claims go together.
            unnamed[kind][None if kind == "verify" else row.record.decision].append(row)
        elif name in tasks and not fits_task(row.decision, tasks[name]):
            raise UserError(f"{row.where}: the decision differs from that of the saved task {name!r}")
        else:
            named[name].append(row)
    for name, members in named.items():
        tasks.setdefault(name, _task_of(members))
    for kind, by_decision in unnamed.items():
        groups = list(by_decision.values())
        if sum(map(len, groups)) < ROWS_OF_A_FIXED_TASK * len(groups):
            groups = [[row for group in groups for row in group]]
        for members in groups:
            # Rows like those that made an earlier run's task of this name go on with it.
            task, names = _task_of(members), (kind if number == 1 else f"{kind}_{number}" for number in count(1))
            alike = (name for name in names if tasks.setdefault(name, task)["varying"] == task["varying"])
            name = next(name for name in alike if fits_task(task["decision"], tasks[name]))
            named[name] += members
    for name, members in named.items():
        for row in members:
            row.task = name
    return tasks


def _option_texts_read(task: Task) -> set[str]:
    implied = {"yes_no": ("no", "yes"), "verify": VERDICTS.values()}
    return set(implied.get(task["decision"]["type"], fixed_options(task).values()))


def _look_alike(one: Task, other: Task) -> bool:
    """Whether the match path would take them for one task. It goes by the question and the options."""
    kinds = {NETWORK_TYPES[task["decision"]["type"]].replace("binary", "categorical") for task in (one, other)}
    questions = {(task.get("tag"), task["decision"].get("question")) for task in (one, other)}
    options = _option_texts_read(one), _option_texts_read(other)
    if len(kinds) > 1 or len(questions) > 1:
        return False
    have_both = all(options) or ("question" not in one["decision"] and any(options))
    return bool(options[0] & options[1]) if have_both else True


def told_apart(tasks: Tasks, trained: Sequence[str], saved: Tasks) -> Tasks:
    """Gives a tag to each task about to be `trained` that the match path would otherwise take for another."""
    tasks = dict(tasks)
    others = [name for name in tasks if name not in trained]
    for name in sorted(trained, key=lambda name: name not in saved):
        twin = next((other for other in others if _look_alike(tasks[name], tasks[other])), None)
        if twin and "question" in tasks[name]["decision"]:
            tasks[name] = tasks[name] | {"tag": name}
        elif twin and name not in saved:
            raise UserError(
                f"the tasks {twin!r} and {name!r} are of one type, and each row has its own wording, so the model "
                f"could not tell them apart; train these rows with --task {twin}, or as a model of their own"
            )
        others.append(name)
    return tasks


def can_grow(task: Task | None) -> bool:
    return task is not None and task["decision"]["type"] in ("choice", "multi_choice") and not task["varying"]


def grown(name: str, task: Task, offered: Mapping[str, str]) -> DecisionFields:
    """The task's decision, with those of the `offered` options that it lacks after its own."""
    options = fixed_options(task)
    if not (new := {option: text for option, text in offered.items() if option not in options}):
        return task["decision"]
    logger.info("The task %r keeps its %d options, and gains %s.", name, len(options), ", ".join(map(repr, new)))
    return task["decision"] | {"options": options | new}


def grown_by_objects(tasks: Tasks, objects: Iterable[tuple[str, object]], default: str | None) -> Tasks:
    """A row adds its label if it has no decision, and its options if it lists the task's and more.

    Each object comes with its place in the file.
    """
    offered: dict[str, dict[str, str]] = {name: {} for name, task in tasks.items() if can_grow(task)}
    written: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for where, given in objects if offered else ():
        try:
            request = resolve_request(given, tasks, default)
            parsed = parse_decision(request.decision)
        except RequestError:
            continue  # it is reported, with its line, when the rows are read
        row, options = given if isinstance(given, Mapping) else {}, dict(zip(parsed.ids, parsed.texts))
        if request.task in offered and "decision" not in row:
            labels = row["label"] if isinstance(row.get("label"), list) else [row.get("label")]
            written[request.task] += [(label, where) for label in labels if isinstance(label, str)]
        for name in offered if request.task is None else ():
            saved, old = tasks[name]["decision"], list(fixed_options(tasks[name]).items())
            asks_the_same = all(request.decision.get(field) == saved[field] for field in ("type", "question"))
            if asks_the_same and list(options.items())[: len(old)] == old and row.get("task", default) in (None, name):
                offered[name] |= options
    tasks = dict(tasks)
    for name, options in offered.items():
        options |= option_texts(new_options(written[name], [*fixed_options(tasks[name]), *options]))
        tasks[name] = tasks[name] | {"decision": grown(name, tasks[name], options)}
    return tasks
