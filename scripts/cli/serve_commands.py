"""`triptych serve` and `triptych mcp`."""

import logging
from argparse import Namespace

from triptych.cli.flags import Commands, add_command, add_placement, read_placement, run_function
from triptych.cli.start_up import keep_few_kernels
from triptych.server.settings import Serving


def _serve(arguments: Namespace) -> None:
    keep_few_kernels()
    run_function("server.serving:serve", arguments, placement=read_placement(arguments))


def _mcp(arguments: Namespace) -> None:
    keep_few_kernels()
    logging.getLogger("triptych").propagate = False  # the mcp package adds a handler that would repeat each line
    run_function("server.mcp_tools:serve_mcp", arguments, placement=read_placement(arguments))


def add_commands(commands: Commands) -> None:
    serve = add_command(commands, "serve", "serve models and indexes over HTTP", _serve, Serving)
    serve.add_argument(
        "paths", nargs="*", metavar="PATH", help="MIMIR or DPR folders, or indexes (default: the model of `ask`)"
    )
    mcp = add_command(commands, "mcp", "offer search and decisions to an agent, over MCP", _mcp)
    mcp.add_argument(
        "paths",
        nargs="*",
        metavar="FOLDER_OR_MODEL",
        help="folders or indexes to search, and models (default: the working directory, and the model of `ask`)",
    )
    for parser in (serve, mcp):
        add_placement(parser, "that of a model's calibration, or of an index", "likewise")
