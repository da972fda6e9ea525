"""Changes to a saved model folder that leave its weights alone: new calibrations, and today's code."""

import json
from collections.abc import Iterable
from pathlib import Path

from triptych.decisions.kind import MIMIR
from triptych.files.text import read_json
from triptych.files.writing import write_json, write_text
from triptych.hub.repository import code_files
from triptych.mimir.configuration_mimir import MimirConfig
from triptych.mimir.pipeline_tasks import Tasks


def store_calibrations(folder: Path, tasks: Tasks, names: Iterable[str]) -> None:
    """Edits config.json and changes nothing else in it, so that the folder's own code can still read it."""
    config = read_json(folder / "config.json")
    stored = config.get("tasks") or {}
    for name in names:
        stored.setdefault(name, tasks[name])["calibration"] = tasks[name]["calibration"]
    write_json(folder / "config.json", config | {"tasks": stored})


def _code(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in code_files(folder, MIMIR.modeling_file)}


def has_other_code(folder: Path) -> bool:
    """Whether the folder's code is not today's. It may be an earlier release's, or the user may have edited it."""
    return any(folder.glob("modeling_*.py")) and _code(folder) != _code(MIMIR.source)


def replace_code(folder: Path) -> None:
    old, new = _code(folder), _code(MIMIR.source)
    for name in sorted(new, key=old.__contains__):  # new files first, since the others import them
        write_text(folder / name, new[name])
    pipelines = json.loads(MimirConfig().to_json_string())["custom_pipelines"]
    write_json(folder / "config.json", read_json(folder / "config.json") | {"custom_pipelines": pipelines})
    for name in old.keys() - new.keys():
        (folder / name).unlink()
