"""What users of transformers expect of any model."""

from functools import partial

import pytest
import torch
from support import GOLDENS, close, read_json
from torch.utils.data import DataLoader
from transformers import AutoModel, Trainer, TrainingArguments

REQUESTS = read_json(GOLDENS / "mimir/requests.json")["cases"]["one_of_each"]
LABELLED = [
    {"context": f"note {number}", "decision": decision, "label": label}
    for number, (decision, label) in enumerate(
        [
            ({"type": "yes_no", "question": "Late?"}, True),
            ({"type": "choice", "question": "Team?", "options": ["a", "b", "c", "d"]}, None),
            ({"type": "rate", "question": "How?", "levels": ["a", "b", "c"]}, "b"),
            ({"type": "estimate", "question": "Cost?", "low": 0, "high": 5}, 2),
            ({"type": "multi_choice", "question": "Tags?", "options": ["a", "b"]}, ["a"]),
            ({"type": "rank", "question": "Best?", "candidates": ["a", "b", "c"]}, "c"),
            ({"type": "verify", "claim": "So."}, "supported"),
        ]
    )
]


@pytest.mark.slow
def test_trainer_trains_evaluates_and_predicts_a_row_for_each_request(decide, tmp_path):
    pytest.importorskip("accelerate")
    arguments = TrainingArguments(
        tmp_path, max_steps=1, per_device_eval_batch_size=3, remove_unused_columns=False, use_cpu=True, report_to=[]
    )
    collate = partial(decide.layout, with_labels=True)
    trainer = Trainer(decide.model, arguments, data_collator=collate, train_dataset=LABELLED)
    trainer.train()
    assert trainer.evaluate(LABELLED)["eval_loss"] > 0
    predictions = torch.from_numpy(trainer.predict(LABELLED).predictions).exp()
    for row, result in zip(predictions, decide(LABELLED), strict=True):
        expected = [*result["probabilities"].values(), *result.get("histogram", ())]
        expected += [result["none_probability"]] if "none_probability" in result else []
        close(row, torch.tensor(expected + [0.0] * (len(row) - len(expected))))


def test_hidden_states_are_the_stock_encoders(decide):
    inputs = decide.layout(LABELLED)
    output = decide.model(**inputs, output_hidden_states=True)
    close(output.utilities, decide.model(**inputs).utilities)
    stock = decide.model.encoder(inputs["chunk_ids"], inputs["chunk_mask"], output_hidden_states=True).hidden_states
    for ours, theirs in zip(output.hidden_states, stock, strict=True):
        close(ours[inputs["chunk_mask"]], theirs[inputs["chunk_mask"]])


@pytest.mark.parametrize(("name", "value"), [("output_attentions", True), ("inputs_embeds", torch.zeros(1))])
def test_what_it_cannot_do_is_refused_by_name(decide, name, value):
    with pytest.raises(ValueError, match=name):
        decide.model(**decide.layout(LABELLED), **{name: value})


def test_embeddings_can_be_resized_and_replaced(decide, tmp_path):
    model, inputs = decide.model, decide.layout(LABELLED)
    before, size = model(**inputs).utilities, model.config.vocab_size
    model.resize_token_embeddings(size + 2, mean_resizing=False)
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    close(loaded(**inputs).utilities, before)
    inputs["chunk_ids"][0, 1] = size + 1
    assert loaded(**inputs).utilities.isfinite().all()
    model.set_input_embeddings(replacement := torch.nn.Embedding(size + 2, model.config.hidden_size))
    assert model.get_input_embeddings() is model.encoder.embeddings.tok_embeddings is replacement


def test_a_hook_on_any_layer_is_called(decide):
    called = set()
    layers = {name for name, module in decide.model.named_modules() if name.startswith(("encoder.layers.", "head."))}
    for name in layers:
        decide.model.get_submodule(name).register_forward_hook(lambda *_, name=name: called.add(name))
    decide.model(**decide.layout(REQUESTS))
    assert layers - called == {"head.reasoner.cell.gap"}  # it is read through `with_weights`; its layers are called


def test_gradient_checkpointing_gives_the_same_gradients(decide):
    model, inputs, gradients = decide.model.train(), decide.layout(LABELLED, with_labels=True), []
    for _ in range(2):
        gradients.append(torch.autograd.grad(model(**inputs).loss, list(model.encoder.parameters())))
        model.gradient_checkpointing_enable()
    close(*gradients)


def test_lora_reaches_every_linear_layer_and_merges(decide):
    peft = pytest.importorskip("peft")
    inputs, request = decide.layout([*LABELLED, LABELLED[0] | {"context": {"kg": 2}}], with_labels=True), REQUESTS[1]
    plain = decide(request)["probabilities"]
    adapted = peft.get_peft_model(decide.model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    output = adapted(**inputs)
    output.loss.backward()
    assert all(parameter.grad.any() for parameter in adapted.parameters() if parameter.requires_grad)
    assert decide(request)["probabilities"] != pytest.approx(plain)
    with adapted.disable_adapter():  # the options' cached vectors must not outlive the adapter
        assert decide(request)["probabilities"] == pytest.approx(plain, abs=1e-5)
    close(adapted.merge_and_unload()(**inputs).utilities, output.utilities, 1e-3)


@pytest.mark.slow
def test_offloaded_weights_run_in_forward_and_are_refused_by_the_pipeline(decide, tmp_path):
    pytest.importorskip("accelerate")
    decide.model.save_pretrained(tmp_path / "model")
    placement = {"device_map": {"encoder": "cpu", "head": "disk"}, "offload_folder": tmp_path / "offload"}
    offloaded = AutoModel.from_pretrained(tmp_path / "model", trust_remote_code=True, **placement)
    inputs = decide.layout(REQUESTS)
    close(offloaded(**inputs).utilities, decide.model(**inputs).utilities)
    with pytest.raises(ValueError, match="offloads"):
        type(decide)(offloaded, decide.tokenizer)


@pytest.mark.slow
def test_the_processor_collates_in_a_spawned_worker(decide):
    loader = DataLoader(LABELLED, 7, collate_fn=decide.layout, num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(next(iter(loader))["chunk_ids"], decide.layout(LABELLED)["chunk_ids"])
