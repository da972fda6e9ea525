"""The model under Trainer, PEFT, hooks and the other tools that expect one of transformers' own."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import OptionalModule, close, randomise
from torch import nn
from transformers import DynamicCache, Trainer, TrainingArguments

from triptych.byte_mamba import modeling_byte_mamba
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaConfig, ByteMambaForCausalLM

peft = OptionalModule("peft")
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
READ_DIRECTLY = ["decoder.up", "decoder.norm", "context.conv", "levels.0.blocks.0.mixer.conv1d"]


def with_lora(model, targets="all-linear"):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, r=2, init_lora_weights=False)
    return peft.get_peft_model(model, config).double()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["plain", "lora"])
def test_trainer_trains_evaluates_and_predicts(model, ids, tmp_path, wrap):
    model, rows = wrap(model), [{"input_ids": row, "labels": row} for row in ids]
    pytest.importorskip("accelerate")
    arguments = TrainingArguments(tmp_path, max_steps=2, learning_rate=0.01, save_strategy="no", use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    predicted = trainer.predict(rows)
    logits = model.eval()(ids).logits.detach()
    close(torch.from_numpy(predicted.predictions), logits, 1e-9)
    expected = F.cross_entropy(logits[:, :-1].mT, ids[:, 1:]).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected) and expected < before


@pytest.mark.slow
def test_shift_labels_are_taken_as_they_are(model, ids):
    close(model(ids[:, :-1], shift_labels=ids[:, 1:]).loss, model(ids, labels=ids).loss, 1e-9)


def test_every_adapter_gets_a_gradient(model, ids):
    linear = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)} - {"lm_head"}
    with_lora(model).train()(ids, labels=ids).loss.backward()
    for name in linear:
        layer = model.get_submodule(name)
        assert all(half["default"].weight.grad.abs().max() > 1e-9 for half in (layer.lora_A, layer.lora_B)), name


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["all-linear", ["context.conv", "bytes", "positions", "lengths"]])
@torch.no_grad()
def test_merging_adapters_changes_no_logit_and_no_generated_byte(model, ids, targets):
    base = model(ids).logits
    adapted = with_lora(model, targets).eval()
    logits, written = adapted(ids).logits, adapted.generate(ids[:, :20], **GREEDY)
    assert torch.equal(adapted.generate(ids[:1, :20], prompt_lookup_num_tokens=2, **GREEDY), written[:1])
    assert (logits - base).abs().max() > 0.01
    with adapted.disable_adapter():
        close(adapted(ids).logits, base, 1e-9)
    merged = adapted.merge_and_unload()
    assert merged.decoder.uses_shares
    close(merged(ids).logits, logits, 1e-9)
    assert torch.equal(merged.generate(ids[:, :20], **GREEDY), written)


@pytest.mark.slow
@torch.no_grad()
def test_a_saved_adapter_loads_through_from_pretrained(model, ids, tmp_path):
    model.save_pretrained(tmp_path / "base")
    adapted = with_lora(ByteMambaForCausalLM.from_pretrained(tmp_path / "base")).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    close(ByteMambaForCausalLM.from_pretrained(tmp_path / "adapter")(ids).logits, adapted(ids).logits, 1e-9)


@torch.no_grad()
def test_prompt_tuning_generates_from_its_prompt_and_prefix_tuning_is_refused(model, ids):
    sizes = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3, "num_attention_heads": 1}
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.PromptTuningConfig(**sizes)).double().eval()
    written = tuned.generate(input_ids=ids[:, :9], **GREEDY, output_logits=True, return_dict_in_generate=True)
    close(torch.stack(written.logits, 1), tuned(written.sequences).logits[:, -9:-1].float(), 1e-5)
    with pytest.raises(ValueError, match="with prompt tuning"):
        tuned.generate(input_ids=ids[:1], prompt_lookup_num_tokens=3, **GREEDY)
    with pytest.raises(ValueError, match="no keys and values"):
        peft.get_peft_model(model, peft.PrefixTuningConfig(**sizes))(ids)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", READ_DIRECTLY)
@torch.no_grad()
def test_a_hook_on_a_layer_acts_as_the_same_change_to_its_weights(model, ids, name, training):
    doubled = copy.deepcopy(model.train(training))
    for parameter in doubled.get_submodule(name).parameters():
        parameter.mul_(2)
    model.get_submodule(name).register_forward_hook(lambda _, __, output: 2 * output)
    close(model(ids).logits, doubled(ids).logits, 1e-9)


@pytest.mark.parametrize("name", READ_DIRECTLY)
def test_every_way_to_wrap_a_layer_gets_it_called(model, ids, name):
    calls = []

    def note(*_):
        calls.append(name)

    wraps = [
        lambda layer: layer.register_forward_pre_hook(note),
        lambda layer: layer.register_full_backward_hook(note),
        lambda layer: setattr(layer, "forward", lambda x, forward=layer.forward: note() or forward(x)),
    ]
    for wrap in wraps:
        wrapped = copy.deepcopy(model)
        wrap(wrapped.get_submodule(name))
        calls.clear()
        wrapped(ids[:1, :6]).logits.sum().backward()
        assert calls


@pytest.mark.slow
@torch.no_grad()
def test_a_cache_passes_between_the_decoders_two_paths(model, ids):
    mask = torch.ones_like(ids)
    mask[0, 15:45] = 0
    whole, cache, parts = model(ids, mask).logits, None, []
    for number, part in enumerate(torch.arange(70).split(10)):
        hook = model.decoder.up.register_forward_hook(lambda *_: None)
        if number % 3 == 0:
            hook.remove()
        output = model(ids[:, part], mask[:, part], cache=cache)
        hook.remove()
        cache = output.cache
        parts.append(output.logits)
    close(torch.cat(parts, 1)[mask.bool()], whole[mask.bool()], 1e-9)


@pytest.mark.slow
def test_inputs_embeds_stand_for_ids(model, ids):
    mask = torch.ones_like(ids)
    mask[0, :30] = 0
    embeddings = model.get_input_embeddings()(ids).detach().requires_grad_()
    output = model(inputs_embeds=embeddings, attention_mask=mask, labels=ids)
    close(output.logits, model(ids, mask).logits, 0)
    output.loss.backward()
    assert torch.equal(embeddings.grad.any(-1)[:, :-1], mask.bool()[:, :-1])


@pytest.mark.slow
@torch.no_grad()
def test_hidden_states_are_the_decoders_inputs_and_its_output(model, ids, monkeypatch):
    assert model(ids).hidden_states is None
    monkeypatch.setattr(modeling_byte_mamba, "PIECE_BYTES", 32)
    output = model(ids, output_hidden_states=True)
    context, fine, second, third, last = output.hidden_states
    close(model.lm_head(last), output.logits, 1e-12)
    decoder, previous = model.decoder, torch.cat([fine[:, :1], fine[:, :-1]], 1)
    joined = torch.cat([context, fine, previous, second, third], -1)
    close(F.gelu(decoder.down(F.gelu(decoder.up(decoder.norm(joined))))), last, 1e-9)

    model.config.output_hidden_states = True
    padded = model(F.pad(ids, (5, 0)), F.pad(torch.ones_like(ids), (5, 0)), return_dict=False)[-1]
    close(tuple(states[:, 5:] for states in padded), output.hidden_states, 1e-9)


@pytest.mark.slow
@torch.no_grad()
def test_a_resized_vocabulary_keeps_the_old_logits_and_saves(model, ids, tmp_path):
    before = model(ids).logits
    assert model.resize_token_embeddings(262, pad_to_multiple_of=8).num_embeddings == model.config.vocab_size == 264
    close(model(ids).logits[..., :260], before, 1e-12)
    ids[:, 5] = 263
    model.save_pretrained(tmp_path)
    close(ByteMambaForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits, 1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "no attention"),
        ({"position_ids": torch.arange(70)[None]}, "takes no position_ids"),
        ({"past_key_value": torch.zeros(1)}, "takes no past_key_value"),
        ({"past_key_values": DynamicCache()}, "cannot use a DynamicCache"),
        ({"inputs_embeds": torch.zeros(2, 70, 16)}, "not both"),
        ({"input_ids": None}, "either input_ids or inputs_embeds"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(2, 70, 15)}, "B x T x 16"),
        ({"attention_mask": torch.full((2, 70), 2)}, "packed texts"),
        ({"attention_mask": torch.ones(2, 69)}, "must be 2 x 70"),
        ({"attention_mask": torch.ones(2, 1, 70, 70)}, "must be 2 x 70"),
    ],
)
def test_what_it_cannot_do_is_refused(model, ids, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model(**{"input_ids": ids} | arguments)


@pytest.mark.parametrize(
    "field", [{"blocks": [1, -1, 1]}, {"min_pool": ["1", 4, 2]}, {"close_threshold": "high"}, {"norm_eps": None}]
)
def test_a_bad_config_field_is_named(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        ByteMambaConfig(**field)


@pytest.mark.slow
@torch.no_grad()
def test_a_device_map_works_for_one_device_and_is_refused_for_several(model, ids, tmp_path):
    pytest.importorskip("accelerate")
    model.save_pretrained(tmp_path)
    placed = ByteMambaForCausalLM.from_pretrained(tmp_path, device_map="auto")
    close(placed(ids.to(placed.device)).logits.cpu(), model(ids).logits, 1e-9)
    split = {name: "disk" if name == "levels" else "cpu" for name, _ in model.named_children()}
    with pytest.raises(ValueError, match="single device"):
        ByteMambaForCausalLM.from_pretrained(tmp_path, device_map=split, offload_folder=tmp_path / "offloaded")


@pytest.mark.slow
@torch.no_grad()
def test_the_model_and_its_cache_can_be_pickled(model, ids):
    cache = model(ids[:, :40]).cache
    twin, twins_cache = pickle.loads(pickle.dumps((model, cache)))
    close(twin(ids[:, 40:], cache=twins_cache).logits, model(ids[:, 40:], cache=cache).logits, 0)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_threads_can_share_a_model(precision, ids):
    config = ByteMambaConfig(hidden_size=128, blocks=(1, 1, 1), headdim=32, d_state=8, position_period=50)
    model = randomise(ByteMambaForCausalLM(config)).eval().set_precision(precision)

    def write(prompt):
        return model.generate(prompt[None], **GREEDY).tolist()

    prompts = ids.view(4, -1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, prompts)) == list(map(write, prompts))


@pytest.mark.slow
def test_each_device_gives_the_cpus_logits_and_gradients(model, ids, each_device):
    model, results = model.float(), []
    closes = model(ids).closes  # fixed, because rounding could flip a decision
    for device in ("cpu", each_device):
        moved, own_ids = copy.deepcopy(model).to(device).train(), ids.to(device)
        output = moved(own_ids, torch.ones_like(own_ids), labels=own_ids, closes=closes.to(device))
        output.lm_loss.backward()
        results.append([output.logits.cpu(), moved.context.bytes.weight.grad.cpu()])
        assert moved.eval().generate(own_ids, **GREEDY, num_beams=2).shape == (2, 78)
    close(*results, 0.05)
