"""What the release stored opens in today's code, with the results that the release got."""

import platform
from contextlib import closing

import pytest
import torch
from release import observations as seen
from release.interface import installed_class
from release.observations import BYTE_MAMBA, DPR, MIMIR
from safetensors.torch import load_file
from transformers import AutoTokenizer, pipeline

from triptych.decisions.calibration import calibrate
from triptych.initialising import initialise
from triptych.retrieval.searching import Index

TOLERANCE = 2e-4  # float32 sums differ with the CPU
INT8_TOLERANCE = 0.005  # a CPU without VNNI rounds weights to half as many levels
PACKAGES = {MIMIR: "mimir", DPR: "dpr", BYTE_MAMBA: "byte_mamba"}
NEEDS_X86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="int8 needs an x86 CPU")
INDEXES = [pytest.param(name, marks=[NEEDS_X86] if name == "int8" else []) for name in seen.INDEXES]


def assert_same(today, released, where="result"):
    """Today's objects may have more fields than the release's."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in today, f"{where} lacks {key}"
            assert_same(today[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        assert len(today) == len(released), where
        for number, (one, other) in enumerate(zip(today, released)):
            assert_same(one, other, f"{where}[{number}]")
    else:
        assert today == (pytest.approx(released, abs=TOLERANCE) if isinstance(released, float) else released), where


def assert_same_hits(root, index, released):
    if index != "int8":
        today = seen.hits(root, index)
        assert list(map(list, today)) == list(map(list, released))  # the ids, in order
        assert_same(today, released)
        return
    # Rounding may swap near neighbours, so each released hit is looked up among all passages.
    for scores, hits in zip(seen.hits(root, index, k=1000), released, strict=True):
        assert {name: scores[name] for name in hits} == pytest.approx(hits, abs=INT8_TOLERANCE)


@pytest.mark.parametrize("name", PACKAGES)
def test_todays_classes_load_every_tensor_and_give_the_same_outputs(released, recorded, name):
    folder, package = released / name, PACKAGES[name]
    model, report = installed_class(package, "AutoModel").from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    reader = AutoTokenizer.from_pretrained(folder, config=model.config, trust_remote_code=False)
    if name == MIMIR:
        reader = installed_class(package, "AutoProcessor")(reader, model.config)
    assert_same(seen.OUTPUTS[name](model, reader), recorded["outputs"][name])


@pytest.mark.parametrize("name", PACKAGES)
def test_a_folders_own_code_still_loads(released, recorded, name):
    assert_same(seen.outputs_of_remote_code(released, name), recorded["outputs"][name])


def test_a_folders_own_pipeline_still_decides(released, recorded):
    decide = pipeline("decide", model=str(released / MIMIR), trust_remote_code=True, device="cpu")
    expected = [{"answer": result["answer"]} for result in recorded["request_decisions"]]
    assert_same(decide(seen.REQUESTS), expected)


def test_every_type_of_request_gets_the_same_answer(released, recorded):
    assert_same(seen.request_decisions(released), recorded["request_decisions"])


def test_a_calibration_is_honoured(released, recorded):
    results = seen.table_decisions(released)
    assert {result["status"] for result in results} == {"decided", "deferred"}
    without_evidence = [{k: v for k, v in result.items() if k != "evidence"} for result in recorded["table_decisions"]]
    assert_same(results, without_evidence)
    assert_same(seen.table_figures(released), recorded["table_figures"])


def test_a_released_model_reads_dates_as_it_was_trained_to(released, recorded):
    def texts(results):
        return [sorted(part["text"] for part in result["evidence"]) for result in results]

    today = texts(seen.table_decisions(released))
    assert today == texts(recorded["table_decisions"])
    assert "2065-03-15" in " ".join(today[0]) and "2026-03-04 23:00:00" in " ".join(today[0])


def test_the_rows_that_a_model_was_trained_on_are_still_known(scratch):
    with pytest.raises(ValueError, match="trained on every row"):
        calibrate(scratch / MIMIR, scratch / "data" / "tickets.csv")


def test_a_file_gets_the_same_score(released, recorded):
    assert_same(seen.byte_score(released), recorded["byte_score"])


def test_a_folder_is_still_known_as_made_by_its_command(scratch):
    with pytest.raises(ValueError, match="--overwrite"):
        initialise("mimir", scratch / MIMIR, preset="tiny")  # `mimir train` made it
    (scratch / DPR / "notes.txt").write_text("mine")
    before = (scratch / DPR / "model.safetensors").read_bytes()
    initialise("dpr", scratch / DPR, preset="tiny")
    assert (scratch / DPR / "model.safetensors").read_bytes() != before
    assert (scratch / DPR / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("index", INDEXES)
def test_an_index_gives_the_same_hits_and_can_be_updated(scratch, recorded, index):
    assert_same_hits(scratch, index, recorded["hits"][index])
    assert_same(seen.index_update(scratch, index), recorded["updates"][index])  # so nothing is embedded twice
    assert_same_hits(scratch, index, recorded["hits_after_update"][index])


def test_an_index_finds_its_model_by_the_recorded_path(scratch, recorded, monkeypatch):
    monkeypatch.chdir(scratch)
    with closing(Index("indexes/exact")) as index:
        assert [hit.passage.id for hit in index.search(seen.QUESTIONS[0], 5)] == list(recorded["hits"]["exact"][0])


def test_an_int8_index_still_refuses_another_precision(scratch):
    with pytest.raises(ValueError, match="int8"):
        Index(scratch / "indexes" / "int8", scratch / DPR, precision="float32")


def distance(one, other):
    assert one.keys() == other.keys()
    return torch.cat([(one[name] - other[name]).flatten() for name in one]).norm().item()


@pytest.mark.parametrize("name", seen.RUNS)
def test_an_unfinished_run_resumes_and_ends_with_the_releases_weights(scratch, cli, name):
    runs = scratch / "runs"
    stopped = load_file(runs / f"{name}.unfinished" / f"checkpoint-{seen.STOPPED_AT}" / "model.safetensors")
    stopped = {key: tensor.clone() for key, tensor in stopped.items()}
    status, _, errors = cli(*seen.training_command(scratch, name))
    assert status == 0, errors
    assert f"step {seen.STOPPED_AT}" in errors
    assert not (runs / f"{name}.unfinished").exists()
    # Adam turns rounding noise in a gradient near zero into a whole step, so single weights may differ by CPU.
    final = load_file(runs / f"{name}-final.safetensors")
    assert distance(load_file(runs / name / "model.safetensors"), final) < 0.02 * distance(stopped, final)
