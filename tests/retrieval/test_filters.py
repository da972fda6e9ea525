import json

import numpy as np
import pytest

from triptych.retrieval.index import ranking
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import INDEX_KINDS, Indexing

ROWS = [
    {"id": n, "text": f"note {n}", "team": "ab"[n % 2], "year": 2000 + n % 50, "tags": [f"t{n % 3}", "all"]}
    for n in range(400)
]
ROWS[7] |= {"draft": True, "owner": {"name": "O'Neil = 青"}, "size": 2.0, "title": "Seven"}


def ids(hits):
    return [int(hit.passage.id) for hit in hits]


@pytest.fixture(scope="module")
def index(tiny):
    with Index.create(tiny["dpr"]) as index:
        index.add(ROWS)
        yield index


@pytest.mark.parametrize("kind", INDEX_KINDS)
def test_a_filter_comes_before_the_top_k(index, kind):
    index.add([], Indexing(kind=kind))
    everything = ids(index.search("note 12", k=400, hybrid=False))
    wanted = [n for n in everything if n % 50 == 49]
    assert not set(wanted) <= set(everything[:100])
    assert ids(index.search("note 12", k=5, hybrid=False, where={"year": 2049})) == wanted[:5]
    for hybrid in (False, True):
        assert sorted(ids(index.search("note 12", k=50, probes=1, hybrid=hybrid, where={"year": 2049}))) == sorted(
            wanted
        )
        assert index.search("note 12", hybrid=hybrid, where={"year": 1999}) == []
    assert ids(index.search("12", k=1, where={"team": "a"})) == [12]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"year": "2001", "tags": "t1"}, [1, 151, 301]),
        ({"year": [2001, np.int64(2002)], "team": "a", "tags": ("t2",)}, [2, 152, 302]),
        ({"draft": True}, [7]),
        ({"draft": "true", "size": 2}, [7]),
        ({"owner.name": "O'Neil = 青"}, [7]),
        ({"title": "Seven"}, [7]),
        ({"id": [3, "4"]}, [3, 4]),
        ({"team": "a' OR '1' = '1"}, []),
        ({"team": []}, []),
    ],
)
def test_every_key_must_have_one_of_its_values(index, where, expected, monkeypatch):
    monkeypatch.setattr(ranking, "FILTERS_KEPT", 1)
    assert sorted(ids(index.search("note", k=400, where=where))) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": {"taem": "a"}}, "no passage has the key 'taem'.* team"),
        ({"where": {"year": {"$gt": 3}}}, "year must be a text"),
        ({"where": {"year": None}}, "year must be a text"),
        ({"where": "team=a"}, "must be a dict"),
        ({"where": {"team": "\ud800"}}, "surrogate"),
        ({"path": "*.md"}, "holds only rows"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_refused(index, settings, message):
    with pytest.raises(ValueError, match=message):
        index.search("note", **settings)


def test_metadata_changes_without_embedding(tiny):
    with Index.create(tiny["dpr"]) as index:
        assert index.search("note", where={"team": "a"}) == []
        index.add(ROWS[:3])
        assert sorted(ids(index.search("note", where={"team": "a"}))) == [0, 2]
        assert index.add([ROWS[0] | {"team": "b"}, {"id": 1, "text": "note 1"}])["embedded"] == 0
        assert [ids(index.search("note", where={"team": team})) for team in "ab"] == [[2], [0]]
        assert [passage.metadata.get("tags") for passage in index.passages()] == [["t0", "all"], None, ["t2", "all"]]
        index.remove(2)
        assert index.search("note", where={"team": "a"}) == []


def test_the_flags_filter_a_folder(tiny, cli, tmp_path):
    (tmp_path / "docs/guides").mkdir(parents=True)
    (tmp_path / "docs/guides/keys.md").write_text("---\nteam: security\n---\n# Keys\nrotate them\n")
    (tmp_path / "docs/guides/bills.txt").write_text("pay them")
    (tmp_path / "docs/faq.csv").write_text("id,text,team\n1,ask us,a=b\n2,ask them,sales\n")
    cli("dpr", "index", tiny["dpr"], tmp_path / "docs", "--out", tmp_path / "index")

    def found(*flags):
        hits = json.loads(cli("dpr", "search", tmp_path / "index", *flags, "them", "--json")[1])
        return {hit["document"]: hit["metadata"].get("team") for hit in hits}

    assert found("--path", "guides") == {"guides/keys.md": "security", "guides/bills.txt": None}
    assert found("--where", "team=a=b", "--where", "team=sales") == {"faq.csv#1": "a=b", "faq.csv#2": "sales"}
    assert found("--path", "*.md", "--path", "*.txt", "--where", "team=security") == {"guides/keys.md": "security"}
    assert cli("dpr", "search", tmp_path / "index", "them", "--path", "*.pdf")[2].endswith("No passage was found.\n")
    assert "takes KEY=VALUE" in cli("dpr", "search", tmp_path / "index", "them", "--where", "team")[2]
