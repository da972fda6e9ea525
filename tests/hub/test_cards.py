import shutil

import pytest
from huggingface_hub import ModelCard

from triptych.catalog import KINDS
from triptych.hub.cards import Provenance, as_text, data_name, python_examples, read_provenance, render_card

TRAINED = Provenance().after_training("Trained on rows.").with_figures("rows.csv", {"accuracy": 0.5, "rows": 3})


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


def test_a_card_with_broken_metadata_is_named(tiny, cli, tmp_path):
    folder = shutil.copytree(tiny["dpr"], tmp_path / "model")
    (folder / "README.md").write_text("---\ntags: [one\n---\n")
    status, _, err = cli("export", folder, tmp_path / "onnx")
    assert status == 1 and "README.md" in err


def test_users_words_stay_text_in_a_card():
    assert not set(as_text("<b>[x](y)</b>\n```python\n| $a$ |")) & set("<>[]`|$\n")
