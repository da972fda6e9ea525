"""The loop that learns from a teacher: fit the answers so far, and ask next about the rows that are then least sure.

`lessons` yields those rows, and its caller has them labelled: by a person, a language model, or the model's own reader.
The loop fits a copy of the match path, and leaves the model as it is. Its result is the labels.
"""

import copy
import logging
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from triptych.decisions.data.labels import as_list
from triptych.decisions.data.rows import NO_LABEL, Row
from triptych.decisions.fitting.encoded_rows import Observed, observe, path_of, register
from triptych.decisions.fitting.linear_fit import Problem
from triptych.decisions.fitting.reader_trial import correction
from triptych.decisions.measuring.judging import judge
from triptych.errors import UserError
from triptych.files.progress import progress
from triptych.mimir.pipeline_mimir import REQUESTS_AT_ONCE, DecisionPipeline
from triptych.mimir.processing_mimir import collate_labels

MOST_CANDIDATES = 20_000  # random rows of a larger file, among which the loop chooses
RANDOM_FIRST = 64  # a teacher that answers in bulk starts with so many random rows
ROUND_SHARE, SHORTEST_ROUND = 0.1, 32  # and then gets a tenth as many as it has answered
# The lessons end once the least sure rows are wrong at most this many times the risk as often as a guess would be.
SETTLED = 6.0  # chosen on HWU64, where the number of calls changes little around it
FEW_ANSWERS = 128  # up to so many, the reader helps to choose
READ_AHEAD = 8  # it reads this many more rows for each one that is asked about
MOST_ROWS = 5000  # that the reader teaches; it takes a quarter of an hour or more for so many, on two cores
OWN_RISK = 0.02  # its labels cost only time, so it goes on for longer than a paid teacher
AGREEMENT_ROWS = 200
LOW_AGREEMENT = 0.75

logger = logging.getLogger(__name__)


class Lesson(NamedTuple):
    rows: list[Row]
    examples: int  # how many labels the model has learned from
    accuracy: float  # its mean confidence


class _Pupil:
    """Looks at the rows in their order. With `reads`, the reader does too."""

    def __init__(self, pipeline: DecisionPipeline, rows: Sequence[Row], reads: bool) -> None:
        self.pipeline, self.rows, self.reads = pipeline, rows, reads
        self.model = copy.copy(pipeline.model)  # it shares every part but the match path
        self.model._modules = self.model._modules | {"match": copy.deepcopy(path_of(pipeline.model))}
        register(self.model, pipeline.layout, rows)
        self.match = copy.deepcopy(path_of(self.model)).cpu()
        self.decision = rows[0].record.decision
        self.seen: list[Observed] = []
        self.read: list[Tensor] = []  # the model's logits with no labels

    def look_at(self, count: int) -> None:
        """Goes on until it has seen `count` rows."""
        rows = self.rows[sum(len(seen.tasks) for seen in self.seen) : count]
        any_label: object = [] if self.decision.type == "multi_choice" else self.decision.spell(0)
        with progress("Encoding", 0 if self.reads else len(rows), "rows") as advance:
            for first in range(0, len(rows), 4 * REQUESTS_AT_ONCE):
                some = [replace(row, label=any_label) for row in rows[first : first + 4 * REQUESTS_AT_ONCE]]
                self.seen.append(observe(self.model, self.pipeline.layout, some))
                for scores in self.pipeline.score([row.record for row in some]) if self.reads else ():
                    self.read.append(scores.utilities - (scores.abstain if any_label == [] else 0))
                advance(len(some))

    def targets(self, indices: Sequence[int]) -> Tensor:
        rows = [self.rows[index] for index in indices]
        return collate_labels([row.record for row in rows], [row.label for row in rows])["option_labels"]

    @torch.no_grad()
    def chances(self) -> Tensor:
        """Seen rows x options, after learning from those that have a label."""
        self.seen = [seen := Observed(*map(torch.cat, zip(*self.seen)))]
        logits = torch.stack(self.read) if self.reads else seen.cosines
        if known := [index for index, row in enumerate(self.rows[: len(logits)]) if row.label not in (NO_LABEL, None)]:
            examples = seen.take(torch.tensor(known))._replace(chosen=self.targets(known))
            problem = Problem(self.match, int(seen.tasks[0]), examples, examples.vectors.mean(0))
            setting, _ = problem.best_setting
            if self.reads:
                scale, weights = correction(problem, setting, examples, logits[known])
            else:
                scale, weights = 0.0, problem.solve(problem.features(setting), problem.rows, setting.penalty)
            logits = scale * logits + problem.logits(weights, setting, seen)
        return logits.sigmoid() if self.decision.type == "multi_choice" else logits.softmax(1)

    def guesses(self, chances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: the options that it picks, the chance that they are right, and its doubt, where 1 is a tie."""
        if self.decision.type == "multi_choice":
            return chances > 0.5, torch.maximum(chances, 1 - chances).prod(1), 1 - (2 * chances - 1).abs().amin(1)
        first, second = chances.topk(2).values.T
        return chances == first[:, None], first, 1 - (first - second)


def lessons(
    pipeline: DecisionPipeline,
    rows: Sequence[Row],
    most: int | None,
    risk: float | None = None,
    seed: int = 0,
    random_first: int = RANDOM_FIRST,
) -> Iterator[Lesson]:
    """Label each lesson's rows before you take the next. The `rows` have one decision, and some may have labels.

    most: how many rows may be asked about. None stands for a person, who gets one at a time and stops at will.
    risk: with it, the lessons end once the rows that are left seem to be answered this well.
    """
    different = list({row.digest: row for row in sorted(rows, key=lambda row: row.label is not NO_LABEL)}.values())
    random.Random(seed).shuffle(different)
    different.sort(key=lambda row: row.label is NO_LABEL)
    known = sum(row.label is not NO_LABEL for row in different)
    if most == 0 or not (waiting := set(range(known, min(len(different), known + MOST_CANDIDATES)))):
        return
    is_slow = most is None or most <= FEW_ANSWERS
    reads = is_slow and known <= FEW_ANSWERS and pipeline.model.reader is not None
    pupil, asked, mistakes = _Pupil(pipeline, different[: max(waiting) + 1], reads), 0, list[bool]()
    pupil.look_at(known + 2 * READ_AHEAD if reads else len(pupil.rows))
    with ThreadPoolExecutor(1) as meanwhile:
        while waiting and asked != most:
            chances = pupil.chances()
            picked, sure, doubt = pupil.guesses(chances)
            candidates, examples = sorted(i for i in waiting if i < len(doubt)), known + asked
            count = 1 if most is None else 4 if is_slow else max(SHORTEST_ROUND, round(ROUND_SHARE * examples))
            if is_random := not is_slow and not asked:
                count = random_first
            count = min(count, len(candidates), (most or len(different)) - asked)
            chosen = (candidates if is_random else sorted(candidates, key=(-doubt).tolist().__getitem__))[:count]
            for index in chosen:
                different[index].is_hard = not is_random
            looking = meanwhile.submit(pupil.look_at, len(doubt) + READ_AHEAD * count)
            yield Lesson([different[index] for index in chosen], examples, float(sure.mean()))
            looking.result()
            waiting, asked = waiting - set(chosen), asked + count
            if answered := [index for index in chosen if different[index].label is not NO_LABEL and not is_random]:
                mistakes += (pupil.targets(answered) != picked[answered]).any(1).tolist()
            recent = mistakes[-max(count, 2 * SHORTEST_ROUND) :]
            by_guessing = len(recent) * (1 - 1 / chances.shape[1])
            if risk and len(recent) >= 2 * SHORTEST_ROUND and sum(recent) <= SETTLED * risk * by_guessing:
                return


def labelled_by_model(pipeline: DecisionPipeline, rows: Sequence[Row], seed: int) -> list[Row]:
    """The rows that were worth labelling, with the model's own answers. Those that are not `is_hard` are random."""
    if pipeline.learned_row(rows[0].record):
        raise UserError("the model has learned this question already, and rows without labels would undo that")
    with progress("Labelling, at most", min(len(rows), MOST_ROWS), "rows") as advance:
        for lesson in lessons(pipeline, rows, MOST_ROWS, OWN_RISK, seed, AGREEMENT_ROWS + RANDOM_FIRST):
            for row, result in zip(lesson.rows, pipeline.answer([row.prepared for row in lesson.rows], 0)):
                answer = result.get("answer", NO_LABEL)
                row.label = answer[0] if row.decision["type"] == "rank" and isinstance(answer, list) else answer
            advance(len(lesson.rows))
    if not (taught := [row for row in rows if row.label is not NO_LABEL]):
        raise UserError(f"the model can answer no row of {rows[0].path}; `triptych ask` shows why")
    counts = Counter(label for row in taught for label in as_list(row.label))
    commonest = ", ".join(f"{label} {count}" for label, count in counts.most_common(10))
    logger.info("The model has labelled %d of %d rows. The commonest labels: %s.", len(taught), len(rows), commonest)
    return taught


def report_agreement(pipeline: DecisionPipeline, held_out: Sequence[Row]) -> None:
    """Says how often the trained model gives the label that it gave before, on rows that it did not learn."""
    if not held_out:
        return
    share = sum(not item.wrong for item in judge(pipeline, held_out)) / len(held_out)
    logger.info("On %d rows kept back, the trained model repeats %.0f%% of those labels.", len(held_out), 100 * share)
    if share < LOW_AGREEMENT:
        logger.warning("That is low. Either the labels were unsure, or this question needs the reader: `triptych ask`.")
