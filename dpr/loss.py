"""The contrastive loss, for the model's `forward` and for trainers that embed in pieces."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .configuration_dpr import DPRConfig


def dot_products(questions: Tensor, passages: Tensor) -> Tensor:
    # bfloat16 keeps under three digits, and a small temperature magnifies the rest.
    with torch.autocast(questions.device.type, enabled=False):
        return questions @ passages.T


def contrastive_loss(scores: Tensor, positives: Tensor, config: DPRConfig, excluded: Tensor | None = None) -> Tensor:
    """scores: questions x passages. positives: each question's column. excluded: pairs that are no true negatives.

    With C passages a question on average, the mutual loss weighs the two directions C to 1.
    """
    questions, passages = scores.shape
    logits = scores / config.softmax_temperature
    if excluded is not None:
        logits = logits.masked_fill(excluded.bool().scatter(1, positives[:, None], False), -torch.inf)
    loss = F.cross_entropy(logits, positives)
    if not config.mutual_information:
        return loss
    reverse = F.cross_entropy(logits[:, positives].T, torch.arange(questions, device=scores.device))
    return (passages * loss + questions * reverse) / (passages + questions)
