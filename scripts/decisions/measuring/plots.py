"""Two charts of how far a model's confidence can be trusted."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from triptych.decisions.measuring.judging import Judged
from triptych.decisions.measuring.metrics import confidences, reliability
from triptych.errors import UserError
from triptych.files.writing import replacing_file

PLOTS = RELIABILITY_PLOT, RISK_PLOT = "reliability.png", "risk_coverage.png"


def save_plots(judged: Sequence[Judged], folder: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and rarely needed

    confidence, wrong = confidences(judged)
    if not len(confidence):
        raise UserError("an estimate has no confidence to plot until it is calibrated")
    _, mean_confidence, accuracy = reliability(confidence, wrong)
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.add_subplot(title="Reliability", xlabel="confidence", ylabel="accuracy")
    axes.plot([0, 1], [0, 1], "--", color="grey")
    axes.plot(mean_confidence, accuracy, "o-")
    with replacing_file(folder / RELIABILITY_PLOT) as draft:
        figure.savefig(draft, dpi=150)

    kept = np.arange(1, len(wrong) + 1)
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.add_subplot(title="Risk and coverage", xlabel="share decided", ylabel="error among decided")
    axes.plot(kept / len(wrong), wrong[np.argsort(-confidence)].cumsum() / kept)
    if decided := [mistake for _, result, mistake in judged if result["status"] == "decided"]:
        axes.plot(len(decided) / len(wrong), np.mean(decided), "o", label="calibrated threshold")
        axes.legend()
    with replacing_file(folder / RISK_PLOT) as draft:
        figure.savefig(draft, dpi=150)
