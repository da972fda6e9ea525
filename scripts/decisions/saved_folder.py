"""Changes to a saved model folder that leave its weights alone: new calibrations, and today's code."""

import hashlib
import json
import logging
from pathlib import Path

from triptych.decisions.kind import MIMIR
from triptych.files.text import read_json
from triptych.files.writing import write_json, write_text
from triptych.hub.repository import code_files
from triptych.mimir.configuration_mimir import MimirConfig
from triptych.mimir.tasks import Tasks

# The digests of the first release's code. A file that has one holds no edit of the user's, so it is safe to replace.
FIRST_RELEASE = {
    "answers.py": "c6b5e729a97f",
    "chunking.py": "6c5d753aced8",
    "configuration_mimir.py": "ec77e3b63ac5",
    "decisions.py": "f54a026f237c",
    "distributions.py": "7ac4dbde03cf",
    "encoding.py": "a23f99bd92a4",
    "fingerprint.py": "7503e3ff6e4b",
    "guidance.py": "2b39d606f1a1",
    "head.py": "2828c08a15cd",
    "inputs.py": "df1bc7f0e525",
    "layers.py": "a0cd5b408ea4",
    "modeling_mimir.py": "dfa5e21f1e14",
    "packing.py": "ca18321f7fe7",
    "pipeline_mimir.py": "3bd59653a9c3",
    "precision.py": "dcc339521dd0",
    "processing_mimir.py": "b4c23a155798",
    "records.py": "45d4dfbaa405",
    "segments.py": "fbb47ea86951",
    "spellings.py": "c7f92c9773d6",
    "tasks.py": "327e80489c20",
    "typed_values.py": "c00033971d29",
}

logger = logging.getLogger(__name__)


def _edit_config(folder: Path, **fields: object) -> None:
    """Edits the file itself. A loaded config differs from it, for one in the dtype that the weights were loaded in."""
    write_json(folder / "config.json", read_json(folder / "config.json") | fields)


def store_tasks(folder: Path, tasks: Tasks) -> None:
    _edit_config(folder, tasks=tasks)


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_text("utf-8", errors="replace").encode()).hexdigest()[:12]


def refresh_code(folder: Path) -> None:
    """Replaces the first release's code, which cannot serve the `pipeline_tag` on its own card, with today's.

    If this is interrupted, the folder holds files of both kinds, and the next call completes it.
    """
    sources = {path.name: path for path in code_files(MIMIR.source, MIMIR)}
    current = {name: _digest(path) for name, path in sources.items()}
    present = {name: _digest(folder / name) for name in {*FIRST_RELEASE, *current} if (folder / name).is_file()}
    if not any(digest == FIRST_RELEASE.get(name) != current.get(name) for name, digest in present.items()):
        return
    if edited := [
        name for name, digest in present.items() if digest not in (FIRST_RELEASE.get(name), current.get(name))
    ]:
        logger.warning(
            "The code in %s is an earlier release's, and lacks the zero-shot-classification pipeline that its card "
            "names. It was left as it is, because %s has been edited.", folder, min(edited),
        )  # fmt: skip
        return
    for name in sorted(sources, key=present.__contains__):  # new files first, since the others import them
        write_text(folder / name, sources[name].read_text("utf-8"))
    _edit_config(folder, custom_pipelines=json.loads(MimirConfig().to_json_string())["custom_pipelines"])
    for name in present.keys() - current.keys():
        (folder / name).unlink()
    logger.info("Replaced the code in %s, which was an earlier release's.", folder)
