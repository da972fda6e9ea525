"""Finds the words that vary although they have no digit, such as the name in `user alice logged in`.

A place at which lines that are otherwise equal have many different words is a *slot*. The lines are one kind, whose
name has SLOT in that place.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from itertools import islice, pairwise

from triptych.logs.alarms import is_telling
from triptych.logs.counts import Kind
from triptych.logs.folding import PLACEHOLDER, WORD

SLOT = "∗"
LEAST_FILLERS = 5  # how many different words make a slot
LEAST_FIXED_WORDS = 2
NEW_MESSAGE_WORDS = 4  # a new message with so many fixed words needs only two different words for a slot
MOST_STATES = 12
ROUTE_LINES = 20  # a path that comes so often stays a kind of its own, since its numbers are its own
HEAD_WORDS = 8  # a line's source, such as a host or a pod, is named within so many words
LEAST_MESSAGES = 3

_NAME = re.compile(r"[\w-]{5,}")
_COMPOUND = re.compile(r"\w[-/]\w")
TOKEN = re.compile(r"""([^\s"'`()\[\]{}<>,;:=|]+)""")
_PUNCTUATION = re.compile(rf"[^\w{SLOT}]")

Tokens = tuple[str, ...]
Frame = tuple[str, ...]  # what lies between a line's tokens
Fillers = str | list[str]  # a slot takes any word with no other punctuation than this, or only these words


def _parse(folded: str) -> tuple[Frame, Tokens]:
    parts = TOKEN.split(folded)
    return tuple(parts[::2]), tuple(parts[1::2])


def _name(frame: Frame, tokens: Tokens, slots: Container[int]) -> str:
    blanked = [SLOT if place in slots else token for place, token in enumerate(tokens)]
    return "".join(between + token for between, token in zip(frame, [*blanked, ""]))


def _groups(frame: Frame, counts: dict[Tokens, int], usual: set[str]) -> Iterator[tuple[list[Tokens], list[int]]]:
    """Splits the lines at the place that varies least, until only slots vary. Yields each group with its slots."""
    waiting = [list(counts)]
    while waiting:
        if len(group := waiting.pop()) < 2:
            continue
        fillers = [set(column) for column in zip(*group)]
        variety = [max(len(words), LEAST_FILLERS * (SLOT in words)) for words in fillers]
        varying = [place for place, words in enumerate(fillers) if len(words) > 1]
        fixed = [word for word, words in zip(group[0], fillers) if len(words) == 1 and word not in (PLACEHOLDER, SLOT)]
        # Neighbouring words that all vary are a sentence, and so different messages.
        is_sentence = any(right == left + 1 and frame[right] == " " for left, right in pairwise(varying))
        steadiest = min(varying, key=variety.__getitem__)
        has_slots = variety[steadiest] >= LEAST_FILLERS and len(fixed) >= max(LEAST_FIXED_WORDS, len(varying))
        if usual and len(varying) == 1 and len(fixed) >= NEW_MESSAGE_WORDS:
            has_slots |= not usual.issuperset(WORD.findall(" ".join(fixed)))
        parts = defaultdict(list)
        for tokens in group:
            apart = [steadiest]
            if has_slots and not is_sentence:
                is_frequent = counts[tokens] >= ROUTE_LINES
                apart = [at for at in varying if is_telling(tokens[at]) or (is_frequent and tokens[at][0] == "/")]
            parts[tuple((at, tokens[at]) for at in apart)].append(tokens)
        if len(parts) == 1:
            yield group, varying
        else:
            waiting.extend(parts.values())


def _fillers(words: Counter[str]) -> Fillers:
    """A few plain words that keep coming are states, and another would be news. Other words are names."""
    singles = sum(count == 1 for count in words.values())
    if len(words) <= MOST_STATES and singles < words.total() / 50 and all(map(WORD.fullmatch, words)):
        return sorted(words)
    return "".join(sorted(set(_PUNCTUATION.findall("".join(words)))))


def _fits(word: str, fillers: Fillers, any_state: bool) -> bool:
    if isinstance(fillers, list):
        return any_state or word in fillers
    return set(_PUNCTUATION.findall(word)) <= set(fillers) and not is_telling(word)


class Slots:
    """The kinds that have slots."""

    def __init__(self) -> None:
        self.fillers: dict[str, list[Fillers]] = {}  # by the kind's name, for each of its slots
        self._places: dict[Frame, dict[tuple[int, ...], None]] = defaultdict(dict)

    def add(self, name: str, fillers: list[Fillers]) -> None:
        frame, tokens = _parse(name)
        self.fillers[name] = fillers
        self._places[frame][tuple(place for place, token in enumerate(tokens) if token == SLOT)] = None

    def kind_of(self, folded: str, any_state: bool = False) -> str | None:
        frame, tokens = _parse(folded)
        for slots in self._places.get(frame, ()):
            allowed = self.fillers.get(name := _name(frame, tokens, slots))
            if allowed and all(_fits(tokens[place], fillers, any_state) for place, fillers in zip(slots, allowed)):
                return name
        return None

    def learn(self, counts: Mapping[str, int], usual_words: set[str]) -> dict[str, str]:
        """Finds the slots among these kinds. Returns the new name of each kind that has joined others."""
        by_frame: dict[Frame, dict[Tokens, int]] = defaultdict(dict)
        for name, count in counts.items():
            frame, tokens = _parse(name)
            by_frame[frame][tokens] = count
        renamed: dict[str, str] = {}
        for frame, lines in by_frame.items():
            for group, varying in _groups(frame, lines, usual_words):
                words = {at: Counter[str]() for at, token in enumerate(group[0]) if at in varying or token == SLOT}
                names = {tokens: _name(frame, tokens, ()) for tokens in group}
                for tokens, name in names.items():
                    earlier = iter(self.fillers.pop(name, ()))  # a slot that is joined again keeps its punctuation
                    for at, own in words.items():
                        own[tokens[at] + "".join(next(earlier, "") if tokens[at] == SLOT else "")] += lines[tokens]
                self.add(joined := _name(frame, group[0], words), fillers := list(map(_fillers, words.values())))
                # A state that came only once may be the news, in a log that is examined by itself.
                least = 1 + all(isinstance(own, list) for own in fillers)
                renamed |= {name: joined for own, name in names.items() if lines[own] >= least and name != joined}
        return renamed


def kind_with_id(folded: str, normal: Mapping[str, Kind]) -> str | None:
    """The known kind that has an id where this one has a word of the same length. An id may lack a digit by chance."""
    for word in islice(_NAME.findall(folded), 2 * HEAD_WORDS):
        if (kind := normal.get(other := folded.replace(word, PLACEHOLDER))) and not is_telling(word):
            ids = (own for own in _NAME.findall(kind.seen.text) if WORD.search(own) and own not in other)
            return other if len(word) in map(len, ids) else None
    return None


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Each way to split a kind into what may name its source, and a message of several words."""
    words = name.split(" ", HEAD_WORDS + 1)
    for cut, last in enumerate(words[:-2], 1):
        if not last.isalpha() or is_telling(last):  # a plain word, such as "Started", belongs to the message
            yield " ".join(words[:cut]), " ".join(words[cut:])
    # Further on, only a compound counts, such as `agent-qwzrt` or a path. A plain word there may be a state.
    for compound in islice(filter(_COMPOUND.search, TOKEN.findall(name)), HEAD_WORDS * (len(words) > 3)):
        yield compound, name.replace(compound, SLOT)


def under_other_sources(today: Mapping[str, Kind], normal: Mapping[str, Kind]) -> dict[str, str]:
    """A source has been renamed if several known messages go on under a new one, and no longer under the old one."""
    sources, swaps = defaultdict(list), defaultdict[tuple[str, str], dict[str, str]](dict)
    for known in normal:
        for old, message in _cuts(known):
            sources[message].append((old, known))
    for name in sorted(today.keys() - normal.keys()):
        for new, message in _cuts(name):
            for old, known in sources[message][:HEAD_WORDS]:
                is_gone = known not in today or today[known].seen.last < today[name].seen.first
                if is_gone and not any(map(is_telling, set(new.split()) ^ set(old.split()))):
                    swaps[new, old][name] = known
    renamed: dict[str, str] = {}
    for own in swaps.values():  # of several new sources, each takes another old one if it can
        if len(own) >= LEAST_MESSAGES and not (own.keys() & renamed and set(own.values()) <= set(renamed.values())):
            renamed |= own
    return renamed
