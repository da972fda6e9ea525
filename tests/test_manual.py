"""The README and the guides: their links lead somewhere, their commands parse, and their Python runs."""

import re
import shlex
import shutil
from contextlib import ExitStack

import pytest
from running_server import running_server
from support import ROOT

from triptych.cli import build_parser, main
from triptych.hub.round_trip_probe import python_examples

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
GUIDES_ADDRESS = "http://127.0.0.1:8000"


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands_in(text):
    """The arguments of each `triptych` command in the shell blocks, up to a pipe or a redirection."""
    blocks = [block for language, block in FENCED.findall(text) if language in ("sh", "console")]
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        if command := re.search(r"(?:^|\s)triptych ([a-z].*)", line):
            words = shlex.split(command[1], comments=True)
            yield words[: next((n for n, word in enumerate(words) if word in ("|", ">", "<", "&", "&&")), None)]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", text_of(page))):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{name}#{anchor}"


def test_every_command_parses():
    parser, commands = build_parser(), [command for page in PAGES for command in commands_in(text_of(page))]
    assert len(commands) > 40
    for command in commands:
        assert parser.parse_args(command).handler


@pytest.fixture(scope="module")
def desk(tiny, tiny_match, tmp_path_factory):
    """The files and models that the pages' shell examples speak of. Tiny models stand in for the real ones."""
    desk = tmp_path_factory.mktemp("desk")
    (desk / "my_docs").mkdir()
    (desk / "my_docs/keys.md").write_text("# Lost keys\nRevoke the key at once.\n")
    (desk / "my_docs/billing.md").write_text("# Billing\nYou are billed monthly.\n")
    (desk / "holmes.txt").write_text("It was a dark and stormy night.\n" * 30)
    (desk / "yesterday.log").write_text("".join(f"INFO job {number} is done\n" for number in range(99)))
    (desk / "today.log").write_text((desk / "yesterday.log").read_text() + "ERROR the disk is full\n")
    (desk / "unlabelled.csv").write_text("message\nWhere is my parcel?\nI paid twice.\nIt crashes.\n")
    for name, model in {"mimir": "mimir", "dpr": "dpr", "retriever": "dpr", "byte-mamba": "byte-mamba"}.items():
        shutil.copytree(tiny[model], desk / "out" / name)
    messages = ROOT / "scripts/cli/support_messages.csv"
    for command in (
        ["mimir", "train", messages, "--label", "team", "--quick", "--from", tiny_match, "--out", desk / "out/router"],
        ["byte-mamba", "train", desk / "holmes.txt", "--preset", "tiny", "--max-steps", 2, "--out", desk / "out/bytes"],
    ):
        assert main(list(map(str, command))) == 0
    for name, model in {"few": "router", "nested": "bytes", "flat": "bytes"}.items():
        shutil.copytree(desk / "out" / model, desk / "out" / name)
    return desk


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if python_examples(text_of(page))])
def test_the_python_examples_run(page, desk, tiny, tiny_reading, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(desk, tmp_path / "desk"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("triptych.decisions.serving.default_model", lambda: tiny_reading)
    monkeypatch.setattr("triptych.retrieval.folder_search.default_model", lambda *_: tiny["dpr"])
    code = "\n".join(python_examples(text_of(page)))
    with ExitStack() as stack:
        if GUIDES_ADDRESS in code:
            code = code.replace(GUIDES_ADDRESS, stack.enter_context(running_server("out/router", "out/retriever")).url)
        exec(code, {})
