import json

import pytest
import torch
from support import randomise
from transformers import BertConfig, BertForSequenceClassification, BertModel

from triptych.hub.encoders import offline_tokenizer
from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index


def cross_encoder(folder, labels=1, model_class=BertForSequenceClassification):
    tokenizer = offline_tokenizer()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(tokenizer), max_position_embeddings=32, num_labels=labels, **sizes)
    model = randomise(model_class(config).eval(), scale=0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.fixture
def folder(tiny, beir, tmp_path):
    build_index(tiny["dpr"], beir, tmp_path / "index")
    return tmp_path / "index"


@pytest.mark.parametrize("labels", [1, 2])
def test_the_best_hits_get_the_cross_encoders_scores(labels, folder, tmp_path):
    model, tokenizer = cross_encoder(tmp_path / "cross", labels)
    first = [hit.passage for hit in Index(folder).search("fruit", k=12)]
    logits = {
        passage: model(**tokenizer("fruit", passage.text, return_tensors="pt")).logits[0] for passage in first[:8]
    }
    expected = {passage: (row[0] if labels == 1 else row[1] - row[0]).item() for passage, row in logits.items()}
    with Index(folder, rerank=tmp_path / "cross", rerank_depth=8) as index:
        hits = index.search("fruit", k=12)
        assert {hit.passage: hit.score for hit in hits[:8]} == pytest.approx(expected, abs=1e-4)
        assert [hit.passage for hit in hits[8:]] == first[8:] and [hit.passage for hit in hits] != first
        assert hits == sorted(hits, key=lambda hit: -hit.score)
        assert index.search("fruit", k=2) == hits[:2]
        assert index.search("") == [] and len(next(index.search_all(["long " * 10_000], truncate=True))) == 10


def test_search_and_eval_rerank_alike(tiny, beir, folder, cli, tmp_path):
    cross_encoder(tmp_path / "cross")
    flags = ("--rerank", tmp_path / "cross", "--rerank-depth", 5, "--hybrid", "--json")
    figures = json.loads(cli("dpr", "eval", tiny["dpr"], beir, "--run", tmp_path / "run", *flags)[1])
    assert figures["MRR"] != figures["vectors"]["MRR"]
    measured = [line.split()[2] for line in (tmp_path / "run").read_text().splitlines() if line.startswith("0 ")]
    assert [hit["id"] for hit in json.loads(cli("dpr", "search", folder, "brick", *flags)[1])] == measured[:10]


def test_a_model_that_is_no_cross_encoder_is_refused(tiny, folder, cli, tmp_path):
    cross_encoder(tmp_path / "encoder", model_class=BertModel)
    cross_encoder(tmp_path / "three", labels=3)
    for name, message in (
        (tmp_path / "encoder", "such as classifier"),
        (tmp_path / "three", "3 classes"),
        (tiny["dpr"], "is not a cross-encoder"),
        (tmp_path / "nothing", "no such folder"),
    ):
        status, out, err = cli("dpr", "search", folder, "fruit", "--rerank", name)
        assert (status, out) == (1, "") and message in err
