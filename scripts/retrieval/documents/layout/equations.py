"""Writes an equation on one line, such as `(a+b)/2`. Office stores equations as OMML, and web pages as MathML."""

from collections.abc import Callable
from typing import Any

from triptych.retrieval.documents.layout.notation import APART, LOWERED, RAISED, grouped, marked, spelled

Element = Any  # of lxml, or of the standard library


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2].rpartition(":")[2]


def _scripts(lower: str = "", upper: str = "") -> str:
    return marked(spelled(lower), LOWERED) + marked(spelled(upper), RAISED)


def fraction(above: str, below: str) -> str:
    """The spaces keep the 1 of 1½ from joining the numerator. `tidy` takes out those that are not needed."""
    return f" {grouped(spelled(above))}/{grouped(spelled(below))} "


def root(inside: str, degree: str = "") -> str:
    return f"{' ' * bool(degree)}{_scripts(upper=degree)}√{grouped(spelled(inside))} "


def tidy(equation: str) -> str:
    text = " ".join(spelled(equation).split()).replace("( ", "(").replace(" )", ")")
    return text and APART + text + APART


def office_equation(element: Element, text_of: Callable[[Element], str]) -> str:
    """`text_of` gives the text of an element's children. It comes back here for those that are OMML."""
    name, children = _name(element), {_name(child): child for child in element}
    settings = {_name(one): next(iter(one.values()), "1") for one in children.get(f"{name}Pr", ())}

    def part(wanted: str) -> str:
        is_hidden = settings.get(f"{wanted}Hide") in ("1", "on", "true")
        return text_of(children[wanted]) if wanted in children and not is_hidden else ""

    def each(parent: Element, wanted: str = "e") -> list[str]:
        return [text_of(child).strip() for child in parent if _name(child) == wanted]

    if element.find(f"{{*}}{name}Pr/{{*}}ctrlPr/{{*}}del") is not None:  # a tracked change has deleted the structure
        return text_of(element)
    match name:
        case "oMath":
            return tidy(text_of(element))
        case "oMathPara":
            return "\n".join(map(tidy, each(element, "oMath")))
        case "f" if settings.get("type") == "noBar":
            return f"{part('num')}; {part('den')}"
        case "f":
            return fraction(part("num"), part("den"))
        case "sSup" | "sSub" | "sSubSup":
            return part("e").rstrip() + _scripts(part("sub"), part("sup"))
        case "sPre":
            return f" {_scripts(part('sub'), part('sup'))}{part('e')}"
        case "rad":
            return root(part("e"), part("deg"))
        case "nary":
            return f"{settings.get('chr', '∫')}{_scripts(part('sub'), part('sup'))} {part('e')}"
        case "d":
            inside = settings.get("sepChr", "|").join(each(element))
            return settings.get("begChr", "(") + inside + settings.get("endChr", ")")
        case "func":
            return f" {part('fName')} {part('e')}"
        case "limLow":
            return part("e") + _scripts(lower=part("lim"))
        case "limUpp":
            return part("e") + _scripts(upper=part("lim"))
        case "acc":
            return grouped(part("e")) + settings.get("chr", "\u0302")
        case "bar":
            return grouped(part("e")) + ("\u0305" if settings.get("pos") == "top" else "\u0332")
        case "m":
            return "; ".join(", ".join(each(row)) for row in element if _name(row) == "mr")
        case "eqArr":
            return "; ".join(each(element)).replace("&", "")  # which marks where the rows align
        case "phant" if settings.get("show") in ("0", "off", "false"):
            return ""
    return "" if name.endswith("Pr") else text_of(element)


def web_equation(element: Element) -> str:
    name = _name(element)
    if name in ("annotation", "annotation-xml", "mphantom"):
        return ""
    parts = [web_equation(child) for child in element]
    first, second, third = [*parts, "", "", ""][:3]
    match name:
        case "mfrac" if element.get("linethickness") in ("0", "0px", "0pt", "0em"):
            return f"{first}; {second}"
        case "mfrac":
            return fraction(first, second)
        case "msup" | "mover":
            return first.rstrip() + _scripts(upper=second)
        case "msub" | "munder" | "msubsup" | "munderover":
            return first.rstrip() + _scripts(second, third)
        case "mmultiscripts":
            cut = next((index for index, one in enumerate(element) if _name(one) == "mprescripts"), len(parts))
            before, after = (_scripts(" ".join(p[::2]), " ".join(p[1::2])) for p in (parts[cut + 1 :], parts[1:cut]))
            return before + first + after
        case "msqrt":
            return root("".join(parts))
        case "mroot":
            return root(first, second)
        case "mfenced":
            return element.get("open", "(") + element.get("separators", ",")[:1].join(parts) + element.get("close", ")")
        case "mtable":
            return "; ".join(parts)
        case "mtr" | "mlabeledtr":
            return ", ".join(parts)
        case "mspace":
            return " "
        case "maction":
            return first
    # U+2061 to U+2064 are unseen operators, such as the one between `sin` and `x`.
    text = (element.text or "").translate(dict.fromkeys(range(0x2061, 0x2065), " "))
    return (text if text.strip() or name in ("mo", "mtext") else "") + "".join(parts)
