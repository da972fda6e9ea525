import copy
import string

import pytest
import torch
from support import close, randomise
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextIteratorStreamer, pipeline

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


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_auto_classes_give_logits(tiny, dtype):
    ids = torch.arange(4, 90)[None]
    one, other = (
        auto.from_pretrained(tiny["byte-mamba"], trust_remote_code=True, dtype=dtype)
        for auto in (AutoModel, AutoModelForCausalLM)
    )
    close(one(ids).logits, other(ids).logits, 0)
    assert one.generate(ids, **GREEDY).shape == (1, 106)


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
def test_the_cache_changes_nothing_in_a_padded_batch(model, tokenizer, beams):
    prompts = ["It was a dark night, and", "So"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    cached = model.generate(**batch, **GREEDY, num_beams=beams)
    assert torch.equal(cached, model.generate(**batch, **GREEDY, num_beams=beams, use_cache=False))
    alone = model.generate(**tokenizer(prompts[1], return_tensors="pt"), **GREEDY, num_beams=beams)
    assert torch.equal(cached[1, -20:], alone[0, -20:])


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("keyword", ["cache", "past_key_values", "cache_params"])
def test_continuing_from_a_cache(model, tokenizer, keyword, beams):
    ids = tokenizer("It was a dark night, and", return_tensors="pt").input_ids
    cache = model(ids[:, :15]).cache
    continued = model.generate(ids, **{keyword: copy.copy(cache)}, **GREEDY, num_beams=beams)
    assert torch.equal(continued, model.generate(ids, **GREEDY, num_beams=beams))
    assert cache.get_seq_length() == 15


@pytest.mark.slow
def test_generate_returns_a_cache_to_go_on_from(model, tokenizer):
    ids = tokenizer("It was", return_tensors="pt").input_ids
    first = model.generate(ids, **GREEDY, return_dict_in_generate=True)
    both = model.generate(first.sequences, cache=first.past_key_values, **GREEDY)
    assert torch.equal(both, model.generate(ids, max_new_tokens=40, min_new_tokens=40))


def test_pipeline(tiny):
    generate = pipeline("text-generation", model=str(tiny["byte-mamba"]), trust_remote_code=True)
    text = generate("Once", **GREEDY)[0]["generated_text"]
    assert text.startswith("Once") and len(text) > 4


@pytest.mark.slow
def test_the_pipeline_takes_lists_generators_and_batches(model, tokenizer):
    generate = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    prompts, short = ["It was a dark night", "", "東"], {"max_new_tokens": 5, "do_sample": False}
    alone = [generate(prompt, **short) for prompt in prompts]
    assert all(result[0]["generated_text"].startswith(prompt) for result, prompt in zip(alone, prompts))
    assert generate(prompts, batch_size=2, **short) == alone
    assert list(copy.deepcopy(generate)((prompt for prompt in prompts), **short)) == alone
    assert len(generate("So", max_new_tokens=3, do_sample=True, num_return_sequences=3)) == 3


@pytest.fixture(scope="module")
def prompt(tokenizer):
    return tokenizer("so on, so on, so", return_tensors="pt").input_ids


@pytest.fixture(scope="module")
def greedy(model, prompt):
    return model.generate(prompt, **GREEDY)


@pytest.mark.slow
def test_right_padding_gives_the_same_bytes(model, tokenizer, prompt, greedy):
    batch = tokenizer(["so on, so on, so", "x" * 30], padding=True, padding_side="right", return_tensors="pt")
    for chunk in (None, 4):
        assert torch.equal(model.generate(**batch, **GREEDY, prefill_chunk_size=chunk)[0, -20:], greedy[0, -20:])
    cache = model(batch.input_ids[:, :25], batch.attention_mask[:, :25]).cache
    with pytest.raises(ValueError, match="not padding"):
        model.generate(**batch, cache=cache, **GREEDY)


@pytest.mark.parametrize("mode", [{"do_sample": True}, {"num_beams": 3}])
@torch.no_grad()
def test_each_of_several_sequences_is_scored_from_its_own_bytes(model, prompt, mode):
    torch.manual_seed(0)
    output = model.generate(
        prompt, max_new_tokens=8, num_return_sequences=3, output_logits=True, return_dict_in_generate=True, **mode
    )
    assert len(output.sequences.unique(dim=0)) == 3
    beams = getattr(output, "beam_indices", None)
    scores = model.compute_transition_scores(output.sequences, output.logits, beams)
    expected = model(output.sequences).logits[:, -9:-1].gather(2, output.sequences[:, -8:, None])[..., 0]
    close(scores, expected.float(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("drafts", ["prompt lookup", "itself", "a near copy"])
def test_assisted_decoding_gives_the_greedy_bytes(model, prompt, greedy, drafts):
    if drafts == "prompt lookup":
        # A prompt that already holds what follows makes some drafts right.
        prompt = torch.cat([greedy, prompt[:, 1:]], 1)
        greedy, helper = model.generate(prompt, **GREEDY), {"prompt_lookup_num_tokens": 3}
    else:
        assistant = randomise(copy.deepcopy(model), 0.0 if drafts == "itself" else 0.02)
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
        helper = {"assistant_model": assistant}
    lengths = []
    with model.register_forward_hook(lambda _, __, output: lengths.append(output.logits.shape[1])):
        output = model.generate(prompt, **GREEDY, **helper, return_dict_in_generate=True)
    assert torch.equal(output.sequences, greedy) and max(lengths[1:]) > 1
    assert drafts != "itself" or len(lengths) == 4  # five bytes a call
    cache = output.past_key_values
    assert not cache.is_recording
    assert torch.equal(model.generate(greedy, cache=cache, **GREEDY), model.generate(greedy, **GREEDY))


def test_what_assisted_decoding_would_get_wrong_is_refused(model, prompt):
    lookup = {"input_ids": prompt, "prompt_lookup_num_tokens": 3}
    for arguments, conflict in (
        (lookup | {"cache": model(prompt[:, :6]).cache}, "a cache"),
        (lookup | {"inputs_embeds": model.get_input_embeddings()(prompt)}, "inputs_embeds"),
        ({"input_ids": prompt, "assistant_early_exit": 1}, "assistant_early_exit"),
    ):
        with pytest.raises(ValueError, match=f"cannot combine .* with {conflict}"):
            model.generate(**arguments, **GREEDY)


@torch.no_grad()
def test_a_cropped_cache_goes_on_from_the_bytes_that_it_kept(model, greedy):
    cache = model(greedy[:, :10]).cache
    with pytest.raises(ValueError, match="cannot take back 1 bytes"):
        cache.crop(-1)
    cache.activate_past_recording()
    for part in (greedy[:, 10:14], greedy[:, 14:18], greedy[:, :5]):
        model(part, cache=cache)
    cache.crop(-7)
    assert cache.get_seq_length() == 16 and cache.state.position.tolist() == [16]
    cache.batch_repeat_interleave(2)
    close(model(greedy[:, 16:].expand(2, -1), cache=cache).logits[1], model(greedy).logits[0, 16:], 1e-9)


def test_stop_strings_and_streamers(model, tokenizer, prompt):
    letters = {"suppress_tokens": sorted(set(range(260)) - set(tokenizer(string.ascii_letters).input_ids[1:]))}
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    text = tokenizer.decode(model.generate(prompt, **GREEDY, **letters, streamer=streamer)[0, -20:])
    assert "".join(streamer) == text and len(text) == 20
    stop = text[8:11]
    stopped = model.generate(prompt, max_new_tokens=20, **letters, stop_strings=[stop], tokenizer=tokenizer)
    assert tokenizer.decode(stopped[0, prompt.shape[1] :]) == text[: text.index(stop) + 3]


def test_generating_from_embeddings_and_with_hidden_states(model, prompt, greedy):
    embeddings = model.get_input_embeddings()(prompt)
    output = model.generate(inputs_embeds=embeddings, **GREEDY, output_hidden_states=True, return_dict_in_generate=True)
    assert torch.equal(output.sequences, greedy[:, -20:])
    by_step = torch.cat([states[-1] for states in output.hidden_states], 1)
    close(by_step, model(greedy[:, :-1], output_hidden_states=True).hidden_states[-1], 1e-9)


@torch.no_grad()
def test_guidance_keeps_the_negative_prompts_state(model, prompt):
    negative = prompt[:, :4]
    settings = {"max_new_tokens": 6, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(prompt, guidance_scale=2.0, negative_prompt_ids=negative, **settings)
    new = output.sequences[:, -6:-1]
    own, other = (model(torch.cat([start, new], 1)).logits[:, -1].log_softmax(-1) for start in (prompt, negative))
    close(output.scores[-1].double(), 2 * own - other, 1e-4)


def test_another_kind_of_cache_is_ignored_or_refused(model, prompt, greedy):
    assert torch.equal(model.generate(prompt, **GREEDY, cache_implementation="static"), greedy)
    for other in ({"cache_implementation": "paged"}, {"past_key_values": DynamicCache()}, {"output_attentions": True}):
        with pytest.raises(ValueError, match="the byte model"):
            model.generate(prompt, **GREEDY, **other)
