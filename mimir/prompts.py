"""How each type of decision is put to the reader, and how much its answer counts.

The wordings follow those that FLAN-T5 was tuned on. They and the constants were fitted on small public tasks, which
Triptych's docs/measurements.md lists.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .decisions import VERIFY_PREFIX
from .reader import Prompt

LONGEST_MESSAGE = 200  # characters. A yes or no about so short a text has a wording that does better there
EMPTY_CONTEXT = "N/A"
VERDICT_WORDS = ("yes", "no", "it is not possible to tell")  # in the order of decisions.VERDICTS


class Weighing(NamedTuple):
    """A logit is `reader` x (the answer's log-probability - `lean` x that with an empty context) + `bias`.

    The second term takes away the reader's liking for some answers, whatever the context.
    """

    reader: float
    lean: float
    bias: float = 0.0  # is added to a "yes"
    similarity: float = 0.0  # the share of SIMILARITY_SCALE by which the option's cosine with the context is added


SIMILARITY_SCALE = 48.0
NAMES = Weighing(0.35, 0.8, similarity=1.0)
SENTENCES = Weighing(0.6, 0.5, similarity=0.25)  # which of several sentences fits is seldom a matter of resemblance
LEVELS = Weighing(0.62, 0.5)
YES_NO = Weighing(0.75, 0.85, bias=-0.35)
YES_NO_OF_A_MESSAGE = Weighing(1.7, 0.45, bias=0.15)
VERDICTS = Weighing(0.6, 1.0)
EACH_ALONE = Weighing(1.2, 0.6, bias=1.0)


def weighing_of(kind: str, options: Sequence[str], each_alone: bool, characters: int) -> Weighing:
    """`characters` is the context's length."""
    if kind == "yes_no" and characters <= LONGEST_MESSAGE:
        return YES_NO_OF_A_MESSAGE
    if kind == "yes_no":  # a longer passage draws the reader towards yes, at least as far as that was measured
        return YES_NO._replace(bias=YES_NO.bias - 0.5 * math.log(min(characters, 1000) / 100))
    if kind in ("verify", "rate"):
        return VERDICTS if kind == "verify" else LEVELS
    if each_alone:
        return EACH_ALONE._replace(similarity=0.0 if kind == "multi_choice" else SENTENCES.similarity)
    return SENTENCES if all(option.endswith((".", "!", "?")) for option in options) else NAMES


def worded(kind: str, question: str, options: Sequence[str], each_alone: bool, characters: int, context: str) -> Prompt:
    """With `each_alone` there is one option, and the reader says no or yes to it.

    `characters` is the length of the real context, so that the empty one is put in the same words.
    """
    if kind == "yes_no" and characters <= LONGEST_MESSAGE:
        opening = "Read the message and answer the question."
        return Prompt(f"{opening}\n\nMessage: {context}\n\nQuestion: {question} Yes or no?", ("no", "yes"))
    if kind == "verify":
        yes, no, neither = VERDICT_WORDS
        asked = f"Hypothesis: {question.removeprefix(VERIFY_PREFIX)}\nDoes the premise entail the hypothesis?"
        return Prompt(f"Premise: {context}\n{asked}\nOPTIONS:\n- {yes}\n- {neither}\n- {no}", VERDICT_WORDS)
    if kind == "yes_no" or each_alone:
        about = f'\nIs "{options[0]}" a correct answer?' if each_alone else ""
        return Prompt(f"{context}\n\n{question}{about}\nOPTIONS:\n- yes\n- no", ("no", "yes"))
    listed = "".join(f"\n- {option}" for option in options)
    return Prompt(f"{context}\n\n{question}\nOPTIONS:{listed}", tuple(options))
