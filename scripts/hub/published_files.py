"""Which files of a Hub repository an earlier push wrote. A push may remove those, and no others."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from triptych.errors import UserError
from triptych.files.text import read_json
from triptych.hub.repository import CARD, is_generated, is_licence, with_imports

RECORD = ".triptych-pushed.json"
RECORD_VERSION = 1

# Each file's name. A licence has its digest too, so that one which the user has rewritten since counts as theirs.
Written = dict[str, str | None]


class Published(NamedTuple):
    """One commit of a Hub repository."""

    names: list[str]
    download: Callable[[str], Path]

    def model_type(self) -> object:
        config = read_json(self.download("config.json")) if "config.json" in self.names else None
        return config.get("model_type") if isinstance(config, dict) else None


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def written_entries(files: Iterable[Path]) -> Written:
    return {path.name: _digest(path) if is_licence(path.name) else None for path in files}


def record_content(written: Written) -> bytes:
    return (json.dumps({"version": RECORD_VERSION, "files": written}, indent=2, sort_keys=True) + "\n").encode()


def _recorded(published: Published) -> Written:
    record = read_json(published.download(RECORD))
    files = record.get("files") if isinstance(record, dict) and record.get("version") == RECORD_VERSION else None
    if not isinstance(files, dict):
        raise UserError(f"the repository's {RECORD} is damaged or of a newer version; upgrade, or delete that file")
    return {
        name: digest
        for name, digest in files.items()
        if name in published.names and (digest is None or digest == _digest(published.download(name)))
    }


def _inferred(published: Published, modeling_file: str) -> Written:
    """The migration for a repository without a record, which version 0.1 and `model.push_to_hub` leave.

    It counts the files that loading the model reads. A licence is not among them: nothing says who put it there.
    """

    def read(name: str) -> str:
        return published.download(name).read_text("utf-8", errors="replace") if name in published.names else ""

    known = {"config.json", CARD, *with_imports(modeling_file, read)}
    return dict.fromkeys(name for name in published.names if name in known or is_generated(name))


def written_by_us(published: Published, modeling_files: Mapping[str, str]) -> Written:
    """`modeling_files` gives the modelling file of each of our model types."""
    if RECORD in published.names:
        return _recorded(published)
    modeling_file = modeling_files.get(str(published.model_type()))
    return _inferred(published, modeling_file) if modeling_file else {}
