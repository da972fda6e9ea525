"""`--backend` gives torch's results, and an index or a calibration remembers it."""

import json
import shutil

import pytest
import torch
from support import close, randomise, read_json, write_lines

from triptych.catalog import DPR, MIMIR
from triptych.decisions import presets as mimir_presets
from triptych.decisions.serving import load_pipeline
from triptych.hub import checkpoints, devices
from triptych.options import Placement
from triptych.retrieval import presets as dpr_presets
from triptych.retrieval.index import models
from triptych.retrieval.index.encoders import SIDES
from triptych.retrieval.index.graph_cache import read_graphs, save_graphs
from triptych.retrieval.index.models import load_encoder
from triptych.retrieval.searching import Index

TEXTS = ["The parcel left the depot on time.", "Bees make honey. " * 20, "", "Ünlike the first: 12 kg!!"]


@pytest.fixture(autouse=True)
def tiny_layers_count(monkeypatch):
    for folder in ("mimir", "dpr"):
        monkeypatch.setattr(f"triptych.{folder}.extra_precision.SMALLEST_WEIGHT", 1024)


@pytest.fixture
def corpus(tmp_path):
    return write_lines(tmp_path / "corpus.jsonl", ({"text": text} for text in TEXTS if text))


def saved(kind, checkpoint, folder):
    randomise(checkpoint.model)
    checkpoints.save(kind, checkpoint, folder, "model")
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {"pooler_type": "cls", "use_biencoder": True, "truncate_dim": 8, "similarity": "cosine"},
        {"pooler_type": "ffn_pooler", "projection_dim": 12},
        {"pooler_type": "ffn_pooler", "pooler_activation": "gelu", "normalize": False, "question_prefix": "q: "},
        {"pooler_type": "mean", "token_vector_size": 6},
    ],
)
def test_each_kind_of_tower_gives_torchs_vectors(fields, tmp_path):
    folder = saved(DPR, dpr_presets.build("tiny", **fields), tmp_path / "model")
    plain, quick = (load_encoder(folder, Placement("cpu", "float32", name)) for name in ("torch", "onnx"))
    save_graphs(quick, folder, tmp_path / "graphs", SIDES)
    for encoder in (quick, read_graphs(tmp_path / "graphs", folder, SIDES)):
        for side in SIDES:
            rows = plain.checkpoint.model.tokenize(TEXTS, plain.tokenizer, side).rows
            assert encoder.tokenize(TEXTS, side).rows == rows
            close(torch.from_numpy(encoder.encode(rows, side)), plain.checkpoint.model.encode_tokens(rows, side))
        assert encoder.encode([], "passage").shape == (0, plain.facts.size)


def test_in_int8_no_vector_depends_on_its_batch(tmp_path):
    folder = saved(DPR, dpr_presets.build("tiny"), tmp_path)
    quick, exact = (
        load_encoder(folder, Placement("cpu", None, "onnx")),
        load_encoder(folder, Placement("cpu", "float32")),
    )
    assert quick.placement.precision == "int8"
    for side in SIDES:
        rows = quick.tokenize(TEXTS, side).rows
        together, alone = quick.encode(rows, side), [quick.encode([row], side)[0] for row in rows]
        assert abs(together - alone).max() < 1e-3 and 1e-5 < abs(together - exact.encode(rows, side)).max() < 0.1


def test_the_default_is_the_fastest_backend_that_can_run_the_model(tiny, tmp_path, monkeypatch):
    def chosen(folder, has_bfloat16):
        monkeypatch.setattr(models, "has_bfloat16", lambda _: has_bfloat16)
        return load_encoder(folder, Placement("cpu")).placement[1:]

    assert (chosen(tiny["dpr"], False), chosen(tiny["dpr"], True)) == (("int8", "onnx"), ("int8", "openvino"))
    unusual = saved(DPR, dpr_presets.build("tiny", pooler_type="ffn_pooler", pooler_activation="mish"), tmp_path)
    assert chosen(unusual, False) == ("float32", "torch")


@pytest.mark.slow
@pytest.mark.parametrize(("match_path", "backend"), [(False, "onnx"), (True, "openvino")])
def test_mimir_gives_torchs_scores(match_path, backend, tmp_path):
    layout = {"crossing_tokens": 300, "chunk_tokens": 200, "trained_layers": 1}
    folder = saved(MIMIR, mimir_presets.build("tiny", match_path=match_path, **layout), tmp_path)
    plain, quick = (load_pipeline(folder, Placement("cpu", backend=name)) for name in (None, backend))
    decisions = [
        {"type": "choice", "question": "Team?", "options": ["billing", "delivery", "law"]},
        {"type": "estimate", "question": "Cost?", "low": 0, "high": 9},
    ]
    contexts = [*TEXTS, {"kg": 2.5, "sent": "2026-03-04"}]
    records = [plain.layout.record(context, decision) for context in contexts for decision in decisions]
    assert match_path or {record.crossed for record in records} == {True, False}
    for _ in range(2):  # the second time, options come from the cache
        close([one[:6] for one in quick.score(records)], [one[:6] for one in plain.score(records)], 2e-3)


@pytest.mark.slow
def test_an_index_keeps_its_backend_and_accepts_any_other(tiny, cli, corpus, tmp_path, monkeypatch):
    index, flags = tmp_path / "index", ("--backend", "openvino", "--precision", "auto")
    assert cli("dpr", "index", tiny["dpr"], corpus, "--out", index, *flags)[0] == 0
    with Index(index) as opened:
        assert opened.encoder.placement[1:] == ("int8", "openvino")
        assert opened.search(TEXTS[0], hybrid=False)[0].score == pytest.approx(1, abs=1e-2)
    for flags in ((), ("--backend", "torch"), ("--precision", "float32")):
        assert json.loads(cli("dpr", "search", index, TEXTS[0], "--json", *flags)[1])[0]["text"] == TEXTS[0]
    monkeypatch.setattr(models, "find_spec", lambda package: None)
    for flags in ((), ("--backend", "torch"), ("--precision", "float32")):
        assert (
            json.loads(cli("dpr", "index", tiny["dpr"], corpus, "--out", index, "--json", *flags)[1])["embedded"] == 0
        )


@pytest.mark.parametrize("backend", ["onnx", "openvino"])
def test_any_backend_searches_a_float32_index(backend, tiny, cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "has_bfloat16", lambda _: backend == "openvino")
    index = tmp_path / "index"
    assert cli("dpr", "index", tiny["dpr"], corpus, "--out", index, "--precision", "float32")[0] == 0
    with Index(index) as same, Index(index, backend="torch") as other:
        assert same.encoder.placement.backend == backend
        close(*(torch.tensor([hit.score for hit in one.search("honey")]) for one in (same, other)))
        assert other.add("Wasps make none.")["embedded"] == 1
    pairs = write_lines(tmp_path / "pairs.jsonl", ({"query": text[:9], "pos": [text]} for text in TEXTS if text))
    figures = [
        cli("dpr", "eval", tiny["dpr"], pairs, "--json", "--precision", "float32", "--backend", name)[:2]
        for name in ("torch", "onnx")
    ]
    assert figures[0][0] == 0 and figures[0] == figures[1]


@pytest.mark.slow
def test_a_calibration_keeps_its_backend(tiny, cli, tmp_path):
    model, decision = shutil.copytree(tiny["mimir"], tmp_path / "model"), {"type": "yes_no", "question": "Odd?"}
    rows = ({"context": f"note {n}", "decision": decision, "label": n % 2 == 1} for n in range(100))
    data = write_lines(tmp_path / "rows.jsonl", rows)

    def uncalibrated(*flags):
        _, out, err = cli("mimir", "eval", model, data, "--json", *flags)
        return json.loads(out)["uncalibrated_rows"], "was calibrated in int8 on onnx" in err

    assert cli("mimir", "calibrate", model, data)[0] == 0
    assert uncalibrated("--backend", "onnx") == (0, False)
    assert cli("mimir", "calibrate", model, data, "--precision", "int8", "--backend", "onnx")[0] == 0
    (task,) = read_json(model / "config.json")["tasks"].values()
    assert task["calibration"]["fitted_on"]["backend"] == "onnx"
    assert uncalibrated() == (0, False) and uncalibrated("--backend", "torch") == (100, True)
    status, out, _ = cli("mimir", "decide", model, data)
    assert status == 0 and "uncalibrated" not in out and len(out.splitlines()) == 100


def test_refusals(tiny, cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "find_device", torch.device)  # as if this machine had any device
    command = ("dpr", "index", tiny["dpr"], corpus, "--out", tmp_path / "index", "--backend", "onnx")
    assert "runs on the CPU" in cli(*command, "--device", "cuda")[2]
    assert "does not compute in bfloat16" in cli(*command, "--precision", "bfloat16")[2]
    with pytest.raises(ValueError, match="not one of torch, onnx, openvino"):
        load_pipeline(tiny["mimir"], Placement(backend="tensorrt"))
    assert not (tmp_path / "index").exists()
