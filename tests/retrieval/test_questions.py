import builtins
import gzip
import io
import json

import pandas as pd
import pytest

from triptych.options import FileOptions
from triptych.retrieval.questions.datasets import read_training_set
from triptych.retrieval.questions.records import read_questions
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
    "labels.csv": ("query,passage,label\nbees?,honey,1\nbees?,milk,0\n", ["milk"]),
    "negative first.csv": ("query,positive,label\nbees?,milk,0.0\nbees?,honey,1.0\n", ["milk"]),
    "numbered pairs.csv": ("id,question,text,Relevant\n1,bees?,honey,yes\n2,bees?,milk,No\n", ["milk"]),
    "both ids.csv": ("qid,docid,query,passage,relevance\n1,a,bees?,honey,2\n1,b,bees?,milk,0\n", ["milk"]),
    "sentences.csv": ("sentence1,sentence2,label\nbees?,honey,1\nbees?,milk,0\n", ["milk"]),
    "bare labels.tsv": ("bees?\thoney\t1\nbees?\tmilk\t-1\n", ["milk"]),
    "numbered.csv": ("query,positive,negative_1,Negative 2,neg3\nbees?,honey,milk,wool,\n", ["milk", "wool"]),
    "margin.csv": ("query,positive,hard-negative,score\nbees?,honey,milk,0\n", ["milk"]),
    "topic.csv": ("query,positive,label\nbees?,honey,insects\n", []),
    "own rows.csv": ("query,positive,negative\nbees?,honey,\nbees?,,milk\n", ["milk"]),
    "pandas list.csv": ("query,pos,neg\nbees?,['honey'],\"['milk', 'wool']\"\n", ["milk", "wool"]),
    "numpy list.csv": ("query,pos,neg\nbees?,['honey'],['milk' 'wool']\n", ["milk", "wool"]),
    "brackets.csv": ("query,pos,neg\nbees?,honey,[1]\n", ["[1]"]),
    "labels.jsonl": (json.dumps({"query": "bees?", "docs": ["milk", "honey"], "labels": [False, True]}), ["milk"]),
    "numbered.jsonl": (json.dumps({"anchor": "bees?", "positive": "honey", "negative_1": "milk"}), ["milk"]),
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
    trec = read_training_set(beir / "queries.jsonl", sources, FILES)
    folder = read_training_set(beir, Sources(), FILES)
    assert (trec.questions, trec.passages) == (folder.questions, folder.passages) and len(trec.passages) == 12


def test_answer_lists_are_parsed_and_never_run(tmp_path):
    path = tmp_path / "questions.tsv"
    path.write_text("who?\t['Ann', \"O'Neil\"]\n")
    assert read_questions(path, FILES).questions[0].answers == ["Ann", "O'Neil"]
    path.write_text(f"who?\t['Ann']\nwhat?\t[open({str(tmp_path / 'ran')!r}, 'w')]\n")
    with pytest.raises(ValueError, match="line 2: the answers must be a list"):
        read_questions(path, FILES)
    assert not (tmp_path / "ran").exists()


def graded(path, **flags):
    dataset = read_training_set(path, Sources(**flags), FILES)
    return {dataset.passages[name].text: grade for q in dataset.questions for name, grade in q.grades.items()}


def test_numbered_positives_are_all_trained_on(tmp_path):
    (tmp_path / "pairs.csv").write_text("query,positive_1,positive_2\nbees?,honey,wax\n")
    assert len(read_training_set(tmp_path / "pairs.csv", Sources(), FILES).questions[0].targets) == 2


@pytest.mark.parametrize(
    ("content", "asks_for", "flags"),
    [
        ("query,passage,score\nbees?,honey,4.5\nbees?,milk,1.2\n", "--min-score", {"min_score": 3}),
        ("query;passage;score\nbees?;honey;0,9\nbees?;milk;0,1\n", "--min-score", {"min_score": 0.5}),
        ("premise,hypothesis,label\nbees?,honey,0\nbees?,milk,2\n", "--positive-label", {"positive_label": "0"}),
        ("query,passage,label\nbees?,honey,Exact\nbees?,milk,Other\n", "--positive-label", {"positive_label": "exact"}),
        ("question,answer,neg\nbees?,honey,milk\n", "--passage-column", {"passage_column": "answer"}),
        (
            "q,a,ok\nbees?,honey,1\nbees?,milk,0\n",
            "--query-column",
            {"query_column": "Q", "passage_column": "a", "label_column": "ok"},
        ),
        (
            "prompt,chosen,rejected\nbees?,honey,milk\n",
            "--query-column",
            {"query_column": "prompt", "passage_column": "chosen", "negative_column": "rejected"},
        ),
    ],
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(content, asks_for, flags, tmp_path):
    (tmp_path / "pairs.csv").write_text(content)
    with pytest.raises(ValueError, match=asks_for):
        graded(tmp_path / "pairs.csv")
    assert graded(tmp_path / "pairs.csv", **flags) == {"honey": 1, "milk": 0}


@pytest.mark.parametrize("blank", ["", "#N/A"])
def test_a_pair_with_no_label_is_left_out_and_counted(blank, tmp_path, caplog):
    rows = f"bees?,honey,1\u200b\nbees?,milk,{blank}\nbees?,wool,0.0\n"
    (tmp_path / "pairs.csv").write_text(f"query,passage,label\n{rows}", encoding="utf-8")
    assert graded(tmp_path / "pairs.csv") == {"honey": 1, "wool": 0}
    assert "1 rows of" in caplog.text and "no label" in caplog.text and "line 3" in caplog.text
    assert graded(tmp_path / "pairs.csv", label_column="none") == {"honey": 1, "milk": 1, "wool": 1}
    with pytest.raises(ValueError, match="--label-column names 'lable'"):
        graded(tmp_path / "pairs.csv", label_column="lable")


def test_the_log_names_each_columns_use_and_the_doubtful_rows(tmp_path, caplog):
    rows = ["bees?,honey,1,a", "bees?,honey,1,b", "bees?,honey,0,c", "bees?,milk,0,d", ",wool,1,e"]
    (tmp_path / "pairs.csv").write_text("\n".join(["query,passage,label,source", *rows]))
    with caplog.at_level("INFO", "triptych"):
        assert graded(tmp_path / "pairs.csv") == {"honey": 1, "milk": 0}
    columns, repeated, contradicted, empty = caplog.messages
    assert "question from query; passages from passage; label from label. Not used: source." in columns
    assert "repeat" in repeated and repeated.endswith("line 3.")
    assert "both a positive and a negative" in contradicted and contradicted.endswith("line 4.")
    assert "empty question" in empty and empty.endswith("line 6.")


def test_queries_to_search_keep_their_ids_and_name_what_is_unused(tmp_path, caplog):
    (tmp_path / "queries.csv").write_text("Question ID,question,passage,score,answers\n007,bees?,honey,4.5,x\n")
    with caplog.at_level("INFO", "triptych"):
        (question,) = read_questions(tmp_path / "queries.csv", FILES, "nothing").questions
    assert (question.id, question.text) == ("007", "bees?") and "Not used: passage, score, answers." in caplog.text


@pytest.mark.parametrize("name", ["pairs.xlsx", "pairs.parquet", "pairs.csv.gz", "pairs.jsonl.gz", "pairs.txt"])
def test_other_containers_hold_the_same_pairs(name, tmp_path):
    table, path = pd.DataFrame({"query": "bees?", "passage": ["honey", "milk"], "label": [1, 0]}), tmp_path / name
    {
        "pairs.xlsx": lambda: table.to_excel(path, index=False),
        "pairs.parquet": lambda: table.to_parquet(path),
        "pairs.csv.gz": lambda: table.to_csv(path, index=False),
        "pairs.jsonl.gz": lambda: table.to_json(path, orient="records", lines=True),
        "pairs.txt": lambda: table.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    }[name]()
    assert graded(path) == {"honey": 1, "milk": 0}


def test_parquet_lists_and_structs_are_read_as_in_json(tmp_path):
    row = {"query": "bees?", "pos": [{"title": "Hives", "text": "honey"}], "neg": ["milk", "wool"]}
    pd.DataFrame([row | {"answers": {"text": ["honey"], "answer_start": [0]}}]).to_parquet(tmp_path / "pairs.parquet")
    dataset = read_training_set(tmp_path / "pairs.parquet", Sources(), FILES)
    assert [(passage.title, passage.text) for passage in dataset.passages.values()] == [
        ("Hives", "honey"),
        ("", "milk"),
        ("", "wool"),
    ]
    assert dataset.questions[0].answers == ["honey"]


def test_a_gzipped_beir_folder(beir):
    plain = read_training_set(beir, Sources(), FILES)
    for path in [*beir.glob("*.jsonl"), *beir.glob("qrels/*")]:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    gzipped = read_training_set(beir, Sources(), FILES)
    assert (gzipped.questions, gzipped.passages) == (plain.questions, plain.passages)


def test_a_table_without_a_header_is_opened_once(tmp_path, monkeypatch):
    path, opened, real = tmp_path / "pairs.tsv", [], io.open
    path.write_text("bees?\thoney\n")
    for module in (builtins, io):
        monkeypatch.setattr(module, "open", lambda file, *a, **k: opened.append(str(file)) or real(file, *a, **k))
    assert graded(path) == {"honey": 1} and opened.count(str(path)) == 1
