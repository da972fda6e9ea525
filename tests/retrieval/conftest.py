import pytest
from support import write_lines

WORDS = ["apple", "brick", "cloud", "delta", "ember", "frost", "grape", "honey", "ivory", "jumbo", "koala", "lynx"]


@pytest.fixture
def beir(tmp_path):
    """Question i and its document share an id. Its text is the word of document i + 1, which no model could guess."""
    folder = tmp_path / "beir"
    (folder / "qrels").mkdir(parents=True)
    write_lines(folder / "corpus.jsonl", ({"_id": str(n), "title": "", "text": word} for n, word in enumerate(WORDS)))
    queries = [{"_id": str(n), "text": word} for n, word in enumerate(WORDS[1:] + WORDS[:1])]
    write_lines(folder / "queries.jsonl", [*queries, {"_id": "unjudged", "text": "zebra"}])
    for split in ("train", "test"):
        rows = "".join(f"{n}\t{n}\t1\r\n" for n in range(len(WORDS)))
        (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\r\n" + rows)
    return folder
