"""What a model keeps of each option's rows: their count, their mean, and a radius around that mean.

The summaries tell when a context is out of scope. They also stand in for the rows when a task gains an option.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.decisions.fitting.encoded_rows import Observed
from triptych.mimir.extra_match import MatchPath, scope_directions

OWN_ROWS_OUTSIDE = 0.04  # the share of a task's own future rows that the radius should leave out
FEWEST_DISTANCES = 8
STEEPEST_SLOPE = 2.0  # a steeper line from distances before tuning to those after it is chance, from too few rows
SMALLEST_RADIUS = 1e-3  # even copies of one text differ by rounding
STAND_INS = 24  # rows that are made up for each option that has only a summary


class Tuning(NamedTuple):
    """Tuning draws rows towards their options' means, so only the others show how far a new row will lie."""

    before: Observed  # the same rows, as the encoder saw them before it
    is_check: Tensor  # true for the rows that it left out

    def take(self, index: Tensor) -> "Tuning":
        return Tuning(self.before.take(index), self.is_check[index])


def without_new_rows(match: MatchPath, task: int, rows: Observed) -> Tensor:
    """The options that an earlier run learned, that are still offered, and that label none of these rows."""
    options = match.options_of(task)
    if not len(options):
        return options
    is_offered = torch.isin(options, rows.options)
    return options[is_offered & (match.option_counts[options] > 0) & (rows.members(options).sum(0) == 0)]


def _distances(rows: Observed, members: Tensor, means: Tensor, counts: Tensor, centre: Tensor) -> Tensor:
    """Each row's distance to the nearest mean, with the row itself taken out of its own options' means.

    `members` is rows x options. A row gets infinity unless it shares an option with another row.
    """
    directions = scope_directions(rows.vectors, centre)
    distances = torch.cdist(directions, scope_directions(means, centre))
    row, option = members.nonzero().T
    count = counts[option, None]
    without_row = (means[option] * count - rows.vectors[row]) / (count - 1).clamp(min=1)
    # A new row will meet a mean of n rows. That of n - 1 is noisier, which makes a distance this much longer.
    excess = (1 - count[:, 0].clamp(min=2) ** -2).rsqrt()
    distances[row, option] = (directions[row] - scope_directions(without_row, centre)).norm(dim=1) / excess
    nearest = distances.masked_fill(counts - members < 1, torch.inf).amin(1)
    return nearest.masked_fill(~((members > 0) & (counts > 1)).any(1), torch.inf)


def _likely_distances(known: Tensor, before: Tensor, is_known: Tensor) -> Tensor:
    """A sample of the distances that new rows will have after tuning.

    Only the few check rows show those, which is too few to place a 4% tail. But every row has a distance from `before`
    tuning, and the two go together. So a line through the check rows carries all rows over, each with every one of the
    line's errors.
    """
    spread = before[is_known] - before[is_known].mean()
    slope = (spread @ known / spread.square().sum().clamp(min=1e-12)).clamp(0, STEEPEST_SLOPE)
    return (slope * before[:, None] + (known - slope * before[is_known])).flatten()


def _radius(match: MatchPath, task: int, rows: Observed, tuning: Tuning | None) -> float:
    options = match.options_of(task)
    members, counts = rows.members(options), match.option_counts[options]
    distances = _distances(rows, members, match.option_means[options], counts, match.task_centres[task])
    is_usable = distances.isfinite()
    is_known = is_usable if tuning is None else is_usable & tuning.is_check
    sample = distances[is_known]
    if len(sample) < FEWEST_DISTANCES:
        return 0.0
    if tuning is not None:
        old = tuning.before
        old_means = members.T @ old.vectors / counts[:, None].clamp(min=1)
        before = _distances(old, members, old_means, counts, old.vectors.mean(0))
        sample = _likely_distances(sample, before[is_usable], is_known[is_usable])
    # One more row is as likely to be the farthest as any of these, so the fewer there are, the more must be inside.
    inside = min(1.0, (1 - OWN_ROWS_OUTSIDE) * (1 + 1 / int(is_usable.sum())))
    return max(float(sample.kthvalue(math.ceil(inside * len(sample))).values), SMALLEST_RADIUS)


def summarise(match: MatchPath, observed: Observed, tuning: Tuning | None = None) -> None:
    """Adds the rows to their options' summaries. Pass `tuning` if the encoder has just been tuned on some of them.

    An option that has a radius keeps it, and no new one is smaller, since a few new rows say less than the old.
    """
    for task, rows in observed.by_task():
        if not len(options := match.options_of(task)):
            continue
        match.add_to_summaries(task, rows.members(options), rows.vectors, rows.columns)
        is_about_one_text = match.task_keys[task] > 0 and match.task_gains[task, 0] > 0
        new = options[(match.option_counts[options] > 0) & (match.option_radii[options] == 0)]
        if is_about_one_text and len(new):
            radius = _radius(match, task, rows, tuning and tuning.take(observed.tasks == task))
            match.set_radii(new, max(radius, float(match.option_radii[options].max())))


def stand_ins(match: MatchPath, options: Tensor, real: Observed) -> Observed:
    """Made-up rows around these options' means.

    They scatter as far as the real rows do: half in the ways that those vary, and half towards the other means.
    """
    random = torch.Generator().manual_seed(0)
    labels = options.repeat_interleave(STAND_INS)
    members = real.members(match.options_of(int(real.tasks[0])))
    own_means = F.normalize(members, p=1, dim=1) @ (F.normalize(members, p=1, dim=0).T @ real.vectors)
    residuals = (real.vectors - own_means)[members.any(1)]
    means = match.option_means[options]

    def mixtures(directions: Tensor) -> Tensor:
        return F.normalize(torch.randn(len(labels), len(directions), generator=random) @ directions, dim=1)

    # The mean of unit vectors is shorter, the more they scatter.
    variances = (1 - means.square().sum(1)).mean(), residuals.square().sum() / max(1, len(residuals))
    spread = torch.maximum(*variances).sqrt()
    noise = spread * F.normalize(mixtures(residuals) + mixtures(means - means.mean(0)), dim=1)
    like = real.take(real.present.sum(1).argmax().expand(len(labels)))
    drawn = torch.randint(len(real.columns), labels.shape, generator=random)
    columns = match.option_columns[labels] + (real.columns - real.columns.mean(0))[drawn]
    made = like._replace(
        vectors=F.normalize(match.option_means[labels] + noise, dim=1),
        columns=columns,
        chosen=like.options == labels[:, None],
        head_utilities=torch.zeros_like(like.head_utilities),
        head_scores=torch.zeros_like(like.head_scores),
    )
    return made.take(made.chosen.any(1))
