"""Training never makes a retriever worse on the documents that it has not met."""

import random

import pytest
import torch
from safetensors.torch import load_file
from support import write_lines

from triptych.options import RunOptions
from triptych.retrieval.blending import Quality, keep_back, keep_best_blend, weights_of
from triptych.retrieval.contrastive import Triple
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.presets import build
from triptych.retrieval.settings import Recipe
from triptych.retrieval.training import train


@pytest.mark.parametrize("titles", [30, 1])
def test_what_is_kept_back_shares_no_document_and_no_question(titles):
    passages = {str(n): Passage(str(n), f"title {n % titles}", "") for n in range(90)}
    triples = [Triple(f"q{n}", str(n), [], {str(n)}) for n in range(90)]
    triples += [Triple(f"both {n}", str(own), [], {str(n), str(n + 1)}) for n in range(0, 20, 2) for own in (n, n + 1)]
    parts = keep_back(triples, passages, 0.3, seed=0)
    assert sum(map(len, parts)) == len(triples) and 15 < len(parts[1]) < 55
    keys = [lambda one: one.question, lambda one: one.positive, lambda one: passages[one.positive].title]
    for key in keys[: 3 if titles > 1 else 2]:
        assert set(map(key, parts[0])).isdisjoint(map(key, parts[1]))
    assert keep_back(triples[:9], passages, 0.3, seed=0) == (triples[:9], [])


def test_the_best_blend_is_left_in_the_model():
    class Peaked:
        def quality(self, checkpoint):
            return Quality(1.0, -abs(float(next(checkpoint.model.parameters()).mean()) - 0.7))

    checkpoint = build("tiny")
    old = {name: torch.zeros_like(tensor) for name, tensor in weights_of(checkpoint.model).items()}
    for parameter in checkpoint.model.parameters():
        parameter.data.fill_(1)
    assert "75%" in keep_best_blend(checkpoint, old, Peaked())
    assert all((parameter == 0.75).all() for parameter in checkpoint.model.parameters())


@pytest.mark.slow
def test_a_run_that_ruins_the_model_is_undone(tiny, tmp_path, caplog):
    def weights(folder):
        return load_file(folder / "model.safetensors")["question_encoder.embeddings.word_embeddings.weight"]

    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=8)) for _ in range(60)]
    pairs = write_lines(tmp_path / "pairs.jsonl", ({"query": word, "pos": f"{word}."} for word in words))
    good, ruinous = tmp_path / "good", RunOptions(max_steps=3, learning_rate=1.0)
    train(pairs, good, start=tiny["dpr"], run=RunOptions(max_steps=1))
    train(pairs, tmp_path / "checked", start=good, run=ruinous)
    train(pairs, tmp_path / "unchecked", start=good, run=ruinous, recipe=Recipe(holdout=0))
    assert torch.equal(weights(tmp_path / "checked"), weights(good)) and "saved as they were" in caplog.text
    assert not torch.equal(weights(tmp_path / "unchecked"), weights(good))
