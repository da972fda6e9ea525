import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import GOLDENS, close, read_json
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

from triptych.mimir import pipeline_mimir
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.pipeline_answers import answer

GOLDEN_REQUESTS = read_json(GOLDENS / "mimir/requests.json")["cases"]["one_of_each"]
REQUESTS = [
    own | {"decision": own["decision"] | {"question": "Which?"}} if own["decision"]["type"] == "choice" else own
    for own in GOLDEN_REQUESTS
]


def chances(result):
    return torch.tensor([*result["probabilities"].values(), *result.get("histogram", ())])


def test_all_seven_types_answer(decide):
    results = {request["decision"]["type"]: result for request, result in zip(REQUESTS, decide(REQUESTS))}
    assert len(results) == 7 and json.dumps(results)
    assert {result["status"] for result in results.values()} == {"uncalibrated"}
    for kind in ("choice", "yes_no", "verify", "rank", "rate", "estimate"):
        assert chances(results[kind]).sum() + results[kind].get("none_probability", 0) == pytest.approx(1)
    assert results["yes_no"]["answer"] in (True, False, None) and results["yes_no"]["evidence"] == []
    assert results["multi_choice"]["answer"] == [
        k for k, p in results["multi_choice"]["probabilities"].items() if p > 0.5
    ]
    ranking = results["rank"]["probabilities"]
    assert results["rank"]["answer"] == sorted(ranking, key=ranking.get, reverse=True)
    assert 0 < results["estimate"]["answer"] < 90000 and results["estimate"]["confidence"] is None
    evidence = results["multi_choice"]["evidence"]
    assert {part["source"] for part in evidence} == {"passages[0]", "passages[2]"}
    assert 0.5 < sum(part["relevance"] for part in evidence) < 1


def test_a_question_that_would_be_cut_is_refused_unless_it_names_a_saved_task(decide):
    request = next(own for own in GOLDEN_REQUESTS if own["decision"]["type"] == "choice")
    assert "question is longer than the 96 tokens" in decide(request)["error"]
    decide.model.config.tasks = {"saved": {"decision": request["decision"], "varying": []}}
    assert decide(request)["question_tokens_cut"] > 0


def test_probabilities_are_the_serving_steps(decide):
    output = decide.model(**decide.layout(REQUESTS[-1]))
    close(chances(decide(REQUESTS[-1])), torch.cat([output.utilities[1, 0], output.abstain[1]]).softmax(0)[:-1])


@pytest.mark.slow
def test_answers_depend_on_neither_batch_nor_cache_nor_threads(decide):
    together = decide(REQUESTS)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(decide, REQUESTS * 3))
    for one, other in zip(alone, [*together, *decide(iter(REQUESTS)), *together]):
        close(chances(one), chances(other), 1e-5)


def test_the_option_cache_is_dropped_when_weights_change(decide):
    before = chances(decide(REQUESTS[1]))
    decide.model.encoder.final_norm.weight.data.mul_(-2)
    fresh = type(decide)(decide.model, decide.tokenizer)
    close(chances(decide(REQUESTS[1])), chances(fresh(REQUESTS[1])), 1e-6)
    assert not torch.allclose(before, chances(fresh(REQUESTS[1])))


def test_the_option_cache_is_bounded(tiny, decide, monkeypatch):
    monkeypatch.setattr(pipeline_mimir, "CACHED_OPTIONS", 4)
    small = pipeline_mimir.DecisionPipeline(MimirModel.from_pretrained(tiny["mimir"]), decide.tokenizer)
    small(REQUESTS)
    assert len(small._option_vectors) == 4


def test_plain_text_needs_a_saved_task(decide):
    with pytest.raises(ValueError, match="no saved task"):
        decide("hello")
    decide.model.config.tasks = {"t": {"decision": REQUESTS[4]["decision"], "varying": []}}
    close(chances(decide(REQUESTS[4]["context"])), chances(decide(REQUESTS[4])), 1e-6)


def test_with_no_task_named_the_pipeline_is_decide(tiny):
    assert pipeline(model=str(tiny["mimir"]), trust_remote_code=True).task == "decide"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original))])
def test_a_copy_answers_alike_and_keeps_special_tokens_as_text(decide, duplicate):
    request = REQUESTS[1] | {"context": "a [SEP] b"}
    expected = chances(decide(request))
    close(chances(duplicate(decide)(request)), expected, 1e-6)
    assert torch.equal(duplicate(decide.layout)(request)["chunk_ids"], decide.layout(request)["chunk_ids"])


def test_scores_that_are_not_finite_give_an_error_row(decide):
    decide.model.head.projection.weight.data.fill_(1e38)
    results = decide(REQUESTS)
    assert all(list(result) == ["error"] and "not finite" in result["error"] for result in results)


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_answers(decide):
    on_gpu = type(decide)(copy.deepcopy(decide.model), decide.tokenizer, device=torch.accelerator.current_accelerator())
    assert on_gpu.model.device.type != "cpu"
    for one, other in zip(decide(REQUESTS) * 2, on_gpu(REQUESTS) + on_gpu(REQUESTS)):  # the second call uses the cache
        close(chances(one), chances(other), 1e-3)


def test_a_torch_dataset_is_answered_row_by_row(decide):
    request = {"context": "late", "decision": {"type": "yes_no", "question": "So?"}}
    results = list(decide(KeyDataset([{"request": request}] * 3, "request"), truncation=True))
    assert [result["answer"] for result in results] == [decide(request)["answer"]] * 3


def test_a_compiled_model_is_the_one_that_answers(decide):
    request, graphs = {"context": "late", "decision": {"type": "yes_no", "question": "So?"}}, []
    expected = decide(request)["probabilities"]
    decide.model._compiled_call_impl = lambda *args, **kwargs: graphs.append(1) or decide.model.forward(*args, **kwargs)
    assert decide(request)["probabilities"] == pytest.approx(expected) and graphs


@pytest.mark.parametrize(
    "decision",
    [
        {"type": "choice", "question": "Which?", "options": ["a", "b", "c"]},
        {"type": "multi_choice", "question": "Which?", "options": list("abcdefgh")},
        {"type": "rank", "question": "Which?", "candidates": ["a", "b", "c"]},
        {"type": "estimate", "question": "How much?", "low": 0, "high": 9},
    ],
)
def test_a_prediction_set_or_interval_always_holds_the_answer(decide, decision):
    record = decide.layout.record("late", decision)
    cutoff = 0.4999 if decision["type"] == "estimate" else 0.9999
    fitted = {"temperature": 1.0, "bias": 1.0, "tolerance": 1.0, "threshold": 0.0, "cutoff": cutoff}
    result = answer(record, decide.score([record])[0], fitted)
    if decision["type"] == "estimate":
        assert result["interval"][0] <= result["answer"] <= result["interval"][1]
    else:
        answers = result["answer"] if isinstance(result["answer"], list) else [result["answer"]]
        assert result["prediction_set"] and set(answers[: 1 if decision["type"] == "rank" else None]) <= set(
            result["prediction_set"]
        )
