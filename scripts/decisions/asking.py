"""A task that is made from nothing but its options, for answering or learning without labels."""

from collections.abc import Sequence

from triptych.errors import UserError, checking
from triptych.mimir.decisions import FIELDS, parse_decision
from triptych.mimir.errors import RequestError
from triptych.mimir.tasks import Task
from triptych.mimir.zero_shot import MATCH_QUESTION

NAMED_TYPES = ("choice", "multi_choice", "rank", "rate")


def option_texts(ids: Sequence[str]) -> dict[str, str]:
    texts = [name.replace("_", " ") for name in ids]  # the encoder knows words better than identifiers
    return dict(zip(ids, texts if len(set(texts)) == len(ids) and all(map(str.strip, texts)) else ids))


def task_of_options(options: Sequence[str], question: str | None, kind: str | None) -> Task:
    """An option is its id, or `id=description`."""
    kind = kind or "choice"
    if kind not in NAMED_TYPES:
        raise UserError(f"--options goes with the types {', '.join(NAMED_TYPES)}; {kind} needs training on labels")
    parts = [option.partition("=") for option in options]
    texts = option_texts([name for name, _, _ in parts])
    if len(texts) < len(options):
        raise UserError("--options names an option twice")
    texts |= {name: description for name, _, description in parts if description}
    decision = {"type": kind, "question": question or MATCH_QUESTION, FIELDS[kind][1]: texts}
    with checking("--options", RequestError):
        parse_decision(decision)
    return Task(decision=decision, varying=[])
