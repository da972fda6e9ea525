"""One contrastive step over a batch that all processes share: its columns, its loss and its gradients.

Every process builds the whole batch and encodes a share of it. Each then computes the whole loss, with gradients
only through its own share, so the sum of their gradients is that of one process with the whole batch.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from triptych.dpr.loss import contrastive_loss, dot_products
from triptych.dpr.modeling_dpr import BATCH_TOKENS, GPU_BATCH_TOKENS
from triptych.dpr.text import batches_by_length, pad
from triptych.trainer.batch_order import rank, world_size


class Triple(NamedTuple):
    question: str
    positive: str
    negatives: Sequence[str]
    relevant: set[str]  # all the question's positives


class Batch(NamedTuple):
    questions: list[list[int]]  # token rows
    passages: list[list[int]]  # each once
    columns: Tensor  # the passage in each column: the questions' positives in order, then the other negatives
    excluded: Tensor  # questions x columns


def make_batch(triples: Sequence[Triple], tokens: Callable[[list[str], str], list[list[int]]]) -> Batch:
    """`tokens` takes questions' texts or passages' ids, and their side."""
    positives = [triple.positive for triple in triples]
    distinct = list(dict.fromkeys([*positives, *(name for triple in triples for name in triple.negatives)]))
    columns = positives + distinct[len(set(positives)) :]
    position = {name: number for number, name in enumerate(distinct)}
    return Batch(
        tokens([triple.question for triple in triples], "question"),
        tokens(distinct, "passage"),
        torch.tensor([position[name] for name in columns]),
        torch.tensor([[name in triple.relevant for name in columns] for triple in triples]),
    )


Autocast = Callable[[], AbstractContextManager[Any]]


def _vectors(model: Any, rows: list[list[int]], side: str, caching: bool, autocast: Autocast) -> Tensor:
    def embed(ids: Tensor, mask: Tensor) -> Tensor:
        with autocast():
            return model.embed(side, ids, mask)

    own = range(rank(), len(rows), world_size())
    budget = BATCH_TOKENS if model.device.type == "cpu" else GPU_BATCH_TOKENS // 2
    vectors = torch.zeros(len(rows), model.config.embedding_size, device=model.device)
    for group in batches_by_length([rows[index] for index in own], budget):
        indices = [own[index] for index in group]
        piece = pad([rows[index] for index in indices], model.tower(side).config.pad_token_id or 0, model.device)
        # Gradient caching is a checkpoint around each piece: it is run again, with the same dropout, once its
        # vectors' gradients are known.
        vectors[indices] = checkpoint(embed, *piece, use_reentrant=False) if caching else embed(*piece)
    if world_size() == 1:
        return vectors
    everyones = vectors.detach().clone()
    dist.all_reduce(everyones)
    return vectors + (everyones - vectors.detach())


def backpropagate(model: Any, batch: Batch, caching: bool = False, autocast: Autocast = nullcontext) -> Tensor:
    """Leaves the whole batch's gradients on the model, and returns its loss."""
    questions = _vectors(model, batch.questions, "question", caching, autocast)
    passages = _vectors(model, batch.passages, "passage", caching, autocast)
    scores = dot_products(questions, passages[batch.columns])
    positives = torch.arange(len(questions), device=scores.device)
    loss = contrastive_loss(scores, positives, model.config, batch.excluded.to(scores.device))
    loss.backward()
    if world_size() > 1:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for request in [dist.all_reduce(parameter.grad, async_op=True) for parameter in model.parameters()]:
            request.wait()
    return loss.detach()
