"""What turns an index's texts into vectors. Nothing here imports torch: `models.py` makes an encoder from a model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from triptych.dpr.processing_dpr import DPRError, FastTokenizer, Side, Texts, Tokenized, tokenize
from triptych.errors import UserError, checking
from triptych.options import Placement
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index.vectors import score_matrix

if TYPE_CHECKING:
    from triptych.dpr.modeling_dpr import DPRModel
    from triptych.hub.kinds import Checkpoint

SIDES: tuple[Side, ...] = ("question", "passage")
# By each process. Their vectors are stored together, so a kill loses no more work than this.
PASSAGES_AT_ONCE, GPU_PASSAGES_AT_ONCE = 64, 512
FEW_PASSAGES = 200  # cached graphs are done with so many before torch has started
# A passage is cut into windows of at most this many tokens. Some models read far more at once, but one sentence is then
# lost in the vector, and attention's memory grows with the square of the length.
LONGEST_WINDOW = 512
OVERLAP = 80  # in characters, on either side of a cut, so that most sentences stand whole in some window
SHORTEST_TEXT = 16  # in characters. Where even this does not fit, the prefix has taken all the room
# These fields are part of a fingerprint only where a model has another value than this one.
OPTIONAL_FIELDS = {"truncate_dim": None, "similarity": "dot", "token_vector_size": None, "token_vector_weight": 1.0}

# Model-written questions with their answers, which measure a model's `Scale`.
_PAIRS = (
    ("when does the museum close", "Visitors must leave the galleries by six, and by nine on Fridays."),
    ("remove duplicates from a list", "def unique(items): return list(dict.fromkeys(items))"),
    ("what causes the tides", "The moon's gravity pulls the oceans, so the sea rises twice a day."),
    ("can I get my money back", "Goods that are returned within thirty days are refunded in full."),
    ("how is a fever treated", "Rest, fluids and paracetamol bring a high temperature down."),
    ("where is the port set", "server.listen(process.env.PORT || 8080)"),
)

# A digest of the `weights` and one of the `vocabulary`, and the config's fields that the vectors depend on. Vectors of
# one fingerprint can be compared, in whichever precision and with whichever backend they were computed.
Fingerprint = dict[str, Any]
Rows = Sequence[Sequence[int]]  # of token ids
Tower = Callable[[Rows], np.ndarray]  # gives a finished float32 vector for each row


class Facts(NamedTuple):
    """All that an index has to know of a model, besides its towers and its tokenizer."""

    fingerprint: Fingerprint
    limits: dict[str, int]  # in tokens, by side
    size: int  # of a vector

    @property
    def config(self) -> SimpleNamespace:
        """The fields of the model's config that its vectors depend on."""
        return SimpleNamespace(**OPTIONAL_FIELDS | self.fingerprint)


class Scale(NamedTuple):
    """A model's usual score for a text that has nothing to do with a question, and for one that answers it."""

    unrelated: float
    related: float


def _halves(window: dict[str, str]) -> list[dict[str, str]]:
    title, text = window["title"], window["text"]
    if len(title) > len(text):  # such a title cannot go with every window
        title, text = "", f"{title} {text}"
    middle, overlap = len(text) // 2, min(OVERLAP, len(text) // 16)
    end = text.find(" ", middle + overlap, middle + 2 * overlap)
    start = text.rfind(" ", middle - 2 * overlap, middle - overlap)
    parts = text[: middle + overlap if end < 0 else end], text[middle - overlap if start < 0 else start :]
    return [{"title": title, "text": part} for part in parts]


@dataclass(frozen=True)
class Encoder:
    """It comes either from a loaded `checkpoint`, or from cached graphs. Then it can `load` the model if need be."""

    facts: Facts
    tokenizer: FastTokenizer
    towers: Mapping[Side, Tower]
    placement: Placement  # of the model's passage tower
    checkpoint: "Checkpoint[DPRModel] | None" = None
    load: "Callable[[], Encoder] | None" = None
    known_scale: Scale | None = None
    processes: int = 1  # that its towers share their work among

    @cached_property
    def scale(self) -> Scale:
        """Models differ widely: two unrelated texts have a cosine of 0.7 in one, and of 0 in another."""
        if self.known_scale:
            return self.known_scale
        questions, answers = (self.embed(texts, "question") for texts in zip(*_PAIRS))
        scores = score_matrix(questions, answers, self.metric)
        return Scale(float(scores[~np.eye(len(scores), dtype=bool)].mean()), float(scores.diagonal().mean()))

    @property
    def metric(self) -> str:
        similarity = self.facts.config.similarity
        return "dot" if similarity == "cosine" else similarity

    @property
    def batch_size(self) -> int:
        return self.processes * (PASSAGES_AT_ONCE if self.placement.device == "cpu" else GPU_PASSAGES_AT_ONCE)

    def tokenize(self, texts: Texts, side: Side, limit: int | None = None) -> Tokenized:
        limit, prefix = limit or self.facts.limits[side], self.facts.fingerprint[f"{side}_prefix"]
        with checking(refusal=DPRError):
            return tokenize(texts, self.tokenizer, self.facts.config, side, prefix, limit)

    def encode(self, rows: Rows, side: Side) -> np.ndarray:
        if not len(rows):
            return np.empty((0, self.facts.size), np.float32)
        with checking(refusal=DPRError), np.errstate(all="ignore"):
            vectors = self.towers[side](rows)
        # In int8 an overflow can end as a vector of zeros.
        if not np.isfinite(vectors).all() or any(len(row) and not own.any() for row, own in zip(rows, vectors)):
            raise UserError(
                f"the model's vector for a {side} is not finite or is zero; its weights are damaged, or they diverged"
            )
        return vectors

    def embed(self, texts: Texts, side: Side) -> np.ndarray:
        """One vector for each text, which is cut at the model's limit."""
        return self.encode(self.tokenize(texts, side).rows, side)

    def _windows(self, window: dict[str, str]) -> Iterator[list[int]]:
        (row,), is_cut = self.tokenize(window, "passage", min(self.facts.limits["passage"], LONGEST_WINDOW))
        if is_cut and len(window["title"]) + len(window["text"]) > SHORTEST_TEXT:
            for half in _halves(window):
                yield from self._windows(half)
        else:
            yield row

    def embed_windows(self, passages: Iterable[Passage]) -> list[np.ndarray]:
        """For each passage, the vectors of its windows, of which the best one counts. Nearly all have just one."""
        windows = ((number, ids) for number, one in enumerate(passages) for ids in self._windows(one.for_model()))
        vectors = defaultdict(list)
        while some := list(islice(windows, 2 * self.batch_size)):
            for (number, _), vector in zip(some, self.encode([ids for _, ids in some], "passage")):
                vectors[number].append(vector)
        return list(map(np.stack, vectors.values()))

    def for_passages(self, count: int) -> "Encoder":
        """Cached graphs give way to the model if they lack its passage tower, or if it is faster at a large job."""
        is_slower = count > FEW_PASSAGES and self.placement.backend != "onnx"
        if not count or self.load is None or ("passage" in self.towers and not is_slower):
            return self
        if (loaded := self.load()).facts.fingerprint != self.facts.fingerprint:
            raise UserError("the index was made by another model than is now in its model's place; index it again")
        return loaded
