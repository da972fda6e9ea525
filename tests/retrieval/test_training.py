import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import close, edit_json, read_json, with_prefix, write_lines
from transformers import AutoConfig, AutoModel

from triptych.dpr.modeling_dpr import DPRModel
from triptych.hub.checkpoints import load
from triptych.hub.encoders import offline_tokenizer
from triptych.options import RunOptions
from triptych.retrieval import contrastive
from triptych.retrieval.contrastive import Triple, backpropagate, make_batch
from triptych.retrieval.index.encoders import SIDES
from triptych.retrieval.index.graph_towers import GraphTower
from triptych.retrieval.kind import DPR
from triptych.retrieval.presets import build
from triptych.retrieval.settings import Recipe
from triptych.retrieval.training import RetrievalTrainer, train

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


@pytest.mark.slow
def test_mine_train_and_eval(tiny, beir, cli, tmp_path):
    mined, out = tmp_path / "mined.jsonl", tmp_path / "out"
    status, _, err = cli("dpr", "mine", tiny["dpr"], beir, "--out", mined, "--negatives", 20)
    assert status == 0 and "12 of 12 questions have fewer than 20" in err
    flags = ("--towers", 2, "--max-steps", 60, "--learning-rate", 3e-3, "--negatives", 12, "--eval", beir)
    status, _, err = cli("dpr", "train", mined, "--from", tiny["dpr"], "--out", out, *flags)
    assert status == 0 and "12 of 12 pairs have fewer than 12 hard negatives" in err
    (out / "trained_rows.json").unlink()  # to see whether it has learnt these very questions
    before, after = (
        json.loads(cli("dpr", "eval", model, beir, "--json", "--no-hybrid")[1]) for model in (tiny["dpr"], out)
    )
    assert before["nDCG@10"] < 0.6 and after["nDCG@10"] > 0.95 and after["questions"] == 12
    assert after["bm25"]["nDCG@10"] == 0
    assert json.loads(cli("dpr", "eval", out, beir, "--json", "--ignore-identical-ids")[1])["nDCG@10"] == 0
    assert not ModelCard.load(out / "README.md").data.eval_results  # every question was trained on
    cli("dpr", "eval", tiny["dpr"], beir, "--run", tmp_path / "run")
    compared = json.loads(cli("dpr", "eval", out, beir, "--json", "--compare", tmp_path / "run")[1])["compared"]
    assert compared["MAP"] == before["MAP"]


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_saved_prefix_gives_the_same_tokens_in_training_indexing_and_search(tiny, cli, tmp_path, monkeypatch):
    folder, seen, embed = shutil.copytree(tiny["dpr"], tmp_path / "start"), [], DPRModel.embed
    edit_json(folder / "config.json", question_prefix="ask: ")

    def recording(model, side, ids, mask):
        seen[-1].update(tuple(row[keep.bool()].tolist()) for row, keep in zip(ids, mask))
        return embed(model, side, ids, mask)

    def recording_graphs(tower, rows, call=GraphTower.__call__):
        seen[-1].update(map(tuple, rows))
        return call(tower, rows)

    monkeypatch.setattr(DPRModel, "embed", recording)
    monkeypatch.setattr(GraphTower, "__call__", recording_graphs)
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
    question, *passages = (tuple(tokenizer(text).input_ids) for text in ("ask: bees?", "read: honey", "read: milk"))
    assert seen[0] == {question, *passages}
    # Indexing and search also encode a few fixed texts, to learn the model's scale of scores.
    assert set(passages) <= seen[1] and question in seen[2]


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        (None, "does not exist"),
        ("", "has no passages"),
        ('{"text": "honey"}\n{"text": \n', "line 2"),
        ('{"id": 1, "text": "honey"}\n{"id": 1, "text": "milk"}\n', "earlier, different document"),
        ('{"text": "wool"}\n', "lacks 1 of the 1 relevant passages"),
    ],
)
def test_a_faulty_corpus_to_evaluate_on_stops_before_training(corpus, message, tiny, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(RetrievalTrainer, "fit", lambda _: pytest.fail("training began"))
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"query": "bees?", "pos": "honey", "neg": "milk"}])
    if corpus is not None:
        (tmp_path / "corpus.jsonl").write_text(corpus)
    flags = ("--from", tiny["dpr"], "--out", tmp_path / "out", "--eval", pairs, "--corpus", tmp_path / "corpus.jsonl")
    status, _, err = cli("dpr", "train", pairs, *flags)
    assert status == 1 and message in err and not list(tmp_path.glob("out*"))


@pytest.mark.slow
def test_a_run_that_diverges_saves_nothing(tiny, beir, cli, tmp_path):
    flags = ("--from", tiny["dpr"], "--out", tmp_path / "out", "--learning-rate", 1e30, "--max-steps", 1)
    status, _, err = cli("dpr", "train", beir, *flags)
    assert status == 1 and "not finite" in err and not (tmp_path / "out").exists()


def test_a_model_without_a_pooler_can_go_on_with_one(tiny, beir, cli, tmp_path):
    flags = ("--from", tiny["dpr"], "--out", tmp_path / "out", "--towers", 2, "--max-steps", 1)
    assert cli("dpr", "train", beir, *flags, "--pooler", "ffn_pooler")[0] == 0
    model = load(DPR, tmp_path / "out").model
    assert all(0 < (model.tower(side).pooler.dense.weight - torch.eye(32)).abs().max() < 1e-3 for side in SIDES)


def sentence_encoder(folder, model_type):
    """A sentence-transformers folder with no Normalize module."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    AutoModel.from_config(AutoConfig.for_model(model_type, vocab_size=260, **sizes)).save_pretrained(folder)
    offline_tokenizer().save_pretrained(folder)
    (folder / "modules.json").write_text('[{"type": "Transformer", "path": ""}]')
    return folder


@pytest.mark.slow
def test_an_encoder_without_a_fused_attention_kernel_is_trained_and_saved(beir, tmp_path):
    encoder = str(sentence_encoder(tmp_path / "encoder", "mpnet"))
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"query": "bees?", "pos": "honey", "neg": "milk"}])
    assert (
        train(pairs, tmp_path / "out", encoder=encoder, eval_data=beir, run=RunOptions(max_steps=1))["recall@100"] == 1
    )


@pytest.mark.slow
def test_an_unfinished_run_keeps_the_scoring_that_it_began_with(beir, cli, tmp_path, monkeypatch):
    encoder, step = sentence_encoder(tmp_path / "encoder", "bert"), RetrievalTrainer.training_step
    flags = ("--encoder", encoder, "--out", tmp_path / "out", "--max-steps", 3, "--checkpoint-minutes", 1e-9)

    def interrupted(trainer, *arguments):
        if trainer.clock.step == 2:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr("triptych.retrieval.sentence_folders._scoring", lambda *_: {})
        patch.setattr(RetrievalTrainer, "training_step", interrupted)
        assert cli("dpr", "train", beir, *flags)[0] == 130
    assert "Resuming at step 2" in cli("dpr", "train", beir, *flags)[2]
    assert not read_json(tmp_path / "out" / "config.json")["normalize"]


def test_the_passage_that_holds_a_positive_is_not_mined_as_its_negative(tiny, cli, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/bees.md").write_text("# Bees\n\nBees make honey.\n\nThey live in hives.\n")
    (tmp_path / "docs/cows.txt").write_text("Cows give milk.")
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"query": "bees?", "pos": "Bees make honey."}])
    assert cli("dpr", "mine", tiny["dpr"], pairs, "--corpus", tmp_path / "docs", "--out", tmp_path / "mined")[0] == 0
    assert read_json(tmp_path / "mined")["neg"] == [{"title": "cows", "text": "Cows give milk."}]


@pytest.mark.slow
def test_figures_leave_out_the_questions_of_this_run_and_of_earlier_ones(tiny, cli, tmp_path):
    def pairs(name, *questions):
        return write_lines(tmp_path / name, [{"query": text, "pos": f"on {text}", "neg": "milk"} for text in questions])

    first, second, run = tmp_path / "first", tmp_path / "second", RunOptions(max_steps=1)
    bees, asked = pairs("bees.jsonl", "Do bees sting?"), pairs("asked.jsonl", "do  BEES sting", "cows?", "ants?")
    assert train(bees, first, start=tiny["dpr"], eval_data=bees, run=run) == {"questions": 0, "trained_on": 1}
    assert not ModelCard.load(first / "README.md").data.eval_results
    figures = train(pairs("cows.jsonl", "cows?"), second, start=first, eval_data=asked, run=run)
    assert (figures["questions"], figures["trained_on"]) == (1, 2)
    card = ModelCard.load(second / "README.md")
    assert "leave out 2 questions" in card.text
    assert {result.metric_type: result.metric_value for result in card.data.eval_results}["MRR"] == round(
        figures["MRR"], 4
    )
    assert (
        json.loads(cli("dpr", "eval", second, asked, "--json", "--no-hybrid", "--run", tmp_path / "run")[1]) == figures
    )
    assert {line.split()[0] for line in (tmp_path / "run").read_text().splitlines()} == {"1", "2", "3"}
    assert json.loads(cli("dpr", "eval", second, bees, "--json")[1]) == {"questions": 0, "trained_on": 1}
