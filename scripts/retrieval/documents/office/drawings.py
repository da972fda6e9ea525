"""The text of what Word and PowerPoint share: shapes, their tables, charts and SmartArt. All are DrawingML."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, timedelta

from triptych.retrieval.documents.layout.equations import office_equation
from triptych.retrieval.documents.layout.grids import Cell, table_lines
from triptych.retrieval.documents.layout.notation import LOWERED, RAISED, STRUCK, counted, in_font, marked, spelled
from triptych.retrieval.documents.office.package import MISSING, Node, Package

_PRIVATE_SYMBOLS = re.compile("[\uf020-\uf0ff]+")
_DAY_ZERO = date(1899, 12, 30)  # a chart stores a date as a count of days


def _run_text(run: Node) -> str:
    look, text = run.first("a:rPr"), run.first("a:t").text or ""
    text = in_font(text, look.first("a:latin").value("typeface"))
    text = _PRIVATE_SYMBOLS.sub(lambda found: in_font(found[0], look.first("a:sym").value("typeface")), text)
    if shift := float(look.get("baseline", "0").removesuffix("%")):
        text = marked(text, RAISED if shift > 0 else LOWERED)
    return text if look.get("strike", "noStrike") == "noStrike" else marked(text, STRUCK)


def _inline_text(parent: Node) -> str:
    parts = []
    for child in parent:
        name = child.name
        if name == "t":
            parts.append(child.text or "")
        elif child.is_of("m"):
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


def paragraphs(body: Node, list_styles: Sequence[Node] = ()) -> list[str]:
    """Those that have text, with their automatic numbers. `list_styles` are inherited ones, the nearest first."""
    texts = []
    counts: dict[int, tuple[tuple[str, int], int]] = {}  # by level: the scheme and its start, and the last number
    for paragraph in body.all("a:p"):
        if not (text := spelled(_inline_text(paragraph)).strip()):
            continue
        level = int(paragraph.first("a:pPr").value("lvl") or 0)
        inherited = (style.first(f"a:lvl{min(level, 8) + 1}pPr") for style in (body.first("a:lstStyle"), *list_styles))
        settings = (one for look in (paragraph.first("a:pPr"), *inherited) for one in look.all("*"))
        bullet = next((one for one in settings if one.name in ("buNone", "buChar", "buBlip", "buAutoNum")), MISSING)
        last, counts = counts.get(level), {above: count for above, count in counts.items() if above < level}
        if bullet.name == "buAutoNum":
            scheme = (bullet.get("type", ""), int(bullet.get("startAt", 1)))
            counts[level] = scheme, last[1] + 1 if last and last[0] == scheme else scheme[1]
            text = f"{_label(scheme[0], counts[level][1])} {text}"
        texts.append(text)
    return texts


def table(element: Node) -> list[str]:
    """Every place has a cell here. One that is merged away may still hold text, which is not shown."""

    def cell(one: Node) -> Cell:
        text = None if one.is_on("vMerge") else " ".join(paragraphs(one.first("a:txBody")))
        return Cell(text, int(one.get("gridSpan", 1)))

    rows = (row.all("a:tc") for row in element.all("a:tr"))
    return table_lines([[cell(one) for one in row if not one.is_on("hMerge")] for row in rows])


def _points(source: Node) -> dict[int, str]:
    """A chart keeps a copy of the cells that it shows."""
    points: dict[int, str] = {}
    code = re.sub(r'\[.*?\]|".*?"', "", "".join(one.text or "" for one in source.all(".//c:formatCode"))[:200])
    for point in source.all(".//c:pt"):
        text, index = point.first("c:v").text or "", int(point.get("idx", 0))
        if point.getparent().name.startswith("num"):
            with suppress(ValueError, OverflowError):
                if "yy" in code or "mmm" in code:
                    text = (_DAY_ZERO + timedelta(float(text))).isoformat()
                else:
                    text = f"{float(text) * 100:.12g}%" if "%" in code else f"{float(text):.12g}"
        points[index] = f"{text} {points.get(index, '')}".strip()  # categories may have several levels
    return points


def _chart(chart: Node) -> list[str]:
    texts: list[str] = []
    for title in chart.all(".//c:title"):
        texts += paragraphs(title.first("c:tx/c:rich")) or _points(title).values()
    for series in chart.all(".//c:ser"):
        name = " ".join(one.text or "" for one in series.all("c:tx//c:v"))
        labels = _points(series.first("c:cat")) or _points(series.first("c:xVal"))
        values = _points(series.first("c:val")) or _points(series.first("c:yVal"))
        shown = ", ".join(f"{labels.get(index, '')} {value}".strip() for index, value in values.items())
        texts.append(f"{name}: {shown}" if name else shown)
    return texts


def graphic_texts(package: Package, part: str, reference: Node) -> list[str]:
    """Charts and SmartArt lie in parts of their own. `reference` is a `c:chart` or a `dgm:relIds` element of `part`."""
    is_chart = reference.name == "chart"
    target = package.target(part, reference, "r:id" if is_chart else "r:dm")
    root = package.root(target) if package.unseen(target) else MISSING
    return _chart(root) if is_chart else [text for one in root.all(".//dgm:t") for text in paragraphs(one)]
