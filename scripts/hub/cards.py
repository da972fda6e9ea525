"""Model cards: a source folder's README.md, rewritten for one checkpoint.

`check` runs a card's examples, and the Hub renders the rest. So a user's words enter a card only through `as_text`,
`as_code` or `as_python`, each of which keeps them on one line, and as text.
"""

import html
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import ModelCard

from triptych.errors import checking
from triptych.files.text import PathLike
from triptych.hub.licences import OF_A_PART, Licence, Part, combined, name_of
from triptych.hub.repository import CARD, is_licence

UNTRAINED_TAG = "untrained"
WEIGHTS_HEADING = re.compile(r"^(?=## Weights$)", re.MULTILINE)
SIZE_FIGURES = ("rows", "questions", "bytes")  # among a measurement's figures, these say how large the test was
_OUR_TAG = "triptych"
_TITLE = re.compile(r"^# .*$", re.MULTILINE)
_METADATA = re.compile(r"\A\s*---\n.*?\n(?=---\n)", re.DOTALL)
_REPO_LINE = re.compile(r'^repo = ".*"$', re.MULTILINE)
_WEIGHTS_SECTION = re.compile(r"(?<=^## Weights\n).*?(?=^## )", re.MULTILINE | re.DOTALL)
_USE_SECTION = re.compile(r"(?<=^## Use\n).*?(?=^## )", re.MULTILINE | re.DOTALL)
_PARAGRAPH_OR_ITEM = re.compile(r"\n\n+(?:\d+\. )?|\n\d+\. ")
_STAGE_OPENINGS = ("Trained on ", "Imported from ", "Taken from ")  # a description that stays true after more training
_LICENCE_OPENING = " The weights' licence: "
_LICENCE_FIELDS = ("license", "license_name", "license_link")
_OWN = "without_parts"  # the metadata's licence and base_model, as they would be without the parts of licences.py


@dataclass(frozen=True)
class Purpose:
    """What a model was trained for: the parts of its card that differ from the source folder's. All are Markdown."""

    title: str
    summary: str  # follows the card's introduction
    use: str | None = None  # replaces the Use section


@dataclass(frozen=True)
class Provenance:
    """Where a checkpoint's weights came from: what its card says about them."""

    description: str = ""  # Markdown
    untrained: bool = False
    base_models: tuple[str, ...] = ()  # the repo ids of the model that they started from, and of its own bases
    licence: Licence = field(default_factory=lambda: {"license": "apache-2.0"})
    licence_files: tuple[Path, ...] = ()
    dataset: str | None = None  # what `metrics` were measured on
    metrics: Mapping[str, float] = field(default_factory=dict)
    test_size: str | None = None  # such as "43 rows"
    earlier: tuple[str, ...] = ()  # the descriptions of what the weights went through before, the oldest first
    purpose: Purpose | None = None

    def after_training(self, description: str, purpose: Purpose | None = None) -> Self:
        return replace(self, description=description, untrained=False, purpose=purpose)

    def with_figures(self, dataset: str, figures: Mapping[str, object]) -> Self:
        floats = {name: float(value) for name, value in figures.items() if isinstance(value, float)}
        numbers = {name: round(value, 4) for name, value in floats.items() if math.isfinite(value)}
        sizes = [f"{figures[name]:,} {name}" for name in SIZE_FIGURES if isinstance(figures.get(name), int)]
        return replace(self, dataset=dataset, metrics=numbers, test_size=", ".join(sizes) or None)


def read_card(path: Path) -> ModelCard:
    """With plain line feeds and no byte-order mark, however a Windows checkout or editor saved it."""
    with checking(path, (ValueError, yaml.YAMLError)):
        return ModelCard(path.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True)


def _stages(card: ModelCard) -> tuple[str, ...]:
    """What one of our cards says was done to its weights. Anyone may have edited it, so it is kept as mere text."""
    section = _WEIGHTS_SECTION.search(card.text)
    if section is None or _OUR_TAG not in (card.data.get("tags") or ()):
        return ()
    parts = (part.strip().partition(_LICENCE_OPENING)[0] for part in _PARAGRAPH_OR_ITEM.split(section[0]))
    return tuple(as_text(html.unescape(part)) for part in parts if part.startswith(_STAGE_OPENINGS))


def read_provenance(folder: Path, name: object) -> Provenance:
    """What a model that starts from `folder` inherits. `name` is the path or repo id that the user gave."""
    card = read_card(folder / CARD) if (folder / CARD).is_file() else None
    metadata = card.data.to_dict() if card else {}
    tags, own = metadata.get("tags") or (), metadata | metadata.get(_OWN, {})
    stated = own.get("base_model") or []
    bases = [stated] if isinstance(stated, str) else stated
    if not Path(str(name)).is_dir():
        bases = [str(name), *(bases if _OUR_TAG in tags else ())]
    files = (path for path in sorted(folder.iterdir()) if path.is_file() and is_licence(path.name))
    return Provenance(
        untrained=UNTRAINED_TAG in tags,
        base_models=tuple(dict.fromkeys(map(str, bases))),
        licence={"license": "unknown"} | {key: own[key] for key in _LICENCE_FIELDS if own.get(key)},
        licence_files=tuple(path for path in files if _OWN not in metadata or OF_A_PART not in path.name),
        earlier=_stages(card) if card else (),
    )


def part_credit(folder: Path, name: str) -> dict[str, Any]:
    """What a config must say of a pretrained part, so that its licence travels with it."""
    origin = read_provenance(folder, name)
    return {
        "name": data_name(name) if Path(name).is_dir() else name,  # a local path is not for publishing
        "base_models": list(origin.base_models),
        "licence": name_of(origin.licence),
        "licence_fields": origin.licence,
        "terms": {path.name: path.read_text("utf-8", errors="replace") for path in origin.licence_files},
    }


def data_name(path: PathLike) -> str:
    """What a card calls a file or folder of data: its own name, also where it was given as `.` or `..`."""
    return Path(os.path.abspath(path)).name or str(path)


def as_text(text: object) -> str:
    """Keeps a user's words from being read as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&#~$!]", lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))


def as_code(text: object) -> str:
    """A user's words as a Markdown code span, in which nothing is markup and no address becomes a link."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    return f"{fence} {shown} {fence}" if "`" in shown or not shown else f"{fence}{shown}{fence}"


def as_python(value: object) -> str:
    """A text, a number, or a list or dict of them, as a Python literal on one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_python(key)}: {as_python(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_python, value)) + "]"
    if isinstance(value, str) and '"' not in value:
        return f'"{repr(value)[1:-1]}"'  # the same literal, in the quotes that the rest of the card uses
    return repr(value)


def _with_entry(card: str, key: str, change: Callable[[Any], Any]) -> str:
    """Changes one entry of the metadata, or drops it if nothing is left. Writing all anew would lose the comments."""

    def changed(entry: re.Match[str]) -> str:
        value = change(yaml.safe_load(entry[0])[key])
        return yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True) if value else ""

    return _METADATA.sub(lambda found: re.sub(rf"(?m)^{key}:.*\n([ -].*\n)*", changed, found[0]), card)


def _with_repo_line(card: str, repo: str) -> str:
    return _REPO_LINE.sub(lambda _: f"repo = {json.dumps(repo)}", card)


def with_repo(card: str, repo: str) -> str:
    """The card as it stands in `repo`: named after it, with examples that load it, and not as its own base model."""

    def named(index: Any) -> Any:
        is_single = isinstance(index, list) and len(index) == 1 and isinstance(index[0], dict)
        return [index[0] | {"name": repo.rpartition("/")[2]}] if is_single else index

    def others(bases: Any) -> Any:
        kept = [base for base in (bases if isinstance(bases, list) else [bases]) if str(base).lower() != repo.lower()]
        return kept[0] if len(kept) == 1 else kept

    return _with_repo_line(_with_entry(_with_entry(card, "model-index", named), "base_model", others), repo)


def _weights_section(provenance: Provenance, parts: Mapping[str, Part], licence: Licence) -> str:
    stages = [*provenance.earlier, provenance.description]
    paragraphs = ["\n".join(f"{n}. {stage}" for n, stage in enumerate(stages, 1)) if provenance.earlier else stages[0]]
    origins = [("Started from", base, name_of(provenance.licence)) for base in provenance.base_models[:1]]
    origins += [(f"Its {as_text(role)} is", part["name"], part["licence"]) for role, part in parts.items()]
    credits = " ".join(f"{opening} {as_text(name)}, under {as_text(terms)}." for opening, name, terms in origins)
    paragraphs.append(f"{credits}{_LICENCE_OPENING}{as_text(name_of(licence))}. The code is Apache-2.0.".lstrip())
    if provenance.metrics:
        rows = [f"| {as_text(metric)} | {value} |" for metric, value in provenance.metrics.items()]
        size = f" ({provenance.test_size})" if provenance.test_size else ""
        paragraphs.append(f"Measured when training ended, on {as_text(provenance.dataset)}{size}:")
        paragraphs.append("\n".join(["| figure | value |", "|---|---|", *rows]))
    elif provenance.purpose:
        paragraphs.append("These weights have not been measured on any test data.")
    return "\n" + "\n\n".join(paragraphs) + "\n\n"


def render_card(source: Path, name: str, provenance: Provenance, parts: Mapping[str, Part] = {}) -> str:
    """The card of the model folder `source`, rewritten for a checkpoint called `name`."""
    card = read_card(source / CARD)
    metadata = card.data
    tags = [tag for tag in metadata["tags"] if tag != UNTRAINED_TAG]
    metadata["tags"] = [*tags, UNTRAINED_TAG] if provenance.untrained else tags
    licence = combined(provenance.licence, parts.values())
    bases = list(provenance.base_models)
    for part in parts.values():  # release 0.3 stored only a part's name, which has a slash if it is a repo id
        bases += part.get("base_models", [part["name"]] if "/" in part["name"] else [])
    entries = {**licence, "base_model": bases[0] if len(bases) == 1 else bases}
    if len(bases) > 1:
        entries["base_model_relation"] = "finetune"  # the Hub would take several for a merge
    if parts:
        overruled = {key: provenance.licence.get(key) for key in _LICENCE_FIELDS if licence != provenance.licence}
        entries[_OWN] = overruled | {"base_model": list(provenance.base_models)}
    for key in filter(entries.get, entries):
        metadata[key] = entries[key]
    if provenance.metrics:  # the Hub shows a model-index as the model's evaluation results
        result = {
            "task": {"type": metadata.get("pipeline_tag")},
            "dataset": {"name": provenance.dataset, "type": "custom"},
            "metrics": [{"type": metric, "value": value} for metric, value in provenance.metrics.items()],
        }
        metadata["model-index"] = [{"name": name, "results": [result]}]
    card.text = _WEIGHTS_SECTION.sub(lambda _: _weights_section(provenance, parts, licence), card.text)
    if purpose := provenance.purpose:
        text = _TITLE.sub(lambda _: f"# {purpose.title}", card.text, count=1)
        text = _USE_SECTION.sub(lambda stock: stock[0] if purpose.use is None else f"\n{purpose.use}\n\n", text)
        card.text = WEIGHTS_HEADING.sub(lambda _: f"{purpose.summary}\n\n", text)
    return _with_repo_line(card.content, name)
