"""The `zero-shot-classification` pipeline, with the arguments and the output of transformers' own."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

from .answers import Scores, distribution
from .configuration_mimir import MimirConfig
from .decisions import parse_decision
from .errors import RequestError
from .pipeline_mimir import NOT_FINITE, DecisionPipeline, Parameters, Prepared
from .resolving import many_requests
from .segments import DataFrame
from .similarity import MATCH_QUESTION
from .tasks import DecisionFields

QUESTION = "What is this about?"
OTHER = "something else"


def default_question(config: MimirConfig) -> str:
    """What to ask where the caller gives only options."""
    return MATCH_QUESTION if config.match and not config.reader else QUESTION


class Classification(TypedDict):
    sequence: str
    labels: list[str]  # likeliest first
    scores: list[float]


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

        def classify(given: Iterable[object]) -> Iterator[Classification]:
            for group in self._groups(given, batch_size):
                texts = list(map(_sequence, group))
                prepared = [
                    Prepared(self.layout.record(text, asking.decision, asking.task), asking.task) for text in texts
                ]
                for text, (item, scores) in zip(texts, self._forward(prepared)):
                    chances = self._chances(item, scores, asking.places)
                    total = 1.0 if each_alone else sum(chances.values())
                    ranked = sorted(chances, key=chances.__getitem__, reverse=True)
                    yield {"sequence": text, "labels": ranked, "scores": [chances[label] / total for label in ranked]}

        if isinstance(sequences, DataFrame):
            raise RequestError("pass the DataFrame's column of texts, not the whole DataFrame")
        if (many := many_requests(sequences)) is None:
            return next(classify([sequences]))
        return list(classify(many)) if isinstance(sequences, Sequence) else classify(many)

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
