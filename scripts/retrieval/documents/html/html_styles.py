"""The few CSS properties that change what a page says, from an element's own style and the page's style sheets."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
from xml.etree.ElementTree import Element

import cssselect
import tinycss2
from lxml import etree

PROPERTIES = {
    "display", "visibility", "content-visibility", "vertical-align", "text-decoration", "text-decoration-line",
    "list-style", "list-style-type", "font-family",
}  # fmt: skip
# A style sheet sets these to zero for what fades in, or to close the gaps in a layout. On an element itself they hide.
OWN_PROPERTIES = {"opacity", "font-size", "mso-hide"}
FONTS = ("symbol", "wingdings")
MAX_RULES = 5000
# A browser too passes over a selector that it does not know. The last two are for one that is too deep or malformed.
UNKNOWN_SELECTOR = (cssselect.SelectorError, etree.XPathError, RecursionError, ValueError)

Style = dict[str, str]
Declarations = tuple[tuple[str, str, bool], ...]  # the property, its value, and whether that is !important


def _declarations(source: Any, wanted: set[str]) -> Declarations:
    found = (one for one in tinycss2.parse_blocks_contents(source) if one.type == "declaration")
    return tuple(
        (one.lower_name, tinycss2.serialize(t for t in one.value if t.type != "comment").strip().lower(), one.important)
        for one in found
        if one.lower_name in wanted
    )


@lru_cache(maxsize=1024)
def _own_declarations(style: str) -> Declarations:
    return _declarations(style, PROPERTIES | OWN_PROPERTIES) if style else ()


def _is_for_wide_screens(media: str) -> bool:
    queries = media.lower().split(",")
    return any(not any(word in query for word in ("print", "speech", "max-", "not ", "prefers")) for query in queries)


def _rules(rules: Iterable[Any]) -> Iterator[Any]:
    for rule in rules:
        if rule.type == "qualified-rule":
            yield rule
        elif rule.type == "at-rule" and rule.lower_at_keyword in ("media", "layer", "supports") and rule.content:
            applies = rule.lower_at_keyword != "media" or _is_for_wide_screens(tinycss2.serialize(rule.prelude))
            yield from _rules(tinycss2.parse_rule_list(rule.content) if applies else ())


def _searchable(root: Element) -> dict[Any, Element]:
    """A copy of the tree that XPath can search, without its text. Maps each copy to its element, the root's first."""
    copies = {root: etree.Element("html")}
    for parent in root.iter():
        for child in parent:
            copies[child] = etree.SubElement(copies[parent], "unknown")
    for element, copy in copies.items():
        with suppress(ValueError):  # HTML allows names and characters that XML does not
            copy.tag = element.tag
        for name, value in element.items():
            with suppress(ValueError):
                copy.set(name, value)
    return {copy: element for element, copy in copies.items()}


def sheet_declarations(root: Element) -> dict[Element, Declarations]:
    """What the page's `style` elements say of each element, the weakest rule first. No other file is fetched."""
    selectors: list[tuple[cssselect.Selector, Declarations]] = []
    unused = {sheet for name in ("noscript", "template") for one in root.iter(name) for sheet in one.iter("style")}
    for sheet in root.iter("style"):
        if sheet not in unused and _is_for_wide_screens(sheet.get("media", "")):
            for rule in _rules(tinycss2.parse_stylesheet(sheet.text or "")):
                declarations = _declarations(rule.content, PROPERTIES)
                # Most rules name a font, and only a font of symbols matters.
                declarations = tuple(d for d in declarations if d[0] != "font-family" or d[1].strip("'\"") in FONTS)
                if declarations and len(selectors) < MAX_RULES:
                    with suppress(*UNKNOWN_SELECTOR):
                        parsed = cssselect.parse(tinycss2.serialize(rule.prelude))
                        selectors += [(one, declarations) for one in parsed if one.pseudo_element is None]
    found: dict[Element, Declarations] = {}
    elements = _searchable(root) if selectors else {}
    for selector, declarations in sorted(selectors, key=lambda pair: pair[0].specificity()):
        with suppress(*UNKNOWN_SELECTOR):
            for copy in next(iter(elements)).xpath(cssselect.HTMLTranslator().selector_to_xpath(selector)):
                found[elements[copy]] = (*found.get(elements[copy], ()), *declarations)
    return found


def style_of(own: str, from_sheets: Declarations = ()) -> Style:
    declarations = sorted((*from_sheets, *_own_declarations(own)), key=lambda declaration: declaration[2])
    return {name: value for name, value, _ in declarations}


def is_zero(style: Style, name: str) -> bool:
    number = style.get(name, "").rstrip("%abcdefghijklmnopqrstuvwxyz")
    return bool(number) and not number.strip("0.")


def is_removed(style: Style) -> bool:
    """Whether the element is gone with all that is in it."""
    is_gone = style.get("display") == "none" or style.get("content-visibility") == "hidden"
    return is_gone or is_zero(style, "opacity") or style.get("mso-hide") == "all"


def is_visible(style: Style, inherited: bool) -> bool:
    """An element inside one that is not visible may be visible again."""
    visibility = style.get("visibility")
    return visibility == "visible" or (inherited and visibility not in ("hidden", "collapse"))
