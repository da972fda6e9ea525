"""`triptych push`: checks a folder, publishes it as one commit, and checks that commit."""

if __name__ == "__main__":  # run as a file, perhaps in a clone where `triptych` is not installed
    import runpy
    import sys
    from pathlib import Path

    sys.argv.insert(1, "push")
    runpy.run_path(str(Path(__file__).with_name("__main__.py")), run_name="__main__")

import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from triptych.catalog import folder_kind
from triptych.check_round_trip import check
from triptych.errors import UserError
from triptych.files.text import PathLike, read_json
from triptych.hub.cards import with_repo
from triptych.hub.kinds import ModelKind, ModelT
from triptych.hub.repository import CARD, belongs_to_a_model, code_files, is_code, repository_files

REQUEST_SECONDS = 60

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PushReport:
    repo_id: str
    sent: list[str]
    removed: list[str]
    commit: str | None = None  # None after a dry run


def _head(api: HfApi, repo_id: str, revision: str | None) -> tuple[ModelInfo | None, bool]:
    """The commit to build on, if the repository exists, and whether `revision` does."""
    try:
        return api.model_info(repo_id, revision=revision, timeout=REQUEST_SECONDS), True
    except RevisionNotFoundError:
        return api.model_info(repo_id, timeout=REQUEST_SECONDS), False
    except RepositoryNotFoundError:
        return None, False


def _require_same_kind(api: HfApi, repo_id: str, head: ModelInfo | None, kind: ModelKind[ModelT]) -> None:
    if head is None or "config.json" not in _names(head):
        raise UserError(f"--code-only refreshes a published model, but {repo_id} holds none")
    model_type = read_json(api.hf_hub_download(repo_id, "config.json", revision=head.sha)).get("model_type")
    if model_type != kind.model_type:
        raise UserError(f"{repo_id} holds a model of type {model_type!r}, but this code is for {kind.model_type!r}")


def _names(head: ModelInfo | None) -> list[str]:
    return [sibling.rfilename for sibling in (head.siblings if head else None) or ()]


def _addition(path: Path, repo_id: str) -> CommitOperationAdd:
    content = with_repo(path.read_text(encoding="utf-8-sig"), repo_id).encode() if path.name == CARD else path
    return CommitOperationAdd(path.name, content)


def push(
    folder: PathLike,
    repo_id: str,
    *,
    private: bool | None = None,
    revision: str | None = None,
    code_only: bool = False,
    dry_run: bool = False,
    message: str | None = None,
) -> PushReport:
    """A new repository is private unless `private` is False. An existing one's visibility is never changed."""
    folder, api = Path(folder), HfApi()
    validate_repo_id(repo_id)
    kind = folder_kind(folder)
    files = code_files(folder, kind) if code_only else repository_files(folder, kind)
    if "/" not in repo_id:
        repo_id = f"{api.whoami()['name']}/{repo_id}"
    head, has_revision = _head(api, repo_id, revision)
    if head is not None and private is not None and head.private != private:
        state = "private" if head.private else "public"
        raise UserError(f"{repo_id} is {state}; change that in its settings on the Hub, or push with --{state}")
    if code_only:
        _require_same_kind(api, repo_id, head, kind)
    is_bare = code_only and not any(folder.glob("model*.safetensors"))
    if not is_bare:
        logger.info("%s", check(folder))

    sent, replaced = [path.name for path in files], is_code if code_only else belongs_to_a_model
    report = PushReport(repo_id, sent, [name for name in _names(head) if replaced(name) and name not in sent])
    if dry_run:
        return report
    if head is None:
        api.create_repo(repo_id, private=private is not False)
        head, has_revision = _head(api, repo_id, revision)
    assert head is not None
    if revision and not has_revision:
        api.create_branch(repo_id, branch=revision, revision=head.sha)
    commit = api.create_commit(
        repo_id,
        [*(_addition(path, repo_id) for path in files), *(CommitOperationDelete(name) for name in report.removed)],
        commit_message=message or (f"Refresh the {kind.name} code" if code_only else f"Upload a {kind.name} model"),
        revision=revision,
        parent_commit=head.sha,  # the Hub refuses the commit if someone else has pushed since we looked
    ).oid
    try:
        logger.info("%s", check(repo_id, revision=commit, trust_remote_code=True))
    except UserError as error:
        raise UserError(f"commit {commit[:10]} was pushed on top of {str(head.sha)[:10]}, but {error}") from None
    return replace(report, commit=commit)
