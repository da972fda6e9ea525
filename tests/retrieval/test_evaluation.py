import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_lines

from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.documents.words import holds_answer
from triptych.retrieval.evaluation import evaluate, ranking_metrics
from triptych.retrieval.indexing import build_index
from triptych.retrieval.questions.datasets import Dataset
from triptych.retrieval.questions.locating import locate_positives
from triptych.retrieval.questions.records import Question
from triptych.retrieval.settings import Sources


@pytest.mark.parametrize(
    ("text", "answer", "holds"),
    [
        ("At the CAFÉ, now", "cafe\u0301", True),
        ("category", "cat", False),
        ("New  York.", "new york", True),
        ("a", "", False),
        ("渡轮每天从青岛出发。", "青岛", True),
        ("渡轮每天从青海的岛出发。", "青岛", False),
        ("在2008年举办", "2008", True),
        ("在2008年举办", "200", False),
        ("東京のコーヒーshop", "コーヒー", True),
        ("ガスです", "カ", False),
        ("เรือออกจากกรุงเทพทุกวัน", "กรุงเทพ", True),
        ("서울에서 출발한다", "서울", True),
        ("서울에서 출발한다", "서우", False),
    ],
)
def test_an_answer_matches_as_whole_tokens(text, answer, holds):
    assert holds_answer(text, [answer]) == holds


def test_answer_accuracy_reads_the_text_and_not_the_title(tiny, cli, tmp_path):
    (tmp_path / "passages.tsv").write_text("id\ttext\ttitle\n1\tbees make honey\tMilk\n")
    (tmp_path / "questions.tsv").write_text("bees make?\t['Honey']\nbees drink?\t['milk']\n")
    out = cli("dpr", "eval", tiny["dpr"], tmp_path / "questions.tsv", "--corpus", tmp_path / "passages.tsv", "--json")[
        1
    ]
    assert json.loads(out)["answer@1"] == json.loads(out)["bm25"]["answer@100"] == 0.5


def test_answers_are_found_in_chinese_by_bm25_too(tiny, tmp_path):
    corpus = write_lines(tmp_path / "corpus.jsonl", [{"text": "渡轮每天从青岛出发。"}, {"text": "蜜蜂酿蜜。"}])
    questions = write_lines(tmp_path / "questions.jsonl", [{"question": "渡轮从哪里出发", "answers": ["青岛"]}])
    figures = evaluate(tiny["dpr"], questions, sources=Sources(corpus=str(corpus)))
    assert figures["answer@5"] == figures["bm25"]["answer@1"] == 1


def test_metrics_are_trec_evals():
    """trec_eval breaks a tie by descending document id, so the first question's order is c, b, a."""
    qrels = {"tied": {"a": 2, "b": 1, "c": 0}, "missed": {"a": 1}}
    metrics = ranking_metrics(qrels, {"tied": {"a": 1.0, "b": 1.0, "c": 1.0}, "unjudged": {"a": 1.0}, "missed": {}})
    second = 1 / 1.5849625
    expected = {"MRR": 1 / 2, "MAP": (1 / 2 + 2 / 3) / 2, "nDCG@10": (second + 1) / (2 + second), "recall@10": 1}
    assert {name: 2 * metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("use_index", [False, True])
def test_positives_given_as_text_are_found_in_a_folder(use_index, tiny, tmp_path, caplog):
    long = "\n\n".join(f"Sheep number {n} grows wool. " * 20 for n in range(4))
    files = {"a.txt": "Bees make\nhoney.\n", "b.md": "# Farm\n\nCows give milk.\n\nHens lay eggs.\n", "c.txt": long}
    (tmp_path / "docs").mkdir()
    for name, text in files.items():
        (tmp_path / "docs" / name).write_text(text)
    asked = {"bees": "Bees make honey.", "milk": "Cows give milk.", "sheep": long, "goats": "Goats climb."}
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"query": query, "pos": text} for query, text in asked.items()])
    where = {"sources": Sources(corpus=str(tmp_path / "docs"))}
    if use_index:
        build_index(tiny["dpr"], tmp_path / "docs", tmp_path / "index")
        where = {"index": tmp_path / "index"}
    figures = evaluate(tiny["dpr"], pairs, run_file=tmp_path / "run", **where)
    assert figures["recall@100"] == figures["bm25"]["nDCG@10"] == 0.75
    assert "lacks 1 of the 4 relevant passages, such as 'Goats climb.'" in caplog.text
    assert "b.md#1" in (tmp_path / "run").read_text()
    assert evaluate(tiny["dpr"], pairs, compare=tmp_path / "run", **where)["compared"]["MAP"] == figures["MAP"]


def places(text, passages):
    dataset = Dataset("", [Question("q", "", grades={"p": 1})], {"p": Passage("p", "", text)}, None, inline=True)
    return locate_positives(dataset, lambda: passages).get("p", set())


@given(st.integers(0, 59), st.integers(8, 60), st.sets(st.integers(1, 119)))
def test_a_positive_is_found_wherever_its_file_was_cut(start, length, cuts):
    words = [f"w{number:03}" for number in range(120)]
    spans = list(pairwise([0, *sorted(cuts), 120]))
    passages = [Passage(f"f#{n}", "", " ".join(words[a:b]), "f") for n, (a, b) in enumerate(spans, 1)]
    shared = [len(set(range(a, b)) & set(range(start, start + length))) for a, b in spans]
    expected = {p.id for p, count, (a, b) in zip(passages, shared, spans) if 2 * count >= min(length, b - a)}
    assert places(" ".join(words[start : start + length]), passages[::-1]) == expected != set()


def test_a_short_positive_is_not_matched_by_chance():
    passages = [Passage("a", "", "a category of bees"), Passage("b", "", "more bees")]
    assert [places(text, passages) for text in ("cat", "bees", "category")] == [set(), set(), {"a"}]


def test_a_corpus_without_any_judged_passage_is_refused(tiny, beir, cli, tmp_path):
    other = write_lines(tmp_path / "other.jsonl", [{"id": "x", "text": "unrelated"}])
    build_index(tiny["dpr"], other, tmp_path / "index")
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"query": "bees?", "pos": "honey"}])
    for data in (beir, pairs):
        for flags in (("--corpus", other), ("--index", tmp_path / "index")):
            status, out, err = cli("dpr", "eval", tiny["dpr"], data, *flags)
            assert (status, out) == (1, "") and "relevant passages, such as" in err


def test_our_own_run_compares_equal_whatever_its_ids(tiny, tmp_path):
    ids = ["a b", "a%20b", "a%2520b", "100%", "tab\there"]
    corpus = write_lines(tmp_path / "corpus.jsonl", [{"id": name, "text": f"text {n}"} for n, name in enumerate(ids)])
    queries = write_lines(tmp_path / "queries.jsonl", [{"id": name, "text": f"text {n}"} for n, name in enumerate(ids)])
    (tmp_path / "qrels.csv").write_text("query-id,corpus-id,score\n" + "".join(f"{name},{name},1\n" for name in ids))
    sources = Sources(corpus=str(corpus), qrels=str(tmp_path / "qrels.csv"))
    assert evaluate(tiny["dpr"], queries, sources=sources, run_file=tmp_path / "run")["MAP"] == 1
    assert evaluate(tiny["dpr"], queries, sources=sources, compare=tmp_path / "run")["compared"]["MAP"] == 1


@pytest.mark.slow
def test_another_run_is_measured_by_the_same_rules(tiny, beir, tmp_path):
    def compared(lines, **settings):
        (tmp_path / "run").write_text("".join(f"{q} Q0 {name} 0 {score} other\n" for q, name, score in lines))
        return evaluate(tiny["dpr"], beir, compare=tmp_path / "run", bm25=False, **settings)["compared"]["MRR"] * 12

    above = [("0", f"x{n}", n + 2) for n in range(100)]
    assert compared([("0", "0", 1), *above[:99]]) == pytest.approx(1 / 100)
    assert compared([("0", "0", 1), *above]) == 0
    assert compared([("0", "0", 1)], ignore_identical_ids=True) == 0
    for lines, message in (
        ([("q0", "0", 1)], "none of the questions"),
        ([("0", "d0", 1)], "names no passage"),
        ([("0", "0", 1), ("0", "0", 2)], "line 2: .* twice"),
    ):
        with pytest.raises(ValueError, match=message):
            compared(lines)
