"""Translates between the questions of /v1/systemone and our decisions."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from triptych.server.schemas import ChoiceQuestion, NoulQuestion, Question, ScoreQuestion, Wording
from triptych.server.work import Decided, Fields

if TYPE_CHECKING:
    from triptych.decisions.decider import Decider

OUR_TYPES = {"choice": "choice", "noul": "yes_no", "score": "rate"}
FURTHER_FIELDS = ("status", "out_of_scope", "none_probability", "question_tokens_cut")


def as_text(wording: object) -> str:
    """Instructions and criteria may be objects. The model reads them as `key: value; key: value`."""
    if isinstance(wording, Mapping):
        return "; ".join(f"{_as_words(key)}: {text}" for key, value in wording.items() if (text := as_text(value)))
    if isinstance(wording, list):
        return ", ".join(filter(None, map(as_text, wording)))
    return "" if wording is None else wording.strip() if isinstance(wording, str) else json.dumps(wording)


def _as_words(name: str) -> str:
    return name.replace("_", " ").strip() or name


def _distinct(texts: dict[str, str]) -> dict[str, str]:
    """Two options may not have the same text, so where they would, each has its name in front."""
    if len(set(texts.values())) == len(texts) and all(texts.values()):
        return texts
    return {name: f"{name}: {text}" for name, text in texts.items()}


@dataclass
class Asked:
    """One question about a state."""

    state: Wording
    name: str
    question: Question
    evidence: int = 0
    is_reworded: bool = False  # a saved task with the same options answers it, though its wording is another

    @property
    def has_one_answer(self) -> bool:
        return not isinstance(self.question, NoulQuestion) and len(self.question.criteria) == 1

    def _equals(self, decider: "Decider", task: str) -> bool:
        """Wording that is left out does not count, and nor does the order of a choice's options."""
        question, saved, options = self.question, decider.tasks[task]["decision"], decider.options(task)
        instructions = as_text(question.instructions)
        if decider.tasks[task]["varying"] or saved["type"] != OUR_TYPES[question.type]:
            return False
        if instructions not in ("", saved["question"]):
            return False
        if isinstance(question, ChoiceQuestion):
            described = question.criteria.items()
            is_same = question.criteria.keys() == options.keys()
            return is_same and all(as_text(text) in ("", name, options[name]) for name, text in described)
        if isinstance(question, ScoreQuestion):
            return list(map(as_text, question.criteria)) in (list(options), list(options.values()))
        return not as_text(question.criteria) and (bool(instructions) or self.name == task)

    def _decision(self, default_question: str) -> Fields:
        question, instructions = self.question, as_text(self.question.instructions)
        if isinstance(question, ChoiceQuestion):
            texts = {name: as_text(text) or _as_words(name) for name, text in question.criteria.items()}
            return {"type": "choice", "question": instructions or default_question, "options": _distinct(texts)}
        if isinstance(question, ScoreQuestion):
            levels = _distinct({str(level): as_text(text) for level, text in enumerate(question.criteria)})
            kind, key = ("rate", "levels") if len(levels) > 2 else ("choice", "options")  # a rating needs three
            return {"type": kind, "question": instructions or default_question, key: levels}
        meanings = {"Yes": given.get("true"), "No": given.get("false")} if (given := question.criteria) else {}
        parts = [f"{word} means: {text}" for word, meaning in meanings.items() if (text := as_text(meaning))]
        return {"type": "yes_no", "question": " ".join([instructions or f"{_as_words(self.name)}?", *parts])}

    def request(self, decider: "Decider") -> tuple[object, str | None]:
        state = self.state
        is_text = isinstance(state, str) or (isinstance(state, list) and all(isinstance(item, str) for item in state))
        context = state if is_text else {"state": state}
        equal = [task for task in decider.tasks if self._equals(decider, task)]
        if not equal and not decider.reads_questions and isinstance(self.question, ChoiceQuestion):
            bare = ChoiceQuestion(type="choice", criteria=dict.fromkeys(self.question.criteria))
            equal = [task for task in decider.tasks if Asked(state, self.name, bare)._equals(decider, task)]
            self.is_reworded = True
        task = self.name if self.name in equal else equal[0] if len(equal) == 1 else None
        if task is None:
            return {"context": context, "decision": self._decision(decider.default_question)}, None
        if isinstance(state, dict) and decider.is_row(state, task):
            return state, task
        return {"context": context}, task

    def answer(self, decided: Decided | None) -> Fields:
        """`decided` is None for a question that `has_one_answer`."""
        question = self.question
        result: Fields = decided.result if decided else {"status": "uncalibrated"}
        further = {name: result[name] for name in FURTHER_FIELDS if name in result}
        further |= {"type": question.type, "task": decided and decided.task}
        if decided and decided.unread:
            further["unread"] = decided.unread
        if self.is_reworded and further["status"] == "decided":  # the bound was shown for the task's own question
            further["status"] = "uncalibrated"
        if decided and result["answer"] is None:  # the protocol cannot say that no option applies
            further["status"] = "deferred"
        given = result["probabilities"] if decided else dict.fromkeys(map(str, question.criteria or ()), 1.0)
        total = sum(given.values())
        shares = {name: own / total if total else 1 / len(given) for name, own in given.items()}
        if isinstance(question, NoulQuestion):
            return {"noul": shares["yes"]} | further
        if isinstance(question, ChoiceQuestion):
            shares = {name: shares.get(name, 0.0) for name in question.criteria}
            choice = max(shares, key=shares.__getitem__)
            return {"choice": choice, "confidence": given[choice], "probabilities": shares} | further
        return {
            "score": sum(level * share for level, share in enumerate(shares.values())),
            "confidence": max(given.values()),
            "legend": {str(level): text for level, text in enumerate(question.criteria)},
            "probabilities": {str(level): share for level, share in enumerate(shares.values())},
        } | further
