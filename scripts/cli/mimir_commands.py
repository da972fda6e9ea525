"""The `triptych mimir` commands."""

import logging
from argparse import Namespace
from collections import Counter
from typing import Any

from triptych.cli.flags import Commands, add_command, add_device_and_precision, read_options, read_settings
from triptych.cli.terminal import one_line, print_figures, print_json
from triptych.decisions.settings import Guarantee, Recipe, TableTask
from triptych.options import FileOptions, RunOptions

SUMMARY = "train, calibrate and use the decision model"

logger = logging.getLogger(__name__)


def _train(arguments: Namespace) -> None:
    groups = {"table": TableTask, "recipe": Recipe, "guarantee": Guarantee, "run": RunOptions, "files": FileOptions}
    settings = read_settings(arguments, "encoder", "start", "eval_data", "task", **groups)
    from triptych.decisions.training import train

    print_figures(train(arguments.data, arguments.out, **settings))


def _labelled(arguments: Namespace) -> dict[str, Any]:
    return read_settings(arguments, "task", "label", "precision", files=FileOptions)


def _calibrate(arguments: Namespace) -> None:
    from triptych.decisions.calibration import calibrate, describe

    fitted = calibrate(
        arguments.model, arguments.data, guarantee=read_options(arguments, Guarantee), **_labelled(arguments)
    )
    for task, calibration in fitted.items():
        print(one_line(describe(task, calibration)))


def _decide(arguments: Namespace) -> int:
    from triptych.decisions.serving import decide

    settings, outcomes = read_settings(arguments, "task", "precision", files=FileOptions), Counter[str]()
    for result in decide(arguments.model, arguments.input, max_evidence=arguments.evidence, **settings):
        print_json(result)
        outcomes[result.get("status", "error")] += 1
        if "error" in result and outcomes["error"] == 1:
            logger.error("triptych: %s", one_line(result["error"]))
    logger.info("%s.", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "No requests")
    return int(outcomes["error"] > 0)


def _evaluate(arguments: Namespace) -> None:
    from triptych.decisions.evaluation import evaluate

    print_figures(
        evaluate(arguments.model, arguments.data, plots=arguments.plots, **_labelled(arguments)), arguments.json
    )


def _import(arguments: Namespace) -> None:
    from triptych.decisions.importing import import_release

    import_release(arguments.release, arguments.out, variant=arguments.variant, overwrite=arguments.overwrite)
    print(f"Wrote {one_line(arguments.out)}")


def add_commands(commands: Commands) -> None:
    groups = (TableTask, Recipe, Guarantee, RunOptions, FileOptions)
    train = add_command(commands, "train", "train on labelled JSON Lines, or on a CSV or TSV table", _train, *groups)
    train.add_argument("data", metavar="DATA")
    train.add_argument("--out", required=True, metavar="DIR")
    start = train.add_mutually_exclusive_group()
    start.add_argument("--encoder", metavar="ID", help="a pretrained ModernBERT (default: granite-embedding-small)")
    start.add_argument("--from", dest="start", metavar="DIR", help="a MIMIR model to go on training")
    train.add_argument("--eval", dest="eval_data", metavar="DATA", help="rows to measure the result on")

    calibrate = add_command(
        commands, "calibrate", "fit when to decide and when to defer", _calibrate, Guarantee, FileOptions
    )
    decide = add_command(commands, "decide", "answer requests, as JSON Lines", _decide, FileOptions)
    evaluate = add_command(commands, "eval", "measure a model on labelled rows", _evaluate, FileOptions)
    for parser in (calibrate, decide, evaluate):
        parser.add_argument("model", metavar="DIR")
        add_device_and_precision(parser, "the calibration's, or float32")
    for parser in (train, calibrate, decide, evaluate):
        parser.add_argument("--task", metavar="NAME", help="the task of rows that name none")
    for parser in (calibrate, evaluate):
        parser.add_argument("data", metavar="DATA")
        parser.add_argument("--label", metavar="COLUMN", help="a table's label column, if not the saved one")
    decide.add_argument("input", metavar="INPUT", help="JSON Lines (- for standard input), a table, or a .txt file")
    decide.add_argument("--evidence", type=int, default=5, metavar="N", help="context parts to report (default: 5)")
    evaluate.add_argument("--json", action="store_true")
    evaluate.add_argument("--plots", metavar="DIR", help="save reliability.png and risk_coverage.png here")

    importer = add_command(commands, "import", "convert a mimir-decisions release folder", _import)
    importer.add_argument("release", metavar="RELEASE_DIR")
    importer.add_argument("out", metavar="OUT")
    importer.add_argument("--variant", help="which of the release's variants, if it has several sets of weights")
    importer.add_argument("--overwrite", action="store_true", help="replace a folder that import did not make")
