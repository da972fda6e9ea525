"""Turns a model's name into a folder: a path as it is, and a repo id by downloading the files that we read."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import tqdm

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import MANIFEST
from triptych.hub.repository import CARD, require_folder
from triptych.options import DOWNLOAD_BARS

SMALL_FILES = ("*.json", "*.txt", "*.model", CARD, "LICEN*", "NOTICE*")  # configs, tokenizer, card and licence
SAFETENSORS = ("model.safetensors", "model-*-of-*.safetensors")
OTHER_RUNTIMES = ("onnx/*", "openvino/*")
PUBLISHERS = ("google", "google-bert", "ibm-granite", "answerdotai", "MoritzLaurer")  # of the default models
QUIET_SECONDS = 2.0
NOWHERE = "no such folder, and no repository on the Hub that you can read"

logger = logging.getLogger(__name__)


class _SlowDownloadBar(tqdm):
    """Of the Hub's three bars this keeps the one for bytes, and draws it only once a download has taken a while."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        is_bytes = settings.get("name") == "huggingface_hub.snapshot_download"
        ours = {"name": DOWNLOAD_BARS, "disable": not is_bytes, "delay": QUIET_SECONDS, "desc": "Downloading"}
        super().__init__(*args, **settings | ours)

    def display(self, *args: Any, **kwargs: Any) -> bool:
        return self.format_dict["elapsed"] >= self.delay and super().display(*args, **kwargs)  # `refresh` ignores delay


@contextmanager
def asking_the_hub(repo_id: str, if_missing: str = NOWHERE) -> Iterator[None]:
    """Words the errors of the Hub's client about one repository for the user."""
    try:
        yield
    except HFValidationError:
        raise UserError(f"{repo_id}: no such folder") from None
    except GatedRepoError:
        raise UserError(
            f"{repo_id} is gated: ask for access at {constants.ENDPOINT}/{repo_id}, and sign in with `hf auth login`"
        ) from None
    except RepositoryNotFoundError:
        raise UserError(f"{repo_id}: {if_missing}") from None
    except RuntimeError as error:  # all that Xet raises; a failed upload by plain HTTP is wrapped in one too
        hint = error.__cause__ or "If it fails again, HF_HUB_DISABLE_XET=1 uses plain HTTP"
        raise UserError(f"{repo_id}: a transfer failed ({error}). {hint}") from error


def _download(repo_id: str, weights: Sequence[str], needed: Sequence[str]) -> Path:
    def snapshot(*patterns: str, **settings: Any) -> Path:
        settings |= {"allow_patterns": [*patterns, *weights], "ignore_patterns": list(OTHER_RUNTIMES)}
        with asking_the_hub(repo_id):
            return Path(snapshot_download(repo_id, **settings))

    try:
        return snapshot(*SMALL_FILES, tqdm_class=_SlowDownloadBar)
    except LocalEntryNotFoundError as error:  # the Hub did not answer, and the cache lacks some file
        cause = str(error.__cause__ or error).partition("\n")[0]
    try:
        folder = snapshot("tokenizer_config.json", *needed, local_files_only=True)
    except LocalEntryNotFoundError as error:
        lack = f". {error}" if hasattr(error, "snapshot_path") else ""  # the error for a partial copy names the files
        raise UserError(
            f"{repo_id}: no such folder, and it could not be downloaded from the Hub ({cause}){lack}"
        ) from None
    logger.warning("The Hub cannot be reached, so %s comes from the cache, without some optional files.", repo_id)
    return folder


def _is_meant_as_a_path(name: PathLike) -> bool:
    """`out/router` could be a repo id too. It is a path if it exists, or if our commands have written into `out`.

    That `out` exists is not enough: a folder must not hide the models of a publisher who has its name.
    """
    path = Path(name)
    if isinstance(name, Path) or path.exists() or name.startswith((".", "/", "~")):
        return True
    may_be_ours = len(path.parts) == 2 and path.parts[0] not in PUBLISHERS
    return len(path.parts) > 2 or (may_be_ours and any(path.parent.glob(f"*/{MANIFEST}")))


def local_folder(
    name: PathLike, *, weights: bool = True, torch_files: bool = False, needed: Sequence[str] = ()
) -> Path:
    """With `torch_files`, a repository that has no safetensors gives its `pytorch_model.bin` instead.

    Offline, a cached copy may lack small files, such as its card. `needed` are patterns for those that it may not lack,
    since their absence would go unnoticed and change the model.
    """
    if _is_meant_as_a_path(name):
        require_folder(Path(name))
        return Path(name)
    folder = _download(str(name), SAFETENSORS if weights else (), needed)
    if torch_files and not any(folder.glob("model*.safetensors")):
        folder = _download(str(name), ["pytorch_model*.bin"], needed)
    return folder
