"""The columns that `--out` adds to a table, and how to know them again.

A question's *answer column* is followed by its *remarks*. The last of them, `answered_by`, repeats the model's answer,
as in `model: billing`. So a cell that someone has corrected since can be told from the model's own.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from triptych.decisions.data.labels import as_cell, label_key
from triptych.decisions.data.review_files import spelled
from triptych.files.tables import column_key

ANSWER = "answer"  # the answer column of a question that has no name
REMARKS = ("confidence", "status", "error", "answered_by")
OURS = "model_"  # goes before a name that the table has already


def _remark(answer_column: str, role: str) -> str:
    return answer_column.removesuffix(ANSWER) + role if answer_column.endswith(ANSWER) else f"{answer_column}_{role}"


def written_columns(names: Sequence[str], answer_column: str) -> dict[str, str]:
    """The columns by their role, if `--out` wrote this answer column. Otherwise there are none."""
    keys, last = list(map(column_key, names)), column_key(_remark(answer_column, "answered_by"))
    if column_key(answer_column) not in keys or last not in keys:
        return {}
    span = names[keys.index(column_key(answer_column)) : keys.index(last) + 1]
    patterns = {role: f"({OURS})*{re.escape(column_key(_remark(answer_column, role)))}" for role in REMARKS}
    found = {role: name for role in REMARKS for name in span if re.fullmatch(patterns[role], column_key(name))}
    return {ANSWER: span[0]} | found if "confidence" in found else {}


def columns_to_write(names: Sequence[str], name: str, label: str | None, roles: Iterable[str]) -> dict[str, str]:
    """The columns by their role. Those of the `label` are used again if `--out` wrote them, and never any others."""
    taken, written = set(map(column_key, names)), written_columns(names, label) if label else {}

    def free(wanted: str, *remarks: str) -> str:
        choices = (OURS * times + wanted for times in count())
        return next(c for c in choices if taken.isdisjoint(map(column_key, [c, *(_remark(c, r) for r in remarks)])))

    answer = written.get(ANSWER) or free(name, "confidence", "answered_by")
    return {ANSWER: answer} | {role: free(_remark(answer, role)) for role in REMARKS if role in roles} | written


def _by_model(answer: object) -> str:
    return f"model: {spelled(as_cell(answer))}"


def is_models_own(answer: object, answered_by: object) -> bool:
    """Excel saves `true` as `TRUE`, so the case does not count."""
    return label_key(_by_model(answer)).casefold() == label_key(answered_by).casefold()


def cells_of(result: Mapping[str, object], for_table: bool) -> dict[str, object]:
    """By their role."""
    if "error" in result:
        return {"error": result["error"]}
    answer = result["answer"]
    cells = {
        ANSWER: as_cell(answer) if for_table else answer,
        "confidence": result["confidence"],
        "answered_by": result.get("answered_by") or _by_model(answer),
    }
    return cells | ({"status": result["status"]} if result["status"] in ("decided", "deferred") else {})
