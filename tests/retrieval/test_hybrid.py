import json
import math
import random
import sqlite3
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from release.examples import unpack
from support import write_lines

from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.evaluation import bm25_hits, evaluate
from triptych.retrieval.index import keywords, writer
from triptych.retrieval.index.fusion import evidence, fuse_by_evidence
from triptych.retrieval.index.store import reading
from triptych.retrieval.index.terms import passage_terms, question_words
from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index
from triptych.retrieval.settings import INDEX_KINDS, Indexing, Sources

# The tiny model's vectors are random, so only keywords can find these.
TEXTS = {
    "code": "A long account of the ways in which an insert may fail ends with SQLSTATE:23505, and goes on a while.",
    "longer code": "235051",
    "constant": "The call raises errors.ERR_NO_SUCH_KEY whenever the bucket has lost the object that was asked for.",
    "longer constant": "ERR_NO_SUCH_KEY_FOUND",
    "its words": "err no such key",
    "version": "Download pkg-v2.4.1.tar.gz from the usual place, and unpack it beside the others.",
    "longer version": "v2.4.10",
    "its numbers": "v2 4 1",
    "advisory": "See https://example.org/wiki/CVE-2021-44228.html for more.",
    "chinese": "渡轮每天从青岛出发。",
    "its characters": "青海的岛",
    "thai": "เรือออกจากกรุงเทพทุกวัน",
    "french": "Le CAFÉ est fermé",
    "stem": "She rotates the tyres",
    "method": "def getUserName(self):",
    "hamlet": "to be or not to be",
}


def rows(texts):
    return [{"id": name, "text": text} for name, text in texts.items()]


@pytest.fixture(scope="module")
def index(tiny):
    with Index.create(tiny["dpr"]) as index:
        index.add(rows(TEXTS | {f"filler {n}": f"filler {chr(97 + n % 26) * (1 + n // 26)}" for n in range(150)}))
        yield index


@pytest.mark.parametrize("kind", INDEX_KINDS)
def test_an_identifier_is_found_whole_before_its_look_alikes(index, kind):
    index.add([], Indexing(kind=kind))
    asked = {
        "23505": "code",
        "ERR_NO_SUCH_KEY": "constant",
        "`err_no_such_key`?": "constant",
        "v2.4.1": "version",
        "2.4.1": "version",
        "v2.4.10": "longer version",
        "cve-2021-44228": "advisory",
        "what is 23505?": "code",
    }
    assert {question: index.search(question, k=1)[0].passage.id for question in asked} == asked
    assert index.search("23505", k=1, hybrid=False)[0].passage.id != "code"


def keyword_scores(folder, question, k=1000):
    with reading(folder) as store:
        words, connection = keywords.Keywords(store.connection), store.connection
        found = words.search(connection, words.terms(connection, question), k, None, np.empty(0, np.int64))
        return {store.passage(row).id: score for row, score in zip(found.rows.tolist(), found.scores.tolist())}


@pytest.mark.parametrize(
    ("question", "best"),
    [
        ("青岛", "chinese"),
        ("轮", "chinese"),
        ("กรุงเทพ", "thai"),
        ("cafe", "french"),
        ("ｆｅｒｍe\u0301", "french"),
        ("how do I rotate a ty\u00adre", "stem"),
        ("user names", "method"),
        ("to be", "hamlet"),
    ],
)
def test_keywords_match_in_any_script_and_form(index, question, best):
    scores = keyword_scores(index.folder, question)
    assert max(scores, key=scores.get) == best


@pytest.mark.parametrize(
    "question",
    ['tyres"', "NOT tyres", "tyres AND zebra", "NEAR(tyres zebra)", "terms: tyres", "^tyres*", "'; tyres --"],
)
def test_a_question_is_never_fts_syntax(index, question):
    assert "stem" in keyword_scores(index.folder, question)
    assert len(index.search(question)) == 10


def test_a_question_with_no_known_word_ranks_by_vectors(index):
    index.add([], Indexing(kind="exact"))
    for question in ("*", "tyr*", "zebra"):
        by_vectors = [hit.passage for hit in index.search(question, 100, hybrid=False)]
        assert [hit.passage for hit in index.search(question, keyword_weight=0.5)] == by_vectors[:10]
        assert {hit.passage for hit in index.search(question, 100)} == set(by_vectors)


def test_scores_do_not_depend_on_k(index):
    assert index.search("the key", k=3) == index.search("the key", k=1000)[:3]


@pytest.mark.slow
@given(st.text(st.characters(codec="utf-8") | st.sampled_from("aB1._-/: 青")))
def test_fts5_keeps_each_term_as_it_is_and_a_text_finds_itself(text):
    terms = passage_terms("", text)
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(keywords.SCHEMA)
        connection.execute("INSERT INTO keywords (rowid, terms) VALUES (1, ?)", (" ".join(terms),))
        assert [term for (term,) in connection.execute("SELECT term FROM occurrences ORDER BY offset")] == terms
    assert {term for word in question_words(text) for term in word.terms} <= set(terms)


def plain_bm25(texts, question):
    counts = {name: Counter(text.split()) for name, text in texts.items()}
    mean = sum(count.total() for count in counts.values()) / len(counts)
    scores = Counter()
    for word in question.split():
        holders = {name: count for name, count in counts.items() if word in count}
        for name, count in holders.items():
            weight = math.log(1 + (len(counts) - len(holders) + 0.5) / (len(holders) + 0.5))
            damping = keywords.K1 * (1 - keywords.B + keywords.B * count.total() / mean)
            scores[name] += weight * count[word] / (count[word] + damping)
    return scores


def test_scores_are_bm25s_after_any_updates_and_under_any_budget(tiny, tmp_path, monkeypatch):
    draw, words, texts = random.Random(0), ["red", "green", "blue", "pink", "gold"], {}
    monkeypatch.setattr(keywords, "PASSAGES_AT_ONCE", 4)
    with Index.create(tiny["dpr"], tmp_path) as index:
        for _ in range(4):
            names = map(str, draw.sample(range(40), 15))
            new = {name: " ".join(draw.choices(words, [20, 10, 5, 2, 1], k=draw.randint(1, 9))) for name in names}
            index.add(rows(new))
            texts |= new
            gone = draw.sample(sorted(texts), 3)
            index.remove(gone)
            texts = {name: text for name, text in texts.items() if name not in gone}
            assert keyword_scores(tmp_path, "red blue gold") == pytest.approx(plain_bm25(texts, "red blue gold"))
        monkeypatch.setattr(keywords, "OCCURRENCES_READ", 20)
        expected = plain_bm25(texts, "red green gold")
        with_the_rare_word = {name: expected[name] for name, text in texts.items() if "gold" in text}
        assert keyword_scores(tmp_path, "red green gold") == pytest.approx(with_the_rare_word) != {}
        index.remove(texts)
        assert index.search("red") == []
    with reading(tmp_path) as store:
        for table in ("occurrences", "term_counts", "passage_terms"):
            assert store.execute(f"SELECT * FROM {table}").fetchall() == []


def test_keywords_change_in_the_same_transaction_as_the_passages(tiny, tmp_path, monkeypatch):
    def interrupted(*arguments, update=keywords.update, **settings):
        update(*arguments, **settings)
        raise KeyboardInterrupt

    with Index.create(tiny["dpr"], tmp_path) as index:
        index.add({"id": "a", "text": "old", "team": "old"})
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(keywords, "update", interrupted)
            index.add({"id": "a", "text": "new", "team": "new"})
        assert list(keyword_scores(tmp_path, "old")) == ["a"] and not keyword_scores(tmp_path, "new")
        assert index.search("old", where={"team": "old"})[0].passage.text == "old"
        assert index.add({"id": "a", "text": "new"})["embedded"] == 0
        assert list(keyword_scores(tmp_path, "new")) == ["a"] and not keyword_scores(tmp_path, "old")
        before = keyword_scores(tmp_path, "new")
        monkeypatch.setattr(writer, "TERMS", "other")
        index.add([])
        assert keyword_scores(tmp_path, "new") == before  # listed anew, and not twice


@pytest.mark.slow
def test_an_index_records_its_default_and_a_search_overrides_it(tiny, cli, tmp_path):
    def search(*flags):
        return cli("dpr", "search", tmp_path / "index", "23505", *flags)[1]

    command = ("dpr", "index", tiny["dpr"], write_lines(tmp_path / "a.jsonl", rows(TEXTS)), "--out", tmp_path / "index")
    cli(*command)
    plain, hybrid = search("--no-hybrid"), search()
    assert plain != hybrid
    assert json.loads(cli(*command, "--hybrid", "--json")[1])["embedded"] == 0
    cli(*command)
    assert (search(), search("--no-hybrid")) == (hybrid, plain)
    cli(*command, "--no-hybrid")
    assert search() == plain


@pytest.mark.parametrize("kind", INDEX_KINDS)
def test_a_version_1_index_gains_keywords_without_embedding(kind, cli, tmp_path):
    unpack("0.1.0", tmp_path)
    folder, model = tmp_path / "indexes" / kind, tmp_path / "released-dpr"
    with Index(folder, model) as index:
        before, wanted = index.search("bees"), index.passages()[3]
        assert index.search("bees", where={"id": wanted.id})[0].passage == wanted
        with pytest.raises(ValueError, match="no passage has the key 'team'"):
            index.search("bees", where={"team": "a"})
        assert index.search(wanted.text, hybrid=True)[0].passage == wanted and index.search("bees") == before
        change = json.loads(cli("dpr", "index", model, "--out", folder, "--hybrid", "--json")[1])
        assert (change["embedded"], change["hybrid"], change["kind"]) == (0, True, kind)
        assert index.search("bees", hybrid=False) == before != index.search("bees")
    assert wanted.id in keyword_scores(folder, wanted.text)


@pytest.mark.slow
def test_eval_measures_the_hybrid_search_beside_the_vectors(tiny, cli, tmp_path):
    corpus = write_lines(tmp_path / "corpus.jsonl", rows(TEXTS))
    asked = [{"query": "23505", "pos": TEXTS["code"]}, {"query": "v2.4.1", "pos": TEXTS["version"]}]
    pairs = write_lines(tmp_path / "pairs.jsonl", asked)
    plain = evaluate(tiny["dpr"], pairs, sources=Sources(corpus=str(corpus)), hybrid=False)
    hybrid = json.loads(cli("dpr", "eval", tiny["dpr"], pairs, "--corpus", corpus, "--json")[1])
    assert hybrid["MRR"] == 1 > plain["MRR"] == hybrid["vectors"]["MRR"] and "vectors" not in plain
    assert hybrid["keywords"]["MRR"] == 1
    build_index(tiny["dpr"], corpus, tmp_path / "index")
    assert evaluate(tiny["dpr"], pairs, index=tmp_path / "index") == hybrid
    assert evaluate(tiny["dpr"], pairs, index=tmp_path / "index", hybrid=False) == plain


def test_keywords_count_by_how_clearly_they_point_at_one_passage():
    def matches(scores, coverage=1.0):
        return keywords.Matches(
            np.arange(len(scores)), np.float32(scores), np.zeros(len(scores)), np.full(len(scores), coverage)
        )

    assert evidence(matches([3, 0, 0])) == 1 and evidence(matches([3] * 12)) == evidence(matches([0, 0])) == 0
    assert evidence(matches([4] + [2] * 11, coverage=0.5)) == 0.125
    vectors = np.float32([0.9, 0.85, 0.1]), np.arange(3)
    assert fuse_by_evidence(*vectors, matches([0, 0, 3]), 0.0, 1).argmax() == 2
    assert fuse_by_evidence(*vectors, matches([0, 0, 3], coverage=0.3), 0.0, 1).argmax() == 0
    assert fuse_by_evidence(*vectors, matches([0, 3, 0], coverage=0.01), 0.0, 1).argmax() == 0
    assert fuse_by_evidence(*vectors, matches([0, 3, 0], coverage=0.01), 0.0, 9).argmax() == 1  # a long one
    assert fuse_by_evidence(*vectors, matches([0, 0, 0]), np.float32([0.9, 0.6, 0.6]), 1).argmax() == 1


def test_the_baseline_stems():
    passages = [Passage("a", "", "she rotates keys"), Passage("b", "", "other words")]
    assert [[hit.passage.id for hit in hits] for hits in bm25_hits(passages, ["rotating", "the"], 5)] == [["a"], []]


def test_the_keywords_weight_sets_their_share_of_the_score(index):
    def score(weight, k=20):
        return {hit.passage.id: hit.score for hit in index.search("tyres", k=k, keyword_weight=weight)}

    by_vector = {name: value / 0.9 for name, value in score(0.1, k=5).items() if name != "stem"}
    assert max(by_vector.values()) > 0.5 and score(0.8)["stem"] >= 0.8
    assert {name: score(0.8)[name] / 0.2 for name in by_vector} == pytest.approx(by_vector, abs=1e-5)
    for settings in ({"keyword_weight": 1.5}, {"keyword_weight": 0.3, "hybrid": False}):
        with pytest.raises(ValueError, match="--keyword-weight"):
            index.search("tyres", **settings)
