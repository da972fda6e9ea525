"""Fits the match path's weights to frozen vectors: a linear model, drawn towards what was known before.

For a new option that is its name's vector, so one row, or none, already gives a sensible answer.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.decisions.fitting import summaries
from triptych.decisions.fitting.encoded_rows import Observed
from triptych.mimir.configuration_mimir import DECISION_TYPES
from triptych.mimir.extra_match import NAME_SCALE, NONE_APPLIES, WAVES, MatchPath, TaskWeights, level_thresholds
from triptych.mimir.extra_open_questions import option_logits
from triptych.mimir.modeling_mimir import option_loss

NAME_WEIGHT = 6.0  # the length of a new option's weights before any row
PENALTY = 0.04  # on half the squared distance from the starting weights, against the sum of the rows' losses
PENALTIES = (1.0, 0.2, PENALTY, 0.008)
ITERATIONS = 60
FOLDS = 3
MOST_ROWS_TO_COMPARE = 1200
CLEAR_GAIN = 0.98  # a setting with more features must bring the loss down to this share
UNSURE_DEVIATION = 0.25  # of an estimate's range, when there are too few rows to measure it
SMALLEST_DEVIATION = 0.015
RARE_RATIO = 4.0  # an option is fitted as if the commonest one had at most this many times its rows
MOST_LIFT = 3.0
TUNING_LENGTH = 11.0  # of the weights during tuning; longer ones leave too little loss to teach the encoder


class Setting(NamedTuple):
    gains: tuple[float, ...]  # as in MatchPath.task_gains
    penalty: float


def minimise(objective: Callable[[], Tensor], changes: list[Tensor]) -> None:
    """Sets the `changes`, which the objective reads, to their best values."""
    optimiser = torch.optim.LBFGS(changes, max_iter=ITERATIONS, history_size=20, line_search_fn="strong_wolfe")

    def step() -> Tensor:
        optimiser.zero_grad()
        (loss := objective()).backward()
        return loss

    optimiser.step(step)


class Problem:
    """The rows of one task, and what their weights start from."""

    def __init__(self, match: MatchPath, task: int, rows: Observed, centre: Tensor) -> None:
        self.match, self.task, self.centre = match, task, centre
        self.kind = DECISION_TYPES[int(rows.types.max())]
        self.options = F.pad(match.options_of(task), (1, 0))
        kept = summaries.without_new_rows(match, task, rows)
        self.is_free = ~torch.isin(self.options, kept)
        self.start, self.lift = self._start(rows), self._lift(rows)
        if len(kept):
            rows = Observed(*map(torch.cat, zip(rows, summaries.stand_ins(match, kept, rows))))
        if match.has_trees:  # those of earlier runs stay, and add to the scores as a head would
            old = torch.cat([match.tree_scores(*part)[0] for part in zip(rows.columns.split(64), rows.tasks.split(64))])
            rows = rows._replace(head_scores=old[:, 0], head_utilities=old.gather(1, rows.options))
        elif self.kind == "continuous":  # a head adds to an estimate's bins, and not to its place in the range
            rows = rows._replace(head_scores=0 * rows.head_scores)
        self.rows = rows._replace(options=torch.searchsorted(self.options, rows.options))

    def _start(self, rows: Observed) -> TaskWeights:
        match, task, width = self.match, self.task, rows.vectors.shape[1]
        options, shared = match.option_weights[self.options], match.task_weights[task].clone()
        is_new = ~options.any(1) & (self.options > 0)
        names = F.normalize(match.option_names[self.options], dim=1)
        directions, length = F.normalize(names - names[1:].mean(0), dim=1), NAME_WEIGHT
        if is_new.any() and options.any():
            # Beside options that have been learned, a new one must start out as strong as they are.
            centred = F.normalize(rows.vectors - self.centre, dim=1)
            directions = F.normalize(directions + 2 * F.normalize(rows.members(self.options).T @ centred, dim=1), dim=1)
            length = float(options[options.any(1), :width].norm(dim=1).mean())
        options[is_new, :width] = length * directions[is_new]
        if match.has_learned(task):
            return TaskWeights(options, shared, match.task_scales[task].clone())
        never_none = self.kind in ("binary", "categorical") and bool(rows.chosen.any(1).all())
        shared[width + WAVES] = NONE_APPLIES if never_none else {"continuous": 0.5, "multilabel": 2.0}.get(self.kind, 0)
        return TaskWeights(options, shared, torch.tensor(TUNING_LENGTH if len(self.options) > 1 else NAME_SCALE))

    def _lift(self, rows: Observed) -> Tensor:
        """By option. It is taken from the utilities while they are fitted, so a rare option gains that much.

        A plain fit would learn that a rare option is never the likeliest, and so never answer it.
        """
        lift = torch.zeros(len(self.options))
        if len(self.options) > 1:
            counts = rows.members(self.options[1:]).sum(0) + self.match.option_counts[self.options[1:]]
            usual = len(rows.tasks) - counts if self.kind == "multilabel" else counts.max()
            lift[1:] = (usual / counts.clamp(min=1) / RARE_RATIO).log().clamp(0, MOST_LIFT) * (counts > 0)
        return lift

    def features(self, setting: Setting) -> Tensor:
        return self.match.features(self.rows.vectors, self.rows.columns, self.centre, torch.tensor(setting.gains))

    def scores(self, weights: TaskWeights, features: Tensor, rows: Observed) -> Tensor:
        """R x (1 + K): the task's own score, and the options' utilities, as MatchPath.forward has them."""
        learned = (features @ weights.options.T).gather(1, rows.options)
        utilities = torch.where(rows.options > 0, learned, weights.scale * rows.cosines) + rows.head_utilities
        return torch.cat([(features @ weights.task + rows.head_scores)[:, None], utilities], dim=1)

    def _outputs(self, scores: Tensor, rows: Observed) -> dict[str, Tensor]:
        score, utilities = scores[:, 0], scores[:, 1:]
        thresholds = level_thresholds(utilities, rows.present) if self.kind == "ordinal" else utilities[:, 1:]
        return {"utilities": utilities, "abstain": score, "thresholds": thresholds, "ordinal_score": score}

    def losses(self, scores: Tensor, rows: Observed) -> Tensor:
        """Of each row."""
        if self.kind == "continuous":
            return (scores[:, 0] - rows.values).square()
        scores = scores - F.pad(self.lift[rows.options], (1, 0))
        return option_loss(self.kind, self._outputs(scores, rows), rows.present, rows.chosen)

    def logits(self, weights: TaskWeights, setting: Setting, rows: Observed) -> Tensor:
        """R x K, for any rows of the task as `observe` gives them. Their labels are not read."""
        features = self.match.features(rows.vectors, rows.columns, self.centre, torch.tensor(setting.gains))
        rows = rows._replace(options=torch.searchsorted(self.options, rows.options))
        return option_logits(self.kind, self._outputs(self.scores(weights, features, rows), rows), rows.present)

    def _left_out_scores(self, setting: Setting, folds: Sequence[Tensor], among: Tensor) -> Tensor:
        """The scores of the folds' rows, each fold from a fit to the others `among` the rows."""
        features, scores = self.features(setting), []
        for fold in folds:
            fit = among[~torch.isin(among, fold)]
            weights = self.solve(features[fit], self.rows.take(fit), setting.penalty)
            scores.append(self.scores(weights, features[fold], self.rows.take(fold)))
        return torch.cat(scores)

    def left_out_logits(self, tried: Tensor) -> Tensor:
        """len(tried) x K: the logits of these rows, each from a fit that leaves it out."""
        every, rows = torch.arange(len(self.rows.tasks)), self.rows.take(tried)
        folds = tried.tensor_split(1 if FOLDS * len(tried) <= len(every) else FOLDS)
        scores = self._left_out_scores(self.best_setting[0], folds, every)
        return option_logits(self.kind, self._outputs(scores, rows), rows.present)

    def solve(self, features: Tensor, rows: Observed, penalty: float) -> TaskWeights:
        used = features.any(0)  # most tasks have no columns, and need not pay for their features
        features, start = features[:, used], self.start
        options, task = start.options.clone(), start.task.clone()
        if self.kind == "continuous":
            known, errors = features.double(), rows.values - features @ task[used] - rows.head_scores
            gram = known.T @ known + penalty * torch.eye(known.shape[1])
            task[used] += torch.linalg.solve(gram, known.T @ errors.double()).float()
            return TaskWeights(options, task, start.scale)

        first = TaskWeights(options[:, used], task[used], start.scale)
        changes = [torch.zeros_like(part, requires_grad=True) for part in first]

        def changed() -> TaskWeights:
            # What the options share stays too if any of them does, or their answers would change after all.
            free = (self.is_free[:, None], self.is_free.all(), self.is_free.all())
            return TaskWeights(*(part + change * is_free for part, change, is_free in zip(first, changes, free)))

        def objective() -> Tensor:
            distance = sum(change.square().sum() for change in changes)
            losses = self.losses(self.scores(changed(), features, rows), rows)
            return (losses.sum() + penalty * distance / 2) / len(features)

        minimise(objective, changes)
        options[:, used], task[used], scale = (part.detach() for part in changed())
        return TaskWeights(options, task, scale)

    def held_out_loss(self, setting: Setting) -> float:
        """The mean loss in cross-validation."""
        order = torch.randperm(len(self.rows.tasks), generator=torch.Generator().manual_seed(0))[:MOST_ROWS_TO_COMPARE]
        folds = [order[fold::FOLDS] for fold in range(FOLDS)]
        return float(self.losses(self._left_out_scores(setting, folds, order), self.rows.take(torch.cat(folds))).mean())

    @cached_property
    def best_setting(self) -> tuple[Setting, float | None]:
        """And its loss on held-out rows, if that was measured. A choice from text alone does well with the defaults."""
        columns = int(self.rows.columns.any(0).sum())
        if self.match.has_learned(self.task):
            choices = [tuple(self.match.task_gains[self.task].tolist())]
        elif self.match.has_trees:
            choices = [(0.0, 0.0, max(1, columns) ** -0.5)]
        elif columns:
            choices = [(text, waves, columns**-0.5) for text, waves in product((0.0, 1.0), repeat=2)]
        else:
            choices = [(1.0, 0.0, 0.0)]
        is_plain = self.kind in ("binary", "categorical") and not columns
        if is_plain or len(self.rows.tasks) < 2 * FOLDS or not self.is_free.all():
            return Setting(choices[-1], PENALTY), None
        best: tuple[Setting, float] | None = None
        for gains in choices:
            tried = [(setting := Setting(gains, penalty), self.held_out_loss(setting)) for penalty in PENALTIES]
            setting, loss = min(tried, key=lambda pair: pair[1])
            if best is None or loss < CLEAR_GAIN * best[1]:
                best = setting, loss
        return best or (Setting(choices[-1], PENALTY), None)


@torch.no_grad()
def fit_weights(match: MatchPath, observed: Observed, *, recentre: bool = False) -> None:
    """A task that has been fitted before keeps its gains, and its centre unless the encoder has changed since."""
    for task, rows in observed.by_task():
        centre = match.task_centres[task] if match.has_learned(task) and not recentre else rows.vectors.mean(0)
        problem = Problem(match, task, rows, centre)
        setting, loss = problem.best_setting
        weights = problem.solve(problem.features(setting), problem.rows, setting.penalty)
        if match.has_trees and loss is not None:
            from triptych.decisions.fitting.boosting import add_trees  # only a table needs scikit-learn

            loss = add_trees(problem, setting)
        if problem.kind == "continuous":
            deviation = UNSURE_DEVIATION if loss is None else max(loss**0.5, SMALLEST_DEVIATION)
            weights = weights._replace(scale=torch.tensor(1 / deviation))
        match.store_fit(task, centre, setting.gains, weights)
