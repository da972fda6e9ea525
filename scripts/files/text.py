"""Lines of text and JSON from users' files, with errors that name the place."""

import codecs
import json
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from triptych.errors import UserError

MAX_LINE_CHARACTERS = 2**24
STANDARD_INPUT = "-"
_OPENS_A_DOCUMENT = re.compile(r"\s*([\[{]\s*$|\[\s*{)")

PathLike = str | Path


def place(path: PathLike, line: int) -> str:
    return f"{path}, line {line}"


def read_lines(path: PathLike, encoding: str = "utf-8", limit: int = MAX_LINE_CHARACTERS) -> Generator[str, None, None]:
    """Lines without a byte-order mark, each ending in a plain line feed (the last may have none)."""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise UserError(f"--encoding {encoding} is not an encoding that Python knows") from None
    from_pipe = path == STANDARD_INPUT
    not_text = UserError(f"{path} is not {encoding} text; name its encoding with --encoding, such as cp1252 or utf-16")
    with open(sys.stdin.fileno() if from_pipe else path, encoding=codec, closefd=not from_pipe) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise UserError(f"{place(path, number)}: longer than the limit of {limit:,} characters")
                if "\0" in line:
                    raise not_text
                yield line
        except UnicodeError:
            raise not_text from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise UserError(f"the key {key!r} occurs twice in one object")
        result[key] = value
    return result


def parse_json(text: str, path: PathLike, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = place(path, first_line + error.lineno - 1)
        raise UserError(f"{where}, column {error.colno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise UserError(f"{place(path, first_line)}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{place(path, first_line)}: {error}") from None


def read_json(path: PathLike, encoding: str = "utf-8") -> Any:
    """A file that is one JSON value. It is often one line too, so that has no limit."""
    text = "".join(read_lines(path, encoding, limit=sys.maxsize - 1))
    if not text.strip():
        raise UserError(f"{path} is empty")
    return parse_json(text, path)


def try_json_lines(path: PathLike, encoding: str = "utf-8") -> Iterator[tuple[int, dict[str, Any] | ValueError]]:
    """The number of each line that is not blank, with its object or with what is wrong with it."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        if number == 1 and _OPENS_A_DOCUMENT.match(line):
            raise UserError(
                f"{place(path, 1)}: JSON Lines holds one object a line, but this is an array or an indented object; "
                "`jq -c '.[]'` converts the first, and `jq -c .` the second"
            )
        try:
            value = parse_json(line.removeprefix("\ufeff"), path, number)  # files joined with cat keep their marks
            if not isinstance(value, dict):
                raise UserError(f"{place(path, number)}: JSON Lines holds one object a line, but this is not an object")
        except ValueError as error:
            value = error
        yield number, value


def read_json_lines(path: PathLike, encoding: str = "utf-8") -> Iterator[tuple[int, dict[str, Any]]]:
    for number, value in try_json_lines(path, encoding):
        if isinstance(value, ValueError):
            raise value
        yield number, value
