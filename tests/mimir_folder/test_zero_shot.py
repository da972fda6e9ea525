import pytest
from huggingface_hub import ModelCard
from support import ROOT, randomise
from transformers import pipeline

from triptych.mimir.processing_requests import QUESTION

LABELS = ["billing", "delivery", "account"]


@pytest.fixture
def classify(tiny):
    tag = ModelCard.load(ROOT / "mimir" / "README.md").data.pipeline_tag
    classify = pipeline(tag, model=str(tiny["mimir"]), trust_remote_code=True, device="cpu")
    randomise(classify.model)  # as the `decide` fixture is
    return classify


def by_label(result):
    assert result["scores"] == sorted(result["scores"], reverse=True)
    return dict(zip(result["labels"], result["scores"]))


def probabilities(decide, kind, options, question=QUESTION):
    decision = {"type": kind, "question": question, "options": options}
    return decide({"context": "late", "decision": decision})["probabilities"]


def shares(chances):
    return pytest.approx({name: chance / sum(chances.values()) for name, chance in chances.items()})


@pytest.mark.slow
def test_the_scores_are_a_choices_without_none_applies(classify, decide):
    result = classify("late", candidate_labels=LABELS)
    assert list(result) == ["sequence", "labels", "scores"] and result["sequence"] == "late"
    assert by_label(result) == shares(probabilities(decide, "choice", LABELS))
    assert by_label(classify("late", "billing, delivery,account")) == pytest.approx(by_label(result))


def test_multi_label_and_a_single_label_are_scored_alone(classify, decide):
    result = classify("late", LABELS, multi_label=True)
    assert by_label(result) == pytest.approx(probabilities(decide, "multi_choice", LABELS))
    assert 0 < classify("late", ["billing"])["scores"][0] < 0.99


def test_a_template_words_the_options(classify, decide):
    worded = probabilities(decide, "choice", {label: f"About {label}." for label in LABELS})
    assert by_label(classify("late", LABELS, hypothesis_template="About {}.")) == shares(worded)


def test_labels_of_a_saved_task_get_its_question(classify, decide):
    decision = {"type": "choice", "question": "Team?", "options": LABELS}
    classify.model.config.tasks = {"t": {"decision": decision, "varying": []}}
    trained = probabilities(decide, "choice", LABELS, "Team?")
    del trained["delivery"]
    assert by_label(classify("late", ["account", "billing"])) == shares(trained)


def test_many_texts_give_many_results(classify):
    for texts in (["late", "lost"], iter(["late", "lost"])):
        assert [result["sequence"] for result in classify(texts, LABELS, truncation=True)] == ["late", "lost"]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("late", {}, "at least one label"),
        ("", {"candidate_labels": LABELS}, "not blank"),
        ("late", {"candidate_labels": ["a", "a"]}, "twice"),
        ("late", {"candidate_labels": LABELS, "hypothesis_template": "x"}, "needs a {}"),
    ],
)
def test_bad_arguments_are_named(classify, text, settings, message):
    with pytest.raises(ValueError, match=message):
        classify(text, **settings)
