import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import edit_json, edit_weights, read_json, write_lines
from transformers import AutoModel, pipeline

from triptych.files.locks import only_writer

ROW = {"text": "xxx 1", "weight": 0.5, "sent": "2026-03-14"}


def results(out):
    return [json.loads(line) for line in out.splitlines()]


@pytest.fixture
def calibrated(router, tickets, cli, tmp_path):
    folder = shutil.copytree(router, tmp_path / "model")
    status, out, _ = cli("mimir", "calibrate", folder, tickets["new"], "--risk", 0.1)
    assert status == 0 and "at most 0.1, with 95% confidence" in out
    return folder


@pytest.mark.slow
def test_a_trained_folder_passes_its_check_and_states_its_results(router, cli):
    assert cli("check", router)[0] == 0
    card = ModelCard.load(router / "README.md")
    assert "untrained" not in card.data.tags
    assert {result.metric_type: result.metric_value for result in card.data.eval_results}["accuracy"] > 0.9


def test_bin_edges_come_from_the_data(router):
    edges = load_file(router / "model.safetensors")["head.typed_values.day_edges"]
    assert edges[-1] - edges[0] < 30


@pytest.mark.slow
def test_only_the_top_layers_are_tuned(tiny, tickets, cli, tmp_path):
    flags = ("--label", "team", "--trained-layers", 1, "--max-steps", 3, "--holdout", 0)
    assert cli("mimir", "train", tickets["train"], "--from", tiny["mimir"], "--out", tmp_path / "out", *flags)[0] == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny["mimir"], tmp_path / "out"))
    changed = {
        name.split(".")[1:3][-1] for name in before if "encoder." in name and not torch.equal(before[name], after[name])
    }
    assert changed == {"1", "weight"}  # the top layer and the final norm


@pytest.mark.slow
def test_decide_keeps_order_ids_and_labels_as_typed(calibrated, tickets, cli):
    status, out, _ = cli("mimir", "decide", calibrated, tickets["new"])
    answers = results(out)
    assert status == 0 and [answer["id"] for answer in answers] == [f"{number:04}" for number in range(400)]
    assert {answer["answer"] for answer in answers} == {"007", "NA", "None"}
    assert {answer["status"] for answer in answers} <= {"decided", "deferred"}
    assert all(answer["evidence"] and answer["probabilities"] for answer in answers)


def test_a_bad_row_gives_an_error_row_and_the_rest_go_on(router, cli, tmp_path):
    path = write_lines(
        tmp_path / "in.jsonl", [ROW | {"id": 1}, {"id": 2, "context": "x", "decision": {"type": "guess"}}]
    )
    path.write_text(path.read_text() + "{broken\n" + json.dumps(ROW | {"id": 4}))
    status, out, err = cli("mimir", "decide", router, path)
    assert status == 1 and "line 2" in err
    assert [(row["id"], "error" in row) for row in results(out)] == [(1, False), (2, True), (None, True), (4, False)]


@pytest.mark.slow
def test_eval_gives_metrics_and_plots(calibrated, tickets, cli, tmp_path):
    _, out, _ = cli("mimir", "eval", calibrated, tickets["new"], "--json", "--plots", tmp_path / "plots")
    figures, answers = json.loads(out), results(cli("mimir", "decide", calibrated, tickets["new"])[1])
    labels = [line.rpartition(",")[2] for line in tickets["new"].read_text().splitlines()[1:]]
    decided = [answer["answer"] != label for answer, label in zip(answers, labels) if answer["status"] == "decided"]
    assert figures["accuracy"] == sum(answer["answer"] == label for answer, label in zip(answers, labels)) / 400
    assert (figures["coverage"], figures["error_among_decided"]) == (len(decided) / 400, sum(decided) / len(decided))
    assert sorted(path.name for path in (tmp_path / "plots").iterdir()) == ["reliability.png", "risk_coverage.png"]


@pytest.mark.slow
def test_a_calibration_holds_only_for_its_task_weights_and_number_format(calibrated):
    def status(request, **settings):
        return pipeline("decide", model=str(calibrated), trust_remote_code=True, **settings)(request)["status"]

    assert status(ROW) != "uncalibrated"
    assert status({"context": "xxx", "decision": {"type": "yes_no", "question": "Late?"}}) == "uncalibrated"
    assert status(ROW, dtype=torch.bfloat16) == "uncalibrated"
    edit_weights(calibrated, lambda tensors: tensors | {"head.roles.weight": tensors["head.roles.weight"] + 1e-3})
    assert status(ROW) == "uncalibrated"


@pytest.mark.slow
def test_a_calibration_survives_a_users_own_load_and_save(calibrated, tmp_path):
    AutoModel.from_pretrained(calibrated, trust_remote_code=True).save_pretrained(calibrated)
    assert list(read_json(calibrated / "config.json")["tasks"]["team"]["columns"]["fields"]) == ["weight", "sent"]
    assert pipeline("decide", model=str(calibrated), trust_remote_code=True)(ROW)["status"] != "uncalibrated"


@pytest.mark.slow
def test_too_few_or_already_seen_rows_are_said_plainly(router, tickets, cli, tmp_path):
    folder = shutil.copytree(router, tmp_path / "model")
    (tmp_path / "few.csv").write_text("\n".join(tickets["new"].read_text().splitlines()[:31]))
    status, _, err = cli("mimir", "calibrate", folder, tmp_path / "few.csv")
    assert status == 1 and "it has 30 usable rows" in err and "at least 59" in err
    assert (folder / "config.json").read_bytes() == (router / "config.json").read_bytes()
    assert "Left out 276 rows that the model was trained on" in cli("mimir", "calibrate", folder, tickets["train"])[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,team\na,x\nb,x\n", "two different labels"),
        ("text,team\na,x\nb,y,z\n", "line 3"),
        ("text,when,team\na,04/03/2026,x\nb,05/03/2026,y\n", "--date-order"),
        ('text,cost,team\na,"1,234",x\nb,"2,500",y\n', "--decimal"),
        ("text,kind\na,x\n", "no column 'team'"),
        ("text,team\n\xe9,x\nb,y\n", "--encoding"),
        ("text,team\na,Sales\nb,y\nc,SALES\n", "'SALES' differs from 'Sales' in line 2"),
        ("text,team\na,1.5\nb,2\nTotal,3.5\n", "line 4: 'Total' in the last row"),
        ("", "is empty"),
    ],
)
def test_a_bad_table_is_refused_before_training(content, message, tiny, cli, tmp_path):
    (tmp_path / "bad.csv").write_text(content, encoding="cp1252")
    flags = ("--from", tiny["mimir"], "--out", tmp_path / "out", "--label", "team")
    status, _, err = cli("mimir", "train", tmp_path / "bad.csv", *flags)
    assert status == 1 and message in err and "bad.csv" in err
    assert [path.name for path in tmp_path.iterdir()] == ["bad.csv"]


@pytest.mark.slow
def test_calibrating_narrow_weights_keeps_their_dtype_and_holds_wherever_they_are_loaded(
    router, tickets, cli, tmp_path
):
    folder = shutil.copytree(router, tmp_path / "model")
    AutoModel.from_pretrained(folder, trust_remote_code=True, dtype=torch.bfloat16).save_pretrained(folder)
    before = read_json(folder / "config.json")
    assert cli("mimir", "calibrate", folder, tickets["new"], "--risk", 0.1)[0] == 0
    assert before["dtype"] == "bfloat16"
    assert read_json(folder / "config.json") | {"tasks": None} == before | {"tasks": None}
    assert pipeline("decide", model=str(folder), trust_remote_code=True)(ROW)["status"] != "uncalibrated"
    assert (
        results(cli("mimir", "decide", folder, write_lines(tmp_path / "in.jsonl", [ROW]))[1])[0]["status"] == "decided"
    )


def test_calibrate_is_refused_while_another_command_writes_the_folder(router, tickets, cli, tmp_path):
    folder = shutil.copytree(router, tmp_path / "model")
    with only_writer(folder), ThreadPoolExecutor(1) as other:
        status, _, err = other.submit(cli, "mimir", "calibrate", folder, tickets["new"]).result()
    assert status == 1 and "another command is writing" in err


@pytest.mark.slow
def test_calibrate_takes_one_row_of_each_group_and_remembers_trainings(router, tickets, cli, tmp_path):
    folder, data = shutil.copytree(router, tmp_path / "model"), tmp_path / "grouped.csv"
    header, *lines = tickets["new"].read_text().splitlines()
    data.write_text("\n".join([f"Customer,{header}", *(f"c{n // 4},{line}" for n, line in enumerate(lines))]))

    def rows_counted(*flags):
        assert cli("mimir", "calibrate", folder, data, *flags)[0] == 0
        fitted = read_json(folder / "config.json")["tasks"]["team"]["calibration"]
        return fitted["temperature_rows"] + fitted["threshold_rows"]

    assert (rows_counted(), rows_counted("--group", "Customer")) == (400, 100)
    flags = (
        "--from",
        router,
        "--out",
        folder,
        "--group",
        "Customer",
        "--max-steps",
        1,
        "--holdout",
        0.99,
        "--overwrite",
    )
    assert cli("mimir", "train", data, *flags)[0] == 0
    assert read_json(folder / "config.json")["tasks"]["team"]["calibration"]["threshold_rows"] == 99
    assert rows_counted() <= 100
    assert "which these rows lack" in cli("mimir", "calibrate", folder, tickets["new"])[2]


@pytest.mark.slow
def test_outputs_that_are_not_finite_are_never_printed_or_stored(router, tickets, cli, tmp_path):
    folder = shutil.copytree(router, tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors | {"head.roles.weight": tensors["head.roles.weight"] * torch.nan})
    status, out, _ = cli("mimir", "decide", folder, write_lines(tmp_path / "in.jsonl", [ROW | {"id": float("nan")}]))
    assert status == 1 and "NaN" not in out and "line 1: the model's outputs are not finite" in results(out)[0]["error"]
    for command in ("eval", "calibrate"):
        status, out, err = cli("mimir", command, folder, tickets["new"])
        assert (status, out) == (1, "") and "not finite" in err


def test_an_empty_row_is_an_error_row_and_is_left_out_of_figures(router, cli, tmp_path):
    (tmp_path / "in.csv").write_text("id,text,weight,sent,team\n1,,,,NA\n2,ooo,0.5,2026-03-14,NA\n")
    status, out, _ = cli("mimir", "decide", router, tmp_path / "in.csv")
    assert status == 1 and [row.get("answer") for row in results(out)] == [None, "NA"]
    assert "line 2: the context is empty" in results(out)[0]["error"]
    _, out, err = cli("mimir", "eval", router, tmp_path / "in.csv", "--json")
    assert json.loads(out)["rows"] == 1 and "Left out 1 rows that have an empty context" in err


@pytest.mark.parametrize("command", ["decide", "eval", "calibrate"])
def test_device_is_used(command, router, tickets, cli):
    status, _, err = cli("mimir", command, router, tickets["new"], "--device", "cuda:99")
    assert status == 1 and "--device cuda:99 is not on this machine" in err


@pytest.mark.parametrize(
    ("flags", "message"), [(("--trained-layers", 99), "trained_layers must be"), (("--eval", "typo.csv"), "typo.csv")]
)
def test_bad_settings_are_refused_before_training(flags, message, tickets, cli, tmp_path):
    words = ("mimir", "train", tickets["train"], "--label", "team", "--preset", "tiny", "--out", tmp_path / "out")
    status, _, err = cli(*words, *flags)
    assert status == 1 and message in err and "Training on" not in err


def test_a_newer_calibration_is_refused_in_one_line(router, tickets, cli, tmp_path):
    folder = shutil.copytree(router, tmp_path / "model")
    tasks = read_json(folder / "config.json")["tasks"]
    tasks["team"]["calibration"]["version"] += 1
    edit_json(folder / "config.json", tasks=tasks)
    status, _, err = cli("mimir", "decide", folder, tickets["new"])
    assert status == 1 and "newer version" in err


@pytest.mark.slow
def test_each_device_trains_calibrates_and_answers_as_the_cpu_does(each_device, tiny, tickets, cli, tmp_path):
    folder, gpu = tmp_path / "model", each_device
    flags = ("--label", "team", "--text", "text", "--max-steps", 80, "--learning-rate", 3e-3, "--device", gpu)
    assert cli("mimir", "train", tickets["train"], "--from", tiny["mimir"], "--out", folder, *flags)[0] == 0
    assert cli("mimir", "calibrate", folder, tickets["new"], "--risk", 0.1, "--device", gpu)[0] == 0
    on_gpu, on_cpu = (results(cli("mimir", "decide", folder, tickets["new"], "--device", d)[1]) for d in (gpu, "cpu"))
    assert [row["confidence"] for row in on_gpu] == pytest.approx([row["confidence"] for row in on_cpu], abs=1e-3)
    assert json.loads(cli("mimir", "eval", folder, tickets["new"], "--json")[1])["uncalibrated_rows"] == 0

    assert cli("mimir", "calibrate", folder, tickets["new"], "--risk", 0.1, "--precision", "int8")[0] == 0
    assert json.loads(cli("mimir", "eval", folder, tickets["new"], "--json")[1])["uncalibrated_rows"] == 0
    assert ("needs the CPU" in cli("mimir", "decide", folder, tickets["new"], "--device", gpu)[2]) == (gpu != "cpu")


@pytest.mark.slow
def test_an_int8_calibration_does_not_hold_on_a_cpu_that_rounds_otherwise(router, tickets, cli, tmp_path):
    folder, request = shutil.copytree(router, tmp_path / "model"), write_lines(tmp_path / "in.jsonl", [ROW])
    assert cli("mimir", "calibrate", folder, tickets["new"], "--risk", 0.1, "--precision", "int8")[0] == 0
    assert results(cli("mimir", "decide", folder, request)[1])[0]["status"] == "decided"
    tasks = read_json(folder / "config.json")["tasks"]
    conditions = tasks["team"]["calibration"]["fitted_on"]
    conditions["arithmetic"] = re.sub("63|127", lambda level: str(190 - int(level[0])), conditions["arithmetic"])
    edit_json(folder / "config.json", tasks=tasks)
    _, out, err = cli("mimir", "decide", folder, request)
    assert results(out)[0]["status"] == "uncalibrated" and "it was calibrated in int8" in err
