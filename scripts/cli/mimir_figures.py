"""What `mimir train` and `eval` print: the figures, and then each task's tables of options and of confused pairs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from triptych.cli.terminal import one_line, print_figures

if TYPE_CHECKING:
    from triptych.decisions.measuring.metrics import Metrics

OPTION_COLUMNS = ("option", "label", "answer")  # the other columns hold numbers


def _shown(column: str, value: object) -> str:
    if value is None:
        return "(none applies)" if column in OPTION_COLUMNS else "-"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4f}" if isinstance(value, float) else one_line(value)


def _print_table(title: str, rows: Sequence[Mapping[str, object]], indent: str) -> None:
    if not rows:
        return
    header = list(rows[0])
    lines = [header, *([_shown(column, row[column]) for column in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    print(f"\n{indent}{title}:")
    sides = ["<" if column in OPTION_COLUMNS else ">" for column in header]
    for line in lines:
        print(f"{indent}  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths)))


def print_classes(task: str, classes: Sequence[Mapping[str, object]]) -> None:
    _print_table(f"classes of {one_line(task)}, on the rows that calibrated it", classes, "")


def print_report(metrics: Metrics, indent: str = "") -> None:
    print_figures({name: value for name, value in metrics.items() if not isinstance(value, list | dict)}, indent=indent)
    weakest_first = sorted(metrics.get("options", ()), key=lambda row: (row["f1"] is None, row["f1"] or 0))
    _print_table("options, the weakest first", weakest_first, indent)
    _print_table("most confused", metrics.get("confusions", ()), indent)
    for task, classes in metrics.get("classes", {}).items():
        print_classes(task, classes)
    if "tasks" in metrics:
        print("tasks:")
        for name, figures in metrics["tasks"].items():
            print(f"  {one_line(name)}:")
            print_report(figures, "    ")
