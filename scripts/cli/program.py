"""Parses a command line, runs its command, and turns the outcome into an exit status.

`--help` has to answer at once, so a command imports torch only inside its handler.
"""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from triptych.cli.start_up import choose_progress_bars
from triptych.cli.terminal import one_line, printable, stop_printing
from triptych.errors import UserError

DEBUG_VARIABLE = "TRIPTYCH_DEBUG"
INTERRUPTED = 130  # the shell's status for a program that Ctrl-C ended
# What these libraries raise is about the user's files, disk or network.
OUTSIDE_LIBRARIES = ("huggingface_hub", "safetensors", "sqlite3", "yaml")
NETWORK_LIBRARIES = ("httpx", "httpcore")
JOBS = {"ask": "ask_command", "search": "search_command", "logs": "logs_command"}
MODEL_COMMANDS = {"mimir": "mimir_commands", "dpr": "dpr_commands", "byte-mamba": "byte_commands"}


def build_parser(command: str = "") -> argparse.ArgumentParser:
    """With one of the JOBS as `command`, it knows only that one. Loading all others would add a tenth of a second."""
    parser = argparse.ArgumentParser(prog="triptych", description="Build, train, check and publish three models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    if command in JOBS:
        import_module(f"triptych.cli.{JOBS[command]}").add_commands(commands)
        return parser
    for name in (*JOBS.values(), "serve_commands", "repository_commands"):
        import_module(f"triptych.cli.{name}").add_commands(commands)
    for model, name in MODEL_COMMANDS.items():
        module = import_module(f"triptych.cli.{name}")
        group = commands.add_parser(model, help=module.SUMMARY, description=module.SUMMARY)
        module.add_commands(group.add_subparsers(required=True, metavar="COMMAND"))
    return parser


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())


def _explain(error: BaseException) -> str | None:
    """The line to print for an error that the user can act on. None for our own fault, which keeps its traceback."""
    library = type(error).__module__.partition(".")[0]
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if library.startswith(NETWORK_LIBRARIES):
        return f"the Hub did not answer ({type(error).__name__}: {error}); check the network, and try again"
    if isinstance(error, UserError | OSError) or library in OUTSIDE_LIBRARIES:
        return str(error)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = build_parser(*argv[:1]).parse_args(argv)
    if not getattr(arguments, "chooses_bars", False):
        choose_progress_bars(getattr(arguments, "uploads", False) and sys.stderr.isatty())
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # we report what matters ourselves, in one line
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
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
    except BrokenPipeError:
        stop_printing()
        return 0
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE) or (message := _explain(error)) is None:
            raise
        print(f"triptych: {one_line(message)}", file=sys.stderr)
        return getattr(arguments, "error_status", 1)
    finally:
        logger.removeHandler(handler)
