"""What a model keeps of each option's rows: their count, their mean, and a radius around that mean.

The summaries tell when a context is out of scope. They also stand in for the rows when a task gains an option.
"""

import torch
import torch.nn.functional as F
from scipy.stats import binom
from torch import Tensor

from triptych.decisions.match_rows import Observed
from triptych.mimir.match import MatchPath

OWN_ROWS_OUTSIDE = 0.045  # the radius leaves out at most this share of a task's own future rows,
CHANCE_OF_MORE = 0.2  # except with this chance. From under 35 rows, it is simply their largest distance.
FEWEST_DISTANCES = 8
SMALLEST_RADIUS = 1e-3  # even copies of one text differ by rounding
STAND_INS = 24  # rows that are made up for each option that has only a summary


def options_of(match: MatchPath, task: int) -> Tensor:
    return (match.option_tasks == task).nonzero()[:, 0]


def without_new_rows(match: MatchPath, task: int, rows: Observed) -> Tensor:
    """The options that an earlier run learned, that are still offered, and that label none of these rows."""
    options = options_of(match, task)
    if not len(options):
        return options
    is_offered = torch.isin(options, rows.options)
    return options[is_offered & (match.option_counts[options] > 0) & (rows.members(options).sum(0) == 0)]


def add_rows(match: MatchPath, task: int, rows: Observed) -> None:
    """Merges the rows into their options' counts and means."""
    options = options_of(match, task)
    members, before = rows.members(options), match.option_counts[options][:, None]
    counts = before + members.sum(0)[:, None]
    for means, values in ((match.option_means, rows.vectors), (match.option_columns, rows.columns)):
        means[options] = (means[options] * before + members.T @ values) / counts.clamp(min=1)
    match.option_counts[options] = counts[:, 0]


def _radius(match: MatchPath, options: Tensor, rows: Observed) -> float:
    """From each labelled row's distance to the nearest mean, with the row itself taken out of its own option's mean."""
    members, counts = rows.members(options) > 0, match.option_counts[options]
    distances = torch.cdist(rows.vectors, match.option_means[options])
    distances = torch.where(members, distances * counts / (counts - 1).clamp(min=1), distances)
    distances = distances.masked_fill(counts - members.float() < 1, torch.inf).amin(1)
    distances = distances[(members & (counts > 1)).any(1)].sort(descending=True).values
    if len(distances) < FEWEST_DISTANCES:
        return 0.0
    outside = max(0, int(binom.ppf(CHANCE_OF_MORE, len(distances), OWN_ROWS_OUTSIDE)) - 1)
    return max(float(distances[outside]), SMALLEST_RADIUS)


def set_radii(match: MatchPath, task: int, rows: Observed) -> None:
    """`rows` are in the summaries already, and the encoder was not tuned on them: it draws those towards their means.

    An option that has a radius keeps it, and no new one is smaller, since a few new rows say less than the old.
    """
    options = options_of(match, task)
    is_about_one_text = match.task_keys[task] > 0 and match.task_gains[task, 0] > 0
    if (
        is_about_one_text
        and (new := options[(match.option_counts[options] > 0) & (match.option_radii[options] == 0)]).numel()
    ):
        match.option_radii[new] = max(_radius(match, options, rows), float(match.option_radii[options].max()))


def forget(match: MatchPath) -> None:
    """For when the encoder has changed, and the means no longer say where its vectors lie."""
    for table in (match.option_counts, match.option_means, match.option_columns, match.option_radii):
        table.zero_()


def stand_ins(match: MatchPath, options: Tensor, real: Observed) -> Observed:
    """Made-up rows around these options' means.

    They scatter as far as the real rows do: half in the ways that those vary, and half towards the other means.
    """
    random = torch.Generator().manual_seed(0)
    labels = options.repeat_interleave(STAND_INS)
    members = real.members(options_of(match, int(real.tasks[0])))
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
    columns = (
        match.option_columns[labels]
        + (real.columns - real.columns.mean(0))[torch.randint(len(real.columns), labels.shape, generator=random)]
    )
    made = like._replace(
        vectors=F.normalize(match.option_means[labels] + noise, dim=1),
        columns=columns,
        chosen=like.options == labels[:, None],
        head_utilities=torch.zeros_like(like.head_utilities),
        head_scores=torch.zeros_like(like.head_scores),
    )
    return made.take(made.chosen.any(1))
