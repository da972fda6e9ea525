"""Printing. Users' text stays text: nothing in it can move the cursor or reorder a line."""

import json
import os
import re
import sys
from collections.abc import Mapping

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Line feeds and tabs stay; other control characters are spelled out, in a way that is valid JSON too."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", str(text))


def one_line(text: object) -> str:
    return printable(" ".join(str(text).split()))


def in_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def marked(text: str, colour: bool) -> str:
    return f"\x1b[30;48;5;217m{text}\x1b[0m" if colour else f"«{text}»"


def stop_printing() -> None:
    """For when the reader, such as `head`, has all that it wants. Python would complain again as it ends."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_json(value: object) -> None:
    """NaN and infinity are not JSON. The commands refuse them earlier, so one that gets here is a fault of ours."""
    print(printable(json.dumps(value, ensure_ascii=False, allow_nan=False)), flush=True)


def print_figures(figures: Mapping[str, object], as_json: bool = False, indent: str = "") -> None:
    if as_json:
        print_json(figures)
        return
    width = max(map(len, figures), default=0)
    for name, value in figures.items():
        if isinstance(value, Mapping):
            print(f"{indent}{one_line(name)}:")
            print_figures(value, indent=indent + "  ")
        elif value is not None:
            shown = f"{value:.4f}" if isinstance(value, float) else one_line(value)
            print(f"{indent}{one_line(name):{width}}  {shown}")
