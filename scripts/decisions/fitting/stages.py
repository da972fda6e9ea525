"""The stages of learning: fit the match path, tune from there, and keep whichever of the two is better."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from triptych.decisions.data import holdout
from triptych.decisions.data.rows import Row, by_task
from triptych.decisions.fitting import summaries
from triptych.decisions.fitting.encoded_rows import Observed, observe, path_of, register
from triptych.decisions.fitting.linear_fit import TUNING_LENGTH, fit_weights
from triptych.decisions.fitting.self_labelling import fit_unlabelled
from triptych.decisions.fitting.tuning import DecisionTrainer
from triptych.decisions.measuring.temperature import fit_temperature
from triptych.decisions.settings import Recipe
from triptych.errors import UserError
from triptych.mimir.match import MatchPath
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.mimir.products import has_bfloat16
from triptych.mimir.records import typed_columns
from triptych.mimir.typed_values import DATE, days_since_1970
from triptych.options import RunOptions
from triptych.trainer.batch_order import rank
from triptych.trainer.workspace import Workspace

CHECK_SHARE = 0.1  # of the training rows are *check rows*: not tuned on, so that they can judge the tuning
MOST_CHECK_ROWS = 400
FEWEST_CHECK_ROWS = 8
FITTED = "the match path alone, fitted to the frozen encoder"

logger = logging.getLogger(__name__)


def _copied_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}


@dataclass
class Stages:
    """Teaches the pipeline's model these rows. Each public method returns what was done, in words for the card."""

    pipeline: DecisionPipeline
    rows: Sequence[Row]
    recipe: Recipe
    run: RunOptions
    workspace: Workspace
    identity: object  # as Workspace.open takes it

    def __post_init__(self) -> None:
        self.model, self.processor = self.pipeline.model, self.pipeline.layout
        others = [name for name in self.pipeline.tasks if name not in by_task(self.rows)]
        self.task_to_spare = None if self.recipe.allow_forgetting else next(iter(others), None)
        if self.task_to_spare and self.model.match is None:
            raise UserError(
                f"a model with no match path learns only by tuning, which would harm its task {self.task_to_spare!r}; "
                "train on both together, or pass --allow-forgetting"
            )

    def learn(self) -> str:
        self._fit_edges()
        if self.model.match is None:
            return self._tune(self.rows, with_head=True)
        observed, check_rows = self._observe(), self._check_rows()
        if self.recipe.quick:
            return self._fit(observed)
        if reason := self._why_not_tune(observed, check_rows):
            logger.info("The encoder is not tuned: %s.", reason)
            return self._fit(observed)
        return self._fit_and_tune(observed, check_rows)

    def learn_without_labels(self) -> str:
        observed = self._observe()
        with self._tables() as match:
            if match.has_learned(int(observed.tasks[0])):
                raise UserError("the model has learned this question already, and rows without labels would undo that")
            fit_unlabelled(match, observed)
        return f"{FITTED}, without labels"

    def _fit_edges(self) -> None:
        typed_values = self.model.head.typed_values
        if typed_values.output.weight.any():  # trained weights depend on the edges that they were trained with
            return
        values = [placed.value for row in self.rows for placed in row.record.values]
        kind, number, year, month, day, _ = typed_columns(values)
        typed_values.fit_edges(number[kind != DATE], days_since_1970(year, month, day)[kind == DATE])

    def _observe(self) -> Observed:
        logger.info("Encoding %d rows.", len(self.rows))
        device = self.model.eval().device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.run.mixed_precision and has_bfloat16(device)):
            register(self.model, self.processor, self.rows)
            return observe(self.model, self.processor, self.rows)

    @contextmanager
    def _tables(self) -> Iterator[MatchPath]:
        """Fitting is small work, and is done on the CPU."""
        yield path_of(self.model).cpu()
        path_of(self.model).to(self.model.device)

    def _fit(self, observed: Observed) -> str:
        with self._tables() as match:
            fit_weights(match, observed)
            summaries.summarise(match, observed)
        return FITTED

    def _tune(self, rows: Sequence[Row], with_head: bool) -> str:
        settings = self.recipe, self.run, self.workspace, self.identity
        trainer = DecisionTrainer(self.model, self.processor, rows, *settings, with_head)
        trainer.fit()
        return trainer.summary()

    def _is_plain(self) -> bool:
        """Whether every row is one text to be sorted into fixed classes. The head adds only time to that."""
        return bool(self.model.head.readout.is_silent()) and all(
            row.decision["type"] == "choice"
            and not self.pipeline.tasks[str(row.task)]["varying"]
            and len(row.record.chunks) == 1
            and not row.record.values
            for row in self.rows
        )

    def _names_as_rows(self) -> list[Row]:
        """An option's text is one more example of it, and tuning on it keeps the names of other options useful."""
        return [
            replace(row, record=self.processor.record(text, row.decision, row.task), label=label)
            for row in {row.task: row for row in self.rows}.values()
            for label, text in zip(row.record.decision.ids, row.record.decision.texts)
        ]

    def _check_rows(self) -> list[Row]:
        share = min(CHECK_SHARE, MOST_CHECK_ROWS / len(self.rows))
        with suppress(UserError):  # all rows are one group
            kept = set(map(id, holdout.split(self.rows, share, 0, self.run.seed + 1, set(), quiet=True).training))
            return [row for row in self.rows if id(row) not in kept]
        return []

    def _loss_on(self, rows: Sequence[Row]) -> float:
        """At each task's best temperature, so that mere confidence wins nothing. It is less noisy than accuracy."""
        losses = (
            len(members) * fit_temperature(members, self.pipeline.score([row.record for row in members])).loss
            for members in by_task(rows).values()
        )
        return sum(losses) / len(rows)

    def _why_not_tune(self, observed: Observed, check_rows: Sequence[Row]) -> str | None:
        if self.task_to_spare:
            return f"it could harm the task {self.task_to_spare!r}, which has no rows here. --allow-forgetting tunes it"
        with self._tables() as match:
            if kept := sum(len(summaries.without_new_rows(match, *task)) for task in observed.by_task()):
                return f"{kept} options that the model has learned have no rows here, and tuning would forget them"
        return "there are too few rows to tell whether tuning helps" if len(check_rows) < FEWEST_CHECK_ROWS else None

    def _is_decided_by_columns(self, observed: Observed) -> bool:
        """Whether the rows have no passages, and cross-validation found nothing in the text of their fields."""
        sources = (segment.source for row in self.rows for segment in row.record.segments)
        reads_text = path_of(self.model).task_gains[observed.tasks, 0].any()
        return not reads_text and not any(source.startswith("passages") for source in sources)

    def _fit_and_tune(self, observed: Observed, check_rows: Sequence[Row]) -> str:
        checked, untuned = set(map(id, check_rows)), _copied_state(self.model)
        is_check = torch.tensor([id(row) in checked for row in self.rows])
        with self._tables() as match:
            fit_weights(match, observed.take(~is_check))
        if self._is_decided_by_columns(observed) and not (self.run.epochs or self.run.max_steps):
            logger.info("The encoder is not tuned: the numbers decide, and not the text. --epochs tunes it anyway.")
            self.model.load_state_dict(untuned)
            return self._fit(observed)

        fitted_loss, is_plain = self._loss_on(check_rows), self._is_plain()
        rows = [row for row in self.rows if id(row) not in checked]
        for task in observed.tasks.unique().tolist() if is_plain else ():
            path_of(self.model).shorten_weights(task, TUNING_LENGTH)
        summary = self._tune(rows + self._names_as_rows() if is_plain else rows, with_head=not is_plain)
        if rank() > 0:
            return summary

        tuned = self._observe()
        with self._tables() as match:
            match.forget_summaries()
            as_tuned = _copied_state(match)
            if is_plain:
                fit_weights(match, tuned.take(~is_check), recentre=True)
        tuned_loss = self._loss_on(check_rows)
        logger.info("Loss on %d check rows: %.3f before tuning, %.3f after.", len(checked), fitted_loss, tuned_loss)
        if not tuned_loss <= fitted_loss:
            logger.info("Tuning did not help, so it is undone.")
            self.model.load_state_dict(untuned)
            return f"{self._fit(observed)}, since tuning did no better"
        with self._tables() as match:
            if is_plain:  # the check rows have done their job, and can be learned too
                match.load_state_dict(as_tuned)
                fit_weights(match, tuned, recentre=True)
            summaries.summarise(match, tuned, summaries.Tuning(observed, is_check))
        return summary
