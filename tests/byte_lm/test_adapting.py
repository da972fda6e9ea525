import json

import pytest
import torch
from support import close

from triptych.byte_lm import line_reading
from triptych.byte_lm.lines import score_lines
from triptych.byte_lm.presets import build
from triptych.byte_lm.reading import STEP_BYTES, Learner, read_blocks
from triptych.byte_lm.settings import LineScoring

TEXT = b"The tide was out, and the boats lay on their sides.\n" * 40
NARROW = {"hidden_size": 32, "level_sizes": (32, 32, 32), "ngram_rows": 101, "ngram_size": 8}


@pytest.fixture(params=["tiny", "small"])
def model(request):
    torch.manual_seed(0)
    return build(request.param, **NARROW if request.param == "small" else {}).model


def adapted_bits(model, text):
    return torch.cat([reading.bits for reading in Learner(model).read([text])])


@pytest.mark.slow
def test_it_learns_and_leaves_the_callers_model_alone(model):
    before = next(read_blocks(model, [TEXT])).bits
    bits = adapted_bits(model, TEXT)
    close(bits[:STEP_BYTES], before[:STEP_BYTES], 1e-4)
    assert bits[-STEP_BYTES:].mean() < before[-STEP_BYTES:].mean() - 0.05
    assert torch.equal(next(read_blocks(model, [TEXT])).bits, before)


def test_no_byte_is_learned_from_before_it_is_scored(model):
    """If it were, the probabilities of two different endings would not come from one distribution."""
    start = TEXT[: STEP_BYTES + 100]
    one, other = (adapted_bits(model, start + ending * 100) for ending in (b"a", b"b"))
    close(one[: len(start)], other[: len(start)], 1e-4)


@pytest.mark.parametrize("in_context", [False, True])
def test_lines_score_alike_however_they_arrive(model, monkeypatch, in_context):
    def bits(adapt):
        settings = LineScoring(adapt=adapt, in_context=in_context)
        return torch.tensor([line.bits for line in score_lines(model, TEXT.splitlines()[:16], settings)])

    together, fixed = bits(adapt=True), bits(adapt=False)
    close(together[:5], fixed[:5], 1e-2)
    assert together[-1] < fixed[-1] - 0.1
    monkeypatch.setattr(line_reading, "GROUP_LINES", 3)
    close(bits(adapt=True), together, 1e-2)


@pytest.mark.slow
def test_the_command_saves_nothing_and_refuses_int8(tiny, cli, tmp_path):
    (tmp_path / "text").write_bytes(TEXT)
    command, weights = ("byte-mamba", "score", tiny["byte-mamba"], tmp_path / "text", "--json"), "model.safetensors"
    stored = (tiny["byte-mamba"] / weights).read_bytes()
    fixed, adapted = (json.loads(cli(*command, *flags)[1]) for flags in ([], ["--adapt"]))
    assert adapted["bits_per_byte"] < fixed["bits_per_byte"] and adapted["bytes"] == len(TEXT)
    assert (tiny["byte-mamba"] / weights).read_bytes() == stored
    assert "learns in float32" in cli(*command, "--adapt", "--precision", "bfloat16")[2]
