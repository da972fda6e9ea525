"""Builds a task's labels on the reader's answers, and finds out whether the task still needs the reader.

Up to MOST_TRIAL_ROWS labels *correct* the reader: they fit a scale for its logits, and a linear model that is added to
them, both drawn towards leaving it as it is. More labels fit the match path alone, which is then *blended* with it.

To see whether it is needed, the match path scores some *trial rows*, each from a fit that leaves the row out. The
reader goes if a blend predicts their labels no better.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.decisions.data.rows import Row
from triptych.decisions.fitting.encoded_rows import Observed
from triptych.decisions.fitting.linear_fit import Problem, Setting, minimise
from triptych.mimir.extra_match import WAVES, MatchPath, TaskWeights
from triptych.mimir.extra_open_questions import Blend
from triptych.mimir.modeling_mimir import option_loss
from triptych.mimir.processing_mimir import Record

MOST_TRIAL_ROWS = 256
FIRST_TRIAL_ROWS = 64  # the rest are read only if the reader shows some promise on these. Fewer cannot judge it
FEWEST_ROWS_AN_OPTION = 5  # with fewer, only the reader knows the option
ACCURATE_ENOUGH = 0.9  # a match path with this mean recall is not worth ten times the time and size
PROMISE, CLEAR_GAIN = 0.97, 0.92  # the blend's loss, as a share of the match path's own
OVERTAKEN = 1.15  # the reader's own loss, likewise. From here on, tuning gains more than a blend does
UNJUDGED_GAIN = 0.8
MOST_BIASES = 10
FIRST_WEIGHTS = (0.05, 1.0)  # a blend is drawn towards these. At zero, the match path's weight would get no gradient
# On half the squared change, against the sum of the rows' losses. They were chosen on the dev parts of `skewed`.
SCALE_PENALTY, BIAS_PENALTY, VECTOR_PENALTY = 50.0, 1.5, 0.4
# Few labels would teach that a rare option is never right. So this share of its log frequency is not learned.
RARITY, MOST_RARITY = 0.25, {"multilabel": 1.0}
NAME_SHARE = 0.25  # of the weight that its name gives a new option of a choice; it helps those with no label yet

logger = logging.getLogger(__name__)

Read = Callable[[Sequence[Record]], list[Tensor]]  # the logits that they get with no labels


class Trial(NamedTuple):
    blend: Blend
    gain: float  # its loss, as a share of the match path's own
    correction: tuple[Tensor, tuple[float, ...], TaskWeights] | None = None  # for `store_fit`, in place of the own fit


def _has_fixed_options(rows: Observed) -> bool:
    return bool((rows.options > 0).all() and (rows.options == rows.options[0]).all())


def _rarity(kind: str, rows: Observed) -> Tensor:
    """K: added to the logits while they are fitted, and not afterwards."""
    if not _has_fixed_options(rows):
        return torch.zeros(rows.chosen.shape[1])
    counts = rows.chosen.sum(0) + 1.0
    commonest = (~rows.chosen).sum(0) + 1.0 if kind == "multilabel" else counts.max()
    return (RARITY * (counts / commonest).log()).clamp(-MOST_RARITY.get(kind, 2.0), 0)


def _minimise(
    kind: str, rows: Observed, logits_of: Callable[[Tensor], Tensor], penalties: Tensor
) -> tuple[Tensor, float]:
    """The best change to some weights, each with its penalty, and the rows' loss there."""
    change, rarity = torch.zeros(len(penalties), requires_grad=True), _rarity(kind, rows)

    def loss() -> Tensor:
        output = {"utilities": logits_of(change) + rarity, "abstain": torch.zeros(len(rows.tasks))}
        return option_loss("multilabel" if kind == "multilabel" else "ranking", output, rows.present, rows.chosen).sum()

    minimise(lambda: loss() + penalties @ change.square() / 2, [change])
    return change.detach(), float(loss().detach())


def correction(problem: Problem, setting: Setting, rows: Observed, read: Tensor) -> tuple[float, TaskWeights]:
    """The scale for the reader's logits of these rows, which have fixed options, and the weights that add to them."""
    features = problem.match.features(rows.vectors, rows.columns, problem.centre, torch.tensor(setting.gains))
    penalties = torch.full(features.shape[1:], VECTOR_PENALTY)
    penalties[rows.vectors.shape[1] + WAVES] = BIAS_PENALTY  # that feature is always 1
    used, count, places = features.any(0), read.shape[1], torch.searchsorted(problem.options, rows.options[0])
    options = problem.start.options * NAME_SHARE * (problem.kind == "categorical")
    by_name = features @ options[places].T

    def logits_of(change: Tensor) -> Tensor:
        return (1 + change[0]).clamp(min=0) * read + by_name + features[:, used] @ change[1:].view(count, -1).T

    penalties = F.pad(penalties[used].repeat(count), (1, 0), value=SCALE_PENALTY)
    change, _ = _minimise(problem.kind, rows, logits_of, penalties)
    options[places[:, None], used] += change[1:].view(count, -1)
    shared = problem.start.task * (problem.kind != "multilabel")
    return max(0.0, 1 + float(change[0])), TaskWeights(options, shared, problem.start.scale)


def _blend(
    kind: str, parts: Sequence[Tensor], rows: Observed, start: Sequence[float], biases: int
) -> tuple[Tensor, float]:
    """The best weights of the `parts`, which are logits, followed by the options' biases; and the loss there."""
    first = torch.tensor([*start, *[0.0] * biases])

    def logits_of(change: Tensor) -> Tensor:
        weights = first + change
        logits = torch.stack(list(parts), dim=-1) @ weights[: len(parts)].clamp(min=0)
        return logits + weights[len(parts) :] if biases else logits

    change, loss = _minimise(kind, rows, logits_of, torch.ones_like(first))
    return first + change, loss


def _compare(kind: str, own: Tensor, read: Tensor, rows: Observed, texts: Sequence[str]) -> tuple[Trial, bool]:
    """Also whether the labels have already taken the match path well past the reader."""
    (_, alone), (_, reader_alone) = (_blend(kind, [logits], rows, [1.0], len(texts)) for logits in (own, read))
    weights, together = _blend(kind, [own, read], rows, FIRST_WEIGHTS, len(texts))
    own_weight, reader_weight = weights[:2].clamp(min=0).tolist()
    blend = Blend(own=own_weight, reader=reader_weight, biases=dict(zip(texts, weights[2:].tolist())), whole=True)
    return Trial(blend, together / max(alone, 1e-6)), reader_alone > OVERTAKEN * alone


def _mean_recall(kind: str, logits: Tensor, rows: Observed) -> float:
    """Plain accuracy would be high for a model that always gives the commonest answer."""
    if kind == "multilabel":
        return float(((logits > 0) == rows.chosen).all(1).float().mean())
    is_right = rows.chosen.gather(1, logits.masked_fill(~rows.present, -torch.inf).argmax(1, keepdim=True))
    return float(((is_right & rows.chosen).sum(0) / rows.chosen.sum(0)).nanmean())


@torch.no_grad()
def try_reader(match: MatchPath, task: int, observed: Observed, rows: Sequence[Row], read: Read) -> Trial | None:
    """`observed` and `rows` are the task's. None if it does as well without the reader."""
    is_new = not match.has_learned(task)
    problem = Problem(match, task, observed, observed.vectors.mean(0) if is_new else match.task_centres[task])
    if problem.kind == "continuous":
        return None
    is_hard = torch.tensor([row.is_hard for row in rows])
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    order = order[observed.chosen[order].any(1) | (problem.kind == "multilabel")]
    order = order[is_hard[order].argsort(stable=True)][:MOST_TRIAL_ROWS]
    if not len(order):
        return Trial(Blend(own=0.5, reader=1.0, biases={}, whole=True), UNJUDGED_GAIN)
    tried, fair = observed.take(order).narrowed(), int((~is_hard[order]).sum())
    is_fixed, own = _has_fixed_options(tried), torch.zeros(tried.present.shape)
    if len(rows) >= FEWEST_ROWS_AN_OPTION:
        own = problem.left_out_logits(order)[:, : own.shape[1]].masked_fill(~tried.present, 0.0)
    rarest = int(tried.chosen.sum(0).min()) if is_fixed and is_new else len(order)
    knows_options = len(rows) > MOST_TRIAL_ROWS or rarest >= FEWEST_ROWS_AN_OPTION
    if knows_options and _mean_recall(problem.kind, own, tried) >= ACCURATE_ENOUGH:
        return None

    records = [rows[index].record for index in order.tolist()]
    texts = records[0].decision.texts
    texts = texts if len(texts) <= MOST_BIASES and all(record.decision.texts == texts for record in records) else ()
    can_judge = knows_options and fair >= FIRST_TRIAL_ROWS
    logger.info("Trying whether the reader helps." if can_judge else "Reading the labelled rows.")
    logits, done = torch.zeros_like(own), 0
    for count, bar in [*[(FIRST_TRIAL_ROWS, PROMISE), (fair, CLEAR_GAIN)] * can_judge, (len(order), None)]:
        for index, row in enumerate(read(records[done:count]), done):
            logits[index, : len(row)] = row
        first, done = torch.arange(count), count
        trial, is_overtaken = _compare(problem.kind, own[first], logits[first], tried.take(first), texts)
        refuses_most = logits[first].any(1).float().mean() < 0.5  # as it does in a language that it does not know
        if refuses_most or (bar and (is_overtaken or trial.gain > bar)):
            return None
    trial = trial._replace(gain=min(trial.gain, CLEAR_GAIN if can_judge else UNJUDGED_GAIN))
    # Only the match path's own fit keeps what it had learned before, and learns when no option applies.
    if not (is_new and is_fixed and len(order) == len(rows)):
        return trial
    setting, _ = problem.best_setting
    scale, weights = correction(problem, setting, tried, logits)
    blend = Blend(own=1.0, reader=scale, biases={}, whole=True)
    return Trial(blend, trial.gain, (problem.centre, setting.gains, weights))
