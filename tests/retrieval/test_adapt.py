import json
import random

import pytest
import torch
from safetensors.torch import load_file
from support import close, read_json, write_lines

from triptych.errors import UserError
from triptych.hub.checkpoints import load
from triptych.initialising import initialise
from triptych.options import RunOptions
from triptych.retrieval.adapting import adapt
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.evaluation import evaluate
from triptych.retrieval.indexing import build_index
from triptych.retrieval.kind import DPR
from triptych.retrieval.questions.made_up import made_up_questions
from triptych.retrieval.settings import Adapting, Sources
from triptych.retrieval.token_table import TableTrainer

QUICK = {"adapting": Adapting(size=64), "run": RunOptions(max_steps=8)}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The tiny tokenizer reads letters, so each document has four letters of its own among many common ones."""
    folder, draw = tmp_path_factory.mktemp("library"), random.Random(0)
    (folder / "qrels").mkdir()
    own = [draw.sample("bcdfghjklmnpqrstvwxyz0123456789", 4) for _ in range(30)]

    def sentence(letters):
        return " ".join(draw.sample([*letters, *draw.choices("aeiou", k=8)], 12)) + "."

    texts = [" ".join(sentence(letters) for _ in range(4)) for letters in own]
    write_lines(folder / "corpus.jsonl", ({"_id": f"d{n}", "text": text} for n, text in enumerate(texts)))
    write_lines(folder / "queries.jsonl", ({"_id": f"q{n}", "text": " ".join(one[:3])} for n, one in enumerate(own)))
    (folder / "qrels/test.tsv").write_text(
        "query-id\tcorpus-id\tscore\n" + "".join(f"q{n}\td{n}\t1\n" for n in range(30))
    )
    return folder


@pytest.fixture(scope="module")
def adapted(tiny, library, tmp_path_factory):
    out = tmp_path_factory.mktemp("adapted") / "model"
    return out, adapt(tiny["dpr"], library, out, eval_data=library, **QUICK)


@pytest.mark.slow
def test_it_retrieves_better_and_reports_what_eval_finds(tiny, library, adapted):
    out, figures = adapted
    assert figures["nDCG@10"] > figures["before"]["nDCG@10"] + 0.1
    assert evaluate(out, library, bm25=False, hybrid=False)["MAP"] == pytest.approx(figures["MAP"])
    assert evaluate(tiny["dpr"], library, bm25=False, hybrid=False)["MAP"] == pytest.approx(figures["before"]["MAP"])


def test_the_encoder_is_unchanged_and_vectors_keep_their_length(tiny, adapted):
    old, new = (load_file(folder / "model.safetensors") for folder in (tiny["dpr"], adapted[0]))
    assert new.pop("question_encoder.token_vectors.weight").shape[1] == 64
    close(new, old, 0)
    assert read_json(adapted[0] / "config.json")["format_version"] == 2
    model, tokenizer, _ = load(DPR, adapted[0])
    vectors = model.encode_passages(["b b c", "a much longer one, which pads the other"], tokenizer)
    close(vectors.norm(dim=1), torch.ones(2), 1e-5)
    model.resize_token_embeddings(len(tokenizer) + 2)
    close(model.encode_passages("b b c", tokenizer), vectors[:1], 1e-5)


@pytest.mark.slow
def test_an_index_stands_in_for_its_corpus_and_a_stopped_run_resumes(
    tiny, library, adapted, cli, tmp_path, monkeypatch
):
    build_index(tiny["dpr"], library, tmp_path / "index")
    flags = ("--out", tmp_path / "out", "--size", 64, "--max-steps", 8, "--checkpoint-minutes", 1e-9)
    with monkeypatch.context() as patch:
        next_batch = TableTrainer.next_batch
        patch.setattr(TableTrainer, "next_batch", lambda self: next_batch(self) if self.clock.step < 3 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cli("dpr", "adapt", tiny["dpr"], tmp_path / "index", *flags)
    status, _, errors = cli("dpr", "adapt", tiny["dpr"], tmp_path / "index", *flags)
    assert status == 0 and "Resuming at step 3" in errors
    close(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "out", adapted[0])), 1e-4)


@pytest.mark.slow
def test_token_vectors_that_do_not_help_are_left_out(tiny, library, tmp_path, caplog):
    too_little = Adapting(size=64, weight=1e-12)
    figures = adapt(tiny["dpr"], library, tmp_path / "out", eval_data=library, **QUICK | {"adapting": too_little})
    assert "saved as it was" in caplog.text and figures["MAP"] == figures["before"]["MAP"]
    close(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "out", tiny["dpr"])), 0)


@pytest.mark.slow
def test_questions_that_the_model_was_trained_on_are_not_measured(tiny, library, cli, tmp_path):
    flags = ("--split", "test", "--from", tiny["dpr"], "--out", tmp_path / "tuned", "--max-steps", 1)
    assert cli("dpr", "train", library, *flags)[0] == 0
    figures = adapt(tmp_path / "tuned", library, tmp_path / "out", eval_data=library, **QUICK)
    assert figures == {"questions": 0, "trained_on": 30}
    assert read_json(tmp_path / "out/trained_rows.json") == read_json(tmp_path / "tuned/trained_rows.json")


def test_it_learns_from_the_passages_that_rows_are_cut_into(tiny, library, tmp_path):
    adapt(tiny["dpr"], library, tmp_path / "out", sources=Sources(cut_rows=True, passage_characters=25), **QUICK)
    assert "Trained on 120 passages" in (tmp_path / "out/README.md").read_text(encoding="utf-8")


def test_what_it_cannot_use_is_refused(tiny, library, adapted, beir, tmp_path):
    build_index(initialise("dpr", tmp_path / "other", preset="tiny", seed=1), library, tmp_path / "index")
    for model, corpus, cause in (
        (adapted[0], library, "adapted already"),
        (tiny["dpr"], beir, "at least 3 passages"),
        (tiny["dpr"], tmp_path / "index", "another model"),
    ):
        with pytest.raises(UserError, match=cause):
            adapt(model, corpus, tmp_path / "out")


def test_questions_come_from_every_passage_even_without_spaces():
    texts = ["".join(chr(0x4E00 + 100 * number + at) for at in range(60)) for number in range(25)]
    found = made_up_questions([Passage(str(n), "", f"{text[:20]}。{text[20:]}") for n, text in enumerate(texts)], 25, 0)
    assert sorted(found.values()) == list(range(25))
    assert all(set(question) <= set(texts[place]) and len(question) <= 28 for question, place in found.items())


@pytest.mark.slow
def test_an_adapted_model_trains_exports_and_passes_check(library, adapted, beir, cli, tmp_path):
    assert (
        cli("dpr", "train", beir, "--from", adapted[0], "--towers", 2, "--max-steps", 2, "--out", tmp_path / "two")[0]
        == 0
    )
    assert json.loads(cli("dpr", "eval", tmp_path / "two", library, "--json")[1])["nDCG@10"] > 0.5
    assert cli("check", adapted[0])[0] == 0 and cli("export", adapted[0], tmp_path / "onnx")[0] == 0
