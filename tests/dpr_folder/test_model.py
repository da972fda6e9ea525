import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import GOLDENS, ROOT, close, edit_weights, read_json, with_prefix
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer

from triptych.dpr.modeling_dpr import DPRConfig, DPRModel

TINY = GOLDENS / "dpr" / "tiny"
CASES = load_file(TINY / "cases.safetensors")
INPUTS = with_prefix(CASES, "in.")
BERT = {"model_type": "bert", **read_json(TINY / "sizes.json")}


def weights(towers="bi", pooler="cls"):
    dropped = ["ctx_encoder."] * (towers == "uni") + [".pooler."] * (pooler != "ffn_pooler")
    return {k: v for k, v in load_file(TINY / "model.safetensors").items() if not any(part in k for part in dropped)}


def golden(towers="bi", pooler="cls", **fields):
    fields = {"use_biencoder": towers == "bi", "pooler_type": pooler, "mutual_information": True} | fields
    config = AutoConfig.from_pretrained(ROOT / "dpr", trust_remote_code=True, encoder=BERT, **fields)
    model = AutoModel.from_config(config, trust_remote_code=True).eval()
    model.load_state_dict(weights(towers, pooler), strict=True)
    return model


@pytest.mark.parametrize("towers", ["uni", "bi"])
@pytest.mark.parametrize("pooler", ["mean", "cls", "ffn_pooler"])
def test_goldens(towers, pooler, tmp_path):
    golden(towers, pooler).save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    close(dict(model(**INPUTS)), with_prefix(CASES, f"{towers}.{pooler}."))


def test_the_tuple_keeps_its_none():
    output = golden(mutual_information=False)(**INPUTS, return_dict=False)
    assert len(output) == 4 and output[1] is None
    close(output[3], CASES["bi.cls.ctx_embeddings"])


@pytest.mark.parametrize("mutual", [False, True])
def test_loss(mutual):
    output = golden(mutual_information=mutual, softmax_temperature=0.5)(**INPUTS, return_loss=True)
    forward = F.cross_entropy(CASES["bi.cls.q2c_scores"] / 0.5, torch.arange(4) * 3)
    reverse = F.cross_entropy(CASES["bi.cls.c2q_scores"] / 0.5, torch.arange(4))
    close(output[0], 0.75 * forward + 0.25 * reverse if mutual else forward)
    close(output.q2c_scores, CASES["bi.cls.q2c_scores"])


def test_an_empty_mask_pools_to_zero():
    inputs = INPUTS | {"questions_attention_mask": INPUTS["questions_attention_mask"] * 0}
    assert not golden(pooler="mean")(**inputs).question_embeddings.any()


def test_an_unknown_pooler_is_refused():
    with pytest.raises(ValueError, match="pooler_type"):
        AutoConfig.from_pretrained(ROOT / "dpr", trust_remote_code=True, pooler_type="max")


def assert_independent_copy(model):
    close(model.ctx_encoder.state_dict(), model.question_encoder.state_dict(), 0)
    pairs = zip(model.ctx_encoder.parameters(), model.question_encoder.parameters())
    assert all(one.data_ptr() != other.data_ptr() for one, other in pairs)
    close(model(**INPUTS).q2c_scores, CASES["uni.cls.q2c_scores"])


@pytest.mark.parametrize("assign", [False, True])
def test_one_tower_loads_into_two_inside_another_module(assign):
    outer = nn.ModuleDict({"retriever": golden()})
    tensors = {f"retriever.{name}": tensor for name, tensor in weights("uni").items()}
    names = list(tensors)
    outer.load_state_dict(tensors, assign=assign)
    assert list(tensors) == names
    assert_independent_copy(outer["retriever"])


def test_from_pretrained_copies_one_tower_into_two(tmp_path):
    golden("uni").save_pretrained(tmp_path)
    model, info = AutoModel.from_pretrained(
        tmp_path, trust_remote_code=True, use_biencoder=True, output_loading_info=True
    )
    assert not info["missing_keys"]
    assert_independent_copy(model)


def test_stray_keys_and_partial_towers_are_errors(tmp_path):
    with pytest.raises(RuntimeError, match="stray"):
        golden().load_state_dict(weights("uni") | {"stray": torch.zeros(1)})
    name = "ctx_encoder.embeddings.LayerNorm.bias"
    with pytest.raises(RuntimeError, match="partly"):
        golden().load_state_dict({k: v for k, v in weights().items() if k != name}, strict=False)
    golden().save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if k != name})
    with pytest.raises(ValueError, match=name):
        AutoModel.from_pretrained(tmp_path, trust_remote_code=True)


@pytest.mark.parametrize("model_type", ["roberta", "modernbert", "distilbert"])
@pytest.mark.parametrize("pooler", ["mean", "ffn_pooler"])
def test_other_encoders_as_the_passage_tower(model_type, pooler, tmp_path):
    other = BERT | {"model_type": model_type, "pad_token_id": 1, "max_position_embeddings": 40}
    other |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
    model = DPRModel(DPRConfig(encoder=BERT, ctx_encoder=other, pooler_type=pooler)).eval()
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    assert loaded.ctx_encoder.config.model_type == model_type
    assert loaded.length_limit("passage") == (38 if model_type == "roberta" else 40)
    close(loaded(**INPUTS).q2c_scores, model(**INPUTS).q2c_scores, 1e-6)


def test_text_gives_one_vector_each_in_order(tiny):
    model = AutoModel.from_pretrained(tiny["dpr"], trust_remote_code=True, passage_prefix="p: ", max_passage_length=40)
    tokenizer = AutoTokenizer.from_pretrained(tiny["dpr"], trust_remote_code=True)
    texts = ["short", "", "long " * 50, "a [SEP] 🙂"]
    together = model.encode_passages(texts, tokenizer)
    close(together, torch.cat([model.encode_passages(text, tokenizer) for text in texts]), 1e-5)
    close(
        model.encode_passages([{"title": "a", "text": "b"}], tokenizer), model.encode_questions(["p: a b"], tokenizer)
    )
    rows, cut = model.tokenize(texts, tokenizer, "passage")
    assert cut == 1 and len(rows[2]) == 40 and rows[3].count(tokenizer.sep_token_id) == 1
    assert model.encode_questions([], tokenizer).shape == (0, 32)
