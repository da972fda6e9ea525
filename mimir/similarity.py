"""The encoder's vectors of plain texts, by which a request that was never learned finds its likely options."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .batching import batches_by_length
from .match import context_vectors
from .processing_mimir import MimirProcessor

MATCH_QUESTION = "category?"  # the question is part of every vector that the match path compares, so it is kept short
BATCH_TOKENS = 2048
TEXTS_AT_ONCE = 4096
CACHED_OPTIONS = 200_000  # in all lists together
_NO_OPTIONS = {"type": "estimate", "question": MATCH_QUESTION, "low": 0, "high": 1}

Texts = tuple[str, ...]


class TextVectors:
    def __init__(self, model: PreTrainedModel, processor: MimirProcessor) -> None:
        self.model, self.processor = model, processor
        self.encode_options: Callable[[Texts], Tensor] = self.encode  # a caller may put a cache on disk in front of it
        self._lists: OrderedDict[Texts, Tensor] = OrderedDict()

    def encode(self, texts: Sequence[str]) -> Tensor:
        """Texts x E: unit vectors, on the CPU."""
        vectors = torch.zeros(len(texts), self.model.config.hidden_size)
        for first in range(0, len(texts), TEXTS_AT_ONCE):
            records = [self.processor.record(text, _NO_OPTIONS) for text in texts[first : first + TEXTS_AT_ONCE]]
            for batch in batches_by_length([record.own_tokens for record in records], BATCH_TOKENS):
                inputs = self.processor.collate([records[index] for index in batch]).to(self.model.device)
                vectors[first + torch.tensor(batch)] = context_vectors(self.model.encode(inputs), inputs)[0].cpu()
        return vectors

    def of_options(self, texts: Texts) -> Tensor:
        """As `encode`, but a list is kept for later requests."""
        if (vectors := self._lists.get(texts)) is None:
            vectors = self._lists[texts] = self.encode_options(texts)
            while len(self._lists) > 1 and (len(self._lists) > 256 or sum(map(len, self._lists)) > CACHED_OPTIONS):
                self._lists.popitem(last=False)
        return vectors

    def forget(self) -> None:
        self._lists.clear()
