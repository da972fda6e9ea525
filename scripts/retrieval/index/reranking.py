"""Puts a search's best hits in a new order, with a cross-encoder: a model that reads question and passage together."""

import threading
from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification

from triptych.dpr.modeling_dpr import position_limit
from triptych.dpr.processing_dpr import AMPLE_TOKEN, batches_by_length
from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.hub.checkpoints import load_tokenizer
from triptych.hub.devices import find_device
from triptych.hub.downloads import local_folder
from triptych.hub.encoders import load_pretrained
from triptych.hub.repository import stated_model_type
from triptych.retrieval.index.ranking import Hit

BATCH_TOKENS = 4096
EXAMPLE = "cross-encoder/ms-marco-MiniLM-L6-v2"


class Reranker:
    """`name` is a transformers model for sequence classification, with one output, or two of which the second means
    relevant. It scores the first `depth` hits.
    """

    def __init__(self, name: PathLike, depth: int, device: str | None) -> None:
        if depth < 1:
            raise UserError("--rerank-depth must be 1 or more")
        folder = local_folder(name, torch_files=True)
        stated_model_type(folder)  # names a missing config.json
        with checking(f"--rerank {name} is not a cross-encoder such as {EXAMPLE}", UserError):
            model = load_pretrained(AutoModelForSequenceClassification, folder, name)
            if model.config.num_labels > 2:
                raise UserError(f"it tells {model.config.num_labels} classes apart, where one score is needed")
        self.name, self.depth, self.model = name, depth, model.to(find_device(device)).eval()
        self.tokenizer = load_tokenizer(folder, model.config)
        self.limit = min(self.tokenizer.model_max_length, position_limit(model.base_model))
        self._tokenizer_lock = threading.Lock()  # a tokenizer keeps its settings between calls

    @torch.no_grad()
    def _scores(self, question: str, passages: Sequence[str]) -> list[float]:
        ample = AMPLE_TOKEN * self.limit  # a tokenizer would work through all of a huge text before it truncates
        pairs = [(question[:ample], passage[:ample]) for passage in passages]
        with self._tokenizer_lock:
            tokens = self.tokenizer(pairs, truncation=True, max_length=self.limit, split_special_tokens=True)
        scores = torch.empty(len(passages))
        for group in batches_by_length(list(map(len, tokens["input_ids"])), BATCH_TOKENS):
            rows = {name: [column[number] for number in group] for name, column in tokens.items()}
            batch = self.tokenizer.pad(rows, return_tensors="pt", verbose=False).to(self.model.device)
            logits = self.model(**batch).logits.cpu()
            scores[group] = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        if not scores.isfinite().all():
            raise UserError(f"a score of {self.name} is not finite; its weights are damaged")
        return scores.tolist()

    def rerank(self, question: str, hits: list[Hit]) -> list[Hit]:
        """The hits past the depth keep their order. Their scores are shifted, so that scores still fall with rank."""
        if not hits:
            return hits
        first, rest = hits[: self.depth], hits[self.depth :]
        scores = self._scores(question, [f"{passage.title} {passage.text}".strip() for _, passage in first])
        best = sorted(map(Hit.with_score, first, scores), key=lambda hit: -hit.score)
        return best + [hit.with_score(hit.score - rest[0].score + best[-1].score - 1) for hit in rest]
