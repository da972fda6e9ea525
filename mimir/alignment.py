"""A training aid for choices among three or more options: it draws a context towards its option, before the head.

A new head's gradients are noise that wears a pretrained encoder down. This loss gives the encoder a clear signal
from the first step, and leaves the head a simple thing to learn.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .configuration_mimir import DECISION_TYPES
from .encoding import Encoded, gather_records
from .inputs import Inputs
from .layers import masked_mean

COSINE_SCALE = 16.0


def alignment_logits(encoded: Encoded, inputs: Inputs) -> Tensor:
    tokens, _, options = gather_records(encoded, inputs, 1)
    centre = masked_mean(*options).float()[:, None]  # an encoder's vectors all share one large direction
    context = F.normalize(masked_mean(*tokens).float()[:, None] - centre, dim=-1)
    cosines = (context * F.normalize(options.vectors.float() - centre, dim=-1)).sum(-1)
    return (COSINE_SCALE * cosines).masked_fill(~options.mask, torch.finfo(cosines.dtype).min)


def alignment_loss(encoded: Encoded, inputs: Inputs, option_labels: Tensor) -> Tensor:
    """Averaged over all records. Those of another type, and those to which no option applies, add nothing."""
    counted = option_labels & (inputs.decision_type == DECISION_TYPES.index("categorical"))[:, None]
    return -alignment_logits(encoded, inputs).log_softmax(-1)[counted].sum() / len(counted)
