"""The encoder's vectors of plain texts, by which a request that was never learned finds its likely options."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .batching import batches_by_length
from .match import context_vectors
from .processing_mimir import MimirProcessor
from .records import Record

MATCH_QUESTION = "category?"  # the question is part of every vector that the match path compares, so it is kept short
BATCH_TOKENS = 2048
TEXTS_AT_ONCE = 4096
CACHED_LISTS, CACHED_OPTIONS = 256, 200_000  # the second counts all lists together
# Up to here, options are classes, which MATCH_QUESTION helps to tell apart. It hurts in a larger catalogue.
MOST_CLASSES = 1000
_NO_OPTIONS = {"type": "estimate", "question": MATCH_QUESTION, "low": 0, "high": 1}

Texts = tuple[str, ...]


class TextVectors:
    def __init__(self, model: PreTrainedModel, processor: MimirProcessor) -> None:
        self.model, self.processor = model, processor
        self.encode_options: Callable[[Texts, bool], Tensor] = self.encode  # a caller may put a cache before it
        self._lists: OrderedDict[tuple[Texts, bool], Tensor] = OrderedDict()

    def _record(self, text: str, as_classes: bool) -> Record:
        record = self.processor.record(text, _NO_OPTIONS)
        if as_classes:
            return record
        chunks = [(chunk[0], *chunk[record.question_length + 2 :]) for chunk in record.chunks]
        return replace(record, chunks=chunks, question_length=0)

    def encode(self, texts: Sequence[str], as_classes: bool) -> Tensor:
        """Texts x E: unit vectors, on the CPU. With `as_classes`, each text is read after MATCH_QUESTION."""
        vectors = torch.zeros(len(texts), self.model.config.hidden_size)
        for first in range(0, len(texts), TEXTS_AT_ONCE):
            records = [self._record(text, as_classes) for text in texts[first : first + TEXTS_AT_ONCE]]
            for batch in batches_by_length([record.own_tokens for record in records], BATCH_TOKENS):
                inputs = self.processor.collate([records[index] for index in batch]).to(self.model.device)
                vectors[first + torch.tensor(batch)] = context_vectors(self.model.encode(inputs), inputs)[0].cpu()
        return vectors

    def of_options(self, texts: Texts, as_classes: bool) -> Tensor:
        """As `encode`, but a list is kept for later requests."""
        if (vectors := self._lists.get((texts, as_classes))) is None:
            vectors = self._lists[texts, as_classes] = self.encode_options(texts, as_classes)
            while len(self._lists) > 1 and (
                len(self._lists) > CACHED_LISTS or sum(map(len, self._lists.values())) > CACHED_OPTIONS
            ):
                self._lists.popitem(last=False)
        return vectors

    def forget(self) -> None:
        self._lists.clear()
