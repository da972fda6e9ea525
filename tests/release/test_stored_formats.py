"""What each release stored opens in today's code, with the results that the release got."""

import platform
from pkgutil import resolve_name

import pytest
import torch
from hub.conftest import hub, unchecked  # noqa: F401
from loopback_hub import Repository
from release import examples as seen
from release.examples import ALL_TYPES, BYTE_MAMBA, DPR, MIMIR
from safetensors.torch import load_file
from support import read_json
from transformers import AutoTokenizer, pipeline

from triptych.push_to_hub import push
from triptych.retrieval.searching import Index

TOLERANCE = 2e-4  # float32 sums differ with the CPU
INT8_TOLERANCE = 0.005  # a CPU without VNNI rounds weights to half as many levels
PACKAGES = {MIMIR: "mimir", DPR: "dpr", BYTE_MAMBA: "byte_mamba"}
NEEDS_X86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="int8 needs an x86 CPU")
INDEXES = [
    pytest.param(release, name, marks=[NEEDS_X86] if name == "int8" else [])
    for release, names in seen.INDEXES.items()
    for name in names
]


def only(*releases):
    return pytest.mark.parametrize("release", releases)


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
        close = pytest.approx(released, abs=TOLERANCE, rel=1e-5) if isinstance(released, float) else released
        assert today == close, where


def without(result, *fields):
    return {name: value for name, value in result.items() if name not in fields}


def assert_same_decisions(today, released, *other_fields):
    """A prediction set always holds the answer, which a release's could lack."""
    for now, then in zip(today, released, strict=True):
        assert_same(now, without(then, "prediction_set", *other_fields))
        if "prediction_set" in then:
            assert set(now["prediction_set"]) == {*then["prediction_set"], then["answer"]}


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
def test_todays_classes_load_every_tensor_and_give_the_same_outputs(stored, recorded, name):
    folder = stored / name

    def installed(auto_class):
        return resolve_name(f"triptych.{PACKAGES[name]}.{read_json(folder / 'config.json')['auto_map'][auto_class]}")

    model, report = installed("AutoModel").from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    reader = AutoTokenizer.from_pretrained(folder, config=model.config, trust_remote_code=False)
    if name == MIMIR:
        reader = installed("AutoProcessor")(reader, model.config)
    assert_same(seen.OUTPUTS[name](model, reader), recorded["outputs"][name])


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKAGES)
def test_a_folders_own_code_still_loads(stored, recorded, name):
    assert_same(seen.outputs_of_remote_code(stored, name), recorded["outputs"][name])


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), [("0.1.0", MIMIR), ("0.2.0", ALL_TYPES), ("0.3.0", ALL_TYPES)])
def test_every_type_of_request_gets_the_same_answer(stored, recorded, name):
    assert_same(seen.request_decisions(stored, name), recorded["request_decisions"])
    own_pipeline = pipeline("decide", model=str(stored / name), trust_remote_code=True, device="cpu")
    assert_same(own_pipeline(seen.REQUESTS), [{"answer": result["answer"]} for result in recorded["request_decisions"]])


@pytest.mark.slow
def test_a_task_reads_its_table_as_it_was_trained_to(stored, recorded):
    """The evidence shows how each number, percentage and date was read."""

    def texts(results):
        return [sorted(part["text"] for part in result["evidence"]) for result in results]

    today = seen.table_decisions(stored)
    assert texts(today) == texts(recorded["table_decisions"])
    assert_same_decisions(today, recorded["table_decisions"], "evidence", "status")
    figures = without(recorded["table_figures"], "coverage", "error_among_decided", "set_coverage", "uncalibrated_rows")
    assert_same(seen.table_figures(stored), figures)


@only("0.2.0", "0.3.0")
@pytest.mark.parametrize("task", seen.COLUMN_TASKS)
def test_a_task_that_rests_on_percentages_and_dates_decides_the_same(stored, recorded, task):
    assert_same_decisions(seen.column_decisions(stored, task), recorded["column_decisions"][task], "evidence")


@pytest.mark.slow
@only("0.2.0", "0.3.0")
def test_a_calibration_is_honoured(stored, recorded):
    statuses = [result["status"] for result in seen.table_decisions(stored)]
    assert statuses == [result["status"] for result in recorded["table_decisions"]]
    assert "decided" in statuses and recorded["table_figures"]["coverage"] < 1
    assert_same(seen.table_figures(stored), without(recorded["table_figures"], "set_coverage"))


@pytest.mark.slow
@only("0.1.0")
def test_a_calibration_whose_bound_can_be_false_decides_nothing_until_it_is_made_again(scratch, recorded):
    assert "decided" in {result["status"] for result in recorded["table_decisions"]}
    assert "decided" not in {result["status"] for result in seen.table_decisions(scratch)}
    seen.command("mimir", "calibrate", scratch / MIMIR, scratch / "data" / "calibration.csv", "--risk", 0.2)
    assert "decided" in {result["status"] for result in seen.table_decisions(scratch)}


def test_the_rows_that_a_model_was_trained_on_are_still_known(scratch, cli):
    status, _, errors = cli("mimir", "calibrate", scratch / MIMIR, scratch / "data" / "tickets.csv")
    assert status != 0 and "trained on" in errors


@pytest.mark.slow
def test_a_file_gets_the_same_score(stored, recorded):
    assert_same(seen.byte_score(stored), recorded["byte_score"])


@only("0.3.0")
def test_a_reader_and_its_blend_give_the_same_answers(stored, recorded):
    assert_same(seen.read_decisions(stored), recorded["read_decisions"])


@only("0.3.0")
def test_a_saved_normal_log_gives_the_same_first_finding(stored, recorded):
    assert seen.first_finding(stored) == recorded["first_finding"] == 100


@only("0.3.0")
def test_the_bytes_that_a_model_was_trained_on_are_still_known(stored, cli, tmp_path):
    start, data = ["--from", stored / seen.TRAINED_BYTES], stored / "data"
    trained_on = ["--eval", data / "normal.log", "--max-steps", 1, "--out", tmp_path / "out"]
    status, _, errors = cli("byte-mamba", "train", data / "prose.txt", *start, *trained_on)
    assert status == 1 and "trained on" in errors


def test_a_folders_own_files_are_still_told_from_the_users(scratch, cli):
    folder = scratch / MIMIR
    (folder / "notes.txt").write_text("mine")
    assert cli("init", "dpr", folder, "--preset", "tiny", "--overwrite")[0] == 0
    assert (folder / "notes.txt").read_text() == "mine"
    assert not (folder / "modeling_mimir.py").exists() and not (folder / "trained_rows.json").exists()


def test_a_push_removes_what_the_release_pushed_and_nothing_else(stored, hub, unchecked, tiny):  # noqa: F811
    """Later releases left a list of the files that it pushed. 0.1.0 left none, so there they are inferred."""
    pushed = [path for path in (stored / DPR).iterdir() if path.name != ".triptych.json"]
    files = {path.name: path.read_bytes() for path in (*pushed, *stored.glob("pushed/.*"))}
    hub.repositories["team/model"] = repository = Repository(private=True)
    repository.commit("main", files | {"handler.py": b"mine"})
    report = push(tiny["byte-mamba"], "team/model")
    assert "modeling_dpr.py" in report.removed
    assert repository.files().keys() - set(report.sent) - {".gitattributes"} == {"handler.py"}


@pytest.mark.parametrize(("release", "index"), INDEXES)
def test_an_index_gives_the_same_hits_and_can_be_updated(scratch, recorded, index):
    assert_same_hits(scratch, index, recorded["hits"][index])
    assert_same(seen.index_update(scratch, index), recorded["updates"][index])  # so nothing is embedded twice
    assert_same_hits(scratch, index, recorded["hits_after_update"][index])


@only("0.2.0", "0.3.0")
def test_an_index_keeps_its_metadata(scratch, recorded):
    assert_same(seen.hits(scratch, "exact", hybrid=False, where={"goods": "honey"}), recorded["filtered_hits"])


def test_an_index_finds_its_model_by_the_recorded_path(scratch, recorded, monkeypatch):
    monkeypatch.chdir(scratch)
    with Index("indexes/exact") as index:
        assert [hit.passage.id for hit in index.search(seen.QUESTIONS[0], 5)] == list(recorded["hits"]["exact"][0])


@only("0.1.0")
def test_an_int8_index_accepts_another_precision(scratch, recorded):
    with Index(scratch / "indexes" / "int8", scratch / DPR, precision="float32") as index:
        scores = {hit.passage.id: hit.score for hit in index.search(seen.QUESTIONS[0], 1000)}
    released = recorded["hits"]["int8"][0]
    assert {name: scores[name] for name in released} == pytest.approx(released, abs=INT8_TOLERANCE)


def matrices(folder):
    """As one vector. The match path's tables are left out, since they are fitted and not trained."""
    weights = load_file(folder / "model.safetensors")
    return torch.cat(
        [weights[name].flatten() for name in sorted(weights) if weights[name].dim() > 1 and "match" not in name]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", seen.RUNS)
def test_an_unfinished_run_goes_on_from_its_weights_and_step(release, scratch, cli, name):
    runs = scratch / "runs"
    start = matrices(runs / f"{name}-start")
    stopped = matrices(runs / f"{name}.unfinished" / f"checkpoint-{seen.STOPPED_AT}")
    status, _, errors = cli(*seen.training_command(release, scratch, name))
    if (release, name) == ("0.1.0", "mimir"):  # its table has two-digit years, whose century that release guessed
        assert status == 1 and "--first-year" in errors
        status, _, errors = cli(*seen.training_command(release, scratch, name), "--first-year", 1930)
    assert status == 0, errors
    assert f"step {seen.STOPPED_AT}" in errors
    assert not (runs / f"{name}.unfinished").exists()
    # The checkpoint's weights were marked with noise, which a run that started afresh would not have.
    final = matrices(runs / name)
    is_undone = release != "0.1.0" and name == "mimir" and torch.equal(final, start)  # the fit alone may do better
    assert is_undone or 0 < torch.dist(final, stopped) < torch.dist(final, start)
