"""Finds the questions' positives among the passages of a corpus.

Judgements name a positive by its id. A file of pairs gives its text instead, and the corpus may hold that text under a
title, wrap its lines elsewhere, or cut it into passages at other places.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby

from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.documents.words import holds_answer
from triptych.retrieval.questions.datasets import Dataset
from triptych.retrieval.questions.trec import decode_id

STRIDES = (16, 8, 4, 2, 1)
TELLING_LENGTH = 32  # characters; a shorter text may turn up in an unrelated passage by chance

# For each positive that was found, the `ranked_id`s of the passages that count as finding it.
Places = dict[str, set[str]]


def _bare(text: str) -> str:
    return "".join(text.split())


def _by_id(names: set[str], corpus: Iterable[Passage]) -> Places:
    wanted = names | set(map(decode_id, names))  # TREC's format cannot hold an id with a space unless it is encoded
    present: Places = defaultdict(set)
    for passage in corpus:
        for name in wanted.intersection((passage.id, passage.document)):  # a judgement may name a whole file or row
            present[name].add(passage.ranked_id)
    meant = {name: name if name in present else decode_id(name) for name in names}
    return {name: present[place] for name, place in meant.items() if place in present}


def _whole(positives: Mapping[str, Passage], corpus: Iterable[Passage]) -> Places:
    """The passages with a positive's title and text. Failing that, those with its text, apart from white space."""
    by_text = defaultdict(list)
    for name, positive in positives.items():
        by_text[_bare(positive.text)].append(name)
    same: Places = defaultdict(set)
    alike: Places = defaultdict(set)
    for passage in corpus:
        text = _bare(passage.text)
        for name in by_text.get(text, []) + by_text.get(_bare(passage.title) + text, []):
            is_same = positives[name].for_model() == passage.for_model()
            (same if is_same else alike)[name].add(passage.ranked_id)
    return {**alike, **same}


def _finder(texts: Mapping[str, str]) -> Callable[[str], Iterator[tuple[str, int]]]:
    """What yields the name and start of each occurrence, at a cost that hardly depends on how many the texts are.

    A haystack is sampled in pieces of `stride` characters. Wherever a text of twice that length starts, one of those
    pieces lies wholly inside it, and begins within its first `stride` characters.
    """
    pieces = defaultdict(list)
    for name, text in texts.items():
        stride = next(stride for stride in STRIDES if 2 * stride - 1 <= len(text))
        for offset in range(stride):
            pieces[text[offset : offset + stride]].append((name, offset))
    strides = set(map(len, pieces))

    def find(haystack: str) -> Iterator[tuple[str, int]]:
        for stride in strides:
            for position in range(0, len(haystack), stride):
                for name, offset in pieces.get(haystack[position : position + stride], ()):
                    if position >= offset and haystack.startswith(texts[name], position - offset):
                        yield name, position - offset

    return find


def _covering(edges: Sequence[int], start: int, end: int) -> Iterator[int]:
    """The passages that hold half of the span, or are half filled by it. Passage n runs from edge n to edge n + 1."""
    for number in range(bisect_right(edges, start) - 1, bisect_right(edges, end - 1)):
        shared = min(end, edges[number + 1]) - max(start, edges[number])
        if 2 * shared >= min(end - start, edges[number + 1] - edges[number]):
            yield number


def _partial(positives: Mapping[str, Passage], corpus: Iterable[Passage]) -> Places:
    """The passages where a positive is a part of one, or runs across several of one document."""
    texts = {name: text for name, positive in positives.items() if (text := _bare(positive.text))}
    find, places = _finder(texts), defaultdict(set)
    for _, group in groupby(corpus, lambda passage: passage.document):
        passages = sorted(group, key=lambda passage: passage.number)  # an update stores the changed ones last
        parts = [_bare(passage.text) for passage in passages]
        edges = [0, *accumulate(map(len, parts))]
        for name, start in find("".join(parts)):
            is_short = len(texts[name]) < TELLING_LENGTH
            for number in _covering(edges, start, start + len(texts[name])):
                if not is_short or holds_answer(passages[number].text, [positives[name].text]):
                    places[name].add(passages[number].ranked_id)
    return {name: found for name, found in places.items() if len(texts[name]) >= TELLING_LENGTH or len(found) == 1}


def locate_positives(dataset: Dataset, read_corpus: Callable[[], Iterable[Passage]]) -> Places:
    """Reads the corpus twice at most, and holds only one document's passages at a time."""
    names = {name for question in dataset.questions for name in question.positives}
    if not names:
        return {}
    if not dataset.inline:
        return _by_id(names, read_corpus())
    places = _whole({name: dataset.passages[name] for name in names}, read_corpus())
    if missing := {name: dataset.passages[name] for name in names - places.keys()}:
        places |= _partial(missing, read_corpus())
    return places
