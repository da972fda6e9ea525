"""The model does what transformers' own models do, or refuses plainly."""

import copy
import pickle

import pytest
import torch
from huggingface_hub import ModelCard
from support import ROOT, OptionalModule, close, randomise
from transformers import AutoModel, Trainer, TrainingArguments, pipeline
from transformers.pipelines.pt_utils import KeyDataset

from triptych.dpr.configuration_dpr import DPRConfig
from triptych.dpr.pipeline_dpr import VectorPipeline
from triptych.retrieval.presets import build

pd = OptionalModule("pandas")
TEXTS = ["honey", "milk and more milk", "wool"]
IDS = torch.randint(4, 200, (4, 3, 5), generator=torch.Generator().manual_seed(0))
INPUTS = {"questions_input_ids": IDS[:, 0], "ctx_input_ids": IDS[:, 1:]}


def test_the_cards_pipeline_tag_works_and_the_pipeline_saves(retriever, tmp_path):
    model, tokenizer = retriever
    model.save_pretrained(tmp_path / "first")
    tokenizer.save_pretrained(tmp_path / "first")
    tag = ModelCard.load(ROOT / "dpr" / "README.md").data.pipeline_tag
    for folder in ("first", "second"):
        extract = pipeline(tag, model=str(tmp_path / folder), trust_remote_code=True, device="cpu")
        close(torch.tensor(extract("honey")), model.encode_passages("honey", tokenizer))
        extract.save_pretrained(tmp_path / "second")


def test_the_pipeline_takes_any_collection_in_batches(retriever):
    model, tokenizer = retriever
    tokenizer.padding_side = "left"
    extract = VectorPipeline(model, tokenizer, device="cpu", side="question", batch_size=2)
    table, rows = pd.DataFrame({"query": TEXTS}), [{"query": text} for text in TEXTS]
    for texts in (TEXTS, tuple(TEXTS), table, table["query"], rows, KeyDataset(rows, "query"), (t for t in TEXTS)):
        close(torch.cat(list(extract(texts, return_tensors=True))), model.encode_questions(TEXTS, tokenizer))
    assert extract([]) == []
    for twin in (copy.deepcopy(extract), pickle.loads(pickle.dumps(extract))):
        close(torch.tensor(twin("honey", side="passage", truncation=True)), model.encode_passages("honey", tokenizer))
    for settings, message in (({"side": "left"}, "side must be"), ({"colour": "red"}, "not colour")):
        with pytest.raises(ValueError, match=message):
            extract("honey", **settings)


class Numbered(torch.utils.data.Dataset):
    """It has a length, but gives a row for any number."""

    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, row):
        return TEXTS[row % len(TEXTS)]


def test_a_torch_dataset_is_read_to_its_length(retriever):
    model, tokenizer = retriever
    expected = model.encode_passages(TEXTS, tokenizer)
    close(model.encode_passages(Numbered(), tokenizer), expected)
    close(torch.cat(list(VectorPipeline(model, tokenizer, device="cpu")(Numbered(), return_tensors=True))), expected)


def test_the_pipeline_takes_a_tokenizers_usual_arguments(retriever):
    model, tokenizer = retriever
    extract = VectorPipeline(model, tokenizer, device="cpu")
    whole = extract(TEXTS[1])
    for settings in ({"truncation": False}, {"truncation": "longest_first", "padding": True, "max_length": 512}):
        assert extract(TEXTS[1], **settings) == extract(TEXTS[1], tokenize_kwargs=settings) == whole
    length = len(model.tokenize("milk", tokenizer, "passage").rows[0])
    assert extract(TEXTS[1], truncation=True, max_length=length) == extract("milk") != whole
    with pytest.raises(ValueError, match="truncation is off"):
        extract(TEXTS[1], truncation=False, max_length=length)


@pytest.mark.slow
def test_compile_reaches_both_encode_methods(retriever):
    model, tokenizer = retriever
    encoders, runs = (model.encode_questions, model.encode_passages), []
    expected = [encode(TEXTS, tokenizer) for encode in encoders]
    model.compile(backend=lambda graph, _: lambda *inputs: runs.append(graph) or graph(*inputs))
    for encode, vectors in zip(encoders, expected):
        runs.clear()
        close(encode(TEXTS, tokenizer), vectors)
        assert runs


def test_embeddings_can_stand_in_for_ids(retriever):
    model, _ = retriever
    embeddings = {
        "questions_inputs_embeds": model.get_input_embeddings()(INPUTS["questions_input_ids"]),
        "ctx_inputs_embeds": model.tower("passage").get_input_embeddings()(INPUTS["ctx_input_ids"]),
    }
    close(model(**embeddings).q2c_scores, model(**INPUTS).q2c_scores)
    with pytest.raises(ValueError, match="either questions_input_ids"):
        model(**INPUTS, **embeddings)
    with pytest.raises(TypeError, match="encode_questions"):
        model(input_ids=IDS[0])


def test_hidden_states_and_attentions():
    model = build("tiny", pooler_type="cls", normalize=False, use_biencoder=True).model
    model.set_attn_implementation("eager")
    output = model(**INPUTS, output_hidden_states=True, output_attentions=True)
    close(output.question_hidden_states[-1][:, 0], output.question_embeddings)
    close(output.ctx_hidden_states[-1][:, 0], output.ctx_embeddings)
    assert [layer.shape for layer in output.question_attentions + output.ctx_attentions] == (
        [(4, 2, 5, 5)] * 2 + [(8, 2, 5, 5)] * 2
    )
    model.config.output_hidden_states = True
    close(model(**INPUTS, return_dict=False)[5], output.ctx_hidden_states)


@pytest.mark.parametrize("two_towers", [False, True])
def test_a_resized_vocabulary_is_saved(two_towers, tmp_path):
    model = build("tiny", use_biencoder=two_towers).model
    before = model(**INPUTS).q2c_scores
    assert model.resize_token_embeddings(300, mean_resizing=False) is model.get_input_embeddings()
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    close(loaded(**INPUTS).q2c_scores, before)
    assert loaded(IDS[:1, 0] * 0 + 299, ctx_input_ids=IDS[:1] * 0 + 299).q2c_scores.isfinite().all()
    table = torch.nn.Embedding(300, 32)
    if two_towers:
        with pytest.raises(ValueError, match="each tower"):
            model.set_input_embeddings(table)
    else:
        model.set_input_embeddings(table)
        assert model.tower("passage").get_input_embeddings() is table


@pytest.mark.slow
def test_trainer_trains_evaluates_and_predicts(retriever, tmp_path):
    def collate(rows):
        return {name: torch.stack([row[name] for row in rows]) for name in INPUTS} | {"return_loss": True}

    model, _ = retriever
    rows = [{name: tensor[row] for name, tensor in INPUTS.items()} for row in range(4)]
    expected = model(**INPUTS, return_loss=True)
    pytest.importorskip("accelerate")
    arguments = TrainingArguments(
        tmp_path, max_steps=5, learning_rate=1e-3, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True
    )
    trainer = Trainer(model, arguments, collate, train_dataset=rows, eval_dataset=rows)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.loss.item(), abs=1e-4)
    close(torch.tensor(trainer.predict(rows).predictions[0]), expected.q2c_scores)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < expected.loss.item()


def test_gradient_checkpointing_gives_the_same_gradients(retriever):
    model, gradients, calls = retriever[0].train(), [], []
    model.ctx_encoder.encoder.layer[0].attention.register_forward_hook(lambda *_: calls.append(None))
    for _ in range(2):
        torch.manual_seed(0)
        model.zero_grad()
        model(**INPUTS, return_loss=True).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
        model.gradient_checkpointing_enable()
    close(*gradients)
    assert len(calls) == 3  # the second pass ran the layer twice


@pytest.mark.parametrize("task_type", [None, "FEATURE_EXTRACTION"])
def test_every_lora_adapter_learns_and_merges(task_type):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    model, tokenizer, _ = build("tiny", use_biencoder=True, pooler_type="ffn_pooler", projection_dim=16)
    settings = peft.LoraConfig(target_modules="all-linear", task_type=task_type, init_lora_weights=False)
    plain = randomise(model).encode_passages(TEXTS, tokenizer)
    adapted = peft.get_peft_model(model, settings).eval()
    adapted(**INPUTS, return_loss=True).loss.backward()
    trained = {name: parameter for name, parameter in adapted.named_parameters() if parameter.requires_grad}
    assert any("encode_proj" in name for name in trained) and all(p.grad.any() for p in trained.values())
    vectors = adapted.encode_passages(TEXTS, tokenizer)
    assert (vectors - plain).abs().max() > 0.01
    close(adapted.merge_and_unload().encode_passages(TEXTS, tokenizer), vectors)


def test_dtype_and_device_map(retriever, tmp_path):
    pytest.importorskip("accelerate")
    model, tokenizer = retriever
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, trust_remote_code=True, dtype=torch.bfloat16, device_map="auto")
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.bfloat16}
    close(loaded.encode_passages(TEXTS, tokenizer), model.encode_passages(TEXTS, tokenizer), 0.03)


def test_a_config_of_format_1_is_read_and_a_newer_one_is_refused():
    assert DPRConfig(format_version=1).to_dict() == DPRConfig().to_dict()
    with pytest.raises(ValueError, match="newer than this code"):
        DPRConfig(format_version=3)
