"""Resolves what Markdown borrows from HTML: comments, hidden elements, raised text and entities. Other markup stays."""

import html
import re
from collections import defaultdict

from triptych.retrieval.documents.layout.notation import LOWERED, RAISED, READING, spelled

_MARKS = {"sup": RAISED, "sub": LOWERED}
_RUBY = {"ruby": ("", READING[1]), "rb": (READING[1], ""), "rt": READING}  # what stands for the two tags of each
_UNSHOWN = ("del", "rp", "script", "style", "template")
_PIECE = re.compile(
    r"""
    (?P<code> (?<!`)(?P<ticks>`++) (?:[^\n]|\n(?![ \t]*\n)){1,1000}? (?<!`)(?P=ticks)(?!`) | \\[\\`<] )
    | (?P<comment> <!--(?:(?!<!--).)*?--> | \{/\*(?:(?!\{/\*).)*?\*/\}
        | ^\[(?://|comment|_)\]:[ ]*(?:\#|<>)[ ]+[("'][^\n]* )
    | <(?P<closing>/?)(?P<tag>[A-Za-z][\w-]*+)(?P<attributes>\s[^<>]*+)?>
    | (?P<entity> &\#?\w{1,32}; )
    | (?<=\w)\\(?P<escaped>[_*.&-])
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_ATTRIBUTE = re.compile(r"""([\w-]++)(?:\s*=\s*("[^"]*"|'[^']*'|\S+))?""")


def _is_hidden(tag: str, attributes: str) -> bool:
    found = {name.lower(): value.strip("\"'") for name, value in _ATTRIBUTE.findall(attributes)}
    if tag in _UNSHOWN or found.get("hidden", "until-found") != "until-found":
        return True
    if "style" not in found:
        return False
    from triptych.retrieval.documents.html import html_styles  # most Markdown has no need of it

    style = html_styles.style_of(found["style"])
    return html_styles.is_removed(style) or not html_styles.is_visible(style, True)


def shown_markdown(text: str) -> str:
    """It has as many lines as `text`, which must hold no block of code. A tag that is never closed stays as text."""
    parts: list[str] = []
    opened: dict[str, list[tuple[int, bool]]] = defaultdict(list)  # by tag: where in `parts`, and whether it hides
    position = 0
    for found in _PIECE.finditer(text):
        parts.append(text[position : found.start()])
        piece, position, tag = found[0], found.end(), (found["tag"] or "").lower()
        if found["comment"]:
            piece = "\n" * piece.count("\n")
        elif found["entity"]:
            piece = re.sub(r"\s", " ", html.unescape(piece))
        elif found["escaped"]:
            piece = found["escaped"]
        elif tag in _RUBY:
            piece = _RUBY[tag][bool(found["closing"])] + "\n" * piece.count("\n")
        elif tag and not found["closing"] and not piece.endswith("/>"):
            opened[tag].append((len(parts), _is_hidden(tag, found["attributes"] or "")))
        elif found["closing"] and opened[tag]:
            start, hides = opened[tag].pop()
            if hides:
                piece = "\n" * "".join([*parts[start:], piece]).count("\n")
                del parts[start:]
                for others in opened.values():  # those that were left open inside it
                    while others and others[-1][0] > start:
                        others.pop()
            elif (
                tag in _MARKS and "\n" not in parts[start] + piece and sum(map(len, parts[start + 1 : start + 30])) < 30
            ):
                parts[start], piece = _MARKS[tag][0], _MARKS[tag][1]  # a longer one is only small print
        parts.append(piece)
    return spelled("".join(parts) + text[position:])
