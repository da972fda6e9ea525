import bz2
import gzip
import lzma
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest

from triptych import UserError
from triptych.files.tables import TABLE_SUFFIXES
from triptych.options import FILE_DEFAULTS
from triptych.retrieval.documents.corpus import Corpus
from triptych.retrieval.documents.file_kinds import ROW_SUFFIXES
from triptych.retrieval.documents.listing.folders import IGNORED, Fate, Listing
from triptych.retrieval.settings import CorpusColumns, FolderFiles

KEY = "-----BEGIN PRIVATE KEY-----\n" + "MadeUp0Key1" * 6 + "\nshort\n-----END PRIVATE KEY-----\n"


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return home


def fill(folder, names="", texts=None):
    for name, text in (dict.fromkeys(names.split(), "x") | (texts or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline="")
    return folder


def git(folder, *words):
    return subprocess.check_output(["git", "-C", folder, *words], text=True, stderr=subprocess.DEVNULL)


def shown_by_git(folder):
    names = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return {name for name in names if name.endswith((".md", ".txt"))}


TREE = (
    "a.md A.txt b.txt #c.md !d.md e{1}.md é.md docs/a.md docs/b.txt docs/deep/a.md docs/deep/docs/b.txt build/keep.md"
)
PATTERNS = [
    "*.txt\n!docs/b.txt", "/a.md", "a.md\n!/docs/**/a.md", "docs/\n!docs/a.md", "docs/*\n!docs/deep/", "a.md/",
    "docs/**\n!docs/a.md", "*\n!*/\n!*.md", "/*\n!/docs", "**/docs/b.txt", "docs/*/a.md", "\\#c.md\n\\!d.md\n#a.md",
    "[a-b].txt", "[!b].txt", "?.txt  ", "\ufeffa.md\r\nb.txt\r\n", "e{1}.md\né.md", "[\nb.txt\n\\\n!", "*.md\n!docs",
    "**/", "*[[:digit:]]*", "[![:lower:]].*", "[[:upper:]#]*", "[[:nothing:]a].md", "[^a].txt", "docs/[^/]*.md", "?.md",
    "a.md\\", "[]a].md", "a.md\t",
]  # fmt: skip


def test_patterns_mean_what_they_mean_to_git(tmp_path):
    git(fill(tmp_path, TREE), "init")
    for patterns in PATTERNS:
        fill(tmp_path, texts={".gitignore": patterns})
        assert set(Listing(tmp_path).files) == shown_by_git(tmp_path), patterns


def test_every_source_of_rules_counts_and_tracked_files_are_shown(tmp_path, own_home):
    git(fill(tmp_path, f"{TREE} build/out.md docs/mine.md docs/local.md"), "init")
    fill(own_home, texts={".config/git/ignore": "mine.md"})
    rules = {".gitignore": "*.txt\nbuild", "docs/deep/.gitignore": "!b.txt\n/a.md", ".git/info/exclude": "local.md"}
    git(fill(tmp_path, texts=rules), "add", "-f", "build/keep.md", "b.txt")
    assert {"build/keep.md", "b.txt"} < set(Listing(tmp_path).files) == shown_by_git(tmp_path)
    assert list(Listing(tmp_path / "docs").files) == ["a.md", "deep/docs/b.txt"]
    assert len(Listing(tmp_path, FolderFiles(ignore=False)).files) == 15
    git(fill(own_home, texts={"other": "A.MD"}), "config", "--global", "core.excludesFile", "~/other")
    git(tmp_path, "config", "core.ignoreCase", "true")
    assert set(Listing(tmp_path / "docs").files) == shown_by_git(tmp_path / "docs") == {"mine.md", "deep/docs/b.txt"}


def test_ignore_files_win_and_an_inner_repository_has_its_own_rules(tmp_path, monkeypatch):
    rules = {".gitignore": "*.txt", ".ignore": "a.md\n!b.txt", "inner/.gitignore": "c.md"}
    fill(tmp_path, "a.md b.txt c.txt inner/a.md inner/c.md inner/c.txt", rules)
    (tmp_path / "link.md").symlink_to("c.txt")
    git(tmp_path / "inner", "init")
    assert list(Listing(tmp_path).files) == ["b.txt", "inner/c.txt"]
    monkeypatch.setenv("PATH", "")  # git itself is not needed
    assert list(Listing(tmp_path).files) == ["b.txt", "inner/c.txt"]


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        ((), "a.json c.toml code.py d.yaml"),
        (("*", ".*", "*.*"), "a.json c.toml code.py d.yaml"),
        (("*.json",), "a.json package-lock.json"),
        (("*.{pem,toml}", ".env", "account.json"), ".env account.json c.toml tls.pem"),
    ],
)
def test_secrets_are_read_only_by_name(include, expected, tmp_path):
    names = (
        ".env .env.local prod.env tls.pem id_rsa credentials.json secrets.yaml a.json c.toml d.yaml package-lock.json"
    )
    fill(tmp_path, names, {"account.json": f'{{"key": {KEY!r}}}', "code.py": f'KEY = """{KEY}"""\nafter = 1\n'})
    (tmp_path / "link.txt").symlink_to(".env")
    corpus = Corpus(tmp_path, FILE_DEFAULTS, CorpusColumns(include=include))
    texts = {passage.file: passage.text for document in corpus for passage in document.passages}
    assert list(texts) == expected.split()
    assert "MadeUp" not in texts.get("code.py", "") and "after = 1" in texts.get("code.py", "after = 1")


@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), (".XZ", lzma.compress), (".bz2", bz2.compress)])
def test_a_packed_file_is_of_the_kind_that_it_holds(suffix, pack, tmp_path):
    for name, text in {"a.md": "# Keys", "b.csv": "id,text\n7,Bees", "secrets.yaml": "pin: 1", "c.tar": "x"}.items():
        (tmp_path / f"{name}{suffix}").write_bytes(pack(text.encode()))
    found = [(document.id, document.passages[0].title) for document in Corpus(tmp_path, FILE_DEFAULTS)]
    assert found == [(f"a.md{suffix}", "Keys"), (f"b.csv{suffix}#7", "")]


def test_the_fate_of_a_file(tmp_path, monkeypatch):
    names = "a.md b.txt old/c.md .notes/d.md locked/e.md secret.md out/f.md tls.key now_a_folder.md/g.md"
    fill(tmp_path, names, {".gitignore": "secret.md\nout"})
    scandir = os.scandir

    def refusing(path):
        if path.endswith("locked/"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    (tmp_path / "loop.md").symlink_to("loop.md")
    (tmp_path / "far.md").symlink_to("unplugged/a.md")
    (tmp_path / "near.md").symlink_to("deleted.md")
    listing = Listing(tmp_path, FolderFiles(include="*.md", exclude="old"))
    expected = {
        Fate.LISTED: "a.md",
        Fate.GONE: "z.md z.txt gone/z.md old/z.md .notes/z.md now_a_folder.md a.md/z.md near.md",
        Fate.UNREACHABLE: "locked/e.md locked/deep/z.md loop.md far.md",
        Fate.BARRED: "secret.md out/f.md tls.key",
        Fate.EXCLUDED: "old/c.md",
        Fate.NOT_INCLUDED: "b.txt .notes/d.md",
    }
    for fate, names in expected.items():
        assert {name: listing.fate(name) for name in names.split()} == dict.fromkeys(names.split(), fate)
    assert listing.files["a.md"].st_size == 1 and ("out/", IGNORED, False) in listing.left_out


def test_a_link_reaches_only_what_is_in_sight(tmp_path):
    fill(tmp_path, "token.txt project2/a.md")
    folder = fill(tmp_path / "project", "a.md b.xyz old/c.md .git/config")
    (folder / "door").symlink_to(tmp_path)
    read = {"same.md": "a.md", "back.md": "../project/a.md", "kind.md": "b.xyz"}
    barred = {"up.md": "../token.txt", "full.md": tmp_path / "token.txt", "chain.md": "up.md", "git.md": ".git/config"}
    barred |= {"through.md": "door/token.txt", "alike.md": "../project2/a.md", "excluded.md": "old/c.md"}
    for name, target in (read | barred | {"dead.md": "/no/such/drive.md"}).items():
        (folder / name).symlink_to(target)
    (tmp_path / "alias").symlink_to(folder)
    for include in ((), ["*.md"], ["*"]):
        listing = Listing(tmp_path / "alias", FolderFiles(include=include, exclude="old"))
        assert set(listing.files) == {"a.md", *read}
        assert {listing.fate(name) for name in [*barred, "dead.md"]} == {Fate.BARRED}  # so an index forgets them
    assert list(Listing(folder, FolderFiles(include="up.md")).files) == ["up.md"]
    (folder / "corpus.jsonl").symlink_to("../token.txt")
    with pytest.raises(UserError, match="link out of its folder"):
        list(Corpus(folder, FILE_DEFAULTS))


def test_a_script_is_known_by_its_first_line(tmp_path):
    function = "\ndef check():\n    pass\n"
    scripts = {
        "ready": "#!/usr/bin/env -S python3.12 -u",
        "install": "#! /opt/perl/bin/python",
        "old.cgi": "#!/bin/python",
    }
    others = {"sum": "#!/usr/bin/awk -f", "plain": "words", "packed": "#!/bin/sh\n\0", "not_run.xyz": "#!/bin/sh"}
    fill(tmp_path, texts={name: first + function for name, first in (scripts | others).items()})
    (tmp_path / "old.cgi").chmod(0o755)
    os.mkfifo(tmp_path / "pipe")
    titles = {document.id: document.passages[-1].title for document in Corpus(tmp_path, FILE_DEFAULTS)}
    assert titles == dict.fromkeys(scripts, "check") | {"sum": "sum"}
    assert [document.id for document in Corpus(tmp_path / "ready", FILE_DEFAULTS)] == ["ready"]


def test_the_questions_are_found_where_a_folders_entries_have_no_file_numbers(tmp_path, monkeypatch):
    fill(tmp_path, "a.csv questions.csv")

    class AsOnWindows:
        def __init__(self, entry):
            self.entry = entry

        def __getattr__(self, name):
            return getattr(self.entry, name)

        def __fspath__(self):
            return self.path

        def stat(self):
            return os.stat_result([0o100644, *[0] * 9])

    entries = list(map(AsOnWindows, os.scandir(tmp_path)))
    monkeypatch.setattr(os, "scandir", lambda _: nullcontext(entries))
    assert list(Listing(tmp_path, questions=tmp_path / "questions.csv").files) == ["a.csv"]


def test_a_listing_imports_no_reader(tmp_path):
    assert set(TABLE_SUFFIXES) < set(ROW_SUFFIXES)
    program = (
        "import sys; from triptych.retrieval.documents.listing.folders import *; "
        "Listing(sys.argv[1]); print(*sys.modules)"
    )
    fill(tmp_path, "a.pdf b.csv", {".gitignore": "*.pyc"})
    loaded = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split()
    assert not {"triptych.files.tables", "wcmatch", "regex", "numpy", "lxml"} & set(loaded)
