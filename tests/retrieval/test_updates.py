import json

from support import write_lines

from triptych.retrieval.evaluation import evaluate
from triptych.retrieval.indexing import build_index
from triptych.retrieval.mining import mine
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import Indexing, Sources


def test_a_passage_that_only_moves_keeps_its_vector(tiny, tmp_path):
    path, sections = tmp_path / "notes.md", "# Bees\nhoney\n\n# Cows\nmilk\n"
    path.write_text(sections)
    build_index(tiny["dpr"], path, tmp_path / "index")
    path.write_text("# Ants\nhills\n\n" + sections)
    assert build_index(tiny["dpr"], path, tmp_path / "index")["embedded"] == 1
    build_index(tiny["dpr"], path, tmp_path / "fresh")
    updated, fresh = (Index(tmp_path / name).search("milk") for name in ("index", "fresh"))
    assert [hit.passage for hit in updated] == [hit.passage for hit in fresh]
    assert all(abs(one.score - other.score) < 1e-5 for one, other in zip(updated, fresh))


def test_sync_drops_what_is_gone_or_can_no_longer_be_read(tiny, tmp_path, caplog):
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
    expected = {"same.md#1": "old", "rows.csv#1": "new"}
    assert update(sync=True, exclude="excluded.md") == expected
    assert "Could not read broken.md" in caplog.text
    assert update(remove=("rows.csv",), exclude="excluded.md") == {"same.md#1": "old"}


def test_rows_that_were_cut_are_judged_and_mined_as_documents(tiny, cli, tmp_path):
    texts = {"long": "the same words. " * 150, "wanted": "quite different.\n\nand more of it", "third": "zzz"}
    corpus = write_lines(tmp_path / "corpus.jsonl", [{"id": name, "text": text} for name, text in texts.items()])
    queries = write_lines(tmp_path / "queries.jsonl", [{"id": "q", "text": "the same words. different"}])
    (tmp_path / "qrels").write_text("q 0 wanted 1\n")
    cutting = {"cut_rows": True, "passage_characters": 18}
    sources = Sources(corpus=str(corpus), qrels=str(tmp_path / "qrels"), **cutting)
    figures = evaluate(tiny["dpr"], queries, sources=sources, run_file=tmp_path / "run")
    assert figures["recall@10"] == figures["bm25"]["recall@10"] == 1  # though the long row has over 100 passages
    run = (tmp_path / "run").read_text()
    assert sorted(line.split()[2] for line in run.splitlines()) == sorted(texts)
    assert (
        evaluate(tiny["dpr"], queries, sources=sources, compare=tmp_path / "run")["compared"]["MRR"] == figures["MRR"]
    )
    build_index(tiny["dpr"], corpus, tmp_path / "index", indexing=Indexing(**cutting))
    assert cli("dpr", "search", tmp_path / "index", "--queries", queries)[1] == run
    mine(tiny["dpr"], queries, tmp_path / "mined", index=tmp_path / "index", sources=sources)
    assert sorted(json.loads((tmp_path / "mined").read_text())["neg"]) == ["the same words.", "zzz"]
