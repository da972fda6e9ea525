import copy
import inspect
import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, close, randomise, write_lines

from triptych import options
from triptych.catalog import KINDS
from triptych.dpr import processing_dpr
from triptych.hub import checkpoints
from triptych.mimir import extra_precision
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.processing_mimir import MimirProcessor, batches_by_length

NEEDS_ONEDNN = pytest.mark.skipif(not extra_precision.has_onednn(), reason="needs an x86 CPU")
TEXTS = ["The parcel left the depot on time, and came back.", "Ünlike the first: 12 kg!! " * 3]


@pytest.fixture(autouse=True)
def tiny_layers_count(monkeypatch):
    for kind in KINDS.values():
        monkeypatch.setattr(f"triptych.{kind.folder}.extra_precision.SMALLEST_WEIGHT", 1024)


@pytest.fixture(params=KINDS)
def loaded(request, tiny):
    """A model, and a function from a model and some texts to its output for the first of them."""
    model, tokenizer, _ = checkpoints.load(KINDS[request.param], tiny[request.param])

    @torch.no_grad()
    def run(model, texts=TEXTS[:1]):
        if request.param == "dpr":
            return model.encode_passages(texts, tokenizer)[0]
        if request.param == "mimir":
            requests = [{"context": text, "decision": {"type": "yes_no", "question": "Late?"}} for text in texts]
            return model(**MimirProcessor(tokenizer, model.config)(requests)).workspace[0]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return model(**inputs).logits[0, -len(TEXTS[0]) :].flatten()

    return copy.deepcopy(randomise(model, 0.03)), run  # mapped tensors are unaligned, and round unlike copies


class Model(torch.nn.Sequential):
    device, dtype, _exact_layers = torch.device("cpu"), torch.float32, ()
    precision, set_precision, _at_precision = MimirModel.precision, MimirModel.set_precision, MimirModel._at_precision

    def forward(self, rows):
        with self._at_precision():
            return super().forward(rows)


def error(one, other):
    return ((one - other).norm() / other.norm()).item()


def pretend_cpu(monkeypatch, features, folder="mimir"):
    monkeypatch.setattr(f"triptych.{folder}.extra_precision.cpu_feature", features.get)


def test_the_folders_share_their_file():
    assert len({(ROOT / kind.folder / "extra_precision.py").read_bytes() for kind in KINDS.values()}) == 1
    assert extra_precision.PRECISIONS == options.PRECISIONS


def test_batches_hold_each_row_once_and_keep_to_their_budget():
    assert inspect.getsource(batches_by_length) == inspect.getsource(processing_dpr.batches_by_length)
    lengths = [5, 300, 50, 0, 48, 20, 50, 50, 50, 4]
    assert batches_by_length(lengths, 200) == [[1], [2, 6, 7, 8], [4], [5, 0], [9, 3]]
    assert batches_by_length([], 200) == []


@pytest.mark.slow
def test_the_arithmetic_has_another_name_wherever_it_rounds_otherwise(tiny, monkeypatch, request):
    model = checkpoints.load(KINDS["mimir"], tiny["mimir"]).model

    def names(name, backend):
        """On a plain CPU, on one with VNNI, and on one with bfloat16 as well."""
        model.runtime = SimpleNamespace(backend=backend)
        model.set_precision(name)
        found = []
        for features in ([], ["avx512_vnni"], ["avx512_vnni", "avx512_bf16"]):
            with monkeypatch.context() as patch:
                patch.setattr(extra_precision, "has_onednn", lambda: True)
                pretend_cpu(patch, dict.fromkeys(features, True))
                found.append(model.arithmetic)
        return found

    assert names("int8", "torch") == ["int8 on torch, weights to 63", *["int8 on torch, weights to 127"] * 2]
    assert names("int8", "onnx") == ["int8 on onnx, weights to 63", *["int8 on onnx, weights to 127"] * 2]
    assert len(set(names("int8", "openvino"))) == 3 and len(set(names("bfloat16", "openvino"))) == 2
    assert {*names("float32", "onnx"), *names("float32", "torch")} == {"float32"}
    with torch.autocast("cpu"):
        assert model.arithmetic == "float32, autocast to torch.bfloat16"
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision("medium")
    assert names("float32", "torch") == ["float32", "float32", "float32, float32 products in bf16"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bfloat16", "int8"])
def test_a_lower_format_is_near_and_leaves_the_model_as_it_was(loaded, name):
    model, run = loaded
    exact, tensors, printed = run(model.set_precision("float32")), copy.deepcopy(model.state_dict()), str(model)
    lower = run(model.set_precision(name))
    assert model.precision == name and 1e-5 < error(lower, exact) < 0.05
    assert torch.equal(run(copy.deepcopy(model)), lower)
    close(model.state_dict(), tensors, 0)
    assert f"precision={name})" in str(model) and f"precision={name})" not in printed
    assert torch.equal(run(model.set_precision("float32")), exact) and str(model) == printed


@pytest.mark.slow
@NEEDS_ONEDNN
def test_float32_changes_its_kernels_only_when_asked_to(loaded, monkeypatch):
    model, run = loaded
    classes = [type(layer) for layer in model.modules()]

    def set_float32(on_amd):
        for kind in KINDS.values():
            pretend_cpu(monkeypatch, torch.cpu.get_capabilities() | {"cpu_name": "AMD" if on_amd else ""}, kind.folder)
            monkeypatch.setattr(f"triptych.{kind.folder}.extra_precision.LEAST_WORK", 0)
        return model.set_precision("float32")

    def operators():
        with torch.profiler.profile() as profile:
            result = run(model, TEXTS)
        return result, {event.name for event in profile.events()}

    plain, used = operators()
    assert "mkldnn::_linear_pointwise" not in used and "Fast" not in str(model)
    assert "precision=float32" in str(set_float32(on_amd=True))
    rerouted, used = operators()
    assert "mkldnn::_linear_pointwise" in used
    close(rerouted, plain, 1e-5)
    assert [type(layer) for layer in set_float32(on_amd=False).modules()] == classes


def test_an_int8_token_does_not_depend_on_its_batch():
    torch.manual_seed(0)
    weight, bias, rows = torch.randn(3000, 96), torch.randn(3000), torch.randn(5, 96)
    rows[1], rows[2], rows[3], rows[4] = rows[1] * 1e4, 0, 7, -rows[4].abs()
    product = extra_precision.int8_product(*extra_precision.round_weight(weight), bias)
    for row, result in zip(rows, product(rows)):
        assert error(result, product(row)) < 1e-6 and error(result, weight @ row + bias) < 0.02


@NEEDS_ONEDNN
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 96, 48), (70, 97, 49), (300, 3, 401), (5, 401, 1)])
@pytest.mark.parametrize("features", [["avx2"], ["avx2", "avx512_f"], None])
def test_each_cpus_int8_kernel_is_exact_on_whole_numbers(monkeypatch, features, tokens, inputs, outputs):
    if features:  # otherwise it is this CPU's own
        assert set(features) <= set(torch.cpu.get_capabilities())  # the names that torch gives them
        pretend_cpu(monkeypatch, dict.fromkeys(features, True))
    assert extra_precision.has_kernels.__wrapped__()
    torch.manual_seed(0)
    weight, rows = torch.randint(-63, 64, (outputs, inputs)).float(), torch.randint(256, (inputs, tokens)).float().T
    weight[:, 0], rows[:, 0], rows[:, -1] = extra_precision.largest_level(), 0, 255  # so that every scale is 1
    result = extra_precision.int8_product(*extra_precision.round_weight(weight), None)(rows)
    assert torch.equal(result, rows @ weight.T) and result.is_contiguous()


@pytest.fixture
def unchecked():
    """As in a new process, which has not yet tried any kernel."""
    yield extra_precision.has_kernels.cache_clear
    extra_precision.has_kernels.cache_clear()


@NEEDS_ONEDNN
@pytest.mark.parametrize("fault", ["missing", "wrong"])
@pytest.mark.parametrize("name", ["int8", "float32"])
def test_without_its_private_function_a_format_warns_once_and_gives_the_same(name, fault, unchecked, monkeypatch):
    pretend_cpu(monkeypatch, torch.cpu.get_capabilities() | {"cpu_name": "AMD"})
    unchecked()
    torch.manual_seed(0)
    model, rows = Model(torch.nn.Linear(96, 200)).eval(), torch.randn(70, 96)
    with torch.no_grad():
        quick = model.set_precision(name)(rows)
    assert isinstance(model[0], extra_precision.FastLinear)

    unchecked()
    if fault == "missing":
        monkeypatch.delattr(torch, "_int_mm")
        for library in ("onednn", "mkldnn"):
            monkeypatch.setattr(torch.ops, library, object())
    else:
        monkeypatch.setattr(torch, "_int_mm", lambda *_: torch.ones(24, 24))
        monkeypatch.setattr(torch.ops.onednn, "qlinear_pointwise", lambda *_: torch.ones(24, 24))
        monkeypatch.setattr(torch.ops.onednn, "qconv_pointwise", lambda *_: torch.ones(1, 24, 1, 24))
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda *_: torch.ones(24, 24))
    with warnings.catch_warnings(record=True, action="always") as warned, torch.no_grad():
        for _ in range(2):
            close(model.set_precision(name)(rows), quick, 1e-5)
    assert ["kernels do not work" in str(warning.message) for warning in warned] == [True]
    assert model.precision == name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float32", "bfloat16", "int8"])
@torch.no_grad()
def test_a_compiled_model_keeps_its_format(name):
    torch.manual_seed(0)
    model, rows = Model(torch.nn.Linear(96, 200), torch.nn.Tanh()).eval().set_precision(name), torch.randn(70, 96)
    expected = model(rows)
    model.compile(backend="eager")
    close(model(rows), expected, 1e-5)


def test_a_torch_that_knows_no_features_counts_them_as_absent(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities")
    assert not extra_precision.has_bfloat16(torch.device("cpu")) and not extra_precision.cpu_feature("avx2")


def test_a_swapped_model_trains_as_before_and_keeps_its_hooks(tiny):
    model, ids = checkpoints.load(KINDS["byte-mamba"], tiny["byte-mamba"]).model.train(), torch.arange(4, 60)[None]
    calls = []
    model.decoder.down.register_forward_hook(lambda *_: calls.append(None))

    def gradients():
        return torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()), allow_unused=True)

    before = gradients()
    model.set_precision("int8")
    close(gradients(), before, 0)
    assert len(calls) == 2


@pytest.mark.slow
def test_copies_follow_the_weights(loaded):
    model, run = loaded
    before = run(model.set_precision("int8"))
    after = run(randomise(model, 0.03, seed=1))
    assert error(after, before) > 0.05 and torch.equal(after, run(copy.deepcopy(model)))
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(result, after) for result in pool.map(run, [model.set_precision("int8")] * 8))


@pytest.mark.slow
def test_an_index_keeps_its_format_and_accepts_another(tiny, cli, tmp_path):
    corpus, index = write_lines(tmp_path / "c.jsonl", ({"text": text} for text in TEXTS)), tmp_path / "index"
    assert cli("dpr", "index", tiny["dpr"], corpus, "--out", index, "--precision", "bfloat16")[0] == 0
    answers = [cli("dpr", "search", index, "parcel", "--json", *flags) for flags in ((), ("--precision", "auto"))]
    assert answers[0][0] == 0 and answers[0] == answers[1]
    assert json.loads(cli("dpr", "index", tiny["dpr"], corpus, "--out", index, "--json")[1])["embedded"] == 0
    other = json.loads(cli("dpr", "search", index, "parcel", "--json", "--precision", "int8")[1])
    assert other[0]["id"] == json.loads(answers[0][1])[0]["id"]


@pytest.mark.slow
def test_a_calibration_keeps_its_format(tiny, cli, tmp_path):
    model, decision = shutil.copytree(tiny["mimir"], tmp_path / "model"), {"type": "yes_no", "question": "Odd?"}
    rows = ({"context": f"note {n}", "decision": decision, "label": n % 2 == 1} for n in range(100))
    data = write_lines(tmp_path / "rows.jsonl", rows)
    assert cli("mimir", "calibrate", model, data, "--precision", "int8")[0] == 0
    for flags in ((), ("--precision", "auto")):
        assert json.loads(cli("mimir", "eval", model, data, "--json", *flags)[1])["uncalibrated_rows"] == 0
    _, out, err = cli("mimir", "eval", model, data, "--json", "--precision", "float32")
    assert json.loads(out)["uncalibrated_rows"] == 100 and "was calibrated in int8" in err


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_cpu_without_bfloat16_convolves_in_float32(tiny, monkeypatch, stored):
    model = checkpoints.load(KINDS["byte-mamba"], tiny["byte-mamba"], dtype=stored).model.cpu()
    ids, formats, convolve = torch.arange(4, 90)[None], set(), torch.nn.functional.conv2d

    def noted(*args, **kwargs):
        formats.add((result := convolve(*args, **kwargs)).dtype)
        return result

    monkeypatch.setattr("torch.nn.functional.conv2d", noted)
    results = []
    for has_it in (True, False):
        monkeypatch.setattr("triptych.byte_mamba.extra_precision.has_bfloat16", lambda _, answer=has_it: answer)
        formats.clear()
        with torch.no_grad():
            results.append(model.set_precision("bfloat16")(ids).logits.float())
        assert formats and (torch.bfloat16 in formats) == has_it
    assert error(*results) < 0.02
