"""`triptych serve` and `triptych mcp`."""

import logging
from argparse import Namespace

from triptych.cli.allocator import keep_few_kernels
from triptych.cli.flags import Commands, add_backend, add_command, add_device_and_precision, read_options
from triptych.options import Placement
from triptych.server.settings import Serving


def _placement(arguments: Namespace) -> Placement:
    return Placement(arguments.device, arguments.precision, arguments.backend)


def _serve(arguments: Namespace) -> None:
    serving = read_options(arguments, Serving)
    keep_few_kernels()
    from triptych.server.serving import serve

    serve(arguments.paths, serving, _placement(arguments))


def _mcp(arguments: Namespace) -> None:
    keep_few_kernels()
    from triptych.server.mcp_tools import serve_mcp

    logging.getLogger("triptych").propagate = False  # the mcp package adds a handler that would repeat each line
    serve_mcp(arguments.paths, _placement(arguments))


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
        add_device_and_precision(parser, "that of a model's calibration, or of an index")
        add_backend(parser, "likewise")
