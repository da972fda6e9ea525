"""The `triptych mimir` commands."""

from argparse import Namespace

from triptych.cli.ask_command import add_output, run_decide
from triptych.cli.flags import Commands, add_backend, add_command, add_device_and_precision, call_with, read_options
from triptych.cli.mimir_figures import print_classes, print_report
from triptych.cli.start_up import importing
from triptych.cli.terminal import one_line, print_json
from triptych.decisions.settings import Guarantee, Question, Recipe, TableTask
from triptych.options import ConfigOptions, FileOptions, Options, RunOptions

SUMMARY = "train, calibrate and use the decision model"
TRAINING: dict[str, type[Options]] = {
    "table": TableTask, "recipe": Recipe, "guarantee": Guarantee, "run": RunOptions, "files": FileOptions,
    "config": ConfigOptions,
}  # fmt: skip


def _flags(arguments: Namespace, **settings: type[Options]) -> Namespace:
    """The flags that are given, and the `settings` that they make. A wrong one is refused before any slow import."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    return Namespace(**given | {name: read_options(arguments, options) for name, options in settings.items()})


def _train(arguments: Namespace) -> None:
    flags = _flags(arguments, **TRAINING)
    with importing():
        from triptych.decisions.training import train
    print_report(call_with(train, flags))


def _calibrate(arguments: Namespace) -> None:
    flags = _flags(arguments, guarantee=Guarantee, files=FileOptions)
    with importing():
        from triptych.decisions.calibration import calibrate
        from triptych.decisions.measuring.task_calibration import describe
    for task, calibration in call_with(calibrate, flags).items():
        print(one_line(f"{task}: {describe(calibration)}"))
        print_classes(task, calibration.get("classes", ()))


def _evaluate(arguments: Namespace) -> None:
    flags = _flags(arguments, files=FileOptions)
    with importing():
        from triptych.decisions.evaluation import evaluate
    (print_json if arguments.json else print_report)(call_with(evaluate, flags))


def _suggest(arguments: Namespace) -> None:
    flags = _flags(arguments, files=FileOptions)
    if arguments.random is not None:
        flags.count, flags.at_random = arguments.random, True
    with importing():
        from triptych.decisions.suggesting import suggest
    suggestions = call_with(suggest, flags)
    if arguments.out is not None:
        return print(f"Wrote {len(suggestions)} rows to {one_line(arguments.out)}")
    for suggestion in suggestions:
        print_json(suggestion)


def _import(arguments: Namespace) -> None:
    from triptych.decisions.importing import import_release

    print(f"Wrote {one_line(call_with(import_release, arguments))}")


def add_commands(commands: Commands) -> None:
    summary = "train on a table or JSON Lines, with labels or without"
    train = add_command(commands, "train", summary, _train, *TRAINING.values())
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
        add_device_and_precision(parser, "the calibration's, or float32")
        add_backend(parser, "the calibration's, or torch")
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
