"""Model cards: a source folder's README.md, with its Weights section and metadata rewritten for one checkpoint."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from huggingface_hub import ModelCard
from yaml import YAMLError

from triptych.errors import checking
from triptych.files.text import PathLike
from triptych.hub.repository import CARD, is_licence

UNTRAINED_TAG = "untrained"
_REPO_LINE = re.compile(r'^repo = ".*"$', re.MULTILINE)
_WEIGHTS_SECTION = re.compile(r"(?<=^## Weights\n).*?(?=^## )", re.MULTILINE | re.DOTALL)
_LICENCE_FIELDS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Provenance:
    """Where a checkpoint's weights came from: what its card says about them."""

    description: str = ""  # Markdown
    untrained: bool = False
    base_model: str | None = None  # the repo id of the model that they started from
    licence: Mapping[str, str] = field(default_factory=lambda: {"license": "apache-2.0"})  # the card's licence fields
    licence_files: tuple[Path, ...] = ()
    dataset: str | None = None  # what `metrics` were measured on
    metrics: Mapping[str, float] = field(default_factory=dict)

    def after_training(self, description: str) -> Self:
        return replace(self, description=description, untrained=False, dataset=None, metrics={})

    def with_figures(self, dataset: str, figures: Mapping[str, object]) -> Self:
        floats = {name: float(value) for name, value in figures.items() if isinstance(value, float)}
        numbers = {name: round(value, 4) for name, value in floats.items() if math.isfinite(value)}
        return replace(self, dataset=dataset, metrics=numbers)


def read_card(path: Path) -> ModelCard:
    """With plain line feeds and no byte-order mark, however a Windows checkout or editor saved it."""
    with checking(path, (ValueError, YAMLError)):
        return ModelCard(path.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True)


def read_provenance(folder: Path, name: object) -> Provenance:
    """What a model that starts from `folder` inherits. `name` is the path or repo id that the user gave."""
    metadata = read_card(folder / CARD).data.to_dict() if (folder / CARD).is_file() else {}
    base_model = metadata.get("base_model") if Path(str(name)).is_dir() else str(name)
    return Provenance(
        untrained=UNTRAINED_TAG in (metadata.get("tags") or ()),
        base_model=base_model if isinstance(base_model, str) else None,
        licence={"license": "unknown"} | {key: metadata[key] for key in _LICENCE_FIELDS if metadata.get(key)},
        licence_files=licence_files(folder),
    )


def licence_files(folder: Path) -> tuple[Path, ...]:
    return tuple(path for path in sorted(folder.iterdir()) if path.is_file() and is_licence(path.name))


def data_name(path: PathLike) -> str:
    """What a card calls a file or folder of data: its own name, also where it was given as `.` or `..`."""
    return Path(os.path.abspath(path)).name or str(path)


def as_text(text: object) -> str:
    """Keeps a user's words from being read as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&#~$!]", lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))


def with_repo(card: str, repo: str) -> str:
    """Points the card's examples, which all start with `repo = "..."`, at `repo`."""
    return _REPO_LINE.sub(lambda _: f"repo = {json.dumps(repo)}", card)


def python_examples(markdown: str) -> list[str]:
    return re.findall(r"^```(?:python|py)[ \t]*\n(.*?)^```", markdown, re.MULTILINE | re.DOTALL)


def _weights_section(provenance: Provenance) -> str:
    paragraphs = [provenance.description]
    if provenance.base_model:
        paragraphs.append(f"Started from {as_text(provenance.base_model)}.")
    licence = provenance.licence.get("license_name", provenance.licence["license"])
    paragraphs[-1] += f" The weights' licence: {as_text(licence)}. The code is Apache-2.0."
    if provenance.metrics:
        rows = [f"| {as_text(metric)} | {value} |" for metric, value in provenance.metrics.items()]
        paragraphs.append("\n".join([f"| measured on {as_text(provenance.dataset)} | value |", "|---|---|", *rows]))
    return "\n" + "\n\n".join(paragraphs) + "\n\n"


def render_card(source: Path, name: str, provenance: Provenance) -> str:
    """The card of the model folder `source`, rewritten for a checkpoint called `name`."""
    card = read_card(source / CARD)
    metadata = card.data
    tags = [tag for tag in metadata["tags"] if tag != UNTRAINED_TAG]
    metadata["tags"] = [*tags, UNTRAINED_TAG] if provenance.untrained else tags
    for key, value in provenance.licence.items():
        metadata[key] = value
    if provenance.base_model:
        metadata["base_model"] = provenance.base_model
    if provenance.metrics:  # the Hub shows a model-index as the model's evaluation results
        result = {
            "task": {"type": metadata.get("pipeline_tag")},
            "dataset": {"name": provenance.dataset, "type": "custom"},
            "metrics": [{"type": metric, "value": value} for metric, value in provenance.metrics.items()],
        }
        metadata["model-index"] = [{"name": name, "results": [result]}]
    card.text = _WEIGHTS_SECTION.sub(lambda _: _weights_section(provenance), card.text)
    return with_repo(card.content, name)
