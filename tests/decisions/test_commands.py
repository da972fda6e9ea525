import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import edit_weights, read_json, write_lines
from transformers import AutoModel, pipeline

ROW = {"text": "xxx 1", "weight": 0.5, "sent": "2026-03-14"}


def results(out):
    return [json.loads(line) for line in out.splitlines()]


@pytest.fixture
def calibrated(router, tickets, cli, tmp_path):
    folder = shutil.copytree(router, tmp_path / "model")
    status, out, _ = cli("mimir", "calibrate", folder, tickets["new"], "--risk", 0.1)
    assert status == 0 and "at most 0.1, with 95% confidence" in out
    return folder


def test_a_trained_folder_passes_its_check_and_states_its_results(router, cli):
    assert cli("check", router)[0] == 0
    card = ModelCard.load(router / "README.md")
    assert "untrained" not in card.data.tags
    assert {result.metric_type: result.metric_value for result in card.data.eval_results}["accuracy"] > 0.9


def test_bin_edges_come_from_the_data(router):
    edges = load_file(router / "model.safetensors")["head.typed_values.day_edges"]
    assert edges[-1] - edges[0] < 30


def test_only_the_top_layers_are_tuned(tiny, tickets, cli, tmp_path):
    flags = ("--label", "team", "--trained-layers", 1, "--max-steps", 3, "--holdout", 0)
    assert cli("mimir", "train", tickets["train"], "--from", tiny["mimir"], "--out", tmp_path / "out", *flags)[0] == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny["mimir"], tmp_path / "out"))
    changed = {
        name.split(".")[1:3][-1] for name in before if "encoder." in name and not torch.equal(before[name], after[name])
    }
    assert changed == {"1", "weight"}  # the top layer and the final norm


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


def test_eval_gives_metrics_and_plots(calibrated, tickets, cli, tmp_path):
    _, out, _ = cli("mimir", "eval", calibrated, tickets["new"], "--json", "--plots", tmp_path / "plots")
    figures, answers = json.loads(out), results(cli("mimir", "decide", calibrated, tickets["new"])[1])
    labels = [line.rpartition(",")[2] for line in tickets["new"].read_text().splitlines()[1:]]
    decided = [answer["answer"] != label for answer, label in zip(answers, labels) if answer["status"] == "decided"]
    assert figures["accuracy"] == sum(answer["answer"] == label for answer, label in zip(answers, labels)) / 400
    assert (figures["coverage"], figures["error_among_decided"]) == (len(decided) / 400, sum(decided) / len(decided))
    assert sorted(path.name for path in (tmp_path / "plots").iterdir()) == ["reliability.png", "risk_coverage.png"]


def test_a_calibration_holds_only_for_its_task_weights_and_number_format(calibrated):
    def status(request, **settings):
        return pipeline("decide", model=str(calibrated), trust_remote_code=True, **settings)(request)["status"]

    assert status(ROW) != "uncalibrated"
    assert status({"context": "xxx", "decision": {"type": "yes_no", "question": "Late?"}}) == "uncalibrated"
    assert status(ROW, dtype=torch.bfloat16) == "uncalibrated"
    edit_weights(calibrated, lambda tensors: tensors | {"head.roles.weight": tensors["head.roles.weight"] + 1e-3})
    assert status(ROW) == "uncalibrated"


def test_a_calibration_survives_a_users_own_load_and_save(calibrated, tmp_path):
    AutoModel.from_pretrained(calibrated, trust_remote_code=True).save_pretrained(calibrated)
    assert list(read_json(calibrated / "config.json")["tasks"]["team"]["columns"]["fields"]) == ["weight", "sent"]
    assert pipeline("decide", model=str(calibrated), trust_remote_code=True)(ROW)["status"] != "uncalibrated"


def test_too_few_or_already_seen_rows_are_said_plainly(router, tickets, cli, tmp_path):
    folder = shutil.copytree(router, tmp_path / "model")
    (tmp_path / "few.csv").write_text("\n".join(tickets["new"].read_text().splitlines()[:31]))
    status, _, err = cli("mimir", "calibrate", folder, tmp_path / "few.csv")
    assert status == 1 and "it has 30 usable rows" in err and "at least 85" in err
    assert (folder / "config.json").read_bytes() == (router / "config.json").read_bytes()
    assert "Left out 315 rows that the model was trained on" in cli("mimir", "calibrate", folder, tickets["train"])[2]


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
