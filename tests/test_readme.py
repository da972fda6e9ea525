import shutil

from support import ROOT

from triptych.hub.cards import python_examples


def test_the_readmes_examples_run(tiny, tmp_path, monkeypatch, capsys):
    for name, folder in tiny.items():
        shutil.copytree(folder, tmp_path / "out" / name)
    monkeypatch.chdir(tmp_path)
    examples = python_examples((ROOT / "README.md").read_text(encoding="utf-8"))
    assert len(examples) == 3
    for example in examples:
        exec(example, {})
        assert capsys.readouterr().out
