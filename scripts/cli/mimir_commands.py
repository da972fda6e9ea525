"""The `triptych mimir` commands."""

from argparse import Namespace
from typing import Any

from triptych.cli.ask_command import add_out, run_decide
from triptych.cli.flags import Commands, add_backend, add_command, add_device_and_precision, read_options
from triptych.cli.mimir_figures import print_classes, print_report
from triptych.cli.terminal import one_line, print_json
from triptych.decisions.settings import Guarantee, Question, Recipe, TableTask
from triptych.options import ConfigOptions, FileOptions, Placement, RunOptions

SUMMARY = "train, calibrate and use the decision model"


def _given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def _train(arguments: Namespace) -> None:
    # The settings are checked before the import, so that a wrong flag is refused at once.
    table, recipe = read_options(arguments, TableTask), read_options(arguments, Recipe)
    guarantee, run = read_options(arguments, Guarantee), read_options(arguments, RunOptions)
    files = read_options(arguments, FileOptions)
    from triptych.decisions.training import train

    metrics = train(
        arguments.data,
        arguments.out,
        encoder=arguments.encoder,
        start=arguments.start,
        eval_data=arguments.eval_data,
        task=arguments.task,
        table=table,
        recipe=recipe,
        guarantee=guarantee,
        run=run,
        files=files,
        config=read_options(arguments, ConfigOptions),
    )
    print_report(metrics)


def _calibrate(arguments: Namespace) -> None:
    guarantee, files = read_options(arguments, Guarantee), read_options(arguments, FileOptions)
    from triptych.decisions.calibration import calibrate
    from triptych.decisions.measuring.task_calibration import describe

    fitted = calibrate(
        arguments.model,
        arguments.data,
        task=arguments.task,
        label=arguments.label,
        group=arguments.group,
        overwrite=arguments.overwrite,
        **_given(arguments, *Placement._fields),
        guarantee=guarantee,
        files=files,
    )
    for task, calibration in fitted.items():
        print(one_line(describe(task, calibration)))
        print_classes(task, calibration.get("classes", ()))


def _evaluate(arguments: Namespace) -> None:
    files = read_options(arguments, FileOptions)
    from triptych.decisions.evaluation import evaluate

    metrics = evaluate(
        arguments.model,
        arguments.data,
        task=arguments.task,
        label=arguments.label,
        **vars(read_options(arguments, Question)),
        plots=arguments.plots,
        errors=arguments.errors,
        overwrite=arguments.overwrite,
        **_given(arguments, *Placement._fields),
        files=files,
    )
    if arguments.json:
        print_json(metrics)
    else:
        print_report(metrics)


def _suggest(arguments: Namespace) -> None:
    files = read_options(arguments, FileOptions)
    from triptych.decisions.suggesting import suggest

    suggestions = suggest(
        arguments.model,
        arguments.data,
        count=arguments.count if arguments.random is None else arguments.random,
        at_random=arguments.random is not None,
        out=arguments.out,
        overwrite=arguments.overwrite,
        task=arguments.task,
        **vars(read_options(arguments, Question)),
        **_given(arguments, *Placement._fields),
        files=files,
    )
    if arguments.out is not None:
        print(f"Wrote {len(suggestions)} rows to {one_line(arguments.out)}")
        return
    for suggestion in suggestions:
        print_json(suggestion)


def _import(arguments: Namespace) -> None:
    from triptych.decisions.importing import import_release

    import_release(arguments.release, arguments.out, variant=arguments.variant, overwrite=arguments.overwrite)
    print(f"Wrote {one_line(arguments.out)}")


def add_commands(commands: Commands) -> None:
    groups = (TableTask, Recipe, Guarantee, RunOptions, FileOptions, ConfigOptions)
    train = add_command(commands, "train", "train on a table or JSON Lines, with labels or without", _train, *groups)
    train.add_argument("data", metavar="DATA")
    train.add_argument("--out", required=True, metavar="DIR")
    start = train.add_mutually_exclusive_group()
    start.add_argument("--encoder", metavar="ID", help="a pretrained ModernBERT (default: granite-embedding-small)")
    start.add_argument("--from", dest="start", metavar="DIR", help="a MIMIR model to go on training")
    train.add_argument("--eval", dest="eval_data", metavar="DATA", help="rows to measure the result on")

    calibrate = add_command(
        commands, "calibrate", "fit when to decide and when to defer", _calibrate, Guarantee, FileOptions
    )
    decide = add_command(commands, "decide", "answer requests, as JSON Lines", run_decide, Question, FileOptions)
    evaluate = add_command(commands, "eval", "measure a model on labelled rows", _evaluate, Question, FileOptions)
    suggest = add_command(
        commands, "suggest", "pick the rows most worth labelling next", _suggest, Question, FileOptions
    )
    for parser in (calibrate, decide, evaluate, suggest):
        parser.add_argument("model", metavar="DIR")
        add_device_and_precision(parser, "the calibration's, or float32")
        add_backend(parser, "the calibration's, or torch")
    for parser in (train, calibrate, decide, evaluate, suggest):
        parser.add_argument("--task", metavar="NAME", help="the task of rows that name none")
    for parser in (calibrate, evaluate):
        parser.add_argument("data", metavar="DATA")
        parser.add_argument("--label", metavar="COLUMN", help="a table's label column, if not the saved one")
    calibrate.add_argument(
        "--group",
        metavar="COLUMN",
        help="rows with the same value here are related, and count as one (default: as in training)",
    )
    add_out(decide)
    decide.add_argument("input", metavar="INPUT", help="JSON Lines (- for standard input), a table, or a .txt file")
    decide.add_argument(
        "--evidence", type=int, default=5, metavar="N", help="how many parts of the context to report (default: 5)"
    )
    evaluate.add_argument("--json", action="store_true", help="print the figures as JSON")
    evaluate.add_argument("--plots", metavar="DIR", help="save reliability.png and risk_coverage.png here")
    evaluate.add_argument(
        "--errors",
        metavar="FILE",
        help="write the wrong rows to this .csv, .xlsx or .jsonl file, the likeliest label mistakes first",
    )
    suggest.add_argument("data", metavar="FILE", help="unlabelled rows: JSON Lines, a table, or a .txt file")
    amount = suggest.add_mutually_exclusive_group()
    amount.add_argument("--count", type=int, default=20, metavar="N", help="how many rows to pick (default: 20)")
    amount.add_argument("--random", type=int, metavar="N", help="draw N rows by chance, to check the error bound")
    suggest.add_argument(
        "--out", metavar="FILE", help="write them to this .csv, .xlsx or .jsonl file, ready to be labelled"
    )
    calibrate.add_argument("--overwrite", action="store_true", help="also replace the folder's code with today's")
    for parser in (evaluate, suggest):
        parser.add_argument("--overwrite", action="store_true", help="replace an output file that is there already")

    importer = add_command(commands, "import", "convert a mimir-decisions release folder", _import)
    importer.add_argument("release", metavar="RELEASE_DIR")
    importer.add_argument("out", metavar="OUT")
    importer.add_argument("--variant", help="which of the release's variants, if it has several sets of weights")
    importer.add_argument("--overwrite", action="store_true", help="replace what OUT holds")
