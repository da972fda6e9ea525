"""The `decide` pipeline: requests in, answers out. It owns all that is remembered between calls."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from transformers import Pipeline
from transformers.utils import logging

from .answers import Scores, answer
from .configuration_mimir import LAYOUT_FIELDS
from .fingerprint import weights_digest, weights_stamp
from .inputs import Inputs
from .processing_mimir import MimirProcessor
from .records import Candidate, Record, distinct_candidates
from .tasks import resolve_request

CALIBRATION_VERSION = 1
CACHED_OPTIONS = 8192
BATCH_TOKENS = 2048  # larger batches fall out of a CPU's caches
GPU_BATCH_TOKENS = 32_768

logger = logging.get_logger("transformers.mimir")

Prepared = tuple[Record, str | None]  # a record and the name of its task


class DecisionPipeline(Pipeline):
    """Call it with a request, a list of them, or any other iterable, which is answered lazily. Thread-safe.

    task_name: the saved task of requests that name none.
    max_evidence: how many context parts to report; all by default.
    """

    _load_tokenizer = True
    _load_processor = False
    _load_image_processor = False
    _load_video_processor = False
    _load_feature_extractor = False

    def __init__(self, model: Any, tokenizer: Any, **kwargs: Any) -> None:
        super().__init__(model, tokenizer, **kwargs)
        self.layout = MimirProcessor(tokenizer, model.config)
        self._lock = threading.RLock()
        self._stamp: tuple[Any, ...] = ()
        self._digest: str | None = None
        self._option_vectors: OrderedDict[Candidate, Tensor] = OrderedDict()

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if unknown := kwargs.keys() - {"task_name", "max_evidence"}:
            raise TypeError(f"the decide pipeline takes task_name and max_evidence, not {', '.join(sorted(unknown))}")
        after = {"max_evidence": kwargs.pop("max_evidence")} if "max_evidence" in kwargs else {}
        return kwargs, {}, after

    def __call__(self, requests: Any, *, batch_size: int | None = None, **kwargs: Any) -> Any:
        before, _, after = self._sanitize_parameters(**kwargs)
        before, after = self._preprocess_params | before, self._postprocess_params | after

        def answers(given: Iterable[Any]) -> Iterator[dict[str, Any]]:
            remaining = iter(given)
            while group := list(islice(remaining, batch_size or self._batch_size or 256)):
                yield from self.postprocess(self._forward([self.preprocess(item, **before) for item in group]), **after)

        if isinstance(requests, str | Mapping) or not isinstance(requests, Iterable):
            return next(answers([requests]))
        return list(answers(requests)) if isinstance(requests, Sequence) else answers(requests)

    def preprocess(self, request: Any, task_name: str | None = None) -> Prepared:
        resolved = resolve_request(request, self.model.config.tasks or {}, task_name)
        return self.layout.record(resolved.context, resolved.decision), resolved.task

    def _forward(self, prepared: Sequence[Prepared]) -> list[tuple[Prepared, Scores]]:
        return list(zip(prepared, self.score([record for record, _ in prepared])))

    def postprocess(
        self, scored: list[tuple[Prepared, Scores]], max_evidence: int | None = None
    ) -> list[dict[str, Any]]:
        calibrations = {task: self.calibration(task) for task in {task for (_, task), _ in scored}}
        return [answer(record, scores, calibrations[task], max_evidence) for (record, task), scores in scored]

    def conditions(self) -> dict[str, Any]:
        """All that a calibration depends on besides its task."""
        with self._lock:
            if self._digest is None:
                self._digest = weights_digest(self.model)
            settings = (*LAYOUT_FIELDS, "use_typed_values", "serving_step")
            return {
                "weights": self._digest,
                "precision": self.model.precision,
                **{name: getattr(self.model.config, name) for name in settings},
            }

    def calibration(self, task: str | None) -> dict[str, Any] | None:
        """The task's calibration, if it was fitted under today's conditions."""
        calibration = self.model.config.tasks[task].get("calibration") if task else None
        if calibration is None:
            return None
        if calibration["version"] > CALIBRATION_VERSION:
            raise ValueError(f"the calibration of {task!r} is of a newer version than this code reads; upgrade it")
        changed = [name for name, value in self.conditions().items() if calibration["fitted_on"][name] != value]
        if changed:
            logger.warning_once(
                f"Answers to {task!r} are uncalibrated: {', '.join(changed)} changed since calibration."
            )
        return None if changed else calibration

    def score(self, records: Sequence[Record]) -> list[Scores]:
        """The network's outputs for each record. Records of like size share a batch."""
        budget = BATCH_TOKENS if self.model.device.type == "cpu" else GPU_BATCH_TOKENS
        batches: list[list[int]] = []
        used = budget
        for index in sorted(range(len(records)), key=lambda index: records[index].own_tokens):
            cost = records[index].own_tokens + len(records[index].candidates) // 4  # the head's share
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
        inputs = Inputs(*(tensor.to(self.model.device) for tensor in self.layout.collate(records)))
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

        output = self.model.reason(encoded, inputs, self.model.config.serving_step + 1)
        by_record = zip(*(output[name][-1].cpu() for name in Scores._fields))
        return [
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
