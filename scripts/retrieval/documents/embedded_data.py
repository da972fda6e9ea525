"""Takes encoded data, such as a picture in base64, out of a text. Nobody reads it, and it would fill many passages."""

import re

from triptych.retrieval.documents.listing.secret_files import PRIVATE_KEY

_BASE64 = "[A-Za-z0-9+/_-]"
_DATA = re.compile(
    rf"""
    (?<=;base64,) \s* (?:{_BASE64}|%2[BbFf]|%3[Dd]|=){{16,}}+
        (?: \n[ \t]* (?:{_BASE64}{{40,}}+=* | {_BASE64}*+=*(?=[)>"'])) )*+
    | (?<=data:image/svg\+xml) (?!;base64) [;,] (?: [\w=;,-]{{0,20}}<svg.{{0,100000}}?</svg> | [^\s")>]{{40,}}+ )
    | (?<!{_BASE64}) (?P<bare>
        {_BASE64}{{256,}}+=*
        | {_BASE64}{{60,}}+ (?: (?:\n[ \t]*|\\n) {_BASE64}{{60,}}+ ){{3,}}+ (?: (?:\n[ \t]*|\\n) {_BASE64}*+(?==) )? =*
    )""",
    re.VERBOSE,
)
_KINDS_OF_CHARACTER = tuple(map(re.compile, ("[a-z]", "[A-Z]", "[0-9]")))


def _line_ends(found: re.Match[str]) -> str:
    """A run that no data URI announces must look like base64. A rule of dashes, or a gene, stays."""
    if found.lastgroup and not all(kind.search(found[0]) for kind in _KINDS_OF_CHARACTER):
        return found[0]
    return "…" + "\n" * found[0].count("\n")


def without_data(lines: list[str], keep_keys: bool) -> list[str]:
    """An ellipsis stands for the data, and each line keeps its number."""
    whole = "".join(lines)
    if keep_keys and "PRIVATE KEY" in whole:
        return lines
    text = _DATA.sub(_line_ends, PRIVATE_KEY.sub(_line_ends, whole))
    return lines if text == whole else [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
