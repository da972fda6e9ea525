"""Markdown: its headings, lists and code, as a CommonMark parser finds them, and its front matter."""

import json
import logging
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path

import yaml
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote
from markdown_it.token import Token

from triptych.errors import UserError
from triptych.retrieval.documents.content import LONGEST_TABLE_HEAD, Content, file_lines
from triptych.retrieval.documents.markdown.markdown_html import shown_markdown
from triptych.retrieval.documents.metadata import MAX_DEPTH, plain_metadata
from triptych.retrieval.documents.passages import Metadata
from triptych.retrieval.documents.splitting import lines_of

MAX_FRONT_MATTER_CHARACTERS = 2**16
QUOTATION_LINES = 20
FRONT_MATTER_ENDS = {"---": ("---", "..."), "+++": ("+++",)}  # YAML's, and TOML's as Hugo writes it

logger = logging.getLogger(__name__)


def _short_quotation(state: StateBlock, start: int, end: int, only_test: bool) -> bool:
    """The stock rule may read to the end of the file for every quotation, which takes quadratic time.

    Here a long quotation counts as several. That changes no heading outside it.
    """
    return blockquote(state, start, min(end, start + QUOTATION_LINES), only_test)


# Only the blocks are parsed, so a heading keeps its own markup. Tables are GitHub's addition to CommonMark: without
# them, a table with a rule below it would be a heading.
_PARSER = MarkdownIt("commonmark", {"maxNesting": 100}).enable("table").disable("inline")
_PARSER.block.ruler.at("blockquote", _short_quotation, {"alt": ["paragraph", "reference", "blockquote", "list"]})


def _headings(tokens: Sequence[Token], lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    for token, inside in pairwise(tokens):
        if token.type == "heading_open" and token.map and inside.content:
            # A heading in a quotation, or after a list's bullet, is not one of this document's own sections.
            is_own = token.level == 0 or lines[token.map[0]][:4].lstrip().startswith("#")
            if is_own and lines[token.map[0]].strip():  # or else it is hidden
                parts = shown_markdown(inside.content).split("\n")
                yield token.map[0], " ".join(map(str.strip, parts)).strip()


def _renumber(tokens: Sequence[Token], lines: list[str]) -> None:
    """A list counts on from its first number, whatever the others are."""
    numbers: list[Iterator[int]] = []  # of each open list
    for token in tokens:
        if token.type == "ordered_list_open":
            numbers.append(count(int(token.attrs.get("start", 1))))
        elif token.type == "ordered_list_close":
            numbers.pop()
        elif token.type == "list_item_open" and token.info and token.map:
            typed, shown = token.info + token.markup, f"{next(numbers[-1])}{token.markup}"
            lines[token.map[0]] = lines[token.map[0]].replace(typed, shown, 1)


def markdown_content(lines: Sequence[str], skipped: int = 0) -> Content:
    """Each line keeps its number, and code stays as it is. The first `skipped` lines are not Markdown."""
    tokens = _PARSER.parse("\n" * skipped + "".join(lines[skipped:]))
    content = Content(body := list(lines))
    _renumber(tokens, body)
    code = [token.map for token in tokens if token.type in ("fence", "code_block") and token.map]
    for (_, start), (end, _) in pairwise([[0, skipped], *code, [len(body), 0]]):
        if (shown := shown_markdown(prose := "".join(body[start:end]))) != prose:
            body[start:end] = lines_of(shown)[: end - start]
    content.headings = {index + 1: heading for index, heading in _headings(tokens, body)}
    for first, end in (token.map for token in tokens if token.type == "table_open" and token.map):
        content.table_heads |= dict.fromkeys(range(first + 2, end + 1), body[first].strip("| \n")[:LONGEST_TABLE_HEAD])
    return content


def _yaml_value(text: str) -> object:
    """The base loader leaves every value as it was typed, so `1.10` and `NO` do not become 1.1 and false."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if isinstance(event, yaml.AliasEvent) or depth > MAX_DEPTH:  # a few aliases can unfold into gigabytes
            raise UserError(f"it has aliases, or is nested more than {MAX_DEPTH} deep")
    return yaml.load(text, yaml.BaseLoader)


def _front_matter(lines: Sequence[str], path: Path) -> tuple[int, Metadata]:
    """How many lines it takes up, and its fields."""
    opening = lines[0].rstrip() if lines else ""
    ends = FRONT_MATTER_ENDS.get(opening)
    if not ends or not (end := next((index for index in range(1, len(lines)) if lines[index].rstrip() in ends), 0)):
        return 0, {}
    text = "".join(lines[1:end])
    # A document may also open with a rule, and have another further down. Then a blank line follows the first.
    may_be_prose = not lines[1].strip()
    try:
        if len(text) > MAX_FRONT_MATTER_CHARACTERS:
            raise UserError(f"it is longer than {MAX_FRONT_MATTER_CHARACTERS:,} characters")
        fields = _yaml_value(text) if opening == "---" else json.loads(json.dumps(tomllib.loads(text), default=str))
        if isinstance(fields, dict):
            return end + 1, plain_metadata(fields, str(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if may_be_prose:
            return 0, {}
        logger.warning("%s: the front matter gives no metadata: %s.", path, " ".join(str(error).split())[:200])
        return end + 1, {}
    return (end + 1 if fields is None and not may_be_prose else 0), {}  # None: it holds only comments


def read(path: Path, encoding: str) -> Content:
    """Front matter stays in the text. It is worth searching, and the ids of the passages after it depend on it."""
    lines = file_lines(path, encoding)
    length, metadata = _front_matter(lines, path)
    return replace(markdown_content(lines, length), metadata=metadata)
