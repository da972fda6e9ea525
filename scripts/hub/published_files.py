"""What a Hub repository holds, and which of its files an earlier push wrote. A push may remove those, and no others."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo

from triptych.errors import UserError
from triptych.files.text import Json, read_json
from triptych.hub.downloads import asking_the_hub
from triptych.hub.repository import CARD, is_generated, is_licence, with_imports

RECORD = ".triptych-pushed.json"
RECORD_VERSION = 1

# Each file's name. A licence has its digest too, so that one which the user has rewritten since counts as theirs.
Written = dict[str, str | None]


def written_entries(files: Iterable[Path]) -> Written:
    return {f.name: hashlib.sha256(f.read_bytes()).hexdigest() if is_licence(f.name) else None for f in files}


def record_content(written: Written) -> bytes:
    return (json.dumps({"version": RECORD_VERSION, "files": written}, indent=2, sort_keys=True) + "\n").encode()


class Published:
    """One commit of a repository. `head` is None for a repository that does not exist yet."""

    def __init__(self, repo_id: str, head: ModelInfo | None) -> None:
        self._repo_id, self._commit = repo_id, head.sha if head else None
        self.names = [sibling.rfilename for sibling in (head.siblings if head else None) or ()]

    def model_type(self) -> object:
        return self._json("config.json").get("model_type")

    def _download(self, name: str) -> Path:
        with asking_the_hub(self._repo_id):
            return Path(HfApi().hf_hub_download(self._repo_id, name, revision=self._commit))

    def _json(self, name: str) -> dict[str, Json]:
        content = read_json(self._download(name)) if name in self.names else None
        return content if isinstance(content, dict) else {}

    def _text(self, name: str) -> str:
        return self._download(name).read_text("utf-8", errors="replace") if name in self.names else ""

    def written_by_us(self, modeling_files: Mapping[str, str]) -> Written:
        """`modeling_files` gives the modelling file of each of our model types."""
        if RECORD in self.names:
            record = self._json(RECORD)
            if record.get("version") != RECORD_VERSION or not isinstance(files := record.get("files"), dict):
                raise UserError(f"{self._repo_id}'s {RECORD} is damaged or newer than this code; upgrade, or delete it")
            now = written_entries(self._download(name) for name in self.names if files.get(name))
            return {name: files[name] for name in self.names if name in files and files[name] == now.get(name)}
        if (modeling_file := modeling_files.get(str(self.model_type()))) is None:
            return {}
        # Version 0.1 and `model.push_to_hub` leave no record. What loading the model reads then counts as ours.
        known = {"config.json", CARD, *with_imports(modeling_file, self._text)}
        return dict.fromkeys(name for name in self.names if name in known or is_generated(name))
