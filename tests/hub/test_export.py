from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support import close, randomise

from triptych import exporting
from triptych.catalog import DPR, MIMIR
from triptych.dpr.modeling_dpr import pad
from triptych.hub import checkpoints, onnx_graphs
from triptych.mimir.extra_precision import large_layers
from triptych.mimir.modeling_mimir import INPUTS
from triptych.mimir.processing_mimir import MimirProcessor

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def randomised(kind, source, folder, **overrides):
    checkpoint = checkpoints.load(kind, source, **overrides)
    randomise(checkpoint.model)
    checkpoints.save(kind, checkpoint, folder, "model")
    return checkpoint


def run(path, inputs):
    session = onnxruntime.InferenceSession(path)
    assert [given.name for given in session.get_inputs()] == list(inputs)
    assert all(isinstance(size, str) for given in session.get_inputs() for size in given.shape)
    results = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {output.name: torch.from_numpy(result) for output, result in zip(session.get_outputs(), results)}


@pytest.mark.slow
def test_mimir(tiny, cli, tmp_path):
    model, tokenizer, _ = randomised(MIMIR, tiny["mimir"], tmp_path / "model")
    status, out, err = cli("export", tmp_path / "model", tmp_path / "onnx")
    assert status == 0 and "model.onnx" in out, err
    decision = {"type": "rank", "question": "Best?", "candidates": list("abcdefg")}
    requests = [{"context": {"n": n, "on": "1969-12-31"}, "decision": decision} for n in range(5)]
    model.config.crossing_tokens = 2048
    inputs = MimirProcessor(tokenizer, model.config)(requests)
    close(run(tmp_path / "onnx/model.onnx", {name: inputs[name] for name in INPUTS}), dict(model(**inputs)))


@pytest.mark.slow
def test_each_tower(tiny, cli, tmp_path):
    model, tokenizer, _ = randomised(DPR, tiny["dpr"], tmp_path / "model", use_biencoder=True)
    status, _, err = cli("export", tmp_path / "model", tmp_path / "onnx")
    assert status == 0, err
    assert "--overwrite" in cli("export", tmp_path / "model", tmp_path / "onnx")[2]
    texts = ["one", "two words", "and then three", "four"]
    for side, name in (("question", "question_encoder"), ("passage", "ctx_encoder")):
        rows = model.tokenize(texts, tokenizer, side).rows
        inputs = dict(zip(("input_ids", "attention_mask"), pad(rows, tokenizer.pad_token_id, model.device)))
        close(run(tmp_path / f"onnx/{name}.onnx", inputs)["embeddings"], model.encode_tokens(rows, side))


@pytest.mark.slow
def test_a_graph_that_disagrees_is_not_kept(tiny, tmp_path, monkeypatch):
    def compare_with_another(graph, *others):
        randomise(graph.network)
        return onnx_graphs.largest_difference(graph, *others)

    monkeypatch.setattr(exporting, "largest_difference", compare_with_another)
    with pytest.raises(ValueError, match="does not give the model's embeddings"):
        exporting.export(tiny["dpr"], tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()


@pytest.mark.slow
def test_int8_has_integer_weights_and_is_near(tiny, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("triptych.mimir.extra_precision.SMALLEST_WEIGHT", 2048)
    model = randomised(DPR, tiny["dpr"], tmp_path / "model").model
    status, out, err = cli("export", tmp_path / "model", tmp_path / "onnx", "--precision", "int8")
    assert status == 0 and 1e-5 < float(out.split()[-1].rstrip(".")) < 0.5, err
    onnx.checker.check_model(tmp_path / "onnx/model.onnx")
    constants = onnx.load(tmp_path / "onnx/model.onnx").graph.initializer
    matrices = [one for one in constants if one.data_type == onnx.TensorProto.INT8 and len(one.dims) == 2]
    assert len(matrices) == len(large_layers(model)) > 0


@pytest.mark.parametrize(("noise", "is_near"), [(0.05, True), (0.5, False), (float("nan"), False)])
def test_int8_may_be_a_little_off(noise, is_near, tmp_path, monkeypatch):
    expected = torch.eye(4)
    session = SimpleNamespace(run=lambda *_: [expected.numpy() + noise])
    monkeypatch.setattr(onnx_graphs.onnx_runtime(), "InferenceSession", lambda *_, **__: session)
    graph = onnx_graphs.Graph("model", lambda x: (x,), {"x": ()}, ["y"], [], [[expected]])
    with nullcontext() if is_near else pytest.raises(ValueError, match="does not give the model's y"):
        assert onnx_graphs.largest_difference(graph, tmp_path, is_int8=True) == pytest.approx(noise, rel=1e-4)


def test_refusals(tiny, cli, tmp_path):
    assert "--overwrite" in cli("export", tiny["dpr"], tiny["mimir"])[2]
    assert "no ONNX form" in cli("export", tiny["byte-mamba"], tmp_path / "onnx")[2]
    assert "the model itself" in cli("export", tiny["dpr"], tiny["dpr"], "--overwrite")[2]
