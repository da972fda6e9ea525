"""Finds the words that vary although they have no digit, such as the name in `user alice logged in`.

A place at which lines that are otherwise equal have many different words is a *slot*. The lines are one kind, whose
name has SLOT in that place.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import pairwise

from triptych.byte_lm.logs.alarms import LEVEL, alarm_words
from triptych.byte_lm.logs.folding import PLACEHOLDER

SLOT = "∗"
LEAST_FILLERS = 5  # how many different words make a slot
LEAST_FIXED_WORDS = 2
NEW_MESSAGE_WORDS = 4  # a new message with so many fixed words needs only two different words for a slot

_TOKEN = re.compile(r"""([^\s"'`()\[\]{}<>,;:=|]+)""")
_PUNCTUATION = re.compile(rf"[^\w{SLOT}]")

Tokens = tuple[str, ...]
Frame = tuple[str, ...]  # what lies between a line's tokens, and the words that no slot may hide


def _parse(folded: str) -> tuple[Frame, Tokens]:
    parts = _TOKEN.split(folded)
    return (*parts[::2], "", *alarm_words(folded), *LEVEL.findall(folded)), tuple(parts[1::2])


def _name(frame: Frame, tokens: Tokens, slots: Iterable[int]) -> str:
    blanked = [*tokens, ""]
    for place in slots:
        blanked[place] = SLOT
    return "".join(between + token for between, token in zip(frame, blanked))


def _without_word(frame: Frame, tokens: Tokens, place: int) -> int:
    return hash((frame, tokens[:place], tokens[place + 1 :]))


def _groups(
    frame: Frame, lines: list[Tokens], usual: Container[int] | None
) -> Iterator[tuple[list[Tokens], list[int]]]:
    """Splits the lines at the place that varies least, until only slots vary. Yields each group with its slots."""
    waiting = [lines]
    while waiting:
        if len(group := waiting.pop()) < 2:
            continue
        fillers = [set(column) for column in zip(*group)]
        variety = [max(len(words), LEAST_FILLERS * (SLOT in words)) for words in fillers]
        varying = [place for place, count in enumerate(variety) if count > 1]
        fixed = sum(count == 1 and words != {PLACEHOLDER} for count, words in zip(variety, fillers))
        # Neighbouring words that all vary are a sentence, and so different messages.
        is_sentence = any(right == left + 1 and frame[right] == " " for left, right in pairwise(varying))
        steadiest = min((place for place in varying if len(fillers[place]) > 1), key=variety.__getitem__)
        if variety[steadiest] >= LEAST_FILLERS and fixed >= max(LEAST_FIXED_WORDS, len(varying)) and not is_sentence:
            yield group, varying
            continue
        # Where the normal log has the rest of the line, the word itself is the news, and each stays a kind.
        is_new_message = usual is not None and _without_word(frame, group[0], steadiest) not in usual
        if is_new_message and len(varying) == 1 and fixed >= NEW_MESSAGE_WORDS:
            yield group, varying
            continue
        parts = defaultdict(list)
        for tokens in group:
            parts[tokens[steadiest]].append(tokens)
        waiting.extend(parts.values())


def one_word_off(names: Iterable[str]) -> set[int]:
    """Some numbers for each of these kinds. Two that differ in one word, which is no alarm, have a number in common."""
    return {_without_word(frame, tokens, place) for frame, tokens in map(_parse, names) for place in range(len(tokens))}


class Slots:
    """The kinds that have slots. A slot takes any word whose punctuation it has had before."""

    def __init__(self) -> None:
        self.punctuation: dict[str, str] = {}  # by the kind's name
        self._places: dict[Frame, dict[tuple[int, ...], None]] = defaultdict(dict)

    def add(self, name: str, punctuation: str) -> None:
        frame, tokens = _parse(name)
        self.punctuation[name] = punctuation
        self._places[frame][tuple(place for place, token in enumerate(tokens) if token == SLOT)] = None

    def kind_of(self, folded: str) -> str | None:
        if not self._places:
            return None
        frame, tokens = _parse(folded)
        for slots in self._places.get(frame, ()):
            allowed = self.punctuation.get(name := _name(frame, tokens, slots))
            if allowed is not None and all(set(_PUNCTUATION.findall(tokens[at])) <= set(allowed) for at in slots):
                return name
        return None

    def learn(self, names: Iterable[str], usual: Container[int] | None = None) -> dict[str, str]:
        """Finds the slots among these kinds. Returns the new name of each kind that has joined others.

        `usual` holds `one_word_off` of every kind of the normal log, if there is one.
        """
        by_frame: dict[Frame, dict[Tokens, str]] = defaultdict(dict)
        for name in names:
            frame, tokens = _parse(name)
            by_frame[frame][tokens] = name
        renamed: dict[str, str] = {}
        for frame, lines in by_frame.items():
            for group, slots in _groups(frame, list(lines), usual):
                joined = _name(frame, group[0], slots)
                had = "".join(self.punctuation.pop(lines[tokens], "") for tokens in group)
                had += "".join(tokens[place] for tokens in group for place in slots)
                self.add(joined, "".join(sorted(set(_PUNCTUATION.findall(had)))))
                renamed |= {lines[tokens]: joined for tokens in group if lines[tokens] != joined}
        return renamed
