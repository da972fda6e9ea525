"""The stages of learning: fit the match path, tune from there, and keep whichever of the two is better."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from triptych.decisions.data import holdout
from triptych.decisions.data.rows import Row, by_task
from triptych.decisions.data.stand_ins import stand_in_request
from triptych.decisions.fitting import summaries
from triptych.decisions.fitting.encoded_rows import Observed, observe, path_of, register
from triptych.decisions.fitting.linear_fit import TUNING_LENGTH, fit_weights
from triptych.decisions.fitting.reader_trial import Trial, try_reader
from triptych.decisions.folder.readers import add_reader
from triptych.decisions.measuring.temperature import Temperature, fit_temperature
from triptych.decisions.settings import Recipe
from triptych.errors import UserError
from triptych.mimir.extra_match import MatchPath
from triptych.mimir.extra_precision import has_bfloat16
from triptych.mimir.modeling_mimir import DATE, days_since_1970
from triptych.mimir.pipeline_answers import READOUTS
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.mimir.processing_mimir import Record, typed_columns
from triptych.mimir.processing_requests import resolve_request
from triptych.options import RUN_DEFAULTS, RunOptions
from triptych.trainer.batch_order import rank
from triptych.trainer.workspace import Workspace

CHECK_SHARE = 0.1  # of the training rows are *check rows*: not tuned on, so that they can judge the tuning
MOST_CHECK_ROWS = 400
FEWEST_CHECK_ROWS = 8
DECISIVE_GAIN, ROWS_TO_MATCH_READER = 0.85, 1000

Losses = dict[str, Temperature]  # by task, each at its best temperature

logger = logging.getLogger(__name__)


def _copied_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}


def _has_passages(rows: Sequence[Row]) -> bool:
    return any(segment.source.startswith("passages") for row in rows for segment in row.record.segments)


def _probed(pipeline: DecisionPipeline, name: str, rows: Sequence[Row]) -> Tensor:
    """The task's scores for a stand-in request. A fit to its weights, or a tuned encoder, changes them.

    So does a new column that the task's own requests fill. Only a table's task says which those are. Any other is
    therefore also asked about the new row with the most numbers.
    """
    request = resolve_request(stand_in_request(pipeline.tasks[name]), pipeline.tasks, name)
    contexts = [request.context]
    if "columns" not in pipeline.tasks[name]:
        contexts.append(max(rows, key=lambda row: len(row.record.values)).context)
    scores = pipeline.score([pipeline.layout.record(context, request.decision, name) for context in contexts])
    return torch.cat([getattr(own, readout).flatten() for own in scores for readout in READOUTS])


@dataclass
class Stages:
    """Teaches the pipeline's model these rows."""

    pipeline: DecisionPipeline
    rows: Sequence[Row]
    recipe: Recipe
    run: RunOptions = RUN_DEFAULTS
    workspace: Workspace | None = None  # only tuning needs one
    identity: object = None  # as Workspace.open takes it
    eval_rows: Sequence[Row] = ()  # only for the curve of tuning; they choose nothing

    def __post_init__(self) -> None:
        self.model, self.processor = self.pipeline.model, self.pipeline.layout
        others = [name for name in self.pipeline.tasks if name not in by_task(self.rows)]
        self.reader_is_needed = bool(others) and self.model.reader is not None  # it would be gone if none used it
        self.trials: dict[str, tuple[int, Trial]] = {}  # of each task that gains from the reader, with its row
        self.temperatures: Losses = {}  # that suit the check rows of a tuned head, which is too sure
        self.task_to_spare = None if self.recipe.allow_forgetting else next(iter(others), None)
        if self.task_to_spare and self.model.match is None:
            raise UserError(
                f"a model with no match path learns only by tuning, which would harm its task {self.task_to_spare!r}; "
                "train on both together, or pass --allow-forgetting"
            )

    def learn(self, reader_name: str | None, tries_reader: bool) -> str:
        """Returns what was done, in words for the card. A model with no reader gets the named one, if it would help."""
        pipeline, rows = self.pipeline, self.rows
        calibrations = {name: task.pop("calibration") for name, task in pipeline.tasks.items() if "calibration" in task}
        before = {name: _probed(pipeline, name, rows) for name in calibrations.keys() - by_task(rows).keys()}
        old_weights = pipeline.conditions()["weights"] if before else None
        summary = self._learn(reader_name, tries_reader)
        # Another task keeps its calibration if it answers as before. That then holds for the new weights.
        for name, scores in before.items():
            fitted_on = calibrations[name]["fitted_on"]
            if fitted_on["weights"] == old_weights and scores.allclose(_probed(pipeline, name, rows), 1e-4, 1e-4):
                fitted_on["weights"] = pipeline.conditions()["weights"]
                pipeline.tasks[name]["calibration"] = calibrations[name]
            else:
                logger.warning("The task %r may now answer differently, so it must be calibrated again.", name)
        return summary

    def _learn(self, reader_name: str | None, tries_reader: bool) -> str:
        self._fit_edges()
        if self.model.match is None:
            return self._tune(self.rows, with_head=True)
        if self.model.match.has_trees:
            if _has_passages(self.rows):
                raise UserError("this model was made for a table and reads no running text; train without --from")
            self._fit(self._observe())
            return "a linear model and boosted trees on their columns, with no encoder"
        observed, check_rows = self._observe(), self._check_rows()
        if tries_reader and (self.model.reader is not None or reader_name):
            self._try_reader(observed, reader_name)
        reader = self.model.reader
        self.model.set_reader(None)  # it is never tuned, and would only swell each checkpoint
        if self.recipe.quick:
            summary = self._fit(observed)
        elif reason := self._why_not_tune(observed, check_rows):
            logger.info("The encoder is not tuned: %s.", reason)
            summary = self._fit(observed)
        else:
            summary = self._fit_and_tune(observed, check_rows)
        if reader is None or not (self.trials or self.reader_is_needed):
            return summary
        blends = {row: blend for row, blend in reader.settings["blends"].items() if int(row) not in observed.tasks}
        reader.settings["blends"] = blends | {str(row): trial.blend for row, trial in self.trials.values()}
        self.model.set_reader(reader)
        for name, (row, trial) in self.trials.items():
            if trial.correction:
                with self._tables() as match:
                    match.store_fit(row, *trial.correction)
            logger.info("The task %r does better with the reader, so the model keeps it, and is much slower.", name)
        return f"{summary}, blended with the reader" if self.trials else summary

    def _try_reader(self, observed: Observed, name: str | None) -> None:
        def attach() -> None:
            if self.model.reader is None:
                add_reader(self.model, str(name))

        def read(records: Sequence[Record]) -> list[Tensor]:
            attach()
            with torch.inference_mode():
                readings = self.pipeline.open_questions.read(records, [None] * len(records))
            return [(reading.similarity + reading.read).clone() for reading in readings]

        for task, rows in observed.by_task():
            members = [row for row, own in zip(self.rows, observed.tasks.tolist()) if own == task]
            with self._tables() as match:
                trial = try_reader(match, task, rows, members, read)
            if trial is not None:
                attach()
                self.trials[str(members[0].task)] = task, trial

    def _fit_edges(self) -> None:
        typed_values = self.model.head.typed_values
        if typed_values.output.weight.any():  # trained weights depend on the edges that they were trained with
            return
        values = [placed.value for row in self.rows for placed in row.record.values]
        kind, number, year, month, day, _ = typed_columns(values)
        typed_values.fit_edges(number[kind != DATE], days_since_1970(year, month, day)[kind == DATE])

    def _observe(self) -> Observed:
        logger.info("%s %d rows.", "Reading" if path_of(self.model).has_trees else "Encoding", len(self.rows))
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
        return "the match path alone, fitted to the frozen encoder"

    def _tune(self, rows: Sequence[Row], with_head: bool) -> str:
        from triptych.decisions.fitting.tuning import DecisionTrainer  # slow to import

        assert self.workspace is not None
        settings = self.recipe, self.run, self.workspace, self.identity
        trainer = DecisionTrainer(self.model, self.processor, rows, *settings, with_head)
        trainer.measure_on(self.eval_rows)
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
        share, kept = min(CHECK_SHARE, MOST_CHECK_ROWS / len(self.rows)), set(map(id, self.rows))
        with suppress(UserError):  # all rows are one group
            kept = set(map(id, holdout.split(self.rows, share, 0, self.run.seed + 1, set(), quiet=True)[0]))
        return [row for row in self.rows if id(row) not in kept]

    def _checked(self, rows: Sequence[Row]) -> Losses:
        """Each task's loss at its best temperature, so that mere confidence wins nothing. Accuracy would be noisier."""
        return {
            name: fit_temperature(members, self.pipeline.score([row.record for row in members]))
            for name, members in by_task(rows).items()
        }

    def _tuning_helped(self, rows: Sequence[Row], fitted: Losses, tuned: Losses) -> bool:
        """Tuning takes the reader's place, so it must gain as much as the reader did for any task that has it."""
        before, after = (sum(losses[str(row.task)].loss for row in rows) / len(rows) for losses in (fitted, tuned))
        logger.info("Loss on %d check rows: %.3f before tuning, %.3f after.", len(rows), before, after)
        bars = {name: trial.gain * fitted[name].loss for name, (_, trial) in self.trials.items() if name in fitted}
        return after <= before and all(name in bars and tuned[name].loss <= bars[name] for name in self.trials)

    def _why_not_tune(self, observed: Observed, check_rows: Sequence[Row]) -> str | None:
        if self.task_to_spare:
            return f"it could harm the task {self.task_to_spare!r}, which has no rows here. --allow-forgetting tunes it"
        is_decisive = any(trial.gain < DECISIVE_GAIN for _, trial in self.trials.values())
        if is_decisive and len(self.rows) < ROWS_TO_MATCH_READER and not (self.run.epochs or self.run.max_steps):
            return "so few rows could not teach it what the reader knows. --epochs tunes it anyway"
        with self._tables() as match:
            if kept := sum(len(summaries.without_new_rows(match, *task)) for task in observed.by_task()):
                return f"{kept} options that the model has learned have no rows here, and tuning would forget them"
        return "there are too few rows to tell whether tuning helps" if len(check_rows) < FEWEST_CHECK_ROWS else None

    def _fit_and_tune(self, observed: Observed, check_rows: Sequence[Row]) -> str:
        checked, untuned = set(map(id, check_rows)), _copied_state(self.model)
        is_check = torch.tensor([id(row) in checked for row in self.rows])
        with self._tables() as match:
            fit_weights(match, observed.take(~is_check))
        reads_text = _has_passages(self.rows) or path_of(self.model).task_gains[observed.tasks, 0].any()
        if not (reads_text or self.run.epochs or self.run.max_steps):
            logger.info("The encoder is not tuned: the numbers decide, and not the text. --epochs tunes it anyway.")
            self.model.load_state_dict(untuned)
            return self._fit(observed)

        before, is_plain = self._checked(check_rows), self._is_plain()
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
        if not self._tuning_helped(check_rows, before, after := self._checked(check_rows)):
            logger.info("Tuning did not help, so it is undone.")
            self.model.load_state_dict(untuned)
            return f"{self._fit(observed)}, since tuning did no better"
        self.trials, self.temperatures = {}, after if not is_plain else {}
        with self._tables() as match:
            if is_plain:  # the check rows have done their job, and can be learned too
                match.load_state_dict(as_tuned)
                fit_weights(match, tuned, recentre=True)
            summaries.summarise(match, tuned, summaries.Tuning(observed, is_check))
        return summary
