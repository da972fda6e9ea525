"""The `triptych` command. It parses and prints; each command is a thin call to a function that Python can call too."""

from triptych.cli.program import build_parser, main

__all__ = ["build_parser", "main"]
