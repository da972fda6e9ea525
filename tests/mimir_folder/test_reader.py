"""A model with a reader answers questions that it was never trained on."""

import pytest
import torch
from support import OptionalModule, close
from transformers import (
    AutoModel,
    AutoTokenizer,
    DebertaV2Config,
    DebertaV2ForSequenceClassification,
    T5Config,
    T5ForConditionalGeneration,
    pipeline,
)

from triptych.decisions.folder.readers import add_reader
from triptych.errors import UserError
from triptych.initialising import initialise
from triptych.mimir import extra_open_questions
from triptych.mimir.extra_reader import Prompt, Weighing
from triptych.mimir.pipeline_mimir import ZeroShotPipeline
from triptych.options import Placement

serving = OptionalModule("triptych.decisions.serving")
FRUITS = ["apple", "melon", "grape", "lemon"]
CHOICE = {"type": "choice", "question": "Which fruit?", "options": FRUITS}


@pytest.fixture(scope="module")
def loaded(tiny_reading):
    return serving.load_pipeline(tiny_reading)


@pytest.fixture
def decide(loaded, keyword_reader):
    loaded._start_afresh()
    return loaded


PROMPTS = [
    Prompt("Is it late, or is it lost?", ("late", "lost", "later on", "late", "not at all", "x")),
    Prompt("So?", ("no", "yes")),
]


@pytest.mark.parametrize("feed_forward", ["relu", "gated-gelu"])
def test_the_reader_gives_t5s_own_likelihoods(tiny_t5, tiny_reading, tmp_path, feed_forward):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(tiny_t5)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0}
    config = T5Config(vocab_size=len(tokenizer), feed_forward_proj=feed_forward, **sizes)
    source = T5ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for weight in source.parameters():  # a new T5 hardly attends by position, and its norms are all ones
            weight.add_(torch.randn_like(weight) * 0.3)
        source.save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        model = serving.load_pipeline(tiny_reading).model
        add_reader(model, str(tmp_path))
        for prompt, scores in zip(PROMPTS, model.read(PROMPTS), strict=True):
            text = tokenizer(prompt.text, return_tensors="pt").input_ids
            labels = [tokenizer(answer, return_tensors="pt").input_ids for answer in prompt.answers]
            close(scores, torch.stack([-source(text, labels=ids).loss * ids.numel() for ids in labels]), 2e-3)


def test_the_reader_computes_at_the_models_precision(tiny_reading):
    decide, formats = serving.load_pipeline(tiny_reading, Placement(precision="bfloat16")), set()
    decide.model.reader.output.register_forward_hook(lambda _, __, logits: formats.add(logits.dtype))
    assert decide({"context": "a melon", "decision": CHOICE})["answer"] in FRUITS
    assert formats == {torch.bfloat16}


@pytest.mark.slow
def test_it_travels_with_the_folder_and_needs_only_transformers(tiny_reading, loaded, tmp_path):
    AutoModel.from_pretrained(tiny_reading, trust_remote_code=True).save_pretrained(tmp_path)
    loaded.tokenizer.save_pretrained(tmp_path)
    request = {"context": "a melon", "decision": {"type": "yes_no", "question": "Ripe?"}}
    loaded._start_afresh()
    result = pipeline("decide", model=str(tmp_path), trust_remote_code=True)(request)
    assert result["probabilities"] == pytest.approx(loaded(request)["probabilities"], abs=1e-4)


@pytest.mark.parametrize(
    ("decision", "expected"),
    [
        (CHOICE, "melon"),
        (CHOICE | {"type": "multi_choice"}, ["melon"]),
        ({"type": "rate", "question": "Which size?", "levels": ["grape", "lemon", "melon"]}, "melon"),
        ({"type": "yes_no", "question": 'Is there a "melon"?'}, True),
        ({"type": "yes_no", "question": 'Is there a "grape"?'}, False),
        ({"type": "verify", "claim": 'There is a "melon".'}, "supported"),
        ({"type": "verify", "question": 'There is a "grape".'}, "contradicted"),
    ],
)
def test_each_type_follows_the_reader_and_has_evidence(decide, decision, expected):
    result = decide({"context": ["I bought a melon", "It rained"], "decision": decision})
    assert result["answer"] == expected and result["status"] == "uncalibrated"
    assert sum(part["relevance"] for part in result["evidence"]) == pytest.approx(1)


def test_candidates_that_are_too_long_to_list_are_read_one_at_a_time(decide, keyword_reader):
    candidates = [fruit * 30 for fruit in FRUITS]
    result = decide(
        {"context": "melon" * 30, "decision": {"type": "rank", "question": "Best?", "candidates": candidates}}
    )
    assert result["answer"][0] == "melon" * 30 and all(prompt.answers == ("no", "yes") for prompt in keyword_reader)


def test_an_estimate_is_refused(decide):
    decision = {"type": "estimate", "question": "Cost?", "low": 0, "high": 9}
    assert "needs training" in decide({"context": "a melon", "decision": decision})["error"]


def test_the_options_order_changes_nothing(loaded):
    options = [f"{fruit} {number}" for fruit in FRUITS for number in range(4)]
    one, other = (loaded({"context": "a melon", "decision": CHOICE | {"options": o}}) for o in (options, options[::-1]))
    assert one["probabilities"] == pytest.approx(other["probabilities"], abs=1e-5)


def test_with_multi_label_a_score_is_the_labels_own(loaded):
    classify = ZeroShotPipeline(loaded.model, loaded.tokenizer)
    results = [classify("a melon", labels, multi_label=True) for labels in (FRUITS, ["apple", "nut"], ["apple"])]
    scores = [result["scores"][result["labels"].index("apple")] for result in results]
    assert scores == pytest.approx([scores[0]] * 3, abs=1e-4)


def test_none_of_these_is_an_answer(decide):
    assert decide({"context": "It rained", "decision": CHOICE | {"type": "multi_choice"}})["answer"] == []


def test_a_long_context_is_read_by_its_most_relevant_parts(decide, keyword_reader):
    context = "12345 67890 12345 67890. " * 200 + "zzzz zzzz zzzz zzzz. " * 14 + "12345 67890 12345 67890. " * 50
    assert decide({"context": context, "decision": {"type": "yes_no", "question": '"zzzz"'}})["answer"] is True
    assert max(decide.model.reader.length(prompt.text) for prompt in keyword_reader) <= extra_open_questions.WINDOW


def test_very_many_options_are_shortlisted_and_encoded_once(decide, keyword_reader, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(decide.model.config, "max_options", 100_000)
    request = {"context": "zzzz", "decision": CHOICE | {"options": [*map(str, range(4200)), "zzzz"]}}
    first = decide(request)
    assert first["answer"] == "zzzz" and len(first["probabilities"]) == 100
    assert max(len(prompt.answers) for prompt in keyword_reader) == extra_open_questions.SHORTLIST

    vectors, encoded = decide.open_questions.vectors, []
    monkeypatch.setattr(
        vectors, "encode", lambda texts, how, encode=vectors.encode: encoded.extend(texts) or encode(texts, how)
    )
    vectors._lists.clear()  # as in a later command, which has only the copy on disk
    assert decide(request) == first and encoded == ["zzzz"]


def ask(decide, context, question):
    return decide({"context": context, "decision": {"type": "yes_no", "question": question}})


def test_damaged_option_vectors_are_made_again(loaded, monkeypatch, tmp_path):
    from triptych.decisions.folder.cache import kept_on_disk

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with torch.no_grad():
        first = kept_on_disk(loaded.open_questions.vectors, tuple(FRUITS), False).clone()
        [path] = tmp_path.rglob("*.safetensors")
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
        close(kept_on_disk(loaded.open_questions.vectors, tuple(FRUITS), False), first)


def test_a_negated_question_gets_the_opposite_answer(loaded):
    plain, negated = (
        ask(loaded, "a melon", question)["probabilities"] for question in ("Is it ripe?", "Isn't it ripe?")
    )
    assert (negated["no"], negated["yes"]) == pytest.approx((plain["yes"], plain["no"])) and plain["yes"] != plain["no"]


def test_a_comparison_is_answered_or_refused_without_the_reader(decide, keyword_reader):
    results = [ask(decide, {"kg": kg}, "Is the kg not over 5?") for kg in (5, 5.5, None)]
    assert [result.get("answer") for result in results] == [True, False, None] and not keyword_reader
    assert results[0]["confidence"] > 0.999 and "kg is empty" in results[2]["error"]
    sizes = {"type": "multi_choice", "question": "Which kg?", "options": ["over 1", "over 3", "over 9"]}
    assert decide({"context": {"kg": 5}, "decision": sizes})["answer"] == ["over 1", "over 3"]


def test_a_long_question_is_read_whole_or_refused(decide):
    result = ask(decide, "a melon", "Go on. " * 25 + 'Is there a "grape"?')
    assert result["answer"] is False and "question_tokens_cut" not in result
    assert "question is longer" in ask(decide, "a melon", "Go on. " * 50 + "So?")["error"]


@pytest.fixture(scope="module")
def tiny_judge(tiny_t5, tmp_path_factory):
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("judge"), AutoTokenizer.from_pretrained(tiny_t5)
    config = DebertaV2Config(
        vocab_size=len(tokenizer), hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2,
        pooler_hidden_size=16, relative_attention=True, position_buckets=16, share_att_key=True, initializer_range=0.5,
        position_biased_input=False, norm_rel_ebd="layer_norm", pos_att_type=["p2c", "c2p"],
        id2label={0: "contradiction", 1: "ENTAILMENT", 2: "neutral"},
    )  # fmt: skip
    DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def judged(tiny_t5, tiny_judge, tmp_path_factory):
    folder = initialise(
        "mimir", tmp_path_factory.mktemp("judged") / "m", preset="tiny", reader=f"{tiny_t5}+{tiny_judge}"
    )
    return serving.load_pipeline(folder, Placement(precision="float32"))


def test_the_judge_gives_debertas_own_odds(judged, tiny_judge):
    source, tokenizer = (
        DebertaV2ForSequenceClassification.from_pretrained(tiny_judge),
        judged.model.reader.judge.tokenizer,
    )
    pairs = [("It came late, and the box was open when it did.", "It is late."), ("So?", "No")]
    with torch.no_grad():
        chances = torch.cat([source(torch.tensor([tokenizer.encode(*pair).ids])).logits for pair in pairs]).softmax(1)
        close(judged.model.judge(pairs), chances[:, 1].logit(), 1e-3)


def test_a_judge_has_to_be_a_deberta(loaded, tiny_t5):
    with pytest.raises(UserError, match="its judge a DeBERTa"):
        add_reader(loaded.model, f"{tiny_t5}+{tiny_t5}")


def test_other_and_a_middle_level_win_where_the_judge_finds_nothing(judged, monkeypatch):
    def odds(pairs):
        return torch.tensor([40.0 if said.split()[-1].strip(".") in text else -40.0 for text, said in pairs])

    monkeypatch.setattr(judged.model.reader.judge, "forward", odds)
    monkeypatch.setattr(judged.model.reader, "forward", lambda prompts: [torch.zeros(len(p.answers)) for p in prompts])
    choice, rate = CHOICE | {"options": ["fig", "nut", "other"]}, {"type": "rate", "question": "So?"}
    for decision, neither in (
        (choice, "other"),
        (rate | {"levels": ["fig", "neither", "nut"]}, "neither"),
        (choice | {"type": "multi_choice"}, ["other"]),
    ):
        results = judged([{"context": text, "decision": decision} for text in ("a fig", "a nut", "rain")])
        wrapped = [["fig"], ["nut"]] if isinstance(neither, list) else ["fig", "nut"]
        assert [result["answer"] for result in results] == [*wrapped, neither]


@pytest.mark.parametrize(
    ("question", "pair"),
    [
        ("Is the customer angry?", ('The customer says: "a fig"', "The customer is angry.")),
        ("Is the customer not angry?", ('The customer says: "a fig"', "The customer is angry.")),
        ("Is this about a customer?", ("a fig", "This is about a customer.")),
        ("Is the fig tree old?", ("a fig", "Is the fig tree old? Yes.")),
    ],
)
def test_the_judge_is_told_what_yes_would_mean_and_who_speaks(judged, monkeypatch, question, pair):
    asked = []
    monkeypatch.setattr(judged.model.reader.judge, "forward", lambda pairs: asked.extend(pairs) or torch.zeros(1))
    ask(judged, "a fig", question)
    assert asked == [pair]


@pytest.mark.parametrize("decision", [{"options": ["fig", "other"]}, {"type": "multi_choice", "options": ["fig", "x"]}])
def test_whether_an_option_fits_at_all_is_judged_without_the_question(judged, monkeypatch, decision):
    said = []
    monkeypatch.setattr(
        judged.model.reader.judge, "forward", lambda pairs: said.extend(pairs) or torch.zeros(len(pairs))
    )
    monkeypatch.setattr(judged.model.reader, "forward", lambda prompts: [torch.zeros(len(p.answers)) for p in prompts])
    judged({"context": "a fig", "decision": CHOICE | {"question": "Who Takes This?"} | decision})
    assert ("a fig", "This text is about fig.") in said


def test_a_scale_with_no_neutral_level_follows_the_likelier_end(judged, monkeypatch):
    monkeypatch.setattr(judged.model.reader, "forward", lambda prompts: [torch.zeros(len(p.answers)) for p in prompts])
    decision = {"type": "rate", "question": "How Bad is it?", "levels": ["low", "medium", "high"]}
    for odds, level in (([-2.0, -9.0], "low"), ([-7.0, -7.0], "medium"), ([-9.0, -2.0], "high")):
        monkeypatch.setattr(judged.model.reader.judge, "forward", lambda _, odds=odds: torch.tensor(odds))
        assert judged({"context": "a fig", "decision": decision})["answer"] == level


def test_an_answer_is_less_sure_if_the_judge_saw_only_part_of_the_context(judged, monkeypatch):
    monkeypatch.setattr(judged.model.reader.judge, "forward", lambda pairs: torch.full((len(pairs),), 12.0))
    monkeypatch.setattr(judged.model.reader, "forward", lambda prompts: [torch.zeros(2) for _ in prompts])
    monkeypatch.setattr("triptych.mimir.extra_open_questions.weighing_of", lambda *_: Weighing(1.0, 0.0))
    whole, part = (ask(judged, "A Fig. " * count, "Is it Old?") for count in (2, 300))
    assert whole["answer"] and part["answer"] and part["confidence"] < whole["confidence"] - 0.1


def test_what_the_reader_cannot_read_is_refused(judged):
    assert "language or script of the row" in ask(judged, "我非常生气", "Angry?")["error"]
    assert "language or script of the row" in ask(judged, "olen todella vihainen palvelu on surkeaa", "Angry?")["error"]
    assert "language or script of the question" in ask(judged, "a fig", "Ужасно?")["error"]
    assert "answer" in ask(judged, "a fig", "Angry?")
    read, refused = ZeroShotPipeline(judged.model, judged.tokenizer)(["a fig", "我非常生气"], ["fig"])
    assert read["labels"] == ["fig"] and refused["labels"] == [] and "language" in refused["error"]
