"""What turns an index's texts into vectors. Nothing here imports torch: `models.py` makes an encoder from a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from triptych.dpr.processing_dpr import DPRError, FastTokenizer, Side, Texts, Tokenized, tokenize
from triptych.errors import UserError, checking
from triptych.options import Placement
from triptych.retrieval.index.fingerprint import Fingerprint, field_of
from triptych.retrieval.index.vectors import score_matrix

if TYPE_CHECKING:
    from triptych.dpr.modeling_dpr import DPRModel
    from triptych.hub.kinds import Checkpoint

SIDES: tuple[Side, ...] = ("question", "passage")

# Model-written questions with their answers, which measure a model's `Scale`.
_PAIRS = (
    ("when does the museum close", "Visitors must leave the galleries by six, and by nine on Fridays."),
    ("remove duplicates from a list", "def unique(items): return list(dict.fromkeys(items))"),
    ("what causes the tides", "The moon's gravity pulls the oceans, so the sea rises twice a day."),
    ("can I get my money back", "Goods that are returned within thirty days are refunded in full."),
    ("how is a fever treated", "Rest, fluids and paracetamol bring a high temperature down."),
    ("where is the port set", "server.listen(process.env.PORT || 8080)"),
)

Rows = Sequence[Sequence[int]]  # of token ids
Tower = Callable[[Rows], np.ndarray]  # gives a finished float32 vector for each row


class Facts(NamedTuple):
    """All that an index has to know of a model, besides its towers and its tokenizer."""

    fingerprint: Fingerprint
    limits: dict[str, int]  # in tokens, by side
    size: int  # of a vector


class Scale(NamedTuple):
    """A model's usual score for a text that has nothing to do with a question, and for one that answers it."""

    unrelated: float
    related: float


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
        questions, answers = (self.encode(self.tokenize(texts, "question").rows, "question") for texts in zip(*_PAIRS))
        scores = score_matrix(questions, answers, self.metric)
        return Scale(float(scores[~np.eye(len(scores), dtype=bool)].mean()), float(scores.diagonal().mean()))

    @property
    def metric(self) -> str:
        similarity = field_of(self.facts.fingerprint, "similarity")
        return "dot" if similarity == "cosine" else similarity

    def tokenize(self, texts: Texts, side: Side, limit: int | None = None) -> Tokenized:
        rules = SimpleNamespace(**self.facts.fingerprint)
        with checking(refusal=DPRError):
            prefix = getattr(rules, f"{side}_prefix")
            return tokenize(texts, self.tokenizer, rules, side, prefix, limit or self.facts.limits[side])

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
