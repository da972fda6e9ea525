import ast
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support import given, st, write_lines

from triptych import UserError
from triptych.catalog import KINDS
from triptych.hub import checkpoints
from triptych.hub.cards import (
    Provenance,
    as_code,
    as_python,
    as_text,
    data_name,
    read_provenance,
    render_card,
    with_repo,
)
from triptych.hub.round_trip_probe import python_examples

TRAINED = Provenance("Trained on rows.").with_figures("rows.csv", {"accuracy": 0.5, "rows": 3})


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_card_as_windows_saves_it_gives_the_same_card(kind, tmp_path):
    (tmp_path / "README.md").write_text((kind.source / "README.md").read_text("utf-8"), "utf-8-sig", newline="\r\n")
    card = render_card(tmp_path, "mine", TRAINED)
    assert card == render_card(kind.source, "mine", TRAINED)
    assert "These weights are untrained" not in card and "untrained" not in ModelCard(card).data.tags
    assert python_examples(card) and read_provenance(tmp_path, tmp_path).untrained


def test_the_working_directory_has_a_name(tmp_path, monkeypatch):
    (tmp_path / "scifact/qrels").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "scifact/qrels")
    assert [data_name(path) for path in (".", "..", "../", "test.tsv")] == ["qrels", "scifact", "scifact", "test.tsv"]


def test_a_card_with_broken_metadata_is_named(copy_of):
    folder = copy_of("dpr")
    (folder / "README.md").write_text("---\ntags: [one\n---\n")
    with pytest.raises(UserError, match=r"README\.md"):
        checkpoints.load(KINDS["dpr"], folder)


def test_users_words_stay_text_in_a_card():
    assert not set(as_text("<b>[x](y)</b>\n```python\n| $a$ |")) & set("<>[]`|$\n")


@given(st.text(st.sampled_from("`<>[]()*\\\"' \n\u2028\u202ea🚚"), min_size=1))
def test_users_words_stay_text_in_code_spans_and_in_python(words):
    assert ast.literal_eval(as_python({words: [words, 1.5]})) == {words: [words, 1.5]}
    assert as_python(words).isprintable()
    (line,) = MarkdownIt().parseInline(f"a {as_code(words)} b")
    assert [token.type for token in line.children] == ["text", "code_inline", "text"]


def test_pushing_names_the_model_after_its_repository_and_changes_no_other_metadata():
    card = render_card(KINDS["dpr"].source, "tmp: " + "long name " * 12, TRAINED).replace("tags:", "# é mine\ntags:")
    pushed = with_repo(card, "team/007")
    assert ModelCard(pushed).data.model_name == "007" and 'repo = "team/007"' in pushed and "# é mine" in pushed
    assert ModelCard(pushed).data.eval_results == ModelCard(card).data.eval_results
    assert with_repo("No metadata.\n", "team/model") == "No metadata.\n"


def test_each_run_keeps_the_earlier_ones_as_mere_text(tmp_path):
    def retrain(description):
        provenance = read_provenance(tmp_path, tmp_path).after_training(description)
        (tmp_path / "README.md").write_text(card := render_card(source, "mine", provenance), "utf-8")
        return card

    source, first = KINDS["mimir"].source, f"Trained on {as_text('a_b.csv')}."
    shutil.copy(source / "README.md", tmp_path)
    assert "untrained" not in retrain(first)
    retrain("Trained on <b>two</b>\n```python\nraise SystemExit\n```")
    card = retrain("Trained on three.")
    assert f"1. {first}\n2. Trained on &#60;b" in card and "\n3. Trained on three.\n" in card
    assert len(python_examples(card)) == len(python_examples((source / "README.md").read_text("utf-8")))


def run_examples(folder):
    card, namespace = (folder / "README.md").read_text("utf-8"), {}
    for example in python_examples(with_repo(card, str(folder))):
        exec(example, namespace)
    return card


@pytest.mark.slow
def test_a_retrievers_card_fits_its_training_data(tiny, cli, tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"query": f"secret {n}", "positive": f"private {n}"} for n in range(8)]
    data, unseen = write_lines(tmp_path / "faq.jsonl", rows[:4]), write_lines(tmp_path / "test.jsonl", rows[4:])
    out = tmp_path / "out"
    status, _, err = cli("dpr", "train", data, "--from", tiny["dpr"], "--eval", unseen, "--max-steps", 1, "--out", out)
    assert status == 0, err
    card = run_examples(out)
    assert "# DPR for faq.jsonl" in card and "(4 questions)" in card
    assert not any(word in card.lower() for word in ("bees", "moon", "tides", "secret", "private"))


@pytest.mark.slow
def test_a_byte_models_card_fits_its_training_data(tiny, cli, tmp_path):
    pytest.importorskip("accelerate")
    for name, lines in (("a.log", 200), ("b.log", 100), ("notes", 100), ("test.log", 10)):
        (tmp_path / name).write_text("secret 12\n" * lines)
    data, out = [tmp_path / name for name in ("a.log", "b.log", "notes")], tmp_path / "out"
    flags = ("--from", tiny["byte-mamba"], "--eval", tmp_path / "test.log", "--max-steps", 1, "--batch-size", 1)
    status, _, err = cli("byte-mamba", "train", *data, *flags, "--out", out)
    assert status == 0, err
    card = run_examples(out)
    assert "# Nested byte Mamba-2 for a.log and 2 more" in card and "(100 bytes)" in card
    assert "Once upon" not in card and "secret" not in card
