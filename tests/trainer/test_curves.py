"""What a run measures on the way, and keeps."""

import json
import re
from types import SimpleNamespace

import datasets
import pytest
import torch
from support import close, write_lines

from triptych.errors import UserError
from triptych.hub import checkpoints
from triptych.hub.cards import read_card
from triptych.options import RunOptions
from triptych.retrieval import training
from triptych.retrieval.kind import DPR
from triptych.retrieval.settings import Recipe, Sources
from triptych.trainer import clocked_trainer, curves
from triptych.trainer.clock import Clock
from triptych.trainer.workspace import Workspace


@pytest.mark.parametrize("cost", [0.01, 1, 8])
def test_measuring_takes_under_a_tenth_of_a_run_and_none_of_its_minutes(cost, monkeypatch):
    seconds, measured = [0.0], []

    def eval_figures():
        seconds[0] += cost
        measured.append(clock.step)
        return {}

    monkeypatch.setattr(clocked_trainer.time, "monotonic", lambda: seconds[0])
    clock, arguments = Clock(10**9, 300), SimpleNamespace(device="cpu")
    trainer = SimpleNamespace(
        clock=clock,
        args=arguments,
        run=RunOptions(),
        model=torch.nn.ReLU(),
        eval_batches=[1],
        eval_figures=eval_figures,
    )
    pacer, control = clocked_trainer._Pacer(trainer), SimpleNamespace(should_training_stop=False)
    pacer.on_train_begin()
    while not control.should_training_stop:
        seconds[0] += 1
        pacer.on_step_end(arguments, SimpleNamespace(global_step=clock.step + 1), control)
    assert clock.step in (299, 300) and measured[-1] == clock.step
    assert 3 <= len(measured) <= 26 and cost * len(measured) <= 30


@pytest.mark.slow
def test_a_byte_run_keeps_its_curves_across_a_resumption_and_its_checkpoint_scores(tiny, cli, tmp_path, monkeypatch):
    data = write_lines(tmp_path / "a.jsonl", [{"text": f"the quick brown fox {n}"} for n in range(40)])
    test, out = write_lines(tmp_path / "b.jsonl", [{"text": "a lazy dog"}] * 9), tmp_path / "out"
    words = ("byte-mamba", "train", data, "--from", tiny["byte-mamba"], "--eval", test, "--out", out, "--window", 32)
    words += ("--max-steps", 4, "--batch-size", 2, "--checkpoint-minutes", 1e-9, "--no-mixed-precision")
    monkeypatch.setattr(clocked_trainer, "MEASURING_SHARE", 1e9)

    def interrupt(workspace, step, elapsed, seal=Workspace.seal):
        seal(workspace, step, elapsed)
        if step == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "seal", interrupt)
        assert cli(*words)[0] == 130
    assert json.loads(cli("byte-mamba", "score", tmp_path / "out.unfinished/checkpoint-2", test, "--json")[1])["bytes"]
    assert "--report-to: nobody" in cli(*words, "--report-to", "nobody")[2]
    status, figures, errors = cli(*words, "--report-to", "tensorboard")
    assert status == 0 and list((tmp_path / "runs/out").glob("events*")), errors
    progress = [line for line in errors.splitlines() if line.startswith("step ")]
    assert re.fullmatch(r"step 4  100%  bits/byte [\d.]+ \(eval [\d.]+\)  pools [\d./]+  0:00 left", progress[-1])
    assert max(map(len, progress)) <= 80
    points = curves.read_history(out)
    assert [point["step"] for point in points] == [1, 2, 3, 4]
    assert points[-1]["eval_bits_per_byte"] == pytest.approx(float(figures.split()[3]), abs=0.01)
    assert "(curves.png)" in (out / "README.md").read_text() and (out / "curves.png").read_bytes()[1:4] == b"PNG"
    with pytest.raises(UserError, match=r"no history\.json"):
        curves.plot([out, tiny["byte-mamba"]], tmp_path / "both.png")


@pytest.mark.slow
def test_dpr_trains_on_data_sets_and_its_card_has_what_the_folder_alone_gives(tiny, tmp_path):
    """The passages differ only past the length limit, where an index would still read them."""
    pairs = datasets.Dataset.from_list([{"query": f"ask {n}", "pos": f"text {n}"} for n in range(8)])
    asked = [letter * 12 for letter in "abcdefgh"]
    passages = [f"{n} and so on and so forth, at great length {question * 2}" for n, question in enumerate(asked)]
    test = datasets.Dataset.from_dict({"query": asked, "pos": passages})
    datasets.DatasetDict(train=pairs, test=test).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    settings = {"start": tiny["dpr"], "recipe": Recipe(max_passage_length=20), "run": RunOptions(max_steps=2)}
    figures = training.train(pairs, tmp_path / "out", eval_data=test, **settings)
    assert training.train(tmp_path / "saved", tmp_path / "again", eval_data=tmp_path / "saved", **settings) == figures

    model, tokenizer, _ = checkpoints.load(DPR, tmp_path / "out")
    scores = model.encode_questions(asked, tokenizer) @ model.encode_passages(passages, tokenizer).T
    ranks = (scores >= scores.diag()[:, None]).sum(1)
    on_card = {one.metric_type: one.metric_value for one in read_card(tmp_path / "out/README.md").data.eval_results}
    close(on_card["nDCG@10"], (1 / torch.log2(1 + ranks)).mean().item())
    assert curves.read_history(tmp_path / "out")[-1]["eval_loss"] > 0


def test_judgements_name_the_rows_of_a_sharded_corpus_by_their_own_ids(tmp_path):
    rows = datasets.Dataset.from_list([{"_id": f"d{n}", "text": f"text {n}"} for n in range(4)])
    rows.save_to_disk(tmp_path / "corpus", num_shards=2)
    (tmp_path / "qrels").write_text("q 0 d3 1\n")
    sources = Sources(corpus=str(tmp_path / "corpus"), qrels=str(tmp_path / "qrels"))
    questions = write_lines(tmp_path / "q.jsonl", [{"_id": "q", "text": "ask"}])
    assert training.read_training_set(questions, sources, training.FILE_DEFAULTS).passages["d3"].text == "text 3"
