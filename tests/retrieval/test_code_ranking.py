"""The rules for ranking code. The tiny model's vectors are random, so the keywords get nearly all the weight."""

import pytest

from triptych.retrieval.index import file_roles
from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index

FILES = {
    "app/store.py": "class Store:\n    pass  # keeps rows on a disk for a long while\n\n\nLIMIT = 5\n",
    "app/uses.py": "".join(f"def use{n}():\n    Store(Store, LIMIT, LIMIT)\n\n" for n in range(120)),
    "app/ports.py": "def check(port):\n    raise Bad(f'Invalid port given: {port}')\n",
    "app/keys.py": "def turn():\n    pass  # rotate the keys, and then write them to the disk\n",
    "app/billing/rules.py": "x = 1\n",
    "tests/test_keys.py": "def test_it():\n    rotate(keys), rotate(keys)\n    assert \"Invalid port given: 'abc'\"\n",
    "docs/guide.md": "Rotate the keys, and then write them to the disk.\n",
    "CHANGELOG.md": "Rotate keys\n",
}


def index_of(files, model, folder):
    for name, text in files.items():
        (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "files" / name).write_text(text)
    build_index(model, folder / "files", folder / "index")
    return Index(folder / "index")


@pytest.fixture(scope="module")
def index(tiny, tmp_path_factory):
    return index_of(FILES, tiny["dpr"], tmp_path_factory.mktemp("repository"))


@pytest.mark.parametrize(
    ("question", "place"),
    [
        ("Store", "app/store.py:1"),
        ("where is `Store` defined?", "app/store.py:1"),
        ("LIMIT", "app/store.py:5"),
        ("Bad: Invalid port given: 'abc'", "app/ports.py:1"),
        ("billing", "app/billing/rules.py:1"),
        ("rotate keys", "app/keys.py:1"),
        ("tests that rotate keys", "tests/test_keys.py:1"),
        ("how do I rotate keys", "docs/guide.md:1"),
        ("changelog for rotate keys", "CHANGELOG.md:1"),
    ],
)
def test_the_first_hit(index, question, place):
    assert index.search(question, keyword_weight=0.9)[0].passage.place == place


def test_one_file_does_not_fill_the_list(index):
    assert [hit.passage.file for hit in index.search("Store LIMIT", 2, keyword_weight=0.9)] != ["app/uses.py"] * 2


def test_a_filter_holds_for_a_definition_too(index):
    assert {hit.passage.file for hit in index.search("Store", path="uses.py")} == {"app/uses.py"}


def test_the_rules_do_nothing_to_prose(tiny, tmp_path):
    files = {f"{folder}/a.md": "# One\nkeys\n# Two\nkeys\n" for folder in ("tests", "examples", "keys", "notes")}
    hits = index_of(files | {"conf.py": "x = 1"}, tiny["dpr"], tmp_path).search("keys")
    scores = [hit.score for hit in hits if hit.passage.title == "Two"]
    assert scores == pytest.approx(scores[:1] * 4, abs=1e-3)


@pytest.mark.parametrize(
    ("role", "paths"),
    [
        ("CODE", "src/contest.py lib/latest.js src/com/example/App.java click/testing.py src/history.ts Makefile"),
        ("TESTS", "a_test.go a.spec.ts src/FooTest.java __tests__/a.js conftest.py test/a.md app/tests.py"),
        ("EXAMPLES", "_examples/a.go pkg/demo/a.py"),
        ("CHANGELOG", "CHANGES History.md docs/releases/1.2.txt"),
        ("GENERATED", "a.pb.go a_pb2.py vendor/a.go index.d.ts"),
        ("DOCS", "README docs/conf.py a.pdf"),
    ],
)
def test_a_path_shows_its_role(role, paths):
    assert {file_roles.role_of(path) for path in paths.split()} == {getattr(file_roles, role)}
