"""`triptych push`: checks a folder, publishes it as one commit, and checks that commit."""

if __name__ == "__main__":
    from clone import run_command

    run_command("push")

import logging
from http import HTTPStatus
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id

from triptych.catalog import KINDS, folder_kind
from triptych.check_round_trip import check
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import WEIGHTS_ENTRIES
from triptych.hub.cards import read_card, with_repo
from triptych.hub.downloads import asking_the_hub
from triptych.hub.published_files import RECORD, Published, record_content, written_entries
from triptych.hub.repository import CARD, code_files, is_generated, is_licence, repository_files

REQUEST_SECONDS = 60

logger = logging.getLogger(__name__)


class PushReport(NamedTuple):
    repo_id: str
    sent: list[str]
    removed: list[str]
    commit: str | None = None  # None after a dry run


def _head(api: HfApi, repo_id: str, revision: str | None) -> ModelInfo | None:
    """The commit to build on. A new branch starts from the main one, and a new repository has none."""
    try:
        return api.model_info(repo_id, revision=revision, timeout=REQUEST_SECONDS)
    except RevisionNotFoundError:
        return api.model_info(repo_id, timeout=REQUEST_SECONDS)
    except RepositoryNotFoundError:
        return None


def _report_files_of_others(names: list[str], repo_id: str) -> None:
    """These files stay in the repository, because no push wrote them. Some of them affect the new model."""
    for name in names:
        if name in WEIGHTS_ENTRIES:
            raise UserError(
                f"{repo_id} has a {name} that no push wrote, and that could be loaded in place of these weights; "
                "delete it on the Hub, or push to another repository"
            )
        if is_generated(name) or is_licence(name):
            logger.warning(
                "%s keeps its %s, which is not known to be from a push. If it belongs to an earlier model, "
                "delete it on the Hub.", repo_id, name
            )  # fmt: skip


def _card(api: HfApi, path: Path, repo_id: str) -> bytes:
    """The card as it is sent, once the Hub has accepted its metadata.

    `ModelCard.validate` is no use here: in huggingface_hub 1.x it posts to huggingface.co, whatever HF_ENDPOINT says.
    """
    read_card(path)  # names broken YAML
    card = with_repo(path.read_text(encoding="utf-8-sig"), repo_id)
    url, body = f"{api.endpoint}/api/validate-yaml", {"repoType": "model", "content": card}
    reply = get_session().post(url, json=body, headers=build_hf_headers(), timeout=REQUEST_SECONDS)
    if reply.status_code == HTTPStatus.BAD_REQUEST:
        raise UserError(f"the Hub refuses the metadata of {path}: {reply.text}")
    hf_raise_for_status(reply)
    return card.encode()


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
    """Removes the files of an earlier push that this one does not replace, and leaves all other files alone.

    A new repository is private unless `private` is False. An existing one's visibility is never changed.
    """
    folder, api = Path(folder), HfApi()
    validate_repo_id(repo_id)
    kind = folder_kind(folder)
    files = (code_files if code_only else repository_files)(folder, kind.modeling_file)
    if "/" not in repo_id:
        repo_id = f"{api.whoami()['name']}/{repo_id}"
    head = _head(api, repo_id, revision)
    if head is not None and private is not None and head.private != private:
        state = "private" if head.private else "public"
        raise UserError(f"{repo_id} is {state}; change that in its settings on the Hub, or push with --{state}")
    published = Published(repo_id, head)
    if code_only and (model_type := published.model_type()) != kind.model_type:
        held = "no model" if model_type is None else f"a model of type {model_type!r}"
        raise UserError(f"--code-only refreshes a published {kind.name} model, but {repo_id} holds {held}")
    earlier = published.written_by_us({each.model_type: each.modeling_file for each in KINDS.values()})
    kept = {name: digest for name, digest in earlier.items() if code_only and not name.endswith(".py")}
    written = kept | written_entries(files)
    if not code_only:
        _report_files_of_others([name for name in published.names if name not in earlier | written], repo_id)
    uploads: dict[str, Path | bytes] = {
        path.name: _card(api, path, repo_id) if path.name == CARD else path for path in files
    }
    uploads[RECORD] = record_content(written)
    # A source folder has no weights to check.
    if not code_only or any((folder / name).exists() for name in WEIGHTS_ENTRIES):
        logger.info("%s", check(folder))

    report = PushReport(repo_id, list(uploads), sorted(earlier.keys() - written.keys()))
    if dry_run:
        return report
    if head is None:
        api.create_repo(repo_id, private=private is not False)
        head = _head(api, repo_id, revision)
    assert head is not None
    if revision:
        api.create_branch(repo_id, branch=revision, revision=head.sha, exist_ok=True)
    additions, deletions = starmap(CommitOperationAdd, uploads.items()), map(CommitOperationDelete, report.removed)
    message = message or (f"Refresh the {kind.name} code" if code_only else f"Upload a {kind.name} model")
    with asking_the_hub(repo_id, "you may not write to it; sign in with `hf auth login`"):
        commit = api.create_commit(  # the Hub refuses it if someone else has pushed since `head`
            repo_id, [*additions, *deletions], commit_message=message, revision=revision, parent_commit=head.sha
        ).oid
    try:
        logger.info("%s", check(repo_id, revision=commit, trust_remote_code=True))
    except UserError as error:
        raise UserError(f"commit {commit[:10]} was pushed on top of {str(head.sha)[:10]}, but {error}") from None
    return report._replace(commit=commit)
