"""Requests of a task's shape, with words of ours in place of a row's."""

from triptych.mimir.pipeline_tasks import Task

STAND_IN_FIELDS: dict[str, object] = {
    "question": "Your question",
    "claim": "Your claim",
    "options": ["one option", "another option"],
    "candidates": ["one candidate", "another candidate"],
    "levels": ["low", "middle", "high"],
}
STAND_IN_CELLS = {"number": 1, "datetime": "2026-01-31"}


def stand_in_request(task: Task) -> object:
    decision = task["decision"]
    # An estimate's two bounds may vary one at a time.
    low = decision.get("low", decision.get("high", 100) - abs(decision.get("high", 100)) - 1)
    stand_ins = STAND_IN_FIELDS | {"low": low, "high": low + abs(low) + 100}
    own = {name: stand_ins[name] for name in task["varying"]}
    layout = task.get("columns")
    if layout is None:
        return {"context": "Your text", **own} if own else "Your text"
    row = {name: f"Your {name.replace('_', ' ')}" for name in (*layout["text"], *layout["fields"])}
    typed = {name: STAND_IN_CELLS[kind] for name, kind in layout["fields"].items() if kind in STAND_IN_CELLS}
    wording = {layout["wording"]: own[task["varying"][0]]} if "wording" in layout else {}
    return next(iter(row.values())) if len(row) == 1 and not layout["fields"] and not wording else row | typed | wording
