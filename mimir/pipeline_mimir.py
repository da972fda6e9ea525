"""The `decide` and `zero-shot-classification` pipelines. All that is remembered between calls is kept here."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor
from transformers import Pipeline, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput, logging

from .modeling_mimir import Inputs
from .pipeline_answers import MANY_OPTIONS, READOUTS, Failure, Result, Scores, answer, distribution
from .pipeline_tasks import (
    ROUNDING_CONDITIONS,
    Calibration,
    Conditions,
    DecisionFields,
    Tasks,
    backend_of,
    changed_conditions,
    fits_task,
    weights_digest,
    weights_stamp,
)
from .processing_context import DataFrame, RequestError
from .processing_mimir import Candidate, MimirProcessor, Record, batches_by_length, distinct_candidates
from .processing_requests import default_question, many_requests, parse_decision, series_as_row

# Every file is named here, and none is run by it. transformers copies the files that an entry file names, and after a
# download was interrupted, it looks no further than those.
if TYPE_CHECKING:
    from .configuration_mimir import MimirConfig  # noqa: F401
    from .extra_match import MatchPath  # noqa: F401
    from .extra_open_questions import OpenQuestions, OptionStore
    from .extra_precision import FastLinear  # noqa: F401
    from .extra_reader import Reader  # noqa: F401
    from .extra_wording import Unanswerable  # noqa: F401

CALIBRATION_VERSION = 1
CACHED_OPTIONS = 8192
BATCH_TOKENS = 2048  # larger batches fall out of a CPU's caches
GPU_BATCH_TOKENS = 32_768
REQUESTS_AT_ONCE = 256
BLANK_CONTEXT = "the context is empty, so there is nothing to decide from"
NOT_FINITE = "the model's outputs are not finite; its weights are damaged, or too large for their number format"
BY_SIMILARITY = ("choice", "rank")  # it can tell which option is nearest, but not whether one applies, or how much
NEEDS_TRAINING = (
    "this {} decision needs training, since similarity cannot answer it; run `triptych mimir train` on labelled rows"
)
OR_A_READER = ", or ask a model that has a reader, such as a new one from `triptych init mimir`"
LONG_QUESTION = "the question is longer than the {} tokens that this model reads; shorten it"
CALIBRATE_AGAIN = "Run `triptych mimir calibrate` again."
# Callers pass these to any text pipeline. Here they change nothing, since a text is read whole, in chunks.
TOKENIZER_KEYWORDS = frozenset({"truncation", "padding", "max_length", "add_special_tokens"})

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
    in place of its result, and so does one whose scores are not finite, or whose type this model cannot answer.

    task_name: the saved task of requests that name none.
    max_evidence: how many segments of the context to report; all by default.
    """

    _load_tokenizer = True
    _load_processor = False
    _load_image_processor = False
    _load_video_processor = False
    _load_feature_extractor = False

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        tasks: Tasks | None = None,
        option_store: "OptionStore | None" = None,
        **kwargs: Any,
    ) -> None:
        """`tasks` stand in for those that the model has saved. `option_store` keeps the vectors of lists of options."""
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("the pipeline needs all weights in memory; choose a device_map that offloads none")
        super().__init__(model, tokenizer, **kwargs)
        self.layout, self._option_store = MimirProcessor(tokenizer, model.config, tasks), option_store
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._stamp: tuple[object, ...] = ()
        self._digest: str | None = None
        self._option_vectors: OrderedDict[Candidate, Tensor] = OrderedDict()
        self.__dict__.pop("open_questions", None)

    @cached_property
    def open_questions(self) -> "OpenQuestions":
        from .extra_open_questions import OpenQuestions

        return OpenQuestions(self.model, self.layout, self._option_store)

    def __getstate__(self) -> dict[str, object]:
        """A copy gets a lock of its own, and empty caches."""
        return vars(self) | {"_lock": None, "_option_vectors": None, "open_questions": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._start_afresh()

    @property
    def tasks(self) -> Tasks:
        return self.layout.tasks

    def _own_keywords(self, given: Parameters, *known: str) -> Parameters:
        if unknown := given.keys() - {*known, *TOKENIZER_KEYWORDS}:
            raise TypeError(f"this pipeline takes {', '.join(known)}, not {', '.join(sorted(unknown))}")
        return {name: given[name] for name in known if name in given}

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[Parameters, Parameters, Parameters]:
        kwargs = self._own_keywords(kwargs, "task_name", "max_evidence")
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

        def answers(group: list[object]) -> list[Result | Failure]:
            return self.answer([self.preprocess(item, **before) for item in group], **after)

        return self._in_groups(answers, series_as_row(requests, self.tasks), batch_size)

    def _in_groups(self, work: Callable[[list[object]], Iterable[Any]], given: object, size: int | None) -> Any:
        """The result of one input, a list for a list or a DataFrame, and an iterator for any other iterable."""
        if (many := many_requests(given)) is None:
            return next(iter(work([given])))
        remaining, size = iter(many), size or self._batch_size or REQUESTS_AT_ONCE
        results = (result for group in iter(lambda: list(islice(remaining, size)), []) for result in work(group))
        return list(results) if isinstance(given, Sequence | DataFrame) else results

    def preprocess(self, request: object, task_name: str | None = None) -> Prepared:
        return Prepared(*self.layout.prepare(request, task_name))

    def answer(self, prepared: Sequence[Prepared], max_evidence: int | None = None) -> list[Result | Failure]:
        return self.postprocess(self._forward(prepared), max_evidence)

    def _forward(self, prepared: Sequence[Prepared]) -> list[tuple[Prepared, Scores]]:
        return list(zip(prepared, self.score([item.record for item in prepared])))

    def postprocess(
        self, scored: Sequence[tuple[Prepared, Scores]], max_evidence: int | None = None
    ) -> list[Result | Failure]:
        calibrations = {task: self.calibration(task) for task in {item.task for item, _ in scored}}
        results: list[Result | Failure] = []
        for item, scores in scored:
            if item.record.question_tokens_cut and self.model.reader and self.learned_row(item.record) == 0:
                item = item._replace(record=replace(item.record, question_tokens_cut=0))  # the reader read it whole
            if item.is_blank(self.tasks):
                results.append(Failure(error=BLANK_CONTEXT))
            elif refusal := self._refusal(item, scores):
                results.append(Failure(error=refusal))
            elif not scores.are_finite():
                results.append(Failure(error=NOT_FINITE))
            else:
                results.append(answer(item.record, scores, calibrations[item.task], max_evidence))
        return results

    def _refusal(self, item: Prepared, scores: Scores) -> str | None:
        """Why the scores would be no answer to this request."""
        decision, is_unlearned = item.record.decision, scores.is_unlearned
        if scores.refusal:
            return scores.refusal
        # A saved task's one fixed question is only its name, of which the beginning is enough.
        saved = (self.model.config.tasks or {}).get(item.task)
        if item.record.question_tokens_cut and (saved is None or saved["varying"]):
            return LONG_QUESTION.format(self.model.config.question_cap)
        if decision.type == "estimate" and scores.vector is not None and item.task is None and self.tasks:
            # The match path gives a place in the range that it learned, and is not told the request's own.
            asked = {"type": "estimate", "question": decision.question, "low": decision.low, "high": decision.high}
            is_unlearned |= not any(fits_task(asked, task) for task in self.tasks.values())
        if is_unlearned and self.model.match.has_trees:
            return "this model was made for a table and reads no text, so it answers only the tasks that it has learned"
        if not is_unlearned or decision.type in BY_SIMILARITY:
            return None
        return NEEDS_TRAINING.format(decision.type) + ("" if decision.type == "estimate" else OR_A_READER)

    def _notice_changes(self) -> None:
        if (stamp := weights_stamp(self.model)) != self._stamp:
            self._stamp, self._digest = stamp, None
            self._option_vectors.clear()
            self.__dict__.pop("open_questions", None)

    def conditions(self) -> Conditions:
        """The conditions under which the last scores were computed."""
        config = self.model.config
        with self._lock:
            if self._digest is None:
                self._notice_changes()
                self._digest = weights_digest(self.model)
            return Conditions(
                weights=self._digest,
                precision=self.model.precision,
                backend=backend_of(self.model),
                arithmetic=self.model.arithmetic,
                question_cap=config.question_cap,
                chunk_tokens=config.chunk_tokens,
                crossing_tokens=config.crossing_tokens,
                crossing_options=config.crossing_options,
                use_typed_values=config.use_typed_values,
                serving_step=config.serving_step,
            )

    def _changed(self, task: str) -> list[str]:
        calibration = self.tasks[task]["calibration"]
        if calibration["version"] > CALIBRATION_VERSION:
            raise ValueError(f"the calibration of {task!r} is of a newer version than this code reads; upgrade it")
        return changed_conditions(calibration["fitted_on"], self.conditions())

    def calibration_doubt(self, task: str) -> str | None:
        """Why a task that has a calibration gets no `decided` from it, if that is so."""
        if (calibration := self.tasks[task].get("calibration")) is None:
            return None
        fitted_on, changed = calibration["fitted_on"], self._changed(task)
        if changed:
            cause = f"{', '.join(changed)} changed since calibration"
            if ROUNDING_CONDITIONS.issuperset(changed):
                before = fitted_on.get("arithmetic", fitted_on["precision"])
                cause = f"it was calibrated in {before}, and now computes in {self.model.arithmetic}"
            return f"Answers to {task!r} are uncalibrated: {cause}. {CALIBRATE_AGAIN}"
        if reason := calibration.get("withdrawn"):
            return f"Answers to {task!r} are deferred. Its error bound may be false, since {reason}. {CALIBRATE_AGAIN}"
        return None

    def calibration(self, task: str | None) -> Calibration | None:
        """The task's calibration, if it was fitted under the present conditions."""
        if task is None or "calibration" not in self.tasks[task]:
            return None
        if doubt := self.calibration_doubt(task):
            logger.warning_once(doubt)
        return None if doubt and self._changed(task) else self.tasks[task]["calibration"]

    def score(self, records: Sequence[Record]) -> list[Scores]:
        """Each record's scores: the network's, the reader's with similarity, or a blend of network and reader."""
        with self._lock, torch.inference_mode():
            self._notice_changes()
            reader = self.model.reader
            rows: list[int | None] = [None] * len(records)
            if reader is not None or any(len(record.candidates) > MANY_OPTIONS for record in records):
                rows = [self.learned_row(record) for record in records]
            blends = [reader.settings["blends"].get(str(row)) if reader else None for row in rows]
            is_open = [row == 0 and self._can_be_open(record) for row, record in zip(rows, records)]
            scores = self._network_scores({n: record for n, record in enumerate(records) if not is_open[n]})
            if to_read := [n for n in range(len(records)) if is_open[n] or blends[n]]:
                asked = [(records[n], scores.get(n), blends[n]) for n in to_read]
                scores.update(zip(to_read, self.open_questions.score(*zip(*asked))))
        return [scores[n] for n in range(len(records))]

    def _can_be_open(self, record: Record) -> bool:
        return bool(record.candidates) and (self.model.reader is not None or len(record.candidates) > MANY_OPTIONS)

    def learned_row(self, record: Record) -> int | None:
        """The row of the record's task in the match path, or 0 if it was not learned. None if only a head can tell."""
        if self.model.match is None or self._has_only_a_head():
            return None
        if len(self.model.match.task_keys) == 1 or len(record.candidates) > MANY_OPTIONS:
            return 0
        return self._learned_rows([record], self.layout.collate([record]).to(self.model.device))[0]

    def _has_only_a_head(self) -> bool:
        """A head that was trained outside `triptych mimir train` has no rows in the tables, and may know any task."""
        return len(self.model.match.task_keys) == 1 and not self.model.head.readout.is_silent()

    def _learned_rows(self, records: Sequence[Record], inputs: Inputs) -> list[int]:
        found = self.model.match.find(inputs)
        # The network takes yes_no and verify for choices. A task that lacks their options is not theirs.
        facts = zip(records, found.tasks.tolist(), found.options.any(1).tolist())
        return [row if has or record.decision.type not in ("yes_no", "verify") else 0 for record, row, has in facts]

    def _network_scores(self, records: dict[int, Record]) -> dict[int, Scores]:
        """Records of like size share a batch."""
        budget = BATCH_TOKENS if self.model.device.type == "cpu" else GPU_BATCH_TOKENS
        budget = getattr(self.model.runtime, "batch_tokens", budget)  # a runtime cuts a batch up again, for its threads
        # A quarter of a token for each option stands for the head's work on it.
        costs, numbers = [record.own_tokens + len(record.candidates) // 4 for record in records.values()], list(records)
        batches = ([numbers[index] for index in batch] for batch in batches_by_length(costs, budget))
        return {n: own for batch in batches for n, own in zip(batch, self._score_batch([records[n] for n in batch]))}

    def _outputs(self, records: list[Record], inputs: Inputs, with_head: bool) -> ModelOutput:
        """Uncrossed options do not depend on the context, so their vectors are kept for later requests."""
        if self.model._compiled_call_impl is not None:  # what `model.compile()` compiled is the whole of `forward`
            return self.model(*inputs, with_head=with_head, return_dict=True)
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
        return self.model.reason(encoded, inputs, self.model.config.serving_step + 1, with_head)

    def _score_batch(self, records: list[Record]) -> list[Scores]:
        inputs, match = self.layout.collate(records).to(self.model.device), self.model.match
        with_head = match is None or not self.model.head.readout.is_silent()
        output = self._outputs(records, inputs, with_head)
        by_record = zip(*(output[name][self.model.config.serving_step].cpu() for name in READOUTS))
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
        if match is None:
            return scores
        knows_any = with_head and self._has_only_a_head()
        facts = zip(output.match_vector.cpu(), output.scope_margin.tolist(), self._learned_rows(records, inputs))
        return [
            own._replace(
                vector=vector, out_of_scope=margin < 0 if margin else None, is_unlearned=not (row or knows_any)
            )
            for own, (vector, margin, row) in zip(scores, facts)
        ]


# ---- zero-shot-classification ----
# It has the arguments and the output of transformers' own pipeline of that name.

OTHER = "something else"


class Classification(TypedDict):
    sequence: str
    labels: list[str]  # likeliest first
    scores: list[float]
    error: NotRequired[str]  # why both lists are empty, for a text that the reader cannot read


class Asking(NamedTuple):
    """The decision that stands for some candidate labels."""

    decision: DecisionFields
    task: str | None
    places: dict[str, int]  # each label's place among the decision's options


class ZeroShotPipeline(DecisionPipeline):
    """Scores `candidate_labels` for a text, or for each of many.

    candidate_labels: a list, or one text with commas. If a saved task has them all as options, its question is asked,
        since that is what the model learned.
    multi_label: scores each label by itself. Otherwise the scores add up to 1.
    hypothesis_template: the text that the model reads for a label, with `{}` for the label; by default the label alone.
    """

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[Parameters, Parameters, Parameters]:
        return self._own_keywords(kwargs, "candidate_labels", "multi_label", "hypothesis_template"), {}, {}

    def __call__(  # type: ignore[override]
        self,
        sequences: str | Iterable[str],
        candidate_labels: str | Iterable[str] | None = None,
        *,
        batch_size: int | None = None,
        num_workers: int | None = None,
        **kwargs: Any,
    ) -> Classification | Iterable[Classification]:
        settings = self._preprocess_params | self._sanitize_parameters(**kwargs)[0]
        labels = _labels(settings.get("candidate_labels") if candidate_labels is None else candidate_labels)
        each_alone = bool(settings.get("multi_label")) or len(labels) == 1
        template = settings.get("hypothesis_template")
        saved = self._saved_task(labels) if template is None else None
        asking = saved or self._new_decision(labels, each_alone, "{}" if template is None else template)

        def classify(group: list[object]) -> Iterator[Classification]:
            texts = list(map(_sequence, group))
            prepared = [Prepared(self.layout.record(text, asking.decision, asking.task), asking.task) for text in texts]
            for text, (item, scores) in zip(texts, self._forward(prepared)):
                if scores.refusal:
                    yield {"sequence": text, "labels": [], "scores": [], "error": scores.refusal}
                    continue
                chances = self._chances(item, scores, asking.places)
                total = 1.0 if each_alone else sum(chances.values())
                ranked = sorted(chances, key=chances.__getitem__, reverse=True)
                yield {"sequence": text, "labels": ranked, "scores": [chances[label] / total for label in ranked]}

        if isinstance(sequences, DataFrame):
            raise RequestError("pass the DataFrame's column of texts, not the whole DataFrame")
        return self._in_groups(classify, sequences, batch_size)

    def _saved_task(self, labels: list[str]) -> Asking | None:
        """The first task that has every label as an option's id or text."""
        for name, task in self.tasks.items():
            if not task["varying"] and task["decision"]["type"] in ("choice", "multi_choice"):
                decision = parse_decision(task["decision"])
                places = {word: place for words in (decision.texts, decision.ids) for place, word in enumerate(words)}
                if all(label in places for label in labels):
                    return Asking(task["decision"], name, {label: places[label] for label in labels})
        return None

    def _new_decision(self, labels: list[str], each_alone: bool, template: str) -> Asking:
        if template.format(labels[0]) == template:
            raise RequestError("hypothesis_template needs a {} where the label goes")
        texts = [template.format(label) for label in labels]
        if len(texts) == 1:  # a decision needs two options, and this one does not bear on the first's score
            texts.append(OTHER if texts[0] != OTHER else "this")
        question = default_question(self.model.config)
        decision = {"type": "multi_choice" if each_alone else "choice", "question": question, "options": texts}
        return Asking(decision, None, {label: place for place, label in enumerate(labels)})

    def _chances(self, item: Prepared, scores: Scores, places: dict[str, int]) -> dict[str, float]:
        if refusal := self._refusal(item, scores) or (None if scores.are_finite() else NOT_FINITE):
            raise ValueError(refusal)
        calibration = self.calibration(item.task)
        temperature, bias = (calibration["temperature"], calibration["bias"]) if calibration else (1.0, 0.0)
        probabilities = distribution(item.record.decision, scores, temperature, bias)
        # Never quite zero, since the chances are divided by their sum.
        return {label: max(float(probabilities[place]), sys.float_info.min) for label, place in places.items()}


def _sequence(given: object) -> str:
    if not isinstance(given, str) or not given.strip():
        raise RequestError(f"a sequence must be a text that is not blank, not {given!r:.80}")
    return given


def _labels(given: str | Iterable[str] | None) -> list[str]:
    if isinstance(given, str):
        given = [label.strip() for label in given.split(",") if label.strip()]
    labels = [] if given is None else list(given)
    if not labels:
        raise RequestError("candidate_labels must name at least one label")
    if len(set(labels)) < len(labels):
        raise RequestError("candidate_labels names a label twice")
    return labels
