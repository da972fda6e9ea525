import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from support import close, randomise
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel

from triptych.hub.encoders import offline_tokenizer
from triptych.retrieval.sentence_folders import _pooler_type

SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
QUESTION, TITLE, TEXT = "bees?", "Honey", "Bees make it."
TO_CEREBRAS = [
    ("embeddings.word_embeddings", "embedding_layer.word_embeddings"),
    ("embeddings.position_embeddings", "embedding_layer.position_embeddings.embed"),
    ("embeddings.token_type_embeddings", "embedding_layer.segment_embeddings"),
    ("embeddings.LayerNorm", "embed_ln_f"),
    ("encoder.layer.", "transformer_encoder.layers."),
    *((f"attention.self.{name}", f"self_attn.proj_{name[0]}_dense_layer") for name in ("query", "key", "value")),
    ("attention.output.dense", "self_attn.proj_output_dense_layer"),
    ("attention.output.LayerNorm", "norm1"),
    ("intermediate.dense", "ffn.ffn.0.linear_layer"),
    ("output.dense", "ffn.ffn.1.linear_layer"),
    ("output.LayerNorm", "norm2"),
    ("pooler.dense", "pooler.pooler.ffn.0.linear_layer"),
]


@pytest.fixture
def bert(tmp_path):
    BertConfig(**SIZES).save_pretrained(tmp_path / "bert")
    offline_tokenizer().save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


def assert_same_vectors(folder, question_tower, passage_tower, passage=(TITLE, TEXT)):
    """By default a tower reads `[CLS] title [SEP] text [SEP]`, with all token types zero."""
    model, tokenizer = (auto.from_pretrained(folder, trust_remote_code=True) for auto in (AutoModel, AutoTokenizer))
    ids = [tokenizer(*texts, return_tensors="pt").input_ids for texts in ([QUESTION], passage)]
    close(model.encode_questions([QUESTION], tokenizer), question_tower(ids[0]))
    close(model.encode_passages([{"title": TITLE, "text": TEXT}], tokenizer), passage_tower(ids[1]))


@pytest.mark.parametrize("projection", [0, 16])
def test_a_pair_saved_by_transformers_own_classes(projection, cli, tmp_path):
    config = transformers.DPRConfig(**SIZES, projection_dim=projection)
    kinds = (transformers.DPRQuestionEncoder, transformers.DPRContextEncoder)
    towers = [randomise(kind(config), seed=seed).eval() for seed, kind in enumerate(kinds)]
    for tower, name in zip(towers, "qc"):
        tower.save_pretrained(tmp_path / name)
        offline_tokenizer().save_pretrained(tmp_path / name)
    for name, licence in zip("qc", ("mit", "cc-by-nc-4.0")):
        (tmp_path / name / "README.md").write_text(f"---\nlicense: {licence}\nbase_model: team/{name}\n---\n")
    assert cli("dpr", "import", tmp_path / "q", tmp_path / "out", "--context", tmp_path / "c")[0] == 0
    card = ModelCard.load(tmp_path / "out/README.md").data
    assert (card.license, card.base_model) == ("cc-by-nc-4.0", ["team/q", "team/c"])
    assert_same_vectors(tmp_path / "out", *(lambda ids, tower=tower: tower(ids).pooler_output for tower in towers))
    assert "swapped" in cli("dpr", "import", tmp_path / "c", tmp_path / "no", "--context", tmp_path / "q")[2]


def test_a_facebook_file(bert, cli, tmp_path, each_device):
    towers = {name: randomise(BertModel(BertConfig(**SIZES))).eval() for name in ("question_model", "ctx_model")}
    stored = {"model_dict": torch.nn.ModuleDict(towers).state_dict(), "encoder_params": {"sequence_length": 256}}
    torch.save(stored, tmp_path / "dpr.cp")
    assert cli("dpr", "import", tmp_path / "dpr.cp", tmp_path / "out", "--encoder", bert)[0] == 0
    assert_same_vectors(tmp_path / "out", *(lambda ids, t=t: t(ids).last_hidden_state[:, 0] for t in towers.values()))


@pytest.mark.parametrize("old", [False, True])
def test_a_cerebras_file(old, bert, cli, tmp_path):
    config = BertConfig(**SIZES, layer_norm_eps=1e-5)
    towers = {name: randomise(BertModel(config)).eval() for name in ("question_encoder", "ctx_encoder")}
    tensors = {}
    for name, tensor in torch.nn.ModuleDict(towers).state_dict().items():
        for ours, theirs in TO_CEREBRAS:
            name = name.replace(ours, theirs)
        tensors[name.replace(".embed.", ".") if old else f"model.{name}"] = tensor
    for tower in towers.values():
        tower.pooler.activation = torch.nn.GELU()
    torch.save({"model": tensors}, tmp_path / "dpr.pt")
    (tmp_path / "params.yaml").write_text("trainer: {init: {model: {q_encoder: {num_heads: 4}}}}")
    command = ("dpr", "import", tmp_path / "dpr.pt", tmp_path / "out", "--encoder", bert)
    assert "--params" in cli(*command)[2]
    assert cli(*command, "--params", tmp_path / "params.yaml")[0] == 0
    originals = (lambda ids, tower=tower: tower(ids).pooler_output for tower in towers.values())
    assert_same_vectors(tmp_path / "out", *originals, passage=[f"{TITLE} {TEXT}"])
    torch.save({"model": tensors | {"ctx_encoder.position_embed_helper.slopes": torch.ones(4)}}, tmp_path / "dpr.pt")
    assert "ALiBi" in cli(*command, "--overwrite", "--params", tmp_path / "params.yaml")[2]


def test_leaving_the_prompt_out_of_the_pooling_matters_only_where_there_is_one():
    pooling = {"pooling_mode_cls_token": True, "include_prompt": False}
    assert _pooler_type(pooling, "encoder", has_prompts=False) == "cls"
    with pytest.raises(ValueError, match="pools in a way that DPR cannot"):
        _pooler_type(pooling, "encoder", has_prompts=True)
