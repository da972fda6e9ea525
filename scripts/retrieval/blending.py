"""Keeps training from making a retriever worse on documents that it was not trained on.

Training moves its own documents towards every question of their kind, at the cost of all others. So some documents'
questions are kept back, blends of the old and the new weights are tried on those, and the best blend is saved.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from triptych.dpr.modeling_dpr import DPRModel
from triptych.hub.kinds import Checkpoint
from triptych.options import Placement
from triptych.retrieval.contrastive import Triple
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.index.models import placed_encoder

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)  # of the new weights
FEWEST_GROUPS, MOST_GROUPS = 5, 300  # that are kept back. They are never more than half of all
MOST_QUESTIONS, MOST_RIVALS = 1000, 300

logger = logging.getLogger(__name__)


def _groups(triples: Sequence[Triple], document_of: Callable[[str], str]) -> list[list[int]]:
    """The triples' places, in groups that share no document and no question."""
    documents = DisjointSet(document_of(name) for triple in triples for name in triple.relevant)
    for triple in triples:
        for name in triple.relevant:
            documents.merge(document_of(name), document_of(triple.positive))
    groups = defaultdict(list)
    for place, triple in enumerate(triples):
        groups[documents[document_of(triple.positive)]].append(place)
    return list(groups.values())


def keep_back(
    triples: Sequence[Triple], passages: Mapping[str, Passage], share: float, seed: int
) -> tuple[list[Triple], list[Triple]]:
    """The triples to train on, and those to check with. Passages of one title count as one document, if enough do."""
    for document_of in (lambda name: passages[name].title or name, str):
        if len(groups := _groups(triples, document_of)) >= 2 * FEWEST_GROUPS:
            break
    else:
        logger.warning("There are too few documents to keep any back, so nothing checks that training helps.")
        return list(triples), []
    count = min(max(round(share * len(groups)), FEWEST_GROUPS), MOST_GROUPS, len(groups) // 2)
    groups.remove(max(groups, key=len))  # it may hold most of the data
    kept = {place for group in random.Random(seed).sample(groups, count) for place in group}
    logger.info("Keeping back %d of %d pairs, to check the training on unseen documents.", len(kept), len(triples))
    return [one for place, one in enumerate(triples) if place not in kept], [triples[place] for place in sorted(kept)]


class Quality(NamedTuple):
    gain: float  # nDCG, for a question's best positive
    likelihood: float  # of the positives. It decides between blends that rank alike


class Check:
    """The questions that were kept back rank their own passages among rivals, the trained documents first."""

    def __init__(
        self, trained: Sequence[Triple], kept: Sequence[Triple], passages: Mapping[str, Passage], seed: int
    ) -> None:
        def some(names: Sequence[str], most: int) -> list[str]:
            distinct = list(dict.fromkeys(names))
            return random.Random(seed).sample(distinct, max(0, min(most, len(distinct))))

        by_question = {one.question: one for one in kept}
        self.questions = some(list(by_question), MOST_QUESTIONS)
        asked = [by_question[question] for question in self.questions]
        rivals = some([one.positive for one in trained], MOST_RIVALS)
        rivals += some([name for one in asked for name in one.negatives], MOST_RIVALS - len(rivals))
        names = list(dict.fromkeys([*(one.positive for one in asked), *rivals]))
        self.passages = [passages[name].for_model() for name in names]
        self.relevant = torch.tensor([[name in one.relevant for name in names] for one in asked])

    def quality(self, checkpoint: Checkpoint[DPRModel]) -> Quality:
        """The model computes as it would for an index, which on a CPU is twice as fast as in float32."""
        model = checkpoint.model
        encoder = placed_encoder(checkpoint, Placement(str(model.device)))
        questions = torch.from_numpy(encoder.embed(self.questions, "question"))
        passages = torch.from_numpy(encoder.embed(self.passages, "passage"))
        model.set_precision("float32")
        scores = model.similarity(questions, passages) / model.config.softmax_temperature
        best = scores.masked_fill(~self.relevant, -torch.inf).amax(1)
        ranks = 1 + ((scores >= best[:, None]) & ~self.relevant).sum(1)
        return Quality(float((1 / torch.log2(1 + ranks)).mean()), float((best - scores.logsumexp(1)).mean()))


def weights_of(model: DPRModel) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in model.named_parameters()}


@torch.no_grad()
def keep_best_blend(checkpoint: Checkpoint[DPRModel], old: Mapping[str, Tensor], check: Check) -> str:
    """Leaves that blend in the model, and returns a sentence about it for the card."""
    model, new = checkpoint.model.eval(), weights_of(checkpoint.model)

    def blend(share: float) -> None:
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.lerp(old[name], new[name], share))

    qualities = {}
    for share in SHARES:
        blend(share)
        qualities[share] = check.quality(checkpoint)
        logger.info("With %.0f%% of the new weights, the kept pairs' nDCG is %.4f.", 100 * share, qualities[share].gain)
    best = max(SHARES, key=qualities.__getitem__)
    blend(best)
    if not best:
        logger.warning("Training did not help on documents that it had not met, so the weights are saved as they were.")
        return "That did not help on the pairs that were kept back, so the weights are unchanged."
    logger.info("Saving %.0f%% of the new weights.", 100 * best)
    return f"The weights have {best:.0%} of that change, which did best on the pairs that were kept back."
