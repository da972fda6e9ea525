import json
import platform

import pytest
import torch

from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index


@pytest.mark.slow
def test_every_command_passes_its_device_on(tiny, beir, cli, tmp_path):
    model, index = tiny["dpr"], tmp_path / "index"
    for command in (
        ("index", model, beir, "--out", index),
        ("search", index, "apple"),
        ("eval", model, beir),
        ("mine", model, beir, "--out", tmp_path / "mined"),
    ):
        assert "--device cuda:99 is not on this machine" in cli("dpr", *command, "--device", "cuda:99")[2]
        assert cli("dpr", *command, "--device", "cpu")[0] == 0


@pytest.fixture
def device(each_device, monkeypatch):
    """The default device. The CPU is that on a machine with no accelerator."""
    if each_device == "cpu":
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    return each_device


@pytest.mark.slow
def test_the_default_device_gives_the_cpus_results_and_learns(device, tiny, beir, cli, tmp_path):
    build_index(tiny["dpr"], beir, tmp_path / "index")
    by_default, on_cpu = Index(tmp_path / "index"), Index(tmp_path / "index", device="cpu")
    assert by_default.encoder.placement.device.partition(":")[0] == device
    scores = [{hit.passage.id: hit.score for hit in index.search("apple", 12)} for index in (by_default, on_cpu)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    mined, out = tmp_path / "mined.jsonl", tmp_path / "out"
    assert cli("dpr", "mine", tiny["dpr"], beir, "--out", mined, "--margin", -1)[0] == 0
    flags = ("--towers", 2, "--max-steps", 60, "--learning-rate", 3e-3, "--negatives", 12, "--gradient-caching")
    assert cli("dpr", "train", mined, "--from", tiny["dpr"], "--out", out, *flags)[0] == 0
    (out / "trained_rows.json").unlink()  # to see whether it has learnt these very questions
    assert json.loads(cli("dpr", "eval", out, beir, "--json", "--no-hybrid")[1])["nDCG@10"] > 0.9


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="int8 needs an x86 CPU")
def test_an_int8_index_is_made_and_searched_on_the_cpu(device, tiny, beir, tmp_path):
    build_index(tiny["dpr"], beir, tmp_path / "index", precision="int8")
    index = Index(tmp_path / "index")
    assert index.encoder.placement.device == "cpu" and index.search("apple")[0].passage.text == "apple"
    if device != "cpu":
        assert Index(tmp_path / "index", device=device).search("apple")[0].passage.text == "apple"
