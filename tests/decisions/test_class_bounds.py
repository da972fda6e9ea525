"""`decided` must not throw a rare class away."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.stats import norm
from support import read_json

from triptych.decisions.data.rows import Row
from triptych.decisions.measuring import guarantees
from triptych.decisions.measuring.class_bounds import ClassRows, first_deferred
from triptych.decisions.measuring.judging import classes_of
from triptych.decisions.measuring.task_calibration import AS_IT_IS, calibrate_task, describe
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import Guarantee
from triptych.errors import UserError
from triptych.mimir.extra_match import level_thresholds
from triptych.mimir.pipeline_answers import Scores, answer

NAMES = ["usual", "rare", "other"]
DECISIONS = {
    "yes_no": ({}, False, True),
    "choice": ({"options": NAMES}, "usual", "rare"),
    "rate": ({"levels": NAMES}, "usual", "rare"),
    "rank": ({"candidates": NAMES}, "usual", "rare"),
    "multi_choice": ({"options": NAMES}, ["usual"], ["usual", "rare"]),
}


def draw(random, rows, share=0.04, gap=1.8):
    """Which rows are rare, and the true log odds of that, from a signal that is `gap` higher for them."""
    is_rare = random.random(rows) < share
    return is_rare, gap * (random.normal(size=rows) + gap * is_rare - gap / 2) + np.log(share / (1 - share))


@pytest.fixture
def calibrated(tiny, monkeypatch):
    """Calibrates on made-up scores. Gives the calibration, the share decided, and the rare rows' share that is lost."""
    pipeline = load_pipeline(tiny["mimir"])

    def run(kind, rows, **guarantee):
        fields, *labels = DECISIONS[kind]
        decision, random = {"type": kind, "question": "?"} | fields, np.random.default_rng(0)
        pipeline.model.config.tasks = {"task": {"decision": decision, "varying": []}}
        record = pipeline.layout.record("text", decision)

        def scores(odds):
            logits = torch.tensor([20.0 * (kind == "multi_choice"), odds, -20.0][: len(record.candidates)])
            cuts, zero = level_thresholds(logits, logits.isfinite()), torch.tensor(0.0)
            abstain = zero if kind == "multi_choice" else zero - 20
            return Scores(logits, cuts, abstain, zero, zero[None], torch.zeros(len(record.key_segments)))

        is_rare, odds = draw(random, rows)
        sample = [
            Row(pipeline.layout.record(str(number), decision), decision, "task", labels[int(rare)])
            for number, rare in enumerate(is_rare)
        ]
        monkeypatch.setattr(pipeline, "score", lambda own: [scores(odds[int(r.segments[0].text)]) for r in own])
        fitted = calibrate_task(pipeline, sample, Guarantee(**guarantee), set(), AS_IT_IS)

        is_rare, new_odds = draw(random, 5000)
        results = [answer(record, scores(own), fitted) for own in (*new_odds[:100], *new_odds[is_rare])]
        decided = np.array([result["status"] == "decided" for result in results])
        wrong = np.array([np.not_equal(*classes_of(record.decision, labels[1], own["answer"])) for own in results])
        return fitted, decided[:100].mean(), (decided & wrong)[100:].mean()

    return run


@pytest.mark.parametrize("kind", DECISIONS)
def test_a_rare_class_is_deferred_rather_than_lost(calibrated, kind):
    fitted, decided, lost = calibrated(kind, 600)
    assert decided > 0.4 and lost <= 0.2
    rare = fitted["classes"][1]
    assert rare["proven"] and rare["rows"] == rare["decided_rightly"] + rare["decided_wrongly"] + rare["deferred"]


def test_the_overall_bound_alone_loses_it(calibrated):
    fitted, _, lost = calibrated("yes_no", 1500, recall=("0",))
    assert lost > 0.5 and "class_cutoffs" not in fitted


def test_a_recall_is_certified_or_its_lacking_rows_are_counted(calibrated):
    fitted, _, lost = calibrated("choice", 400, recall=("rare=0.95",))
    assert lost < 0.15 and f"takes {59 - fitted['classes'][1]['rows']} more such rows" in describe(fitted)
    fitted, _, lost = calibrated("yes_no", 2000, recall=("yes=0.95",))
    assert lost < 0.1 and fitted["classes"][1]["kept"] == 0.95 and "is certified" in describe(fitted)


@pytest.mark.parametrize("given", ["fraud", "fraud=1", "fraud=95%", "fraud=-0.1"])
def test_a_recall_is_a_share(given):
    with pytest.raises(UserError, match="--recall takes"):
        Guarantee(recall=(given,))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "share", "gap"), [(250, 0.12, 0.7), (800, 0.08, 0.4)])
def test_both_bounds_hold_over_many_draws(rows, share, gap):
    """Every answer is "usual". The signal is so weak that the error rate lies near 5% wherever the cutoff falls."""
    random, lost, risks = np.random.default_rng(0), [], []
    for _ in range(300):
        is_rare, odds = draw(random, rows, share, gap)
        chance = expit(odds)
        row = first_deferred(ClassRows(chance, is_rare, np.ones(rows, bool)), 0.8, np.inf)
        is_test = np.arange(rows) >= int(guarantees.fit_share(rows, 0.05) * rows)
        sample = guarantees.Sample(np.where(chance > chance[row], -1, 1 - chance), is_rare, is_test)
        threshold = guarantees.find_threshold([sample], 0.05)
        edge = min(chance[row], 1 - (threshold or 0))
        signal = (np.log(edge / (1 - edge)) - np.log(share / (1 - share))) / gap + gap / 2
        lost.append(norm.cdf(signal - gap))
        risks.append(threshold is not None and share * lost[-1] / (share * lost[-1] + (1 - share) * norm.cdf(signal)))
    assert np.mean(np.array(lost) > 0.2) <= 0.075 and np.mean(np.array(risks) > 0.05) <= 0.075


@pytest.mark.slow
def test_the_commands_show_each_class_and_count_an_unknown_label_as_wrong(router, tickets, cli, tmp_path):
    folder, data = shutil.copytree(router, tmp_path / "model"), tmp_path / "rows.csv"
    data.write_text(tickets["new"].read_text() + "0400,xxx 9,0.5,2026-03-14,legal\n")
    status, _, err = cli("mimir", "calibrate", folder, data, "--recall", "fraud=0.9")
    assert status == 1 and "'fraud', which is none of the options" in err
    status, out, err = cli("mimir", "calibrate", folder, data, "--risk", 0.1, "--recall", "NA=0.9")
    assert status == 0 and "decided_wrongly" in out and "0.9 for 'NA'" in out and "1 rows of" in err

    _, out, err = cli("mimir", "eval", folder, data, "--json", "--errors", tmp_path / "wrong.csv")
    options = json.loads(out)["options"]
    assert "as the model lacks their label: 'legal'" in err and "legal" in (tmp_path / "wrong.csv").read_text()
    assert (options[-1]["option"], options[-1]["recall"], options[-1]["decided_rightly"]) == ("legal", 0, 0)
    stored = read_json(folder / "config.json")["tasks"]["team"]["calibration"]["classes"]
    for name in ("rows", "decided_rightly", "decided_wrongly", "deferred"):
        assert [figures[name] for figures in options[:-1]] == [figures[name] for figures in stored]

    status, out, err = cli(
        "mimir",
        "train",
        tickets["train"],
        "--from",
        router,
        "--eval",
        data,
        "--out",
        folder / "2",
        "--max-steps",
        1,
        "--holdout",
        0,
    )
    assert status == 0 and "legal" in out and "count as wrong" in err
