"""A decision model for a process that runs long, and answers other people's requests."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import cast

from triptych.decisions.data.reading import check_task
from triptych.decisions.measuring.drift import Drift
from triptych.decisions.serving import load_pipeline
from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.hub.checkpoints import detach_from_files
from triptych.mimir.pipeline_answers import Failure, Result, Scores
from triptych.mimir.pipeline_mimir import NOT_FINITE, DecisionPipeline, Prepared
from triptych.mimir.pipeline_tasks import OPTION_FIELDS, Tasks, fixed_options, needed_columns
from triptych.mimir.processing_context import RequestError
from triptych.mimir.processing_mimir import Record
from triptych.mimir.processing_requests import column_key, default_question, resolve_request
from triptych.options import MOST_SERVED_OPTIONS, OPEN_PLACEMENT, Placement

RECENT_ROWS = 1000  # how many of a task's rows `Decider.drift` looks back on
MOST_TOKENS = 32_768  # of a context. A longer one would keep other long requests waiting for minutes


class Decider:
    """It needs its folder only while it loads, and puts nothing of a request on disk or in a log.

    Several threads may share one, and none waits for another.
    """

    def __init__(self, model: PathLike, placement: Placement = OPEN_PLACEMENT) -> None:
        self._pipeline = pipeline = load_pipeline(model, placement, uses_disk=False)
        config = pipeline.model.config
        detach_from_files(pipeline.model)
        config.max_context_tokens = min(config.max_context_tokens, MOST_TOKENS)
        self.tasks: Tasks = pipeline.tasks
        self.default_question = default_question(config)
        # Otherwise it answers a question that it has not learned by similarity, whatever the question says.
        self.reads_questions = bool(config.reader or not config.match or not pipeline.model.head.readout.is_silent())
        self._idle_scorers: list[DecisionPipeline] = []
        self._warm_up(model)
        self.drift = {name: Drift(task, pipeline.calibration(name), RECENT_ROWS) for name, task in self.tasks.items()}

    def _score(self, records: Sequence[Record]) -> list[Scores]:
        """A pipeline scores for one thread at a time. Its copies share the model, and have caches of their own."""
        try:
            scorer = self._idle_scorers.pop()
        except IndexError:
            scorer = copy(self._pipeline)
        try:
            return scorer.score(records)
        finally:
            self._idle_scorers.append(scorer)

    def _warm_up(self, model: PathLike) -> None:
        """A first request would otherwise pay for the options' vectors, and be the one to find damaged weights."""
        trial = {"type": "choice", "question": self.default_question, "options": ["one", "two"]}
        asked = [(task["decision"], name) for name, task in self.tasks.items() if not task["varying"]]
        records = [self._pipeline.layout.record("A trial.", *item) for item in asked]
        records = records or [self._pipeline.layout.record("A trial.", trial)]
        if not all(scores.are_finite() for scores in self._score(records)):
            raise UserError(f"{model}: {NOT_FINITE}")

    def options(self, task: str) -> dict[str, str]:
        """Each of a saved task's options' texts, by its id."""
        return fixed_options(self.tasks[task])

    def is_row(self, cells: Mapping[str, object], task: str) -> bool:
        """Whether they have any of the columns of the table that the task was learned from."""
        layout = self.tasks[task].get("columns")
        return layout is not None and not set(map(column_key, cells)).isdisjoint(needed_columns(layout))

    def prepare(self, request: object, task: str | None = None) -> tuple[Prepared, tuple[str, ...]]:
        """Checks and tokenizes a request. Also returns those of its keys that the model does not read."""
        check_task(self.tasks, task)
        with checking(refusal=RequestError):
            context, decision, task, unread = resolve_request(request, self.tasks, task)
            for options in map(decision.get, OPTION_FIELDS):
                is_saved = task is not None and not self.tasks[task]["varying"]
                if isinstance(options, list | dict) and len(options) > MOST_SERVED_OPTIONS and not is_saved:
                    raise UserError(f"{len(options):,} options are more than the limit of {MOST_SERVED_OPTIONS:,}")
            return Prepared(self._pipeline.layout.record(context, decision, task), task), unread

    def answer(self, prepared: Sequence[Prepared], max_evidence: int | None = 5) -> list[Result | Failure]:
        scores = self._score([item.record for item in prepared])
        results = self._pipeline.postprocess(list(zip(prepared, scores)), max_evidence)
        for item, result in zip(prepared, results):
            if item.task is not None and "error" not in result:
                self.drift[item.task].add(cast(Result, result))
        return results
