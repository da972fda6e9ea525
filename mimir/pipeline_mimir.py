"""The `decide` pipeline: requests in, answers out. All that is remembered between calls is kept here."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Pipeline, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from .answers import READOUTS, Failure, Result, Scores, answer
from .fingerprint import weights_digest, weights_stamp
from .processing_mimir import MimirProcessor
from .records import Candidate, Record, distinct_candidates
from .resolving import many_requests, resolve_request, series_as_row
from .segments import DataFrame
from .tasks import Calibration, Conditions, Tasks, changed_conditions

CALIBRATION_VERSION = 1
CACHED_OPTIONS = 8192
BATCH_TOKENS = 2048  # larger batches fall out of a CPU's caches
GPU_BATCH_TOKENS = 32_768
REQUESTS_AT_ONCE = 256
BLANK_CONTEXT = "the context is empty, so there is nothing to decide from"
NOT_FINITE = "the model's outputs are not finite; its weights are damaged, or too large for their number format"
NAMELESS_TYPES = ("yes_no", "verify", "estimate")  # their options' names, if any, say nothing about a context
NEEDS_TRAINING = (
    "this {} decision needs training, since similarity cannot answer it; run `triptych mimir train` on labelled rows"
)
DEPENDENT_ROWS = (
    "The calibration of {!r} treated related rows as independent. Its error bound holds only if its data had neither "
    "groups nor repeated texts; otherwise run `triptych mimir calibrate` again."
)

logger = logging.get_logger("transformers.mimir")

Parameters = dict[str, Any]  # keyword arguments of one of a pipeline's three stages


class Prepared(NamedTuple):
    record: Record
    task: str | None  # the saved task that it falls under

    def is_blank(self, tasks: Tasks) -> bool:
        """Whether nothing sets this request apart from any other of its task. An answer could only be a guess."""
        return self.task in tasks and not tasks[self.task]["varying"] and self.record.is_blank


class DecisionPipeline(Pipeline):
    """Call it with one request, or with many. A list, a tuple or a DataFrame gives a list of results, and any other
    iterable is answered lazily. Several threads may call it at once.

    A malformed request raises a ValueError. A request for a saved task with an empty context gives `{"error": ...}`
    in place of its result, and so does one whose scores are not finite, or whose type needs training first.

    task_name: the saved task of requests that name none.
    max_evidence: how many segments of the context to report; all by default.
    """

    _load_tokenizer = True
    _load_processor = False
    _load_image_processor = False
    _load_video_processor = False
    _load_feature_extractor = False

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, **kwargs: Any) -> None:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("the pipeline needs all weights in memory; choose a device_map that offloads none")
        super().__init__(model, tokenizer, **kwargs)
        self.layout = MimirProcessor(tokenizer, model.config)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._stamp: tuple[object, ...] = ()
        self._digest: str | None = None
        self._option_vectors: OrderedDict[Candidate, Tensor] = OrderedDict()

    def __getstate__(self) -> dict[str, object]:
        """A copy gets a lock of its own, and empty caches."""
        return vars(self) | {"_lock": None, "_option_vectors": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._start_afresh()

    @property
    def tasks(self) -> Tasks:
        return self.model.config.tasks or {}

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[Parameters, Parameters, Parameters]:
        if unknown := kwargs.keys() - {"task_name", "max_evidence"}:
            raise TypeError(f"the decide pipeline takes task_name and max_evidence, not {', '.join(sorted(unknown))}")
        if (kwargs.get("max_evidence") or 0) < 0:
            raise ValueError("max_evidence must be zero or more")
        after = {"max_evidence": kwargs.pop("max_evidence")} if "max_evidence" in kwargs else {}
        return kwargs, {}, after

    def __call__(
        self, requests: object, *, batch_size: int | None = None, num_workers: int | None = None, **kwargs: Any
    ) -> Result | Failure | Iterable[Result | Failure]:
        """`num_workers` is taken as by any pipeline, but starts no processes: the tokenizer has its own threads."""
        before, _, after = self._sanitize_parameters(**kwargs)
        before, after = self._preprocess_params | before, self._postprocess_params | after

        def answers(given: Iterable[object]) -> Iterator[Result | Failure]:
            for group in self._groups(given, batch_size):
                yield from self.postprocess(self._forward([self.preprocess(item, **before) for item in group]), **after)

        requests = series_as_row(requests, self.tasks)
        if (many := many_requests(requests)) is None:
            return next(answers([requests]))
        return list(answers(many)) if isinstance(requests, Sequence | DataFrame) else answers(many)

    def _groups(self, given: Iterable[object], batch_size: int | None) -> Iterator[list[object]]:
        remaining = iter(given)
        while group := list(islice(remaining, batch_size or self._batch_size or REQUESTS_AT_ONCE)):
            yield group

    def preprocess(self, request: object, task_name: str | None = None) -> Prepared:
        resolved = resolve_request(request, self.tasks, task_name)
        resolved.warn_of_unread()
        return Prepared(self.layout.record(resolved.context, resolved.decision), resolved.task)

    def _forward(self, prepared: Sequence[Prepared]) -> list[tuple[Prepared, Scores]]:
        return list(zip(prepared, self.score([item.record for item in prepared])))

    def postprocess(
        self, scored: list[tuple[Prepared, Scores]], max_evidence: int | None = None
    ) -> list[Result | Failure]:
        calibrations = {task: self.calibration(task) for task in {item.task for item, _ in scored}}
        results: list[Result | Failure] = []
        for item, scores in scored:
            if item.is_blank(self.tasks):
                results.append(Failure(error=BLANK_CONTEXT))
            elif scores.by_names_alone and item.record.decision.type in NAMELESS_TYPES:
                results.append(Failure(error=NEEDS_TRAINING.format(item.record.decision.type)))
            elif not scores.are_finite():
                results.append(Failure(error=NOT_FINITE))
            else:
                results.append(answer(item.record, scores, calibrations[item.task], max_evidence))
        return results

    def conditions(self) -> Conditions:
        """The conditions under which the last scores were computed."""
        config = self.model.config
        with self._lock:
            if self._digest is None:
                self._digest = weights_digest(self.model)
            return Conditions(
                weights=self._digest,
                precision=self.model.precision,
                backend=self.model.backend,
                question_cap=config.question_cap,
                chunk_tokens=config.chunk_tokens,
                crossing_tokens=config.crossing_tokens,
                crossing_options=config.crossing_options,
                use_typed_values=config.use_typed_values,
                serving_step=config.serving_step,
            )

    def calibration(self, task: str | None) -> Calibration | None:
        """The task's calibration, if it was fitted under the present conditions."""
        calibration = self.tasks[task].get("calibration") if task else None
        if calibration is None:
            return None
        if calibration["version"] > CALIBRATION_VERSION:
            raise ValueError(f"the calibration of {task!r} is of a newer version than this code reads; upgrade it")
        if changed := changed_conditions(calibration["fitted_on"], self.conditions()):
            logger.warning_once(
                f"Answers to {task!r} are uncalibrated: {', '.join(changed)} changed since calibration."
            )
            return None
        if not calibration.get("independent_rows"):
            logger.warning_once(DEPENDENT_ROWS.format(task))
        return calibration

    def score(self, records: Sequence[Record]) -> list[Scores]:
        """The network's outputs for each record. Records of like size share a batch."""
        budget = BATCH_TOKENS if self.model.device.type == "cpu" else GPU_BATCH_TOKENS
        budget = getattr(self.model.runtime, "batch_tokens", budget)  # a runtime cuts a batch up again, for its threads
        batches: list[list[int]] = []
        used = budget
        for index in sorted(range(len(records)), key=lambda index: records[index].own_tokens):
            cost = records[index].own_tokens + len(records[index].candidates) // 4  # the head's work on the options
            if used + cost > budget:
                batches.append([])
                used = 0
            batches[-1].append(index)
            used += cost
        scores: dict[int, Scores] = {}
        with self._lock, torch.inference_mode():
            if (stamp := weights_stamp(self.model)) != self._stamp:
                self._stamp, self._digest = stamp, None
                self._option_vectors.clear()
            for batch in batches:
                scores.update(zip(batch, self._score_batch([records[index] for index in batch])))
        return [scores[index] for index in range(len(records))]

    def _score_batch(self, records: list[Record]) -> list[Scores]:
        """Uncrossed options do not depend on the context, so their vectors are kept for later requests."""
        inputs = self.layout.collate(records).to(self.model.device)
        rows, cache = distinct_candidates(records), self._option_vectors
        known = {row: index for row, index in rows.items() if row in cache}
        inputs.candidate_text_mask[list(known.values())] = False  # which makes the encoder skip the row
        encoded = self.model.encode(inputs)
        if known:
            encoded.options[list(known.values())] = torch.stack([cache[row] for row in known])
        for row in {row for record in records if not record.crossed for row in record.candidates}:
            if row not in cache:
                cache[row] = encoded.options[rows[row]].clone()
            cache.move_to_end(row)
        while len(cache) > CACHED_OPTIONS:
            cache.popitem(last=False)

        with_head = self.model.match is None or not self.model.head.readout.is_silent()
        output = self.model.reason(encoded, inputs, self.model.config.serving_step + 1, with_head)
        by_record = zip(*(output[name][-1].cpu() for name in READOUTS))
        scores = [
            Scores(
                utilities[: len(record.candidates)],
                thresholds[: max(0, len(record.candidates) - 1)],
                abstain,
                ordinal_score,
                histogram,
                evidence[: len(record.key_segments)],
            )
            for record, (utilities, thresholds, abstain, ordinal_score, histogram, evidence) in zip(records, by_record)
        ]
        if self.model.match is None:
            return scores
        tasks, margins = self.model.match.find(inputs).tasks.tolist(), output.scope_margin.tolist()
        return [
            own._replace(
                vector=vector, out_of_scope=margin < 0 if margin else None, by_names_alone=not (task or with_head)
            )
            for own, vector, margin, task in zip(scores, output.match_vector.cpu(), margins, tasks)
        ]
