"""`triptych check`: proves that a folder or a Hub commit loads, runs, saves and comes back the same.

A round trip in one process proves nothing, since the first load registers the classes. So each half runs in a
process of its own, with an empty cache, another working directory, and no way to import this package.
"""

if __name__ == "__main__":
    from clone import run_command

    run_command("check")

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, get_token

from triptych.catalog import folder_kind
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub.cards import python_examples, read_card
from triptych.hub.downloads import asking_the_hub
from triptych.hub.repository import CARD, repository_files

PROBE = Path(__file__).with_name("hub") / "round_trip_probe.py"
CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE")
TIMEOUT_MINUTES = 60.0


@dataclass(frozen=True)
class CheckReport:
    target: str
    commit: str | None
    tensors: int
    examples: int

    def __str__(self) -> str:
        where = f"{self.target} at {self.commit[:10]}" if self.commit else self.target
        return (
            f"{where}: {self.tensors} tensors and all outputs came back the same; card examples run: {self.examples}."
        )


def _run_half(half: str, name: str, commit: str | None, work: Path, minutes: float) -> str | None:
    """Runs one half of the round trip in a clean process. Returns what is wrong, or None."""
    environment = {key: value for key, value in os.environ.items() if key not in CACHE_VARIABLES}
    environment |= {"HF_HOME": str(work / "home"), "HF_MODULES_CACHE": str(work / f"modules-{half}")}
    token = get_token() if commit else None  # the empty HF_HOME hides the user's login
    environment.pop("HF_TOKEN", None)
    environment |= {"HF_TOKEN": token} if token else {}
    command = [sys.executable, "-P", "-E", str(PROBE), half, name, commit or "", str(work)]
    try:
        done = subprocess.run(
            command, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=60 * minutes
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish in {minutes:g} minutes"
    if done.returncode == 0:
        return None
    crash = f"the checking process ended with status {done.returncode}: {done.stderr.decode(errors='replace')[-300:]}"
    fault = (work / "fault.txt").read_text(encoding="utf-8") if (work / "fault.txt").exists() else crash
    return fault.replace(token, "<token>") if token else fault


def check(
    target: PathLike,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    timeout_minutes: float = TIMEOUT_MINUTES,
) -> CheckReport:
    """Raises a UserError that names the file or tensor at fault.

    It runs the target's code, its card's Python examples, and the pipeline that the card's `pipeline_tag` names.
    """
    commit, card = None, Path(target) / CARD
    if Path(target).is_dir():
        if revision is not None:
            raise UserError(f"--revision is for a Hub repository, but {target} is a folder")
        repository_files(Path(target), folder_kind(Path(target)).modeling_file)
        name = str(Path(target).resolve())
    elif not trust_remote_code:
        raise UserError(
            f"{target}: no such folder. If it is a Hub repository, checking it runs its code, "
            "so that needs --trust-remote-code"
        )
    else:
        name, api = str(target), HfApi()
        with asking_the_hub(name):
            commit = api.model_info(name, revision=revision, timeout=60).sha
            if api.file_exists(name, CARD, revision=commit):
                card = Path(api.hf_hub_download(name, CARD, revision=commit))
    examples = python_examples(card.read_text(encoding="utf-8-sig")) if card.is_file() else []
    tag = read_card(card).data.get("pipeline_tag") if card.is_file() else None
    with tempfile.TemporaryDirectory(prefix="triptych-check-") as directory:
        work = Path(directory)
        (work / "card.json").write_text(json.dumps({"examples": examples, "pipeline_tag": tag}, default=str))
        for half in ("first", "second"):
            if fault := _run_half(half, name, commit, work, timeout_minutes):
                raise UserError(f"{target} fails its check: {fault}")
        return CheckReport(str(target), commit, int((work / "tensors.json").read_text()), len(examples))
