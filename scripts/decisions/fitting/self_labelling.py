"""Learns a choice from rows that have no labels, by moving each option from its name towards the rows that it attracts.

This is soft k-means from the names' vectors. Left alone, a few well-named options would take most rows, so the
assignment is pushed towards equal shares. A row is assigned together with its nearest neighbours, since close rows
nearly always share an option even where the name is a poor guide. A linear model then learns those assignments.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.decisions.fitting.encoded_rows import Observed
from triptych.decisions.fitting.linear_fit import PENALTY
from triptych.decisions.fitting.summaries import summarise
from triptych.mimir.match import NONE_APPLIES, WAVES, MatchPath, TaskWeights

ROUNDS = 15
BALANCING_STEPS = 10
BALANCE = 0.9  # 1 would force equal shares, which real classes seldom have
SHARPNESS = 30.0  # turns cosines into logits while rows are assigned
ANSWER_SCALE = 15.0  # and for the answers that the linear model starts from
ROWS_OF_HALF_TRUST = 2.0  # with this many rows, an option moves half as far as with very many
NEIGHBOURS = 20
NEIGHBOUR_WEIGHT = 2.0  # of their mean, in which each counts by its cosine; so far neighbours count for little
MOST_NEIGHBOUR_ROWS = 20_000  # neighbours are sought among so many rows, which keeps the work linear in the file
ROWS_AT_ONCE = 1024
ITERATIONS = 25


def _shares(cosines: Tensor) -> Tensor:
    """Rows x options: how much of each row goes to each option."""
    bias = torch.zeros(cosines.shape[1])
    for _ in range(BALANCING_STEPS):
        taken = (SHARPNESS * cosines + bias).softmax(1).mean(0) * cosines.shape[1]
        bias = BALANCE * (bias - taken.clamp(min=1e-9).log())
    return (SHARPNESS * cosines + bias).softmax(1)


def _with_neighbours(vectors: Tensor) -> Tensor:
    pool = vectors[:: math.ceil(len(vectors) / MOST_NEIGHBOUR_ROWS)]
    blended = []
    for some in vectors.split(ROWS_AT_ONCE):
        cosines, nearest = (some @ pool.T).topk(min(NEIGHBOURS + 1, len(pool)))  # the row itself is usually one
        blended.append(some + NEIGHBOUR_WEIGHT * (cosines.clamp(min=0)[..., None] * pool[nearest]).mean(1))
    return F.normalize(torch.cat(blended), dim=1)


def _fit_to_shares(vectors: Tensor, shares: Tensor, start: Tensor) -> Tensor:
    """Logistic regression with the shares as soft labels, drawn towards the weights `start`."""
    change = torch.zeros_like(start, requires_grad=True)
    optimiser = torch.optim.LBFGS([change], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        loss = F.cross_entropy(vectors @ (start + change).T, shares) + PENALTY * change.square().sum() / 2 / len(shares)
        loss.backward()
        return loss

    with torch.enable_grad():
        optimiser.step(objective)
    return start + change.detach()


def weights_from_names(vectors: Tensor, names: Tensor) -> Tensor:
    """Options x E, from the rows' and the names' centred unit vectors."""
    blended, directions = _with_neighbours(vectors), names
    for _ in range(ROUNDS):
        shares = _shares(blended @ directions.T)
        trust = shares.sum(0) / (shares.sum(0) + ROWS_OF_HALF_TRUST)
        directions = F.normalize(names + trust[:, None] * F.normalize(shares.T @ blended, dim=1), dim=1)
    return _fit_to_shares(vectors, _shares(blended @ directions.T), ANSWER_SCALE * directions)


@torch.no_grad()
def fit_unlabelled(match: MatchPath, rows: Observed) -> None:
    """The rows are of one task, with the same options."""
    task, options, width = int(rows.tasks[0]), rows.options[0], rows.vectors.shape[1]
    centre, names = rows.vectors.mean(0), F.normalize(match.option_names[options], dim=1)
    vectors = F.normalize(rows.vectors - centre, dim=1)
    weights = weights_from_names(vectors, F.normalize(names - names.mean(0), dim=1))

    by_option, shared = torch.zeros_like(match.option_weights), torch.zeros_like(match.task_weights[task])
    by_option[options, :width], shared[width + WAVES] = weights, NONE_APPLIES
    fitted = TaskWeights(by_option[F.pad(match.options_of(task), (1, 0))], shared, torch.tensor(ANSWER_SCALE))
    match.store_fit(task, centre, (1.0, 0.0, 0.0), fitted)
    guessed = rows._replace(chosen=F.one_hot((vectors @ weights.T).argmax(1), len(options)).bool())
    summarise(match, guessed)
