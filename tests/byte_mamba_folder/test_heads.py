"""The backbone's output, the classifiers, and tuning with Trainer and TRL."""

import pytest
import torch
import torch.nn.functional as F
from support import close
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    pipeline,
)

pytestmark = pytest.mark.slow
REMOTE = {"trust_remote_code": True}
PAIRS = [{"prompt": "a?", "completion": "yes"}, {"prompt": "b?", "completion": "no!!"}]
TUNING = {"max_steps": 20, "learning_rate": 0.01, "save_strategy": "no", "use_cpu": True, "bf16": False}


@pytest.fixture(scope="module")
def folder(tiny):
    return str(tiny["byte-mamba"])


@pytest.fixture
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder, **REMOTE)


def test_the_eos_token_is_eos_and_a_literal_one_is_bytes(tokenizer):
    assert tokenizer("<eos>" + tokenizer.eos_token).input_ids == [1, *(byte + 4 for byte in b"<eos>"), 2]


@torch.no_grad()
def test_feature_extraction_gives_what_the_head_reads(folder, tokenizer):
    vectors = pipeline("feature-extraction", model=folder, device="cpu", **REMOTE)("bytes", return_tensors=True)
    model = AutoModelForCausalLM.from_pretrained(folder, **REMOTE)
    output = model(**tokenizer("bytes", return_tensors="pt"))
    close(vectors, output.last_hidden_state)
    close(model.lm_head(vectors), output[0])


@pytest.mark.parametrize("auto", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_a_classifier_starts_from_a_language_model_learns_and_ignores_padding(auto, folder, tokenizer, tmp_path):
    model, per_token = auto.from_pretrained(folder, num_labels=3, **REMOTE), auto is AutoModelForTokenClassification
    language_model = AutoModelForCausalLM.from_pretrained(folder, **REMOTE)
    batch = tokenizer(["xx", "a longer text"], padding=True, return_tensors="pt")
    close(model(**batch).last_hidden_state, language_model(**batch).last_hidden_state)
    labels = (batch.input_ids % 3).masked_fill(batch.attention_mask == 0, -100) if per_token else torch.tensor([2, 0])
    optimiser = torch.optim.Adam(model.train().parameters(), 0.003)
    for _ in range(12):
        optimiser.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimiser.step()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    logits = auto.from_pretrained(tmp_path, **REMOTE)(**batch).logits
    assert (logits.argmax(-1) == labels)[labels >= 0].float().mean() > 0.9
    close(model.eval()(**tokenizer("xx", return_tensors="pt")).logits[0], logits[0, -3:] if per_token else logits[0])
    task = "token-classification" if per_token else "text-classification"
    first = pipeline(task, model=str(tmp_path), device="cpu", **REMOTE)("xx")[0]
    assert first["entity" if per_token else "label"] == f"LABEL_{int(labels[0, -1] if per_token else labels[0])}"
    assert auto.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True, **REMOTE).score.out_features == 5
    with pytest.raises(ValueError, match="saved from a ByteMambaFor"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **REMOTE)


@pytest.mark.parametrize(
    ("labels", "loss_of"),
    [
        (torch.tensor([0.5, 2.0]), lambda logits, labels: F.mse_loss(logits[:, 0], labels)),
        (torch.tensor([[1.0, 0.0], [1.0, 1.0]]), F.binary_cross_entropy_with_logits),
    ],
    ids=["regression", "several labels"],
)
def test_a_classifier_takes_the_other_problem_types(folder, tokenizer, labels, loss_of):
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=labels[0].numel(), **REMOTE)
    output = model(**tokenizer(["xx", "a text"], padding=True, return_tensors="pt"), labels=labels)
    close(output.loss, loss_of(output.logits, labels))


def assert_stops_after_each_completion(model, tokenizer):
    for pair in PAIRS:
        written = model.eval().generate(**tokenizer(pair["prompt"], return_tensors="pt"), max_new_tokens=12)
        assert written[0].tolist() == [*tokenizer(pair["prompt"] + pair["completion"]).input_ids, 2]


def test_a_model_tuned_with_trainer_stops_at_its_eos(folder, tokenizer, tmp_path):
    pytest.importorskip("accelerate")
    from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

    model = AutoModelForCausalLM.from_pretrained(folder, **REMOTE)
    rows = [tokenizer(pair["prompt"] + pair["completion"] + tokenizer.eos_token) for pair in PAIRS]
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    Trainer(model, TrainingArguments(tmp_path, **TUNING), collator, rows).train()
    assert_stops_after_each_completion(model, tokenizer)


def test_a_model_tuned_with_trl_stops_at_its_eos_and_packed_rows_are_refused(folder, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL would report its use
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(PAIRS)
    trainer = trl.SFTTrainer(folder, trl.SFTConfig(tmp_path, **TUNING, **REMOTE), train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.3
    assert_stops_after_each_completion(trainer.model, tokenizer)
    for packing in ("packing", "padding_free"):
        arguments = trl.SFTConfig(tmp_path, **TUNING, **REMOTE, max_length=32 if packing == "packing" else None)
        setattr(arguments, packing, True)
        with pytest.raises(TypeError, match="cannot keep packed texts apart"):
            trl.SFTTrainer(folder, arguments, train_dataset=rows).train()
