"""Finds out whether a task that has labels still gains from the reader, and if so how to blend the two.

Some of its rows are *trial rows*. The match path scores each from a fit that leaves the row out, and the reader reads
it. The reader stays only if a blend of the two predicts the labels clearly better than the match path alone.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triptych.decisions.data.rows import Row
from triptych.decisions.fitting.encoded_rows import Observed
from triptych.decisions.fitting.linear_fit import Problem
from triptych.mimir.extra_match import MatchPath
from triptych.mimir.extra_open_questions import Blend
from triptych.mimir.modeling_mimir import option_loss
from triptych.mimir.processing_mimir import Record

MOST_TRIAL_ROWS = 256
FIRST_TRIAL_ROWS = 64  # the rest are read only if the reader shows some promise on these
FEWEST_TRIAL_ROWS = 8
FEWEST_ROWS_AN_OPTION = 3
ACCURATE_ENOUGH = 0.9  # a match path that is right this often is not worth ten times the time and size
PROMISE, CLEAR_GAIN = 0.97, 0.92  # the blend's loss, as a share of the match path's own
OVERTAKEN = 1.15  # the reader's own loss, likewise. From here on, tuning gains more than a blend does
MOST_BIASES = 10
# A blend is drawn towards the answer with no labels. At exactly zero, the match path's weight would get no gradient.
FIRST_WEIGHTS = (0.05, 1.0)
PENALTY = 1.0

logger = logging.getLogger(__name__)

Read = Callable[[Sequence[Record], Sequence[Tensor]], list[Tensor]]  # the reader's logits, given the task's own


class Trial(NamedTuple):
    blend: Blend
    gain: float  # its loss, as a share of the match path's own


def _fit(
    kind: str, parts: Sequence[Tensor], rows: Observed, start: Sequence[float], biases: int
) -> tuple[Tensor, float]:
    """The best weights of the `parts`, which are logits, followed by the options' biases; and the loss there."""
    change = torch.zeros(len(parts) + biases, requires_grad=True)
    first = torch.tensor([*start, *[0.0] * biases])
    optimiser = torch.optim.LBFGS([change], max_iter=40, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        weights = first + change
        logits = torch.stack(list(parts), dim=-1) @ weights[: len(parts)].clamp(min=0)
        logits = logits + weights[len(parts) :] if biases else logits
        output = {"utilities": logits, "abstain": torch.zeros(len(rows.tasks))}
        return option_loss("multilabel" if kind == "multilabel" else "ranking", output, rows.present, rows.chosen).sum()

    def objective() -> Tensor:
        optimiser.zero_grad()
        (total := loss() + PENALTY * change.square().sum() / 2).backward()
        return total

    with torch.enable_grad():
        optimiser.step(objective)
    return (first + change).detach(), float(loss().detach())


def _compare(kind: str, own: Tensor, read: Tensor, rows: Observed, texts: Sequence[str]) -> Trial | None:
    """None if the labels have already taken the match path well past the reader."""
    (_, alone), (_, reader_alone) = (_fit(kind, [logits], rows, [1.0], len(texts)) for logits in (own, read))
    if reader_alone > OVERTAKEN * alone:
        return None
    weights, together = _fit(kind, [own, read], rows, FIRST_WEIGHTS, len(texts))
    own_weight, reader_weight = weights[:2].clamp(min=0).tolist()
    blend = Blend(own=own_weight, reader=reader_weight, biases=dict(zip(texts, weights[2:].tolist())))
    return Trial(blend, together / max(alone, 1e-6))


@torch.no_grad()
def try_reader(match: MatchPath, task: int, observed: Observed, rows: Sequence[Row], read: Read) -> Trial | None:
    """`observed` and `rows` are the task's. None if it does as well without the reader."""
    centre = match.task_centres[task] if match.has_learned(task) else observed.vectors.mean(0)
    problem = Problem(match, task, observed, centre)
    if problem.kind == "continuous":
        return None
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    order = order[observed.chosen[order].any(1) | (problem.kind == "multilabel")][:MOST_TRIAL_ROWS]
    # A fit that leaves out an option's only rows says nothing about the real one. So with very few rows, both count.
    learned_options = len(problem.options) - 1 - int((~problem.is_free).sum())
    if len(order) < FEWEST_TRIAL_ROWS or len(rows) < FEWEST_ROWS_AN_OPTION * learned_options:
        return Trial(Blend(own=0.5, reader=1.0, biases={}), 1.0)
    tried, own = observed.take(order), problem.left_out_logits(order).masked_fill(~observed.present[order], 0.0)
    if problem.kind == "multilabel":
        is_right = ((own > 0) == tried.chosen).all(1)
    else:
        is_right = tried.chosen.gather(1, own.masked_fill(~tried.present, -torch.inf).argmax(1, keepdim=True))
    if is_right.float().mean() >= ACCURATE_ENOUGH:
        return None

    records = [rows[index].record for index in order.tolist()]
    texts = records[0].decision.texts
    has_biases = len(texts) <= MOST_BIASES and all(record.decision.texts == texts for record in records)
    own, tried = own[:, : int(tried.present.sum(1).max())], tried.narrowed()
    logger.info("Trying whether the reader helps.")
    logits, done = torch.zeros_like(own), 0
    for count, bar in ((min(FIRST_TRIAL_ROWS, len(order)), PROMISE), (len(order), CLEAR_GAIN)):
        preferences = [own[index, : len(records[index].candidates)] for index in range(done, count)]
        for index, row in enumerate(read(records[done:count], preferences), done):
            logits[index, : len(row)] = row
        first, done = torch.arange(count), count
        trial = _compare(problem.kind, own[first], logits[first], tried.take(first), texts if has_biases else ())
        if trial is None or trial.gain > bar:
            return None
    return trial
