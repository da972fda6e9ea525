import pytest

from triptych.byte_lm import training as byte_training
from triptych.check_round_trip import CheckReport
from triptych.cli import demo
from triptych.decisions import presets as mimir_presets
from triptych.decisions import training as mimir_training
from triptych.retrieval import presets


@pytest.mark.slow
def test_the_demo_builds_checks_and_runs_all_three(tiny_reading, cli, tmp_path, monkeypatch, each_device):
    """With the tiny presets for the small ones, and two pages of text, so that it needs no download."""
    checked = []
    for module in (presets, byte_training):
        monkeypatch.setattr(module, "build", lambda _, *rest, build=module.build, **more: build("tiny", *rest, **more))
    monkeypatch.setattr(mimir_training, "build", lambda *_, **__: mimir_presets.build("tiny", match_path=True))
    monkeypatch.setattr(demo, "default_model", lambda: tiny_reading)
    monkeypatch.setattr(demo, "topics", dict(list(demo.topics.items())[:2]))
    monkeypatch.setattr(demo, "check", lambda folder: checked.append(folder) or CheckReport(str(folder), None, 1, 1))
    status, out, err = cli("demo", "--minutes", 0.01, "--out", tmp_path)
    assert status == 0, err
    assert sorted(checked) == sorted(tmp_path.iterdir()) and len(checked) == 3
    assert all(
        words in out for words in (".txt:", "With no labels", "held-out messages", "4 incidents", "bits per byte")
    )

    parts = [(name, title, lambda folder, *_: ran.append(folder)) for name, title, _ in demo.PARTS]
    monkeypatch.setattr(demo, "PARTS", parts)
    ran = []
    assert "--overwrite" in cli("demo", "--out", tmp_path)[2] and not ran
    assert cli("demo", "--out", tmp_path, "--overwrite")[0] == 0 and ran == checked[:3]
