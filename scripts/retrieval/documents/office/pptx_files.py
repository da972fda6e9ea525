"""The text of a PowerPoint file, slide by slide. A slide's title is its heading, and its number is its page."""

import logging
from collections.abc import Iterator
from pathlib import Path

from triptych.retrieval.documents.content import Content, Origin
from triptych.retrieval.documents.office import drawings
from triptych.retrieval.documents.office.package import Node, Package, read_package

TITLES = ("title", "ctrTitle")
_PLACEHOLDER = "*/p:nvPr/p:ph"

logger = logging.getLogger(__name__)


def _role(shape: Node) -> str | None:
    """What a placeholder stands for, such as `title` or `body`. Other shapes have none."""
    placeholder = shape.first(_PLACEHOLDER)
    return placeholder.value("type", "obj") if placeholder else None


class _Deck:
    def __init__(self, package: Package) -> None:
        self.content, self._package = Content(), package
        self._root = package.root(package.main)
        if self._root.name != "presentation":
            raise ValueError("it has no presentation part")

    def _is_off_the_slide(self, shape: Node) -> bool:
        """A turned shape, and one in a group, has other coordinates, and counts as on the slide."""
        frames, size = shape.all("*/a:xfrm") or shape.all("p:xfrm"), self._root.first("p:sldSz")
        if not frames or not size or frames[0].get("rot") or shape.getparent().name != "spTree":
            return False
        for axis in "xy":
            start, length = frames[0].first("a:off").value(axis), frames[0].first("a:ext").value(f"c{axis}")
            if start and length and not -int(length) <= int(start) <= int(size.get(f"c{axis}", start)):
                return True
        return False

    def _shapes(self, group: Node) -> Iterator[Node]:
        """Those that are shown, in PowerPoint's reading order."""
        for shape in group.all("*"):
            name = shape.name
            if shape.first("*/p:cNvPr").is_on("hidden") or self._is_off_the_slide(shape):
                continue
            if name == "AlternateContent":  # the same shapes, for newer and for older programs
                yield from next(filter(None, (list(self._shapes(choice)) for choice in shape)), ())
            elif name == "grpSp":
                yield from self._shapes(shape)
            elif name in ("sp", "graphicFrame"):
                yield shape

    def _shapes_of(self, part: str) -> list[Node]:
        return list(self._shapes(self._package.root(part).first("p:cSld/p:spTree")))

    def _list_styles(self, shape: Node, layout: str, master: str) -> list[Node]:
        """A placeholder is numbered if the layout's is, or the master's body."""
        if _role(shape) not in ("body", "obj"):
            return []
        index = shape.first(_PLACEHOLDER).value("idx")
        models = [one for one in self._shapes_of(layout) if one.first(_PLACEHOLDER).value("idx") == index]
        models += [one for one in self._shapes_of(master) if _role(one) == "body"]
        styles = [one.first("p:txBody/a:lstStyle") for one in models]
        return [*styles, self._package.root(master).first("p:txStyles/p:bodyStyle")]

    def _add_shape(self, shape: Node, part: str, list_styles: list[Node], origin: Origin) -> None:
        texts = drawings.paragraphs(shape.first("p:txBody"), list_styles)
        for graphic in shape.all("a:graphic/a:graphicData/*"):
            if graphic.name == "tbl":
                self.content.add_table([(line, origin) for line in drawings.table(graphic)])
            elif graphic.name in ("chart", "relIds"):
                texts += drawings.graphic_texts(self._package, part, graphic)
        self.content.add_paragraph("\n".join(texts), origin)

    def _add_slide(self, slide: str, origin: Origin) -> None:
        package = self._package
        layout = "".join(package.linked(slide, "slideLayout")[:1])
        master = "".join(package.linked(layout, "slideMaster")[:1])
        shapes = sorted(self._shapes_of(slide), key=lambda shape: _role(shape) not in TITLES)
        titles = [shape.first("p:txBody") for shape in shapes if _role(shape) in TITLES]
        self.content.open_section(" ".join(text for body in titles for text in drawings.paragraphs(body)))
        for shape in shapes:
            if _role(shape) != "sldNum":
                self._add_shape(shape, slide, self._list_styles(shape, layout, master), origin)
        # What a layout or a master draws on all its slides is read with the first. Their placeholders are only prompts.
        for part, behind in ((slide, layout), (layout, master)):
            if not package.root(part).is_on("showMasterSp", "1"):
                break
            for shape in self._shapes_of(behind) if package.unseen(behind) else ():
                if _role(shape) is None:
                    self._add_shape(shape, behind, [], origin)
        for notes in package.unseen(*package.linked(slide, "notesSlide")):
            for shape in self._shapes_of(notes):
                if _role(shape) in ("body", None):
                    self._add_shape(shape, notes, [], origin)
        for comments in package.unseen(*package.linked(slide, "comments")):
            for element in package.root(comments).all(".//*"):  # an older comment is plain text
                text = element.text if element.name == "text" else "\n".join(drawings.paragraphs(element))
                self.content.add_paragraph(text or "", origin)

    def read(self) -> Content:
        hidden = []
        for number, entry in enumerate(self._root.all("p:sldIdLst/p:sldId"), 1):
            slide = self._package.target(self._package.main, entry)
            if not (root := self._package.root(slide)):
                raise ValueError(f"slide {number} is missing")
            if not root.is_on("show", "1"):
                hidden.append(str(number))
            elif self._package.unseen(slide):
                self._add_slide(slide, Origin(page=number))
        if hidden:
            logger.info("%s: these slides are hidden, and are left out: %s.", self._package.path, ", ".join(hidden))
        return self.content


def read(path: Path, encoding: str) -> Content:
    content = read_package(path, "a PowerPoint file", lambda package: _Deck(package).read())
    content.title = ""  # a deck's title is too often "PowerPoint Presentation", or the name of its template
    return content
