"""Learns a choice from rows that have no labels, by moving each option from its name towards the rows that it attracts.

This is soft k-means from the names' vectors. Left alone, a few well-named options would take most rows, so the
assignment is pushed towards equal shares.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.decisions.match_fit import summarise
from triptych.decisions.match_rows import Observed
from triptych.mimir.match import NONE_APPLIES, WAVES, MatchPath

ROUNDS = 15
BALANCING_STEPS = 10
BALANCE = 0.9  # 1 would force equal shares, which real classes seldom have
SHARPNESS = 30.0  # turns cosines into logits while rows are assigned
ANSWER_SCALE = 15.0  # and for answers, which should be less sure
ROWS_OF_HALF_TRUST = 2.0  # with this many rows, an option moves half as far as with very many


def _shares(cosines: Tensor) -> Tensor:
    """Rows x options: how much of each row goes to each option."""
    bias = torch.zeros(cosines.shape[1])
    for _ in range(BALANCING_STEPS):
        taken = (SHARPNESS * cosines + bias).softmax(1).mean(0) * cosines.shape[1]
        bias = BALANCE * (bias - taken.clamp(min=1e-9).log())
    return (SHARPNESS * cosines + bias).softmax(1)


@torch.no_grad()
def fit_unlabelled(match: MatchPath, rows: Observed) -> None:
    """The rows are of one task, with the same options."""
    task, options, width = int(rows.tasks[0]), rows.options[0], rows.vectors.shape[1]
    centre, names = rows.vectors.mean(0), F.normalize(match.option_names[options], dim=1)
    vectors = F.normalize(rows.vectors - centre, dim=1)
    directions = names = F.normalize(names - names.mean(0), dim=1)
    for _ in range(ROUNDS):
        shares = _shares(vectors @ directions.T)
        trust = shares.sum(0) / (shares.sum(0) + ROWS_OF_HALF_TRUST)
        directions = F.normalize(names + trust[:, None] * F.normalize(shares.T @ vectors, dim=1), dim=1)

    match.task_centres[task], match.task_scales[task] = centre, ANSWER_SCALE
    match.task_gains[task] = torch.tensor([1.0, 0.0, 0.0])
    match.task_weights[task, width + WAVES] = NONE_APPLIES
    match.option_weights[options, :width] = ANSWER_SCALE * directions
    guessed = rows._replace(chosen=F.one_hot((vectors @ directions.T).argmax(1), len(options)).bool())
    summarise(match, guessed, guessed)
