"""Source code, with a section for each function, class and method.

Regular expressions find them, once comments and strings are blanked. A full lexer would take ten times as long, which
for a large repository is most of the wait for its first search. Every pattern's time is linear in the text.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from triptych.files.text import format_suffix
from triptych.retrieval.documents.content import Content, file_lines
from triptych.retrieval.documents.file_kinds import LANGUAGES, script_language

DECORATING = ("@", "#", "//", "/*", "*", "--", "[")  # how comments and attributes above a definition start
_CONTAINERS = "class enum interface module defmodule mod object protocol record struct trait extension"
_COMMON = "class enum interface"
# By language, the words that stand before a definition's name.
_KEYWORDS = {
    "bash": "function", "c": "struct enum", "cpp": "class struct enum", "csharp": f"{_COMMON} struct record",
    "dart": "class enum", "elixir": "def defp defmacro defmodule", "go": "type", "haskell": "class data type",
    "java": f"{_COMMON} record", "javascript": "class function", "julia": "function struct",
    "kotlin": "class interface object fun", "lua": "function", "perl": "sub", "php": f"{_COMMON} trait function",
    "powershell": "class function", "protobuf": "message enum", "python": "class def", "ruby": "class module def",
    "rust": "enum struct trait mod fn", "scala": "class object trait def", "zig": "fn",
    "swift": "class enum struct protocol extension func", "typescript": f"{_COMMON} function type",
}  # fmt: skip
_HASH_COMMENTS = ("bash", "elixir", "julia", "perl", "powershell", "python", "r", "ruby")

_NAME = r"[^\W\d]\w*+"
_NO_STATEMENT = r"(?!(?:if|else|for|foreach|while|do|switch|case|catch|try|return|throw|new|await|using|lock|with)\b)"
_TYPE = rf"(?:{_NO_STATEMENT}[\w:<>,.?\[\]\"]++[ \t*&]++)"
_BODY = r"[ \t]*+\([^;{}]{0,600}+\{"  # the parameters, and then a body in place of a prototype's semicolon
_METHOD = rf"{_TYPE}{{1,9}}{_NO_STATEMENT}({_NAME}){_BODY}"
_C_FUNCTION = rf"(?<=\n){_TYPE}{{0,9}}{_NO_STATEMENT}(?:\w++::)*+~?(?!__|[A-Z\d_]++\b)({_NAME}){_BODY}"  # but no macro
_SCRIPT_FUNCTIONS = (
    rf"(?:\w++ ){{0,3}}(?:\w++\.)*+({_NAME})(?::[^=\n]++)? *+= *+(?:async +)?(?:function\b|.*=> *+\{{ *+$)",
    rf"(?:{_NO_STATEMENT}[a-z]++ ){{0,3}}{_NO_STATEMENT}(?!function\b)({_NAME})(?:<[^>\n]*+>)? *+"
    r"\((?:[^()\n]|\([^()\n]*+\))*+\)(?::.*| *+)\{ *+$",
)
# The definitions that no keyword and name give away. Each has one group, for the name.
_OTHER_FORMS = {
    **dict.fromkeys(("c", "cpp"), (_C_FUNCTION, _METHOD)),
    **dict.fromkeys(("csharp", "dart", "java"), (_METHOD,)),
    **dict.fromkeys(("javascript", "typescript"), _SCRIPT_FUNCTIONS),
    "bash": (r"([\w-]++) *+\(\)",),
    "go": (rf"func *+(?:\([^)\n]*+\) *+)?({_NAME})[(\[]",),  # a method's receiver comes before its name
    "r": (r"([\w.]++) *+(?:<-|=) *+function\b",),
    "rust": (rf"(?:unsafe )?impl\b(?>.* for |(?:<(?:[^<>\n]|<[^<>\n]*+>)*+>)? )&?(?:\w++::)*+({_NAME})",),
}


class Line(NamedTuple):
    index_in_file: int
    indent: int
    defined: str  # the name of what it defines, if anything
    is_container: bool  # it defines something that can have methods


@cache
def _comments_and_strings(language: str) -> re.Pattern[str]:
    """An ordinary string ends with its line at the latest, so a stray quote hides little."""
    forms = [r'"""(?s:.*?)(?:"""|\Z)', r'"(?:[^"\\\n]|\\.)*+"?']
    forms += {"python": [r"'''(?s:.*?)(?:'''|\Z)"], "php": ["#.*"]}.get(language, [])
    forms += [r"'(?:\\.|[^'\n])'" if language == "rust" else r"'(?:[^'\\\n]|\\.)*+'?"]  # Rust has lifetimes: 'a
    forms += [r"`(?:[^`\\]|\\.)*+`?"] * (language in ("javascript", "typescript")) + ["`[^`]*+`?"] * (language == "go")
    comments = ["--.*" if language in ("lua", "haskell") else "//.*", r"/\*(?s:.*?)(?:\*/|\Z)"]
    return re.compile("|".join(forms + (["#.*"] if language in _HASH_COMMENTS else comments)))


def _blanked(found: re.Match[str]) -> str:
    """A string leaves a quote on its last line, so that what follows it there does not seem to start the line."""
    return "\n" * found[0].count("\n") + '"' * (found[0][0] in "\"'`")


@cache
def _line_pattern(language: str) -> re.Pattern[str]:
    """Matches from the line feed before a definition, or before other code that follows a blank line."""
    keywords = "|".join(_KEYWORDS.get(language, "").split()) or "(?!)"
    modifiers = r"(?:(?!import|from|use|using|return)[a-z]++(?:\(\w++\))? ++){0,5}?"  # Rust has `pub(crate) fn`
    before, after = r"(?:class |<[^>\n]*+> )?(?:\w++[.:]++(?=\w))*+", r"(?!.*; *+$)"  # as in `def self.name`
    if language in ("c", "cpp"):  # `class EXPORT name` defines one, and `struct name *p,` does not
        before, after = r"(?:class |struct |[A-Z\d_]++ (?=\w))?", r"(?!.*[=*,;(])"
    by_keyword = rf"{modifiers}(?P<keyword>{keywords})[ *]++{before}({_NAME}){after}"
    forms = "|".join([by_keyword, *_OTHER_FORMS.get(language, ()), "(?(blank)|(?!))"])
    start = r"\n(?P<blank>[ \t]*+\n)?(?P<indent>[ \t]*+)(?=[^\W\d].{0,300}+$)"  # a longer line is data, or is minified
    return re.compile(f"{start}(?={forms})", re.MULTILINE)


def outline(text: str, language: str) -> Iterator[Line]:
    """The lines that define something, and those that start a new paragraph of code."""
    code, index, counted = "\n" + _comments_and_strings(language).sub(_blanked, text), -1, 0
    for found in _line_pattern(language).finditer(code):
        index, counted = index + code.count("\n", counted, found.end()), found.end()
        name = "" if found.lastgroup == "indent" else found[found.lastindex or 0]
        is_impl = language == "rust" and not found["keyword"]
        is_container = bool(name) and (is_impl or found["keyword"] in _CONTAINERS.split())
        if name or not code.startswith("end\n", counted):  # `end` only closes a definition
            yield Line(index, len(found["indent"]), name, is_container)


def _section_start(lines: Sequence[str], index: int) -> int:
    """A definition's section takes in the comments and decorators right above it."""
    while index > 0 and lines[index - 1].lstrip().startswith(DECORATING):
        index -= 1
    return index


def read(path: Path, encoding: str) -> Content:
    """A section's heading is its name, such as `Store.close`. Indentation shows what lies inside what."""
    lines = file_lines(path, encoding)
    headings: dict[int, str] = {}
    around: list[Line] = []  # the definitions that the line lies in, outermost first
    for line in outline("".join(lines), LANGUAGES.get(format_suffix(path)) or script_language(path) or ""):
        depth = len(around)
        while around and around[-1].indent >= line.indent:
            around.pop()
        opens = bool(line.defined) and (not around or around[-1].is_container)
        if opens:
            around.append(line)
        if opens or len(around) < depth:
            headings[_section_start(lines, line.index_in_file) + 1] = ".".join(outer.defined for outer in around)
    return Content(lines, headings, title=path.name)
