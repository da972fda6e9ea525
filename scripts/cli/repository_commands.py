"""The commands that serve all three models: `demo`, `init`, `check`, `push` and `export`."""

import argparse
import os
from functools import partial

from triptych.catalog import KINDS
from triptych.cli.dpr_commands import add_pooler
from triptych.cli.flags import Commands, add_command, run_function
from triptych.cli.terminal import one_line
from triptych.options import BYTE_PRESETS, EXPORT_PRECISIONS, ConfigOptions


def _init(arguments: argparse.Namespace) -> None:
    print(f"Wrote {one_line(run_function('initialising:initialise', arguments))}")


def _check(arguments: argparse.Namespace) -> None:
    print(one_line(run_function("check_round_trip:check", arguments)))


def _push(arguments: argparse.Namespace) -> None:
    report = run_function("push_to_hub:push", arguments)
    for verb, names in (("send", report.sent), ("remove", report.removed)):
        for name in names:
            print(f"{verb}  {one_line(name)}")
    print(f"Pushed {report.repo_id} at {report.commit}." if report.commit else "Dry run: nothing was pushed.")


def _export(arguments: argparse.Namespace) -> None:
    for name, difference in run_function("exporting:export", arguments).items():
        print(f"Wrote {one_line(os.path.join(arguments.out, name))}; ONNX Runtime agrees to {difference:.1e}.")


def add_commands(commands: Commands) -> None:
    summary = "build all three models, check them, and run them on real text"
    demo = add_command(commands, "demo", summary, partial(run_function, "cli.demo:run_demo"))
    demo.add_argument("--out", help="keep the three folders here")
    demo.add_argument("--minutes", type=float, default=1.25, help="how long each training takes (default: 1.25)")

    init = add_command(commands, "init", "write a complete, loadable repository", _init, ConfigOptions)
    init.add_argument("model", choices=KINDS)
    init.add_argument("out", nargs="?", metavar="OUT", help="left out, the model's source folder is filled")
    init.add_argument("--preset", choices=BYTE_PRESETS, help="the sizes (default: small; release with --weights alone)")
    add_pooler(init)
    init.add_argument("--encoder", metavar="REPO_OR_DIR", help="a pretrained encoder for MIMIR or DPR")
    init.add_argument("--multilingual", action="store_true", help="start from an encoder that reads many languages")
    init.add_argument("--reader", metavar="REPO_OR_DIR", help="MIMIR's reader: a T5 checkpoint, or 'none'")
    init.add_argument("--weights", metavar="FILE", help="a state dict to load strictly")
    init.add_argument("--seed", type=int, default=0)

    check = add_command(commands, "check", "load, run, save, load and compare, in clean processes", _check)
    check.add_argument("target", metavar="DIR_OR_REPO")
    check.add_argument("--revision", help="a repository's branch, tag or commit")
    check.add_argument("--trust-remote-code", action="store_true", help="needed for a repository: its code will run")

    push = add_command(commands, "push", "publish a folder on the Hub, as one checked commit", _push)
    push.set_defaults(uploads=True)
    push.add_argument("folder", metavar="DIR")
    push.add_argument("repo_id", metavar="REPO_ID")
    visibility = push.add_mutually_exclusive_group()
    visibility.add_argument("--private", action="store_true", default=None, help="the default for a new repository")
    visibility.add_argument("--public", action="store_false", dest="private", default=None)
    push.add_argument("--revision", help="the branch, which is made if it is new")
    push.add_argument("--message", help="the commit message")
    push.add_argument("--code-only", action="store_true", help="refresh the code, and leave all else")
    push.add_argument("--dry-run", action="store_true", help="check, and list what would change")

    export = add_command(commands, "export", "write MIMIR or the DPR towers as ONNX, and check the result", _export)
    export.add_argument("model", metavar="DIR")
    export.add_argument("out", metavar="OUT")
    export.add_argument("--precision", choices=EXPORT_PRECISIONS, default="float32", help="float32, if left out")
    for command in (demo, init, export):
        command.add_argument("--overwrite", action="store_true", help="replace what the output holds")
