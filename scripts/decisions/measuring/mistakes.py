"""The rows that a model got wrong, in the order in which to check their labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from triptych.decisions.data.labels import NONE_APPLIES, unknown_names
from triptych.decisions.measuring.judging import Judged, as_number, plausibility
from triptych.mimir.processing_requests import FIELDS

COLUMNS = ("line", "id", "label", "answer", "doubt", "status")  # every file has these, even one with no rows


def doubt(item: Judged) -> float:
    """How firmly the model rejects a wrong row's label, from 0 to 1.

    A hard row leaves a model torn between the label and its answer. A mislabelled row is usually an easy one, so the
    model is sure of an answer that the label contradicts. Hence the measure is the answer's lead over the label.
    """
    decision, result, label = item.row.record.decision, item.result, item.row.label
    if decision.type == "estimate":
        beyond_label = max(0.0, plausibility(decision, np.array(result["histogram"]), label))
        return 1 - 2 * beyond_label
    if unknown_names(decision, label):
        return 1.0
    chances = [result["probabilities"].get(option, 0.0) for option in decision.ids]
    if decision.type == "multi_choice":  # each option is a yes or no of its own, and the worst one counts
        right = decision.label_indices(label)
        return max(1 - 2 * chance if index in right else 2 * chance - 1 for index, chance in enumerate(chances))
    probabilities = np.array([*chances, result.get("none_probability", 0.0)])
    return float(probabilities.max()) - plausibility(decision, probabilities, label)


def _miss(item: Judged) -> float:
    """How far off an estimate is, as a share of its range. It orders the labels that the model rules out alike."""
    decision = item.row.record.decision
    if decision.type != "estimate":
        return 0.0
    return abs(as_number(item.result["answer"]) - as_number(item.row.label)) / (decision.high - decision.low)


def _asked(item: Judged) -> dict[str, object]:
    """The row's task, wording and options, under one set of names for all types."""
    row = item.row
    wording, *others = FIELDS[row.decision["type"]]
    options = row.decision[others[0]] if len(others) == 1 else None
    return {"task": row.task, "question": row.decision[wording], "options": options}


def _spelled(value: object, for_table: bool) -> object:
    """In a table, an empty cell would mean that the row has no label."""
    return NONE_APPLIES if for_table and value in (None, []) else value


def mistake_rows(judged: Sequence[Judged], for_table: bool = False) -> list[Mapping[str, object]]:
    """One row for each wrong answer, the likeliest label mistake first.

    The task, the question and the options are included only if they differ between rows.
    """
    asked = list(map(_asked, judged))
    differing = [name for name in asked[0] if any(fields[name] != asked[0][name] for fields in asked)]
    wrong = [item for item in judged if item.wrong]
    written: list[Mapping[str, object]] = []
    for item in sorted(wrong, key=lambda item: (-doubt(item), -_miss(item))):
        row, result, _ = item
        label, answer = (_spelled(value, for_table) for value in (row.label, result["answer"]))
        values = (row.line, row.value_at("id"), label, answer, round(doubt(item), 4), result["status"])
        written.append(
            dict(zip(COLUMNS, values))
            | {name: value for name, value in result.items() if name == "out_of_scope"}
            | {name: value for name, value in _asked(item).items() if name in differing}
            | {"context": "\n".join(segment.text for segment in row.record.segments)}
        )
    return written
