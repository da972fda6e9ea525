"""Our additions to the published design. test_model.py holds them to the same rules for caches and padding."""

import pytest
import torch
from support import OptionalModule, close
from transformers import AutoModel

from triptych.byte_lm.presets import SIZES
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaConfig, ByteMambaForCausalLM

peft = OptionalModule("peft")
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}


def test_an_ngrams_row_is_the_hash_that_stored_tables_rely_on(light, ids):
    rows = light.context.ngrams.rows_of(ids)
    for table, length in enumerate([2, 3, 5]):
        hashed = sum(int(ids[0, 9 - back]) * 1_000_003 ** (back + 1) for back in range(length)) % (2**31 - 1)
        assert rows[0, 9 - 4, table] == 31 * table + hashed % 31


@torch.no_grad()
def test_a_pool_is_read_at_the_byte_that_closes_it(light, ids):
    output = light(ids, output_hidden_states=True)
    readouts = output.hidden_states[1]
    assert output.closes.sum() > 8 and not output.closes[..., 1:].any()
    assert torch.equal((readouts.diff(dim=1) != 0).any(-1), output.closes[:, 1:, 0])


def test_every_parameter_gets_a_gradient(each_design, ids):
    each_design.train()(ids, labels=ids).loss.backward()
    assert [name for name, parameter in each_design.named_parameters() if parameter.grad is None] == []


@pytest.mark.slow
@torch.no_grad()
def test_embeddings_drafts_and_beams_give_the_same_bytes(light, ids):
    prompt = ids[:1, :20]
    greedy = light.generate(prompt, **GREEDY, use_cache=False)
    assert torch.equal(light.generate(inputs_embeds=light.get_input_embeddings()(prompt), **GREEDY), greedy[:, 20:])
    repeated = torch.cat([greedy, prompt], 1)
    assert torch.equal(
        light.generate(repeated, prompt_lookup_num_tokens=3, **GREEDY), light.generate(repeated, **GREEDY)
    )
    assert torch.equal(*(light.generate(ids, num_beams=3, use_cache=cache, **GREEDY) for cache in (True, False)))


@torch.no_grad()
def test_an_embedding_is_told_from_its_near_neighbours(light, ids):
    """Distances from a matrix product would be lost in rounding here."""
    context = light.float().context
    context.bytes.weight.mul_(0.01).add_(100)
    assert torch.equal(context._ids(context.bytes(ids)), ids)


@torch.no_grad()
def test_merging_adapters_changes_no_logit(light, ids):
    base, config = light(ids).logits, peft.LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False)
    adapted = peft.get_peft_model(light, config).double().eval()
    logits = adapted(ids).logits
    assert (logits - base).abs().max() > 0.01
    close(adapted.merge_and_unload()(ids).logits, logits, 1e-9)


def test_a_folder_with_additions_loads_with_its_own_code(light, ids, tmp_path):
    light.save_pretrained(tmp_path / "light")
    loaded = AutoModel.from_pretrained(tmp_path / "light", trust_remote_code=True)
    close(loaded(ids).logits, light(ids).logits, 1e-12)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ngram_lengths": [1]}, "ngram_lengths"),
        ({"light_decoder": True}, "controller_gain must be 0"),
        ({"byte_blocks": 1}, "needs light_decoder"),
        ({"light_decoder": True, "controller_gain": 0, "level_sizes": [100, 30, 100]}, "must divide"),
    ],
)
def test_a_config_that_cannot_work_names_the_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        ByteMambaConfig(**fields)


def test_base_has_about_100_million_parameters():
    with torch.device("meta"):
        assert 90e6 < ByteMambaForCausalLM(ByteMambaConfig(**SIZES["base"])).num_parameters() < 110e6
