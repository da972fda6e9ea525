"""Two extra losses that help a new head and a pretrained encoder to find each other on little data.

The likelihood alone treats options and bins as unrelated, and a new head's gradients are noise that wears the
encoder down. Both losses are averaged over all records, and records of other types add nothing.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .configuration_mimir import DECISION_TYPES
from .encoding import Encoded, gather_records
from .inputs import Inputs
from .layers import masked_mean

COSINE_SCALE = 16.0
DISTANCE_SCALE = 16.0  # an error of a quarter of the range costs 1


def alignment_logits(encoded: Encoded, inputs: Inputs) -> Tensor:
    tokens, _, options = gather_records(encoded, inputs, 1)
    centre = masked_mean(*options).float()[:, None]  # an encoder's vectors all share one large direction
    context = F.normalize(masked_mean(*tokens).float()[:, None] - centre, dim=-1)
    cosines = (context * F.normalize(options.vectors.float() - centre, dim=-1)).sum(-1)
    return (COSINE_SCALE * cosines).masked_fill(~options.mask, torch.finfo(cosines.dtype).min)


def alignment_loss(encoded: Encoded, inputs: Inputs, option_labels: Tensor) -> Tensor:
    """For a choice among three or more: draws the context towards its option, before the head."""
    counted = option_labels & (inputs.decision_type == DECISION_TYPES.index("categorical"))[:, None]
    return -alignment_logits(encoded, inputs).log_softmax(-1)[counted].sum() / len(counted)


def distance_loss(histogram_logits: Tensor, decision_type: Tensor, value_labels: Tensor) -> Tensor:
    """For an estimate: the squared error of the answer itself, at every step."""
    bins = histogram_logits.shape[-1]
    answers = (histogram_logits.softmax(-1) * (torch.arange(bins, device=value_labels.device) + 0.5) / bins).sum(-1)
    errors = (answers - value_labels)[:, decision_type == DECISION_TYPES.index("continuous")]
    return DISTANCE_SCALE * errors.square().sum() / answers.numel()
