import copy
import json
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROOT, close, randomise, write_lines

from triptych import options
from triptych.catalog import KINDS
from triptych.hub import checkpoints
from triptych.mimir import precision
from triptych.mimir.processing_mimir import MimirProcessor

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="int8 needs an x86 CPU")
TEXTS = ["The parcel left the depot on time, and came back.", "Ünlike the first: 12 kg!! " * 3]


@pytest.fixture(autouse=True)
def tiny_layers_count(monkeypatch):
    for kind in KINDS.values():
        monkeypatch.setattr(f"triptych.{kind.folder}.precision.SMALLEST_WEIGHT", 1024)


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


def error(one, other):
    return ((one - other).norm() / other.norm()).item()


def test_the_folders_share_one_file():
    assert len({(ROOT / kind.folder / "precision.py").read_bytes() for kind in KINDS.values()}) == 1
    assert precision.PRECISIONS == options.PRECISIONS


@pytest.mark.parametrize("name", ["bfloat16", "int8"])
def test_a_lower_format_is_near_and_leaves_the_model_as_it_was(loaded, name):
    model, run = loaded
    exact, tensors = run(model), copy.deepcopy(model.state_dict())
    lower = run(model.set_precision(name))
    assert model.precision == name and 1e-5 < error(lower, exact) < 0.05
    assert torch.equal(run(copy.deepcopy(model)), lower)
    close(model.state_dict(), tensors, 0)
    assert torch.equal(run(model.set_precision("float32")), exact)


def test_float32_is_the_same_through_either_library(loaded, monkeypatch):
    model, run = loaded
    results = []
    monkeypatch.setattr("triptych.byte_mamba.modeling_byte_mamba.BRIEF_WORK", 0)
    for rerouted in (False, True):
        for kind in KINDS.values():
            monkeypatch.setattr(f"triptych.{kind.folder}.precision._onednn_is_faster", lambda _, yes=rerouted: yes)
        results.append(run(model, TEXTS))
    close(*results, 1e-5)


@pytest.mark.parametrize(("outputs", "stride"), [(48, 32), (48, 96), (49, 96)])
def test_one_row_is_multiplied_in_blocks(outputs, stride):
    torch.manual_seed(0)
    weight, bias, row = torch.randn(outputs, stride)[:, -32:], torch.randn(outputs), torch.randn(1, 1, 32)
    close(precision._one_row(row, weight, bias), row @ weight.T + bias, 1e-5)


def test_an_int8_token_does_not_depend_on_its_batch():
    torch.manual_seed(0)
    weight, bias, rows = torch.randn(48, 96), torch.randn(48), torch.randn(5, 96)
    rows[1], rows[2], rows[3], rows[4] = rows[1] * 1e4, 0, 7, -rows[4].abs()
    kernel = precision.Int8Kernel(weight)
    for row, result in zip(rows, kernel(rows, bias)):
        assert error(result, kernel(row, bias)) < 1e-6 and error(result, weight @ row + bias) < 0.02


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 96, 48), (7, 97, 49), (300, 3, 401), (5, 401, 1)])
@pytest.mark.parametrize("is_convolution", [True, False])
def test_either_int8_product_is_exact_on_whole_numbers(monkeypatch, is_convolution, tokens, inputs, outputs):
    monkeypatch.setattr(precision, "_multiplies_as_convolution", lambda: is_convolution)
    has_vnni = torch.cpu._is_vnni_supported()
    torch.manual_seed(0)
    weight, rows = torch.randint(-63, 64, (outputs, inputs)).float(), torch.randint(256, (inputs, tokens)).float().T
    weight[:, 0], rows[:, 0], rows[:, -1] = 127 if has_vnni else 63, 0, 255  # so that every scale is 1
    result = precision.Int8Kernel(weight)(rows, None)
    assert torch.equal(result, rows @ weight.T) and result.is_contiguous()


@pytest.mark.parametrize(
    ("features", "expected"),
    [(["avx2"], True), (["avx2", "avx512_f"], False), (["avx2", "avx_vnni"], False), ([], False)],
)
def test_only_plain_avx2_multiplies_as_a_convolution(monkeypatch, features, expected):
    assert set(features) <= set(torch.cpu.get_capabilities())  # the names that torch gives them
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: dict.fromkeys(features, True))
    assert precision.Int8Kernel(torch.ones(8, 8)).is_convolution == expected


def test_copies_follow_the_weights(loaded):
    model, run = loaded
    before = run(model.set_precision("int8"))
    after = run(randomise(model, 0.03, seed=1))
    assert error(after, before) > 0.05 and torch.equal(after, run(copy.deepcopy(model)))
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(result, after) for result in pool.map(run, [model.set_precision("int8")] * 8))


def test_an_index_keeps_its_format(tiny, cli, tmp_path):
    corpus, index = write_lines(tmp_path / "c.jsonl", ({"text": text} for text in TEXTS)), tmp_path / "index"
    assert cli("dpr", "index", tiny["dpr"], corpus, "--out", index, "--precision", "bfloat16")[0] == 0
    answers = [cli("dpr", "search", index, "parcel", "--json", *flags) for flags in ((), ("--precision", "auto"))]
    assert answers[0][0] == 0 and answers[0] == answers[1]
    assert json.loads(cli("dpr", "index", tiny["dpr"], corpus, "--out", index, "--json")[1])["embedded"] == 0
    assert "was made in bfloat16, not int8" in cli("dpr", "search", index, "parcel", "--precision", "int8")[2]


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
        monkeypatch.setattr("triptych.byte_mamba.mixer.has_bfloat16", lambda _, answer=has_it: answer)
        formats.clear()
        with torch.no_grad():
            results.append(model.set_precision("bfloat16")(ids).logits.float())
        assert formats and (torch.bfloat16 in formats) == has_it
    assert error(*results) < 0.02
