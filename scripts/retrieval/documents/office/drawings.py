"""The text of what Word and PowerPoint share: shapes, their tables, charts and SmartArt. All are DrawingML."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, timedelta

from triptych.retrieval.documents.layout.equations import office_equation
from triptych.retrieval.documents.layout.grids import Cell, table_lines
from triptych.retrieval.documents.layout.notation import LOWERED, RAISED, STRUCK, counted, in_font, marked, spelled
from triptych.retrieval.documents.office.package import (
    NAMESPACES,
    Element,
    Package,
    attribute,
    find,
    find_all,
    is_true,
    local_name,
    qualified,
)

_PRIVATE_SYMBOLS = re.compile("[\uf020-\uf0ff]+")
_EQUATION = f"{{{NAMESPACES['m']}}}"
_DAY_ZERO = date(1899, 12, 30)  # a chart stores a date as a count of days


def _run_text(run: Element) -> str:
    look, text = find(run, "a:rPr"), run.findtext(qualified("a:t")) or ""
    if look is None:
        return text
    text = in_font(text, attribute(look, "a:latin", "typeface"))
    text = _PRIVATE_SYMBOLS.sub(lambda found: in_font(found[0], attribute(look, "a:sym", "typeface")), text)
    if shift := float(look.get("baseline", "0").removesuffix("%")):
        text = marked(text, RAISED if shift > 0 else LOWERED)
    return text if look.get("strike", "noStrike") == "noStrike" else marked(text, STRUCK)


def _inline_text(parent: Element) -> str:
    parts = []
    for child in parent:
        name = local_name(child)
        if name == "t":
            parts.append(child.text or "")
        elif child.tag.startswith(_EQUATION):
            parts.append(office_equation(child, _inline_text))
        elif name in ("r", "fld"):
            parts.append(_run_text(child))
        elif name == "AlternateContent":
            parts.append(next(filter(None, map(_inline_text, child)), ""))
        else:
            parts.append("\n" if name == "br" else _inline_text(child))
    return "".join(parts)


def _label(scheme: str, number: int) -> str:
    """`scheme` is a name such as `romanUcPeriod` or `alphaLcParenBoth`."""
    forms = {"ParenBoth": "({})", "ParenR": "{})", "Period": "{}."}
    form = next((form for ending, form in forms.items() if scheme.endswith(ending)), "{}")
    return form.format(counted(number, scheme))


def paragraphs(body: Element, list_styles: Sequence[Element] = ()) -> list[str]:
    """Those that have text, with their automatic numbers. `list_styles` are inherited ones, the nearest first."""
    texts = []
    counts: dict[int, tuple[tuple[str, int], int]] = {}  # by level: the scheme and its start, and the last number
    for paragraph in find_all(body, "a:p"):
        if not (text := spelled(_inline_text(paragraph)).strip()):
            continue
        level = int(attribute(paragraph, "a:pPr", "lvl") or 0)
        inherited = (find(style, f"a:lvl{min(level, 8) + 1}pPr") for style in (find(body, "a:lstStyle"), *list_styles))
        settings = (one for look in (find(paragraph, "a:pPr"), *inherited) for one in find_all(look, "*"))
        bullet = next((one for one in settings if local_name(one) in ("buNone", "buChar", "buBlip", "buAutoNum")), None)
        last, counts = counts.get(level), {above: count for above, count in counts.items() if above < level}
        if bullet is not None and local_name(bullet) == "buAutoNum":
            scheme = (bullet.get("type", ""), int(bullet.get("startAt", 1)))
            counts[level] = scheme, last[1] + 1 if last and last[0] == scheme else scheme[1]
            text = f"{_label(scheme[0], counts[level][1])} {text}"
        texts.append(text)
    return texts


def table(element: Element) -> list[str]:
    """Every place has a cell here. One that is merged away may still hold text, which is not shown."""

    def cell(one: Element) -> Cell:
        text = None if is_true(one.get("vMerge")) else " ".join(paragraphs(find(one, "a:txBody")))
        return Cell(text, int(one.get("gridSpan", 1)))

    rows = (find_all(row, "a:tc") for row in find_all(element, "a:tr"))
    return table_lines([[cell(one) for one in row if not is_true(one.get("hMerge"))] for row in rows])


def _points(source: Element) -> dict[int, str]:
    """A chart keeps a copy of the cells that it shows."""
    points: dict[int, str] = {}
    code = re.sub(r'\[.*?\]|".*?"', "", "".join(one.text or "" for one in find_all(source, ".//c:formatCode"))[:200])
    for point in find_all(source, ".//c:pt"):
        text, index = point.findtext(qualified("c:v")) or "", int(point.get("idx", 0))
        if local_name(point.getparent()).startswith("num"):
            with suppress(ValueError, OverflowError):
                if "yy" in code or "mmm" in code:
                    text = (_DAY_ZERO + timedelta(float(text))).isoformat()
                else:
                    text = f"{float(text) * 100:.12g}%" if "%" in code else f"{float(text):.12g}"
        points[index] = f"{text} {points.get(index, '')}".strip()  # categories may have several levels
    return points


def _chart(chart: Element) -> list[str]:
    texts: list[str] = []
    for title in find_all(chart, ".//c:title"):
        texts += paragraphs(find(title, "c:tx/c:rich")) or _points(title).values()
    for series in find_all(chart, ".//c:ser"):
        name = " ".join(one.text or "" for one in find_all(series, "c:tx//c:v"))
        labels = _points(find(series, "c:cat")) or _points(find(series, "c:xVal"))
        values = _points(find(series, "c:val")) or _points(find(series, "c:yVal"))
        shown = ", ".join(f"{labels.get(index, '')} {value}".strip() for index, value in values.items())
        texts.append(f"{name}: {shown}" if name else shown)
    return texts


def graphic_texts(package: Package, part: str, reference: Element) -> list[str]:
    """Charts and SmartArt lie in parts of their own. `reference` is a `c:chart` or a `dgm:relIds` element of `part`."""
    is_chart = local_name(reference) == "chart"
    target = package.target(part, reference, "r:id" if is_chart else "r:dm")
    root = package.root(target) if package.unseen(target) else None
    return _chart(root) if is_chart else [text for one in find_all(root, ".//dgm:t") for text in paragraphs(one)]
