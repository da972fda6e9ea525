import shutil

import peft
import pytest
import torch
from support import close
from transformers import AutoModel

from triptych.byte_lm import stepping
from triptych.byte_lm.sampling import generate_bytes
from triptych.byte_lm.settings import Sampling
from triptych.byte_lm.stepping import stepper
from triptych.byte_mamba import extra_precision


@pytest.mark.slow
@pytest.mark.parametrize("prompt", [1, 2, 13, 30])
@torch.inference_mode()
def test_each_step_gives_the_logits_of_forward(each_design, ids, prompt, monkeypatch):
    monkeypatch.setattr(stepping, "POSITIONS_AT_ONCE", 16)
    model, text = each_design, ids.flatten()[None]
    whole, cache = model(text), model(text[:, :prompt]).cache
    assert whole.closes[0, prompt:, : len(model.levels)].any(0).all()
    step = stepper(model, cache)
    close(torch.stack([step(byte) for byte in text[0, prompt:].tolist()]), whole.logits[0, prompt:], 1e-9)
    close(model(text[:, prompt:], cache=cache).logits, whole.logits[:, prompt:], 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["bfloat16", "auto"])
def test_it_steps_in_lower_precisions(each_design, ids, stored, name, monkeypatch):
    monkeypatch.setattr(extra_precision, "SMALLEST_WEIGHT", 256)
    for level in each_design.levels:  # every pool closes at its least length, so that rounding cannot move one
        level.close_offset = 100.0
    exact = each_design(ids[:1, :30]).logits[0, 5:]
    model = each_design.to(stored).set_precision(name)
    with torch.inference_mode():
        step = stepper(model, model(ids[:1, :5]).cache)
        logits = torch.stack([step(byte) for byte in ids[0, 5:30].tolist()])
    assert (logits - exact).norm() < 0.1 * exact.norm()


@pytest.mark.slow
def test_hooks_and_adapters_turn_it_off(model, ids):
    cache = model(ids[:1]).cache
    with model.levels[0].pool_up.register_forward_hook(lambda *_: None):
        assert stepper(model, cache) is None
    assert stepper(model, cache) is not None
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["in_proj"], r=2), model)
    assert stepper(model.eval(), cache) is None


def test_generate_bytes_runs_a_compiled_model_as_compiled(light):
    calls, sampling = [], Sampling(max_bytes=4, temperature=0, ignore_eos=True)
    plain = list(generate_bytes(light, b"abc", sampling))
    light._compiled_call_impl = lambda *args, **kwargs: calls.append(None) or light._call_impl(*args, **kwargs)
    assert list(generate_bytes(light, b"abc", sampling)) == plain and len(calls) == 4


@pytest.mark.slow
@torch.inference_mode()
def test_the_compiler_leaves_the_closing_rules_to_python(light, ids):
    level, state = light.levels[0], light(ids).cache.state.levels[0]
    given = (level.score(light.context.bytes(ids), torch.tensor([70, 70]), ids % 70), torch.zeros(2, 70), state)
    assert torch.equal(torch.compile(level.decide, backend="eager")(*given), level.decide(*given))


@pytest.mark.slow
@torch.inference_mode()
def test_a_model_from_its_own_folder_steps_only_with_the_same_code(tiny, ids, tmp_path):
    model = AutoModel.from_pretrained(tiny["byte-mamba"], trust_remote_code=True)
    close(stepper(model, model(ids[:1, :9]).cache)(int(ids[0, 9])), model(ids[:1, :10]).logits[0, 9])
    folder = shutil.copytree(tiny["byte-mamba"], tmp_path / "changed")
    with open(folder / "modeling_byte_mamba.py", "a") as file:
        file.write("# changed\n")
    model = AutoModel.from_pretrained(folder, trust_remote_code=True)
    assert stepper(model, model(ids[:1, :9]).cache) is None
