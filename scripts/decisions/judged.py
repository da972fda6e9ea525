"""A labelled row together with the model's answer to it."""

from typing import NamedTuple

from triptych.decisions.examples import Example
from triptych.mimir.answers import Result

Option = str | bool | None  # an option as answers spell it; None is "none applies"


class Judged(NamedTuple):
    example: Example
    result: Result
    wrong: bool

    def labels_and_answers(self) -> tuple[set[Option], set[Option]]:
        """The options that are right, and those that the model picked. An estimate has neither.

        A ranking picks its first candidate. If that is one of several equally good ones, it alone counts as right.
        """
        decision, answer = self.example.record.decision, self.result["answer"]
        if decision.type == "rank" and isinstance(answer, list):
            answer = answer[0]

        def spelled(value: object) -> set[Option]:
            options = set(map(decision.spell, decision.label_indices(value)))
            return options if options or decision.type == "multi_choice" else {None}

        return spelled(self.example.label if self.wrong else answer), spelled(answer)
