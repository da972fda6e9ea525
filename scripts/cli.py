"""The `triptych` command. It parses and prints; heavy imports wait until a command needs them."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

from triptych.catalog import KINDS, PRESETS
from triptych.options import add_command, read_settings
from triptych.terminal import one_line, printable

DEBUG_VARIABLE = "TRIPTYCH_DEBUG"
INTERRUPTED = 130
# What these libraries raise is about the user's files, disk or network, and not a fault of ours.
OUTSIDE_ERRORS = ("httpx", "httpcore", "huggingface_hub", "safetensors", "sqlite3", "yaml")


def _init(arguments: argparse.Namespace) -> None:
    from triptych.initialising import initialise

    settings = read_settings(arguments, "preset", "encoder", "weights", "seed", "overwrite")
    print(f"Wrote {one_line(initialise(arguments.model, arguments.out, **settings))}")


def _check(arguments: argparse.Namespace) -> None:
    from triptych.check_round_trip import check

    print(one_line(check(arguments.target, revision=arguments.revision, trust_remote_code=arguments.trust_remote_code)))


def _push(arguments: argparse.Namespace) -> None:
    from triptych.push_to_hub import push

    settings = read_settings(arguments, "private", "revision", "code_only", "dry_run", "message")
    report = push(arguments.folder, arguments.repo_id, **settings)
    for verb, names in (("send", report.sent), ("remove", report.removed)):
        for name in names:
            print(f"{verb}  {one_line(name)}")
    print(f"Pushed {report.repo_id} at {report.commit}." if report.commit else "Dry run: nothing was pushed.")


def _export(arguments: argparse.Namespace) -> None:
    from triptych.exporting import export

    for name, difference in export(arguments.folder, arguments.out, overwrite=arguments.overwrite).items():
        print(f"Wrote {one_line(os.path.join(arguments.out, name))}; ONNX Runtime agrees to {difference:.1e}.")


def _demo(arguments: argparse.Namespace) -> None:
    from triptych.demo import run_demo

    run_demo(arguments.out, arguments.minutes)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="triptych", description="Build, train, check and publish three models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = add_command(commands, "demo", "build all three models, check them, and run them on real text", _demo)
    demo.add_argument("--out", help="keep the three folders here")
    demo.add_argument("--minutes", type=float, default=1.25, help="how long each training takes (default: 1.25)")

    init = add_command(commands, "init", "write a complete, loadable repository", _init)
    init.add_argument("model", choices=KINDS)
    init.add_argument("out", nargs="?", metavar="OUT", help="left out, the model's source folder is filled")
    init.add_argument("--preset", choices=PRESETS, help="the sizes (default: small; release with --weights alone)")
    init.add_argument("--encoder", metavar="REPO_OR_DIR", help="a pretrained encoder for MIMIR or DPR")
    init.add_argument("--weights", metavar="FILE", help="a state dict to load strictly")
    init.add_argument("--seed", type=int, default=0)
    init.add_argument("--overwrite", action="store_true", help="replace a folder that init did not make")

    check = add_command(commands, "check", "load, run, save, load and compare, in clean processes", _check)
    check.add_argument("target", metavar="DIR_OR_REPO")
    check.add_argument("--revision", help="a repository's branch, tag or commit")
    check.add_argument("--trust-remote-code", action="store_true", help="needed for a repository: its code will run")

    push = add_command(commands, "push", "publish a folder on the Hub, as one checked commit", _push)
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
    export.add_argument("folder", metavar="DIR")
    export.add_argument("out", metavar="OUT")
    export.add_argument("--overwrite", action="store_true", help="replace a folder that export did not make")

    for kind in KINDS.values():
        module = kind.module("commands")
        group = commands.add_parser(kind.name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_commands(group.add_subparsers(required=True, metavar="COMMAND"))
    return parser


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())


def _explain(error: Exception) -> str | None:
    """One line for an error that the user can act on; None for a fault of ours."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    library = type(error).__module__.partition(".")[0]
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, Exception):  # as a failed upload is wrapped
        return (cause := _explain(error.__cause__)) and f"{error} {cause}"
    if library.startswith("http"):
        return f"the Hub did not answer ({type(error).__name__}: {error}); check the network, and try again"
    return str(error) if isinstance(error, ValueError | OSError) or library.startswith(OUTSIDE_ERRORS) else None


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    os.environ.setdefault(
        "HF_HUB_DISABLE_PROGRESS_BARS", "0" if arguments.handler is _push and sys.stderr.isatty() else "1"
    )
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # we report what matters ourselves, in one line
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would write a redirected result in its code page
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    handler, logger = logging.StreamHandler(), logging.getLogger("triptych")
    handler.setFormatter(_PlainFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        return arguments.handler(arguments) or 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE) or (message := _explain(error)) is None:
            raise
        print(f"triptych: {one_line(message)}", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
