"""Makes up questions from the titles, headings and sentences of a corpus."""

import random
from collections.abc import Iterator, Sequence

import regex

from triptych.errors import UserError
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.documents.words import UNSPACED

FEWEST_QUESTIONS, FEWEST_PASSAGES = 20, 3
QUESTIONS_A_PASSAGE = 8
FEWEST_WORDS, MOST_WORDS = 3, 14  # of a question. In a script without spaces, two characters count as a word
WORD_DROPOUT = 0.2  # a real question seldom has a passage's words in a row

_SENTENCE_END = regex.compile(r"(?<=[.!?])\s+|[。！？]|\n\s*\n")
_WORD = regex.compile(rf"(?:{UNSPACED}{{1,2}}|[\S--{UNSPACED}]{{1,64}})\s*", regex.V1)


def _questions_of(passage: Passage, draw: random.Random) -> Iterator[str]:
    """From its title or heading, and then from its sentences in a random order."""
    sentences = _SENTENCE_END.split(passage.text)
    for sentence in [passage.title, *draw.sample(sentences, len(sentences))]:
        if len(words := _WORD.findall(sentence)) >= FEWEST_WORDS:
            start = draw.randrange(max(1, len(words) - MOST_WORDS + 1))
            words = words[start : start + MOST_WORDS]
            kept = [word for word in words if draw.random() >= WORD_DROPOUT]
            yield "".join(kept if len(kept) >= FEWEST_WORDS else words).strip()


def made_up_questions(passages: Sequence[Passage], most: int, seed: int) -> dict[str, int]:
    """Each with its passage's place, in a random order. No passage gives a second one until all have had their turn."""
    draw, found = random.Random(seed), dict[str, int]()
    places = draw.sample(range(len(passages)), len(passages))
    makers = [(_questions_of(passages[place], draw), place) for place in places]
    for _ in range(QUESTIONS_A_PASSAGE):
        for maker, place in makers:
            if len(found) < most and (question := next(maker, None)):
                found.setdefault(question, place)
    if len(found) < FEWEST_QUESTIONS or len(passages) < FEWEST_PASSAGES:
        raise UserError(
            f"adapting needs at least {FEWEST_PASSAGES} passages, and {FEWEST_QUESTIONS} titles or sentences of "
            f"{FEWEST_WORDS} words or more, but there are {len(passages)} and {len(found)}; use the model as it is"
        )
    return dict(draw.sample(list(found.items()), len(found)))
