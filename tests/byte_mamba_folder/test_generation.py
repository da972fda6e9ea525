import copy

import pytest
import torch
from support import close, randomise
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

GREEDY = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny["byte-mamba"], trust_remote_code=True)


@pytest.fixture(scope="module")
def model(tiny):
    return randomise(AutoModelForCausalLM.from_pretrained(tiny["byte-mamba"], trust_remote_code=True)).double()


def test_the_tokenizer_is_bytes_plus_four(tokenizer):
    text = " a <eos>\r\n東 🚚 ."
    ids = tokenizer(text).input_ids
    assert ids == [1, *(byte + 4 for byte in text.encode())]
    assert tokenizer.decode(ids, skip_special_tokens=True) == text
    assert (len(tokenizer), tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id) == (260, 0, 2, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_auto_classes_give_logits(tiny, dtype):
    ids = torch.arange(4, 90)[None]
    one, other = (
        auto.from_pretrained(tiny["byte-mamba"], trust_remote_code=True, dtype=dtype)
        for auto in (AutoModel, AutoModelForCausalLM)
    )
    close(one(ids).logits, other(ids).logits, 0)
    assert one.generate(ids, **GREEDY).shape == (1, 106)


@pytest.mark.parametrize("beams", [1, 3])
def test_the_cache_changes_nothing_in_a_padded_batch(model, tokenizer, beams):
    prompts = ["It was a dark night, and", "So"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    cached = model.generate(**batch, **GREEDY, num_beams=beams)
    assert torch.equal(cached, model.generate(**batch, **GREEDY, num_beams=beams, use_cache=False))
    alone = model.generate(**tokenizer(prompts[1], return_tensors="pt"), **GREEDY, num_beams=beams)
    assert torch.equal(cached[1, -20:], alone[0, -20:])


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("keyword", ["cache", "past_key_values", "cache_params"])
def test_continuing_from_a_cache(model, tokenizer, keyword, beams):
    ids = tokenizer("It was a dark night, and", return_tensors="pt").input_ids
    cache = model(ids[:, :15]).cache
    continued = model.generate(ids, **{keyword: copy.copy(cache)}, **GREEDY, num_beams=beams)
    assert torch.equal(continued, model.generate(ids, **GREEDY, num_beams=beams))
    assert cache.get_seq_length() == 15


def test_generate_returns_a_cache_to_go_on_from(model, tokenizer):
    ids = tokenizer("It was", return_tensors="pt").input_ids
    first = model.generate(ids, **GREEDY, return_dict_in_generate=True)
    both = model.generate(first.sequences, cache=first.past_key_values, **GREEDY)
    assert torch.equal(both, model.generate(ids, max_new_tokens=40, min_new_tokens=40))


def test_pipeline(tiny):
    generate = pipeline("text-generation", model=str(tiny["byte-mamba"]), trust_remote_code=True)
    text = generate("Once", **GREEDY)[0]["generated_text"]
    assert text.startswith("Once") and len(text) > 4
