import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import close, edit_json, with_prefix, write_lines

from triptych.catalog import DPR
from triptych.dpr.modeling_dpr import DPRModel
from triptych.hub.checkpoints import load
from triptych.options import RunOptions
from triptych.retrieval import contrastive
from triptych.retrieval.contrastive import Triple, backpropagate, make_batch
from triptych.retrieval.data.pairs import Question
from triptych.retrieval.evaluation import ranking_metrics
from triptych.retrieval.presets import build
from triptych.retrieval.settings import Recipe
from triptych.retrieval.training import train

TRIPLES = [
    Triple("bees?", "honey", ["milk", "wool and more wool"], {"honey"}),
    Triple("hives?", "honey", [], {"honey", "wool and more wool"}),
    Triple("and what of cows?", "milk", ["honey"], {"milk"}),
]


def batch_for(model, tokenizer):
    return make_batch(TRIPLES, lambda texts, side: model.tokenize(texts, tokenizer, side).rows)


@pytest.mark.parametrize("mutual", [False, True])
def test_a_questions_other_positives_are_not_its_negatives(mutual):
    model, tokenizer, _ = build("tiny", mutual_information=mutual)
    questions = model.encode_questions([triple.question for triple in TRIPLES], tokenizer)
    scores = questions @ model.encode_passages(["honey", "milk", "wool and more wool"], tokenizer).T / 0.05

    def loss(*pairs):
        return -torch.stack([scores[pair] for pair in pairs]).log_softmax(0)[0]

    forward = (loss((0, 0), (0, 1), (0, 2)) + loss((1, 0), (1, 1)) + loss((2, 1), (2, 0), (2, 0), (2, 2))) / 3
    backward = (loss((0, 0), (2, 0)) + loss((1, 0), (2, 0)) + loss((2, 1), (0, 1), (1, 1))) / 3
    close(backpropagate(model, batch_for(model, tokenizer)), (4 * forward + 3 * backward) / 7 if mutual else forward)


@pytest.mark.parametrize("dropout", [False, True])
def test_gradient_caching_gives_the_gradients_of_one_big_batch(dropout, monkeypatch):
    model, tokenizer, _ = build("tiny", use_biencoder=True, question_prefix="ask: ", mutual_information=True)
    gradients = []
    for caching in (False, True):
        # Dropout's masks follow a piece's shape, so with it on, both sides cut the batch alike.
        monkeypatch.setattr(contrastive, "BATCH_TOKENS", 24 if caching or dropout else 10_000)
        torch.manual_seed(0)
        model.train(dropout).zero_grad()
        backpropagate(model, batch_for(model, tokenizer), caching)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert gradients[0].norm() > 1
    close(*gradients)


def test_mine_train_and_eval(tiny, beir, cli, tmp_path):
    mined, out = tmp_path / "mined.jsonl", tmp_path / "out"
    status, _, err = cli("dpr", "mine", tiny["dpr"], beir, "--out", mined, "--negatives", 20)
    assert status == 0 and "12 of 12 questions have fewer than 20" in err
    flags = ("--towers", 2, "--max-steps", 60, "--learning-rate", 3e-3, "--negatives", 12, "--eval", beir)
    status, _, err = cli("dpr", "train", mined, "--from", tiny["dpr"], "--out", out, *flags)
    assert status == 0 and "12 of 12 pairs have fewer than 12 hard negatives" in err
    before, after = (json.loads(cli("dpr", "eval", model, beir, "--json")[1]) for model in (tiny["dpr"], out))
    assert before["nDCG@10"] < 0.6 and after["nDCG@10"] > 0.95 and after["questions"] == 12
    assert after["bm25"]["nDCG@10"] == 0
    assert json.loads(cli("dpr", "eval", out, beir, "--json", "--ignore-identical-ids")[1])["nDCG@10"] == 0
    stated = {result.metric_type: result.metric_value for result in ModelCard.load(out / "README.md").data.eval_results}
    assert stated["nDCG@10"] == round(after["nDCG@10"], 4)
    assert cli("check", out)[0] == 0
    cli("dpr", "eval", tiny["dpr"], beir, "--run", tmp_path / "run")
    compared = json.loads(cli("dpr", "eval", out, beir, "--json", "--compare", tmp_path / "run")[1])["compared"]
    assert compared["MAP"] == before["MAP"]


def test_mining_keeps_to_its_window_and_margin(tiny, beir, cli, tmp_path):
    def mined(*flags):
        assert cli("dpr", "mine", tiny["dpr"], beir, "--out", tmp_path / "mined", "--overwrite", *flags)[0] == 0
        return [json.loads(line) for line in (tmp_path / "mined").read_text().splitlines()]

    everything = mined()
    assert all(row["neg"][0] == row["query"] and row["pos"][0] not in row["neg"] for row in everything)
    assert [row["neg"] for row in mined("--min-rank", 2, "--max-rank", 4)] == [row["neg"][1:4] for row in everything]
    model, tokenizer, _ = load(DPR, tiny["dpr"])
    for whole, row in zip(everything, mined("--margin", 0.01)):
        vectors = model.encode_passages(whole["pos"] + whole["neg"], tokenizer)
        positive, *scores = (model.encode_questions(row["query"], tokenizer) @ vectors.T)[0]
        assert row["neg"] == [text for text, score in zip(whole["neg"], scores) if score <= positive - 0.01]


def test_answer_accuracy_reads_the_text_and_not_the_title(tiny, cli, tmp_path):
    (tmp_path / "passages.tsv").write_text("id\ttext\ttitle\n1\tbees make honey\tMilk\n")
    (tmp_path / "questions.tsv").write_text("bees make?\t['Honey']\nbees drink?\t['milk']\n")
    out = cli("dpr", "eval", tiny["dpr"], tmp_path / "questions.tsv", "--corpus", tmp_path / "passages.tsv", "--json")[
        1
    ]
    assert json.loads(out)["answer@1"] == json.loads(out)["bm25"]["answer@100"] == 0.5


def test_metrics_are_trec_evals():
    """trec_eval breaks a tie by descending document id, so the first question's order is c, b, a."""
    questions = [
        Question("tied", "", grades={"a": 2, "b": 1, "c": 0}),
        Question("missed", "", grades={"a": 1}),
        Question("unjudged", ""),
    ]
    metrics = ranking_metrics(questions, {"tied": {"a": 1.0, "b": 1.0, "c": 1.0}, "unjudged": {"a": 1.0}, "missed": {}})
    second = 1 / 1.5849625
    expected = {"MRR": 1 / 2, "MAP": (1 / 2 + 2 / 3) / 2, "nDCG@10": (second + 1) / (2 + second), "recall@10": 1}
    assert {name: 2 * metrics[name] for name in expected} == pytest.approx(expected)


def test_one_tower_trains_as_one_until_it_is_split(tiny, beir, tmp_path):
    def towers(name, **recipe):
        run = RunOptions(max_steps=6, learning_rate=1e-3, mixed_precision=False)
        train(beir, tmp_path / name, start=tiny["dpr"], recipe=Recipe(**recipe), run=run)
        tensors = load_file(tmp_path / name / "model.safetensors")
        return [
            with_prefix(tensors, f"{tower}.embeddings.")["word_embeddings.weight"]
            for tower in ("question_encoder", "ctx_encoder")
        ]

    assert torch.equal(*towers("late", split_at=0.99))
    assert not torch.equal(*towers("early", split_at=0.5))


def test_a_saved_prefix_gives_the_same_tokens_in_training_indexing_and_search(tiny, cli, tmp_path, monkeypatch):
    folder, seen, embed = shutil.copytree(tiny["dpr"], tmp_path / "start"), [], DPRModel.embed
    edit_json(folder / "config.json", question_prefix="ask: ")

    def recording(model, side, ids, mask):
        seen[-1].update(tuple(row[keep.bool()].tolist()) for row, keep in zip(ids, mask))
        return embed(model, side, ids, mask)

    monkeypatch.setattr(DPRModel, "embed", recording)
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"query": "bees?", "pos": "honey", "neg": "milk"}])
    passages = write_lines(tmp_path / "corpus.jsonl", [{"text": "honey"}, {"text": "milk"}])
    for command in (
        ("train", pairs, "--from", folder, "--out", tmp_path / "out", "--passage-prefix", "read: "),
        ("index", tmp_path / "out", passages, "--out", tmp_path / "index"),
        ("search", tmp_path / "index", "bees?"),
    ):
        seen.append(set())
        assert cli("dpr", *command)[0] == 0
    tokenizer = build("tiny").tokenizer
    assert (
        seen[0]
        == seen[1] | seen[2]
        == {tuple(tokenizer(t).input_ids) for t in ("ask: bees?", "read: honey", "read: milk")}
    )
