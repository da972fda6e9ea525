from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import Indexing


def test_sync_keeps_what_failed_to_read_and_drops_what_is_gone(tiny, tmp_path, caplog):
    def update(**settings):
        build_index(tiny["dpr"], docs, tmp_path / "index", indexing=Indexing(**settings))
        with Index(tmp_path / "index") as index:
            return {passage.id: passage.text for passage in index.passages()}

    docs = tmp_path / "docs"
    docs.mkdir()
    for name in ("broken.md", "deleted.md", "emptied.md", "excluded.md", "same.md"):
        (docs / name).write_text("old")
    (docs / "rows.csv").write_text("id,text\n1,old\n2,old\n")
    assert len(update()) == 7
    (docs / "broken.md").write_bytes(b"\xff")
    (docs / "deleted.md").unlink()
    (docs / "emptied.md").write_text("")
    (docs / "rows.csv").write_text("id,text\n1,new\n2,too,wide\n")
    expected = {"same.md#1": "old", "broken.md#1": "old", "rows.csv#1": "new", "rows.csv#2": "old"}
    assert update(sync=True, exclude="excluded.md") == expected
    assert "--sync keeps 2 passages" in caplog.text
    assert update(remove=("broken.md", "rows.csv"), exclude="excluded.md") == {"same.md#1": "old"}
