"""Source code, with a section for each function, class and method. Pygments tells code from comments and strings."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, String

from triptych.files.text import format_suffix
from triptych.retrieval.documents.content import Content, file_lines
from triptych.retrieval.documents.file_kinds import LANGUAGES, script_language

# Some lexers take quadratic time on odd input. They get a window of lines at a time, so a file's cost stays linear.
WINDOW_CHARACTERS = 8192
WIDEST_WINDOW_CHARACTERS = 65_536
C_FAMILY = ("c", "cpp", "csharp", "java")  # their lexers are the slowest, so their windows never widen
LONGEST_LINE = 300  # a longer line is data or minified code, and is not searched for definitions
CONTAINERS = {"class", "enum", "interface", "module", "object", "protocol", "struct", "trait"}
DECLARING = CONTAINERS | {"def", "fn", "fun", "func", "function", "sub", "type"}
DECORATING = ("@", "#", "//", "/*", "*", "--", "[")  # how comments and attributes above a definition start

Token = tuple[Any, str]  # Pygments' kind of token, and the text


class _Line(NamedTuple):
    """A line that starts with code."""

    index_in_file: int
    indent: int
    defined: str  # the name of what it defines, if anything
    is_container: bool  # it defines something that can have methods


def _function_without_keyword(tokens: Sequence[Token], language: str, is_indented: bool) -> str:
    words = [text for _, text in tokens]
    if language in ("c", "cpp") and not is_indented and "(" in words[1:] and "=" not in words[: words.index("(")]:
        kind, name = tokens[words.index("(") - 1]  # these lexers miss a function that returns a struct
        if kind in Name and not name.isupper() and not name.startswith("__"):  # those would be macros
            return name
    if language in C_FAMILY:  # their lexers mark a definition's name
        return next((text for kind, text in tokens if kind in Name.Function), "")
    if language == "go" and words[:2] == ["func", "("] and ")" in words:  # a method's receiver comes before its name
        after = words[words.index(")") + 1 :]
        return after[0] if after[1:2] == ["("] else ""
    if language in ("javascript", "typescript", "bash") and words[-1] == "{":
        if "=" in words[2:4] and (words[-2] == "=>" or "function" in words):  # such as `const name = () => {`
            return words[words.index("=") - 1]
        rest = [text for kind, text in tokens if kind not in Keyword]
        if rest[0].isidentifier() and rest[1:2] == ["("] and rest.count("(") == rest.count(")"):  # `name(a, b) {`
            return rest[0]
    return ""


def _definition(tokens: Sequence[Token], language: str, is_indented: bool) -> tuple[str, bool]:
    """The name that a line defines, or an empty one, and whether that thing can have methods."""
    words = [text for _, text in tokens]
    if words[0] in ("import", "from", "use", "using", "return") or words[-1] == ";":
        return "", False
    if name := _function_without_keyword(tokens, language, is_indented):
        return name, False
    if language == "rust" and words[0] == "impl":  # such as `impl<T> Trait for Name<T> {`
        depths = accumulate(word.count("<") - word.count(">") for word in words)
        names = [text for (kind, text), depth in zip(tokens, depths) if kind in Name and depth == 0]
        return (names[-1], True) if names else ("", False)
    for (before_kind, before), (kind, text) in pairwise(tokens):
        if before in ("=", ".") or (before == "(" and language != "rust"):  # Rust has `pub(crate) fn`
            break
        if kind in Name and before_kind in Keyword and before in DECLARING:
            is_variable = language in ("c", "cpp") and not {"=", "*", ","}.isdisjoint(words)  # `struct name *p,`
            return ("", False) if is_variable else (text, before in CONTAINERS)
    return "", False


def _tokens_by_line(lexer: Any, text: str) -> list[list[Token]]:
    """Without white space and comments."""
    lines: list[list[Token]] = [[]]
    for _, kind, value in lexer.get_tokens_unprocessed(text):
        for number, part in enumerate(value.split("\n")):
            if number:
                lines.append([])
            if kind not in Comment and part.strip():
                lines[-1].append((kind, part.strip()))
    return lines


def _window(lines: Sequence[str], start: int, characters: int) -> list[str]:
    window: list[str] = []
    while characters > 0 and start + len(window) < len(lines):
        line = lines[start + len(window)]
        window.append(line if len(line) <= LONGEST_LINE else "\n")
        characters -= max(len(window[-1]), 16)  # runs of blank lines are slow too
    return window


def _code_lines(lines: Sequence[str], language: str) -> Iterator[_Line]:
    lexer = get_lexer_by_name(language, startinline=True)  # without it, PHP's lexer wants `<?php` in every window
    start, characters = 0, WINDOW_CHARACTERS
    while start < len(lines):
        window, found = _window(lines, start, characters), []
        for index, (line, tokens) in enumerate(zip(window, _tokens_by_line(lexer, "".join(window))), start):
            if tokens and tokens[0][0] not in String and tokens[0][1][0].isidentifier():
                name, is_container = _definition(tokens, language, line[0].isspace())
                found.append(_Line(index, len(line) - len(line.lstrip()), name, is_container))
        # The window may end inside a string or a comment. So the next starts at a late line of code, at best one that
        # defines something. A window that has no such line is tried again, wider.
        end = start + len(window)
        if end < len(lines):
            if late := [line for line in found if line.index_in_file > start + len(window) // 4]:
                end = ([line for line in late if line.defined] or late)[-1].index_in_file
            elif characters < WIDEST_WINDOW_CHARACTERS and language not in C_FAMILY:
                characters *= 2
                continue
        yield from (line for line in found if line.index_in_file < end)
        start, characters = end, WINDOW_CHARACTERS


def _section_start(lines: Sequence[str], index: int, earliest: int) -> int:
    """A definition's section takes in the comments and decorators right above it."""
    while index > earliest and lines[index - 1].lstrip().startswith(DECORATING):
        index -= 1
    return index


def read(path: Path, encoding: str) -> Content:
    """A section's heading is its name, such as `Store.close`. Indentation shows what lies inside what."""
    lines = file_lines(path, encoding)
    headings: dict[int, str] = {}
    around: list[_Line] = []  # the definitions that the line lies in, outermost first
    earliest = 0
    for line in _code_lines(lines, LANGUAGES.get(format_suffix(path)) or script_language(path) or "text"):
        index, depth = line.index_in_file, len(around)
        # After a blank line, code that is not indented has left the definition. `end` and its like only close it.
        if line.defined or (index > 0 and not lines[index - 1].strip() and lines[index].strip() != "end"):
            while around and around[-1].indent >= line.indent:
                around.pop()
        opens = bool(line.defined) and (not around or around[-1].is_container)
        if opens:
            around.append(line)
        if opens or len(around) < depth:
            headings[_section_start(lines, index, earliest) + 1] = ".".join(outer.defined for outer in around)
        earliest = index + 1
    return Content(lines, headings, title=path.name)
