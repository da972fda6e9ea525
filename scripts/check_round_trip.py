"""`triptych check`: proves that a folder or a Hub commit loads, runs, saves and comes back the same.

A round trip in one process proves nothing, since the first load registers the classes. So each half runs in a
process of its own, with an empty cache, another working directory, and no way to import this package.
"""

if __name__ == "__main__":
    from clone import run_command

    run_command("check")

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, get_token

from triptych.catalog import folder_kind
from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.hub.downloads import asking_the_hub
from triptych.hub.repository import repository_files

PROBE = Path(__file__).with_name("hub") / "round_trip_probe.py"
CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE")
TIMEOUT_MINUTES = 60


class CheckReport(NamedTuple):
    target: str
    commit: str | None
    tensors: int
    examples: int

    def __str__(self) -> str:
        where = f"{self.target} at {self.commit[:10]}" if self.commit else self.target
        outcome = f"{self.tensors} tensors and all outputs came back the same; card examples run: {self.examples}"
        return f"{where}: {outcome}."


def _run_half(half: str, name: str, commit: str | None, work: Path) -> int:
    """Runs one half of the round trip in a clean process. Returns how many things it has checked."""
    environment = {key: value for key, value in os.environ.items() if key not in (*CACHE_VARIABLES, "HF_TOKEN")}
    environment |= {"HF_HOME": str(work / "home"), "HF_MODULES_CACHE": str(work / f"modules-{half}")}
    if token := commit and get_token():  # the empty HF_HOME hides the user's login
        environment["HF_TOKEN"] = token
    command, limit = [sys.executable, "-P", "-E", str(PROBE), half, name, commit or ""], 60 * TIMEOUT_MINUTES
    try:
        done = subprocess.run(command, cwd=work, env=environment, input=b"", capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired:
        raise UserError(f"it did not finish in {TIMEOUT_MINUTES} minutes") from None
    crash = f"the checking process ended with status {done.returncode}: {done.stderr.decode(errors='replace')[-300:]}"
    result = (work / half).read_text(encoding="utf-8") if (work / half).exists() else crash
    if not result.isdigit():
        raise UserError(result.replace(token, "<token>") if token else result)
    return int(result)


def check(target: PathLike, *, revision: str | None = None, trust_remote_code: bool = False) -> CheckReport:
    """Raises a UserError that names the file or tensor at fault.

    It runs the target's code, its card's Python examples, and the pipeline that the card's `pipeline_tag` names. With
    a `revision`, the target is a Hub repository even where a folder has the same name.
    """
    if Path(target).is_dir() and revision is None:
        repository_files(Path(target), folder_kind(Path(target)).modeling_file)
        name, commit = str(Path(target).resolve()), None
    elif not trust_remote_code:
        cause = "--revision names a commit on the Hub" if revision else "no such folder"
        raise UserError(f"{target}: {cause}. Checking a Hub repository runs its code, which needs --trust-remote-code")
    else:
        with asking_the_hub(name := str(target)):
            commit = HfApi().model_info(name, revision=revision, timeout=60).sha
            HfApi().file_exists(name, "config.json", revision=commit)  # a gated repository refuses only its files
    with tempfile.TemporaryDirectory(prefix="triptych-") as work, checking(f"{target} fails its check", UserError):
        examples, tensors = (_run_half(half, name, commit, Path(work)) for half in ("first", "second"))
    return CheckReport(str(target), commit, tensors, examples)
