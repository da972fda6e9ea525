"""`triptych ask`, and training with a reader."""

import csv
import json
import random

import pytest
from support import read_json, write_lines

from triptych.decisions import presets
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import Recipe, TableTask
from triptych.decisions.training import train
from triptych.exporting import export
from triptych.options import RunOptions

RUN, QUICK = RunOptions(mixed_precision=False), Recipe(quick=True)
pytestmark = pytest.mark.usefixtures("keyword_reader")


@pytest.fixture
def shop(tmp_path):
    rows = "id,who,message,answer\n1,Al,I bought a melon at the market,old\n2,Jo,the grape was far too sour,old\n"
    (tmp_path / "shop.csv").write_text(rows)
    return tmp_path / "shop.csv"


def test_it_prints_a_table_from_the_column_with_running_text(tiny_reading, shop, cli):
    status, out, err = cli("ask", 'Is there a "melon"?', shop, "--model", tiny_reading)
    assert status == 0 and [line.split()[:2] for line in out.splitlines()] == [
        ["line", "answer"],
        ["2", "yes"],
        ["3", "no"],
    ]
    assert "message (passage)" in err and "1 yes, 1 no." in err


@pytest.mark.parametrize("flag", ["--options", "--levels", "--options-file"])
def test_options_make_a_choice_and_levels_a_rating(tiny_reading, shop, cli, tmp_path, flag):
    (tmp_path / "fruits.txt").write_text("grape\n\nlemon\nm\tmelon\ngrape\n")
    given = [tmp_path / "fruits.txt"] if flag == "--options-file" else ["grape", "lemon", "m=melon"]
    out = cli("ask", "Which?", shop, "--model", tiny_reading, "--json", flag, *given)[1]
    results = list(map(json.loads, out.splitlines()))
    assert [(result["id"], result["answer"]) for result in results] == [("1", "m"), ("2", "grape")]
    assert ("none_probability" in results[0]) == (flag != "--levels")


def test_out_has_the_users_own_columns_and_is_not_replaced_unasked(tiny_reading, shop, cli, tmp_path):
    words = ("ask", 'Is there a "melon"?', shop, "--model", tiny_reading, "--out", tmp_path / "out.csv")
    assert cli(*words)[0] == 0 and "--overwrite" in cli(*words)[2]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        first, second = csv.DictReader(file)
    assert (first["who"], first["answer"], first["model_answer"], second["model_answer"]) == (
        "Al",
        "old",
        "true",
        "false",
    )


@pytest.mark.slow
def test_the_default_model_is_built_once_and_only_for_a_sound_command(tiny_t5, shop, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(presets, "READER", str(tiny_t5))
    monkeypatch.setattr(presets, "build", lambda *_, build=presets.build, **__: build("tiny", match_path=True))
    for words, message in ((["typo.csv"], "typo.csv"), ([shop, "--type", "estimate"], "needs training")):
        assert message in cli("ask", "So?", *words)[2] and not (tmp_path / "cache").exists()
    assert ["Building the default model" in cli("ask", "So?", shop)[2] for _ in range(2)] == [True, False]


def notes(count, seed, shares=(80, 15, 5)):
    draw = random.Random(seed)
    words = draw.choices(["aaaa", "mmmm", "xxxx"], shares, k=count)
    return [(f"{word * 4} {draw.randrange(10**4)}", word) for word in words]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "answer"),
    [
        ({"options": ("aaaa", "mmmm", "xxxx")}, lambda word: word),
        ({"levels": ("aaaa", "mmmm", "xxxx")}, lambda word: word),
        ({"options": ("aaaa", "mmmm", "xxxx"), "type": "multi_choice"}, lambda word: [word]),
        ({}, lambda word: word == "mmmm"),
        ({"type": "verify"}, lambda word: "supported" if word == "mmmm" else "contradicted"),
    ],
)
def test_the_small_model_learns_the_readers_labels_however_common_each_is(tiny_reading, tmp_path, asked, answer):
    (tmp_path / "notes.txt").write_text("".join(f"{text}\n" for text, _ in notes(100, 0)))
    table = TableTask(question='Is it "mmmm"?', **asked)
    train(tmp_path / "notes.txt", tmp_path / "out", start=tiny_reading, table=table, recipe=QUICK, run=RUN)
    small, new = load_pipeline(tmp_path / "out"), notes(12, 1, (1, 1, 1))
    (task,) = small.tasks.values()
    results = small([{"context": text, "decision": task["decision"]} for text, _ in new])
    assert small.model.reader is None and [r["answer"] for r in results] == [answer(word) for _, word in new]


def questions(count, seed):
    """Whether a number is in the context. Only the reader can tell."""
    draw = random.Random(seed)
    for _ in range(count):
        number, other = draw.sample(range(1000, 9999), 2)
        asked = draw.choice([number, other])
        decision = {"type": "yes_no", "question": f'Is it "{asked}"?'}
        yield {"context": f"It is {number}.", "decision": decision, "label": asked == number}


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4, 100])
def test_labels_keep_the_reader_where_the_small_model_cannot_learn_them(tiny_reading, tmp_path, rows):
    data, new = (
        write_lines(tmp_path / f"{seed}.jsonl", questions(count, seed)) for seed, count in enumerate((rows, 30))
    )
    assert train(data, tmp_path / "out", start=tiny_reading, eval_data=new, run=RUN)["accuracy"] == 1
    assert list(read_json(tmp_path / "out/config.json")["reader"]["blends"]) == ["1"]
    with pytest.raises(ValueError, match="needs its reader"):
        export(tmp_path / "out", tmp_path / "onnx")


@pytest.mark.slow
@pytest.mark.parametrize("is_learnable", [True, False])
def test_a_reader_that_adds_nothing_is_not_saved(tiny_reading, tmp_path, keyword_reader, is_learnable):
    draw = random.Random(0)
    lines = (
        f"{text},{'pq'[word == 'aaaa'] if is_learnable else draw.choice('pq')}\n"
        for text, word in notes(90, 0, (2, 1, 1))
    )
    (tmp_path / "rows.csv").write_text("text,team\n" + "".join(lines))
    table = TableTask(label="team", text=("text",))
    train(tmp_path / "rows.csv", tmp_path / "out", start=tiny_reading, table=table, recipe=QUICK, run=RUN)
    assert load_pipeline(tmp_path / "out").model.reader is None and bool(keyword_reader) != is_learnable
