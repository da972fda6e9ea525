import json

import pytest
from support import write_lines

from triptych.byte_lm.scoring import score

TEXT = "The tide was out, and the boats lay on their sides. Zwei Möwen."


@pytest.mark.slow
def test_the_hf_backend_gives_our_bits_per_byte(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # `load_dataset` would report its use
    data = write_lines(tmp_path / "texts.jsonl", [{"text": TEXT}])
    task = {
        "task": "local_text",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    (tmp_path / "local_text.yaml").write_text(json.dumps(task))
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    import lm_eval  # here, because importing it takes seconds
    from lm_eval.tasks import TaskManager

    results = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(tiny["byte-mamba"]), "trust_remote_code": True, "add_bos_token": False},
        tasks=["local_text"],
        task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
        device="cpu",
    )
    ours = score(tiny["byte-mamba"], tmp_path / "text")["bits_per_byte"]
    assert results["results"]["local_text"]["bits_per_byte,none"] == pytest.approx(ours, abs=1e-4)
