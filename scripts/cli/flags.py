"""Turns the settings dataclasses into command-line flags, and parsed flags back into settings."""

import argparse
from collections.abc import Callable
from dataclasses import fields
from inspect import signature
from pkgutil import resolve_name
from typing import Any, TypeAlias, TypeVar

from triptych.cli.start_up import importing
from triptych.options import BACKENDS, PRECISIONS, Options, Placement, flag_of

OptionsT = TypeVar("OptionsT", bound=Options)
ResultT = TypeVar("ResultT")
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Handler = Callable[[argparse.Namespace], int | None]  # returns the exit status, if that is not 0


def _add_options(parser: argparse.ArgumentParser, options: type[Options]) -> None:
    group = parser.add_argument_group((options.__doc__ or "").rstrip(".").lower())
    for item in fields(options):
        default, description, flag = item.default, item.metadata["help"], dict(item.metadata["flag"])
        if isinstance(default, bool):
            flag["action"] = argparse.BooleanOptionalAction if default else "store_true"
        elif isinstance(default, tuple):
            flag = {"action": "extend", "nargs": "+"} | flag
        elif default is not None:
            flag.setdefault("type", type(default))
            description += f" (default: {default})"
        # A flag that is left out parses as None, so that the dataclass supplies the default.
        group.add_argument(flag_of(item.name), default=None, help=description.replace("%", "%%"), **flag)


def add_command(
    commands: Commands, name: str, summary: str, handler: Handler, *groups: type[Options]
) -> argparse.ArgumentParser:
    """Each field of each of the `groups` becomes a flag."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(handler=handler, groups=groups)
    for options in groups:
        _add_options(parser, options)
    return parser


def add_placement(parser: argparse.ArgumentParser, precision: str, backend: str | None = None) -> None:
    """The flags of every command that runs a model without training it. The arguments describe their defaults."""
    parser.add_argument("--device", help="such as cpu, cuda:1 or mps (default: the accelerator, if there is one)")
    parser.add_argument("--precision", choices=PRECISIONS, help=f"the number format to use (default: {precision})")
    if backend:
        parser.add_argument("--backend", choices=BACKENDS, help=f"the library for the encoder (default: {backend})")


def read_options(arguments: argparse.Namespace, options: type[OptionsT]) -> OptionsT:
    given = {item.name: getattr(arguments, item.name) for item in fields(options)}
    return options(**{name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v is not None})


def read_placement(arguments: argparse.Namespace) -> Placement:
    return Placement(*map(vars(arguments).get, Placement._fields))


def call_with(function: Callable[..., ResultT], arguments: argparse.Namespace, **given: object) -> ResultT:
    """Each parameter that is not `given` gets the flag of its name, and a settings dataclass those of its fields."""
    flags = vars(arguments) | given
    for name, parameter in signature(function).parameters.items():
        is_unread = isinstance(parameter.default, Options) and not isinstance(flags.get(name), Options)
        if is_unread and vars(parameter.default).keys() <= flags.keys():
            given[name] = read_options(arguments, type(parameter.default))
        elif name in flags:
            given[name] = flags[name]
    return function(**given)


def run_function(name: str, arguments: argparse.Namespace, /, **given: object) -> Any:
    """`call_with` for a function such as `exporting:export`. A wrong flag is refused before its slow import."""
    for options in arguments.groups:
        read_options(arguments, options)
    with importing():
        function = resolve_name(f"triptych.{name}")
    return call_with(function, arguments, **given)
