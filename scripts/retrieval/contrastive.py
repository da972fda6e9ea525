"""One training step: lays out a batch, scores each question against all its passages, and computes the gradients.

Under torchrun, every process builds the whole batch but encodes only a share of it. Each then computes the whole loss,
with gradients through its own share alone. The sum of their gradients is what one process would get for the batch.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from triptych.dpr.configuration_dpr import Side
from triptych.dpr.modeling_dpr import BATCH_TOKENS, GPU_BATCH_TOKENS, DPRModel, contrastive_loss, pad
from triptych.dpr.processing_dpr import batches_by_length
from triptych.trainer.batch_order import rank, world_size


class Triple(NamedTuple):
    """One training example. The question is a text, and the passages are ids."""

    question: str
    positive: str
    negatives: Sequence[str]
    relevant: set[str]  # all of the question's positives, none of which may count as its negative


class Batch(NamedTuple):
    """The scores have a row for each question. The columns are their positives in order, then the negatives."""

    questions: list[list[int]]  # token ids
    passages: list[list[int]]  # token ids; a passage that fills several columns is here, and is encoded, only once
    columns: Tensor  # for each column, the place of its passage in `passages`
    excluded: Tensor  # questions x columns, true where the passage is relevant to the question


def make_batch(triples: Sequence[Triple], tokens: Callable[[list[str], Side], list[list[int]]]) -> Batch:
    """`tokens` gives the token ids for a list of questions' texts, or for a list of passages' ids."""
    positives = [triple.positive for triple in triples]
    negatives = [name for triple in triples for name in triple.negatives]
    distinct = list(dict.fromkeys(positives + negatives))
    only_negatives = distinct[len(set(positives)) :]
    columns = positives + only_negatives
    position = {name: number for number, name in enumerate(distinct)}
    return Batch(
        tokens([triple.question for triple in triples], "question"),
        tokens(distinct, "passage"),
        torch.tensor([position[name] for name in columns]),
        torch.tensor([[name in triple.relevant for name in columns] for triple in triples]),
    )


Autocast = Callable[[], AbstractContextManager[object]]


def _vectors(model: DPRModel, rows: list[list[int]], side: Side, caching: bool, autocast: Autocast) -> Tensor:
    """The vectors of all `rows`, with gradients through those that this process encodes."""

    def embed(ids: Tensor, mask: Tensor) -> Tensor:
        with autocast():
            return model.embed(side, ids, mask)

    own = range(rank(), len(rows), world_size())
    budget = BATCH_TOKENS if model.device.type == "cpu" else GPU_BATCH_TOKENS // 2
    vectors = torch.zeros(len(rows), model.config.embedding_size, device=model.device)
    for group in batches_by_length([len(rows[index]) for index in own], budget):
        indices = [own[index] for index in group]
        piece = pad([rows[index] for index in indices], model.tower(side).config.pad_token_id or 0, model.device)
        # With gradient caching a piece keeps no activations. It is encoded again, with the same dropout, once the
        # gradients of its vectors are known.
        vectors[indices] = checkpoint(embed, *piece, use_reentrant=False) if caching else embed(*piece)
    if world_size() == 1:
        return vectors
    everyones = vectors.detach().clone()
    dist.all_reduce(everyones)
    from_other_processes = everyones - vectors.detach()
    return vectors + from_other_processes


def batch_loss(model: DPRModel, batch: Batch, caching: bool, autocast: Autocast) -> Tensor:
    questions = _vectors(model, batch.questions, "question", caching, autocast)
    passages = _vectors(model, batch.passages, "passage", caching, autocast)
    scores = model.similarity(questions, passages[batch.columns])
    positives = torch.arange(len(questions), device=scores.device)
    return contrastive_loss(scores, positives, model.config, batch.excluded.to(scores.device))


def backpropagate(model: DPRModel, batch: Batch, caching: bool = False, autocast: Autocast = nullcontext) -> Tensor:
    """Leaves the whole batch's gradients on the model, and returns its loss."""
    loss = batch_loss(model, batch, caching, autocast)
    loss.backward()
    if world_size() > 1:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for request in [dist.all_reduce(parameter.grad, async_op=True) for parameter in model.parameters()]:
            request.wait()
    return loss.detach()
