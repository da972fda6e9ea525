"""`ask --review`: shows a row, and takes a person's answer to it."""

import shutil
import sys
from contextlib import suppress

import click

from triptych.cli.ask_command import shown
from triptych.cli.terminal import one_line, printable
from triptych.decisions.data.labels import NONE_APPLIES, read_label
from triptych.decisions.data.rows import NO_LABEL, Row
from triptych.decisions.fitting.teaching import Lesson
from triptych.files.journals import Journal
from triptych.mimir.processing_context import RequestError

SKIP, UNDO, QUIT = "s", "u", "q"
FEWEST_TO_JUDGE = 5
MOST_KEYS = 9  # more options need Enter after their number


def _typed(is_one_key: bool) -> str:
    if is_one_key and sys.stdin.isatty():
        with suppress(EOFError):
            return click.getchar().strip()
        return QUIT
    return (sys.stdin.readline() or QUIT).strip()


def _answer(row: Row) -> object:
    """A label, NO_LABEL for a row that is skipped, or the key to undo or to quit, in a set."""
    decision = row.record.decision
    keys = {str(number): name for number, name in enumerate(decision.ids, 1)}
    keys = {"y": "yes", "n": "no"} if decision.type == "yes_no" else keys
    keys |= {"0": NONE_APPLIES} if decision.type in ("choice", "multi_choice") else {}
    is_one_key = len(decision.ids) <= MOST_KEYS and decision.type != "multi_choice"
    offered = "  ".join(f"[{key}] {one_line(name)}" for key, name in keys.items())
    print(f"\n{'─' * shutil.get_terminal_size().columns}\n{one_line(row.where)}\n", file=sys.stderr)
    print(f"{printable(row.text)}\n\n{one_line(decision.question)}", file=sys.stderr)
    while True:
        print(f"{offered}  [s] skip  [u] undo  [q] quit{'' if is_one_key else ', then Enter'}", file=sys.stderr)
        if (typed := _typed(is_one_key)).lower() in (SKIP, UNDO, QUIT):
            return NO_LABEL if typed.lower() == SKIP else {typed.lower()}
        words = typed.replace(",", " ").split() if decision.type == "multi_choice" else [typed]
        named = [keys.get(word.lower(), word) for word in words]
        with suppress(RequestError):
            label = read_label(decision, named if decision.type == "multi_choice" else named[0]) if typed else NO_LABEL
            if label is not NO_LABEL:
                return label


def review(lesson: Lesson, journal: Journal, done: list[Row]) -> bool:
    """Asks about the lesson's rows, and adds them to those that are `done`. False once the person has had enough."""
    if lesson.examples >= FEWEST_TO_JUDGE:
        print(f"With {lesson.examples} answers, the model seems about {lesson.accuracy:.0%} right.", file=sys.stderr)
    waiting = list(lesson.rows)
    while waiting:
        if (label := _answer(waiting[-1])) == {QUIT}:
            return False
        if label == {UNDO}:
            waiting += [done.pop()] if done else []
            continue
        done.append(row := waiting.pop())
        journal.add({row.teacher_key: {} if label is NO_LABEL else {"label": label}})
        row.teach(label, "person")
        if label is not NO_LABEL:
            print(f"Saved: {one_line(shown(label))}.", file=sys.stderr)
    return True
