"""What a trained MIMIR's card says about its tasks, and the examples that use them.

All of it comes from the tasks in the config. No training row is quoted, since a card is published.
"""

import re
from pathlib import Path

from triptych.decisions.data.stand_ins import stand_in_request
from triptych.decisions.measuring.task_calibration import describe
from triptych.files.writing import write_text
from triptych.hub.cards import WEIGHTS_HEADING, Purpose, as_code, as_python, as_text
from triptych.hub.repository import CARD
from triptych.mimir import pipeline_tasks
from triptych.mimir.configuration_mimir import MimirConfig
from triptych.mimir.pipeline_tasks import ROUNDING_CONDITIONS, Calibration, Conditions, Task, Tasks, fixed_options
from triptych.mimir.processing_requests import FIELDS

BEGIN, END = "<!-- `triptych mimir calibrate` rewrites the lines from here -->", "<!-- to here -->"
_TASKS_BLOCK = re.compile(f"^{re.escape(BEGIN)}$.*?^{re.escape(END)}$", re.MULTILINE | re.DOTALL)
LONGEST_OPEN_LIST = 20  # a longer list of options is folded away
MOST_LABELS_SPELLED = 10  # an example reads a longer list from the config
MOST_EXAMPLES = 3  # each is for one task
DERIVED = """## What is derived from the training rows

This repository holds no training row. From the rows come the weights; the names of the columns and the labels; an \
estimate's range, rounded outwards; the edges of the bins for numbers and dates, which follow means of at least ten \
values; and the calibration's counts. With the match path, so do each column's mean and spread, and each option's \
count and mean vector. An option with a single row has that row's vector, which says what the row was about. A table \
model has a hash of each category that five rows share, and trees whose cuts lie between the rows' values."""
WHAT_IT_DOES = {
    "choice": "picks one option, or none",
    "multi_choice": "picks every option that applies",
    "yes_no": "answers yes or no",
    "verify": "says whether the context supports a claim, contradicts it, or has not enough information",
    "rank": "ranks candidates",
    "rate": "gives a rating",
    "estimate": "estimates a number",
}
CELL_KINDS = {"text": "text", "number": "a number", "datetime": "a date"}


def _option_list(task: Task) -> list[str]:
    options = fixed_options(task)
    if not options:
        return []
    kind = task["decision"]["type"]
    heading = f"Its {len(options):,} {FIELDS[kind][1]}" + (", from the lowest up" if kind == "rate" else "")
    items = "\n".join(
        f"- {as_code(name)}" + ("" if text in (name, name.replace("_", " ")) else f": {as_code(text)}")
        for name, text in options.items()
    )
    if len(options) > LONGEST_OPEN_LIST:
        return [f"<details><summary>{heading}</summary>", items, "</details>"]
    return [f"{heading}:", items]


def _what_it_does(task: Task) -> str:
    decision = task["decision"]
    sentences = [f"The model {WHAT_IT_DOES[decision['type']]}."]
    if "question" in decision:
        sentences.append(f"Its question is {as_code(decision['question'])}.")
    if "low" in decision and "high" in decision:
        unit = f", in {as_code(decision['unit'])}" if decision.get("unit") else ""
        sentences.append(f"Its answers lie between {decision['low']:g} and {decision['high']:g}{unit}.")
    if task["varying"]:
        sentences.append(f"Each request brings its own {' and '.join(map(as_code, task['varying']))}.")
    if layout := task.get("columns"):
        kinds = dict.fromkeys(layout["text"], "text") | layout["fields"]
        if columns := [f"{as_code(name)} ({CELL_KINDS[kind]})" for name, kind in kinds.items()]:
            sentences.append(f"It reads the column{'s' if len(columns) > 1 else ''} {', '.join(columns)}.")
    return " ".join(sentences)


def _promise(fitted: Calibration | None, now: Conditions | None) -> str:
    """A calibration is void once the model has changed. But each may have its own precision and backend."""
    if fitted is None or (
        now and set(pipeline_tasks.changed_conditions(fitted["fitted_on"], now)) - ROUNDING_CONDITIONS
    ):
        return "**Not calibrated.** Every answer has the status `uncalibrated`, and no error rate is promised."
    rows, conditions = fitted["temperature_rows"] + fitted["threshold_rows"], fitted["fitted_on"]
    return "**Calibrated** " + as_text(
        f"on {rows:,} rows, in {conditions.get('arithmetic', conditions['precision'])}. {describe(fitted)} "
        f"The prediction set or interval holds the label for {100 * fitted['coverage']:g}% of such rows."
    )


def _tasks_block(tasks: Tasks, conditions: Conditions | None = None) -> str:
    paragraphs = [BEGIN]
    for name, task in tasks.items():
        promise = _promise(task.get("calibration"), conditions)
        paragraphs += [f"## The task {as_code(name)}", _what_it_does(task), *_option_list(task), promise]
    return "\n\n".join([*paragraphs, END])


def _example(pipeline_task: str, variable: str, lines: list[str]) -> str:
    load = f'{variable} = pipeline("{pipeline_task}", model=repo, trust_remote_code=True)'
    return "\n".join(["```python", "from transformers import pipeline", "", 'repo = "mimir"', load, *lines, "```"])


def _decide_lines(name: str, task: Task, has_match_path: bool) -> list[str]:
    scope = ', result["out_of_scope"]' if has_match_path else ""
    # The task is named even where it is the only one, since `calibrate` can add another.
    lines = [
        f"result = decide({as_python(stand_in_request(task))}, task_name={as_python(name)})",
        f'print(result["answer"], result["confidence"], result["status"]{scope})',
    ]
    if first := next(iter(fixed_options(task)), None):
        lines.append(f'print(result["probabilities"][{as_python(first)}])')
    return lines


def _classifier_example(name: str, task: Task) -> list[str]:
    """Only for a task that picks options for one text, which is all that this pipeline takes."""
    request, kind, options = stand_in_request(task), task["decision"]["type"], list(fixed_options(task))
    if not isinstance(request, str) or kind not in ("choice", "multi_choice"):
        return []
    from_config = f'list(classify.model.config.tasks[{as_python(name)}]["decision"]["options"])'
    each_alone = ", multi_label=True" if kind == "multi_choice" else ""
    lines = [
        f"labels = {as_python(options) if len(options) <= MOST_LABELS_SPELLED else from_config}",
        f"print(classify({as_python(request)}, candidate_labels=labels{each_alone}))",
    ]
    pipeline_task = "zero-shot-classification"
    return [f"It is also a standard `{pipeline_task}` pipeline:", _example(pipeline_task, "classify", lines)]


def _use(tasks: Tasks, has_match_path: bool) -> str:
    shown = list(tasks.items())[:MOST_EXAMPLES]
    lines = [line for name, task in shown for line in _decide_lines(name, task, has_match_path)]
    classify = next(filter(None, (_classifier_example(name, task) for name, task in shown)), [])
    return "\n\n".join([_example("decide", "decide", lines), *classify])


def purpose_of(config: MimirConfig) -> Purpose:
    """The parts of the card that a trained model's tasks decide."""
    tasks: Tasks = config.tasks or {}
    question = next(iter(tasks.values()))["decision"].get("question") if len(tasks) == 1 else None
    title = f"MIMIR: {as_text(question or ', '.join(tasks))}"
    return Purpose(title, f"{_tasks_block(tasks)}\n\n{DERIVED}", _use(tasks, config.match is not None))


def refresh_card(folder: Path, tasks: Tasks, conditions: Conditions) -> None:
    """After a calibration, brings the card's account of the tasks up to date. The rest of the card is the user's.

    A card without that account gets it before its Weights section. One that has neither is not ours, and stays.
    """
    if not (folder / CARD).is_file():
        return
    card, block = (folder / CARD).read_text(encoding="utf-8-sig"), _tasks_block(tasks, conditions)
    updated, found = _TASKS_BLOCK.subn(lambda _: block, card, count=1)
    if not found:
        updated = WEIGHTS_HEADING.sub(lambda _: f"{block}\n\n", card, count=1)
    if updated != card:
        write_text(folder / CARD, updated)
