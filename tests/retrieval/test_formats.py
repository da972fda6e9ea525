import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.options import FileOptions
from triptych.retrieval.data.answer_matching import holds_answer
from triptych.retrieval.data.pairs import read_dataset, read_questions, read_training_set
from triptych.retrieval.data.splitting import split_text
from triptych.retrieval.settings import Sources

FILES = FileOptions()
SQUAD = {
    "paragraphs": [{"context": "honey", "qas": [{"id": "a", "question": "bees?", "answers": [{"text": "honey"}]}]}]
}
DPR_ROW = {"question": "bees?", "answers": ["honey"], "positive_ctxs": [{"text": "honey"}, {"text": "found"}]}
FORMATS = {
    "list.jsonl": (json.dumps({"query": "bees?", "pos": ["honey"], "neg": ["milk", "wool"]}), ["milk", "wool"]),
    "string.jsonl": (json.dumps({"query": "bees?", "pos": "honey", "neg": "milk"}), ["milk"]),
    "dpr.json": (json.dumps([DPR_ROW | {"hard_negative_ctxs": [{"title": "", "text": "milk"}]}]), ["milk"]),
    "squad.json": (json.dumps({"data": [SQUAD]}), []),
    "bare.tsv": ("bees?\thoney\n", []),
    "bare.csv": ("bees?,honey,milk\n", ["milk"]),
    "header.csv": ("Pairs\n\nQuestion;Passage\nbees?;honey\n", []),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_training_format_gives_the_same_pair(name, tmp_path):
    content, negatives = FORMATS[name]
    (tmp_path / name).write_text(content)
    dataset = read_training_set(tmp_path / name, Sources(), FILES)
    (question,) = dataset.questions
    assert (question.text, [dataset.passages[name].text for name in question.targets]) == ("bees?", ["honey"])
    assert [dataset.passages[name].text for name, grade in question.grades.items() if not grade] == negatives


@pytest.mark.parametrize(("name", "mark"), [("questions.tsv", ","), ("questions.csv", ";"), ("questions.csv", "|")])
def test_a_lone_column_may_hold_other_separators(name, mark, tmp_path):
    asked = ["bees?", f"cows{mark} or goats?", "sheep?"]
    (tmp_path / name).write_text("\n".join(["Query", *asked]))
    assert [question.text for question in read_questions(tmp_path / name, FILES).questions] == asked


def test_beir_and_trec_judgements_agree(beir, tmp_path):
    (tmp_path / "qrels").write_text("".join(f"{n} 0 {n} 1\n" for n in range(12)))
    sources = Sources(corpus=str(beir / "corpus.jsonl"), qrels=str(tmp_path / "qrels"))
    assert read_dataset(beir / "queries.jsonl", sources, "test", FILES) == read_dataset(beir, Sources(), "test", FILES)


def test_answer_lists_are_parsed_and_never_run(tmp_path):
    path = tmp_path / "questions.tsv"
    path.write_text("who?\t['Ann', \"O'Neil\"]\n")
    assert read_questions(path, FILES).questions[0].answers == ["Ann", "O'Neil"]
    path.write_text(f"who?\t['Ann']\nwhat?\t[open({str(tmp_path / 'ran')!r}, 'w')]\n")
    with pytest.raises(ValueError, match="line 2: the answers must be a list"):
        read_questions(path, FILES)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "answer", "holds"),
    [
        ("At the CAFÉ, now", "cafe\u0301", True),
        ("category", "cat", False),
        ("New  York.", "new york", True),
        ("a", "", False),
    ],
)
def test_an_answer_matches_as_whole_tokens(text, answer, holds):
    assert holds_answer(text, [answer]) == holds


@given(st.text("ab #`\n", max_size=300), st.integers(16, 60), st.booleans())
def test_splitting_loses_nothing_and_keeps_to_the_limit(text, limit, markdown):
    lines = text.splitlines(keepends=True)
    pieces = list(split_text(lines, limit, markdown))
    assert "".join("".join(piece.text for piece in pieces).split()) == "".join(text.split())
    assert all(0 < len(p.text) <= limit and p.text.split()[0] in lines[p.line - 1] for p in pieces)


def test_headings_start_and_title_passages_outside_code():
    lines = ["# One\n", "text\n", "```\n", "# comment\n", "```\n", "\n", "## Two\n", "more\n"]
    assert [piece[:2] for piece in split_text(lines, 800, markdown=True)] == [(1, "One"), (7, "Two")]
