"""The `triptych mimir` commands."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from triptych.cli.ask_command import add_output, run_decide
from triptych.cli.flags import Commands, add_command, add_placement, read_options, run_function
from triptych.cli.terminal import one_line, print_figures, print_json
from triptych.decisions.settings import Guarantee, Question, Recipe, TableTask
from triptych.options import ConfigOptions, FileOptions, RunOptions

SUMMARY = "train, calibrate and use the decision model"
OPTION_COLUMNS = ("option", "label", "answer")  # of the tables of figures; the other columns hold numbers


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


def _print_classes(task: str, classes: Sequence[Mapping[str, object]]) -> None:
    _print_table(f"classes of {one_line(task)}, on the rows that calibrated it", classes, "")


def _print_report(metrics: Mapping[str, Any], indent: str = "") -> None:
    print_figures({name: value for name, value in metrics.items() if not isinstance(value, list | dict)}, indent=indent)
    weakest_first = sorted(metrics.get("options", ()), key=lambda row: (row["f1"] is None, row["f1"] or 0))
    _print_table("options, the weakest first", weakest_first, indent)
    _print_table("most confused", metrics.get("confusions", ()), indent)
    for task, classes in metrics.get("classes", {}).items():
        _print_classes(task, classes)
    if "tasks" in metrics:
        print("tasks:")
        for name, figures in metrics["tasks"].items():
            print(f"  {one_line(name)}:")
            _print_report(figures, "    ")


def _train(arguments: Namespace) -> None:
    _print_report(run_function("decisions.training:train", arguments))


def _calibrate(arguments: Namespace) -> None:
    calibrations = run_function("decisions.calibration:calibrate", arguments)
    from triptych.decisions.measuring.task_calibration import describe

    for task, calibration in calibrations.items():
        print(one_line(f"{task}: {describe(calibration)}"))
        _print_classes(task, calibration.get("classes", ()))


def _evaluate(arguments: Namespace) -> None:
    metrics = run_function("decisions.evaluation:evaluate", arguments, **vars(read_options(arguments, Question)))
    (print_json if arguments.json else _print_report)(metrics)


def _suggest(arguments: Namespace) -> None:
    if arguments.random is not None:
        arguments.count, arguments.at_random = arguments.random, True
    suggestions = run_function("decisions.suggesting:suggest", arguments, **vars(read_options(arguments, Question)))
    if arguments.out is not None:
        return print(f"Wrote {len(suggestions)} rows to {one_line(arguments.out)}")
    for suggestion in suggestions:
        print_json(suggestion)


def _import(arguments: Namespace) -> None:
    print(f"Wrote {one_line(run_function('decisions.importing:import_release', arguments))}")


def add_commands(commands: Commands) -> None:
    summary = "train on a table or JSON Lines, with labels or without"
    groups = TableTask, Recipe, Guarantee, RunOptions, FileOptions, ConfigOptions
    train = add_command(commands, "train", summary, _train, *groups)
    train.add_argument("data", metavar="DATA")
    train.add_argument("--out", required=True, metavar="DIR")
    start = train.add_mutually_exclusive_group()
    start.add_argument("--encoder", metavar="ID", help="a pretrained ModernBERT (default: granite-embedding-small)")
    start.add_argument("--from", dest="start", metavar="DIR", help="a MIMIR model to go on training")
    train.add_argument("--eval", dest="eval_data", metavar="DATA", help="rows to measure the result on")

    calibrate = add_command(commands, "calibrate", "fit when to decide or defer", _calibrate, Guarantee, FileOptions)
    decide = add_command(commands, "decide", "answer requests, as JSON Lines", run_decide, Question, FileOptions)
    evaluate = add_command(commands, "eval", "measure a model on labelled rows", _evaluate, Question, FileOptions)
    suggest = add_command(commands, "suggest", "pick the rows most worth labelling", _suggest, Question, FileOptions)
    for parser in (calibrate, decide, evaluate, suggest):
        parser.add_argument("folder" if parser is calibrate else "model", metavar="DIR")
        add_placement(parser, "the calibration's, or float32", "the calibration's, or torch")
    for parser in (train, calibrate, decide, evaluate, suggest):
        parser.add_argument("--task", metavar="NAME", help="the task of rows that name none")
    for parser in (calibrate, evaluate):
        parser.add_argument("data", metavar="DATA")
        parser.add_argument("--label", metavar="COLUMN", help="a table's label column, if not the saved one")
    calibrate.add_argument("--group", metavar="COLUMN", help="marks related rows (default: the one of training)")
    add_output(decide)
    decide.add_argument("input", metavar="INPUT", help="JSON Lines (- for standard input), a table, or a .txt file")
    evaluate.add_argument("--json", action="store_true", help="print the figures as JSON")
    evaluate.add_argument("--plots", metavar="DIR", help="save reliability.png and risk_coverage.png here")
    evaluate.add_argument("--errors", metavar="FILE", help="write the wrong rows as .csv, .xlsx or .jsonl")
    suggest.add_argument("data", metavar="FILE", help="unlabelled rows: JSON Lines, a table, or a .txt file")
    amount = suggest.add_mutually_exclusive_group()
    amount.add_argument("--count", type=int, default=20, metavar="N", help="how many rows to pick (default: 20)")
    amount.add_argument("--random", type=int, metavar="N", help="draw N rows by chance, to check the error bound")
    suggest.add_argument("--out", metavar="FILE", help="write them as .csv, .xlsx or .jsonl, ready to be labelled")
    calibrate.add_argument("--overwrite", action="store_true", help="also replace the folder's code with today's")
    for parser in (evaluate, suggest):
        parser.add_argument("--overwrite", action="store_true", help="replace an output file that is there already")

    importer = add_command(commands, "import", "convert a mimir-decisions release folder", _import)
    importer.add_argument("release", metavar="RELEASE_DIR")
    importer.add_argument("out", metavar="OUT")
    importer.add_argument("--variant", help="which of the release's variants, if it has several sets of weights")
    importer.add_argument("--overwrite", action="store_true", help="replace what OUT holds")
