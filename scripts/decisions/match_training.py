"""Trains a model that has the match path: fit the path, tune from there, and keep whichever of the two is better."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from triptych.decisions import holdout, summaries
from triptych.decisions.calibration import fit_temperature
from triptych.decisions.examples import Example
from triptych.decisions.match_fit import fit_weights, soften, summarise
from triptych.decisions.match_rows import Observed, observe, path_of, register
from triptych.decisions.self_labelling import fit_unlabelled
from triptych.errors import UserError
from triptych.hub.devices import find_device
from triptych.mimir.products import has_bfloat16
from triptych.mimir.match import MatchPath
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.options import RunOptions
from triptych.trainer.batch_order import rank, world_size

CHECK_SHARE = 0.1  # of the training rows are *check rows*: not tuned on, so that they can judge the tuning
MOST_CHECK_ROWS = 400
FEWEST_CHECK_ROWS = 8
FITTED = "the match path alone, fitted to the frozen encoder"

logger = logging.getLogger(__name__)

Tune = Callable[[Sequence[Example], bool], str]  # takes the rows and whether the head takes part; gives a summary


class MatchTraining:
    def __init__(
        self, model: MimirModel, processor: MimirProcessor, examples: Sequence[Example], run: RunOptions
    ) -> None:
        self.model, self.processor, self.examples, self.run = model, processor, examples, run
        if world_size() == 1:  # under torchrun, only Trainer knows each process's device
            model.to(find_device(run.device))
        self.observed = self._observe()

    def _observe(self) -> Observed:
        logger.info("Encoding %d rows.", len(self.examples))
        device = self.model.eval().device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.run.mixed_precision and has_bfloat16(device)):
            register(self.model, self.processor, self.examples)
            return observe(self.model, self.processor, self.examples)

    @contextmanager
    def _tables(self) -> Iterator[MatchPath]:
        """Fitting is small work, and is done on the CPU."""
        yield path_of(self.model).cpu()
        path_of(self.model).to(self.model.device)

    def fit_without_labels(self) -> str:
        with self._tables() as match:
            if match.task_gains[self.observed.tasks].any():
                raise UserError("the model has learned this question already, and rows without labels would undo that")
            fit_unlabelled(match, self.observed)
        return f"{FITTED}, without labels"

    def fit(self) -> str:
        with self._tables() as match:
            fit_weights(match, self.observed)
            summarise(match, self.observed)
        return FITTED

    def _is_plain(self) -> bool:
        """Whether every row is one text to be sorted into fixed classes. The head adds only time to that."""
        return bool(self.model.head.readout.is_silent()) and all(
            example.decision["type"] == "choice"
            and not self.model.config.tasks[example.task]["varying"]
            and len(example.record.chunks) == 1
            and not example.record.values
            for example in self.examples
        )

    def _names_as_rows(self) -> list[Example]:
        """An option's text is one more example of it, and tuning on it keeps the names of other options useful."""
        return [
            replace(example, record=self.processor.record(text, example.decision), label=label)
            for example in {example.task: example for example in self.examples}.values()
            for label, text in zip(example.record.decision.ids, example.record.decision.texts)
        ]

    def _check_rows(self) -> list[Example]:
        share = min(CHECK_SHARE, MOST_CHECK_ROWS / len(self.examples))
        with suppress(UserError):  # all rows are one group
            parts = holdout.split(self.examples, share, 0, self.run.seed + 1, set(), quiet=True)
            kept = set(map(id, parts.training))
            return [example for example in self.examples if id(example) not in kept]
        return []

    def _loss_on(self, examples: Sequence[Example]) -> float:
        """At each task's best temperature, so that mere confidence wins nothing. It is less noisy than accuracy."""
        pipeline = DecisionPipeline(self.model, self.processor.tokenizer, device=self.model.device)
        by_task = defaultdict(list)
        for example in examples:
            by_task[example.task].append(example)
        losses = (
            len(rows) * fit_temperature(rows, pipeline.score([row.record for row in rows]))[2]
            for rows in by_task.values()
        )
        return sum(losses) / len(examples)

    def _why_not_tune(self, check_rows: Sequence[Example]) -> str | None:
        with self._tables() as match:
            kept = sum(len(summaries.without_new_rows(match, *task)) for task in self.observed.by_task())
        if kept:
            return f"{kept} options that the model has learned have no rows here, and tuning would forget them"
        if len(check_rows) < FEWEST_CHECK_ROWS:
            return "there are too few rows to tell whether tuning helps"
        return None

    def _is_decided_by_columns(self) -> bool:
        """Whether the rows have no passages, and cross-validation found nothing in the text of their fields."""
        sources = (segment.source for example in self.examples for segment in example.record.segments)
        reads_text = path_of(self.model).task_gains[self.observed.tasks, 0].any()
        return not reads_text and not any(source.startswith("passages") for source in sources)

    def fit_and_tune(self, tune: Tune) -> str:
        model, check_rows = self.model, self._check_rows()
        if reason := self._why_not_tune(check_rows):
            logger.info("The encoder is not tuned: %s.", reason)
            return self.fit()
        checked = set(map(id, check_rows))
        is_check = torch.tensor([id(example) in checked for example in self.examples])
        before = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
        with self._tables() as match:
            fit_weights(match, self.observed.take(~is_check))
        if self._is_decided_by_columns() and not (self.run.epochs or self.run.max_steps):
            logger.info("The encoder is not tuned: the numbers decide, and not the text. --epochs tunes it anyway.")
            model.load_state_dict(before)
            return self.fit()

        fitted_loss, is_plain = self._loss_on(check_rows), self._is_plain()
        rows = [example for example in self.examples if id(example) not in checked]
        if is_plain:
            soften(path_of(model), self.observed)
        summary = tune(rows + self._names_as_rows() if is_plain else rows, not is_plain)
        if rank() > 0:
            return summary

        tuned = self._observe()
        with self._tables() as match:
            has_others = bool(match.task_gains.any(1).sum() > len(tuned.tasks.unique()))
            summaries.forget(match)
            softened = match.option_weights.clone()
            if is_plain:
                fit_weights(match, tuned.take(~is_check), recentre=True)
        tuned_loss = self._loss_on(check_rows)
        logger.info("Loss on %d check rows: %.3f before tuning, %.3f after.", len(checked), fitted_loss, tuned_loss)
        if not tuned_loss <= fitted_loss:
            logger.info("Tuning did not help, so it is undone.")
            model.load_state_dict(before)
            return f"{self.fit()}, since tuning did no better"
        with self._tables() as match:
            if is_plain:  # the check rows have done their job, and can be learned too
                match.option_weights.copy_(softened)
                fit_weights(match, tuned, recentre=True)
            summarise(match, tuned, summaries.Tuning(self.observed, is_check))
        if has_others:
            logger.warning(
                "The model's other tasks have no rows here. Tuning may have harmed them, and they no longer tell what "
                "is out of scope. Train on all tasks together, or pass --quick, which leaves them as they are."
            )
        return summary
