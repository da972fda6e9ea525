"""The training losses: each type's negative log-likelihood, and two optional guidance losses.

The likelihood treats options, and an estimate's bins, as unrelated classes. On little data that teaches slowly, and
meanwhile the random gradients of a new head damage the pretrained encoder. The guidance losses give a direct signal.
Each is for one decision type, and is averaged over all records, with records of other types counting as zero.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from .configuration_mimir import DECISION_TYPES
from .distributions import IMPOSSIBLE, choice_log_probs, multilabel_logits, ordinal_log_probs, ranking_log_probs
from .encoding import Encoded, gather_records
from .inputs import Inputs
from .layers import masked_mean

COSINE_SCALE = 16.0  # turns cosines, which lie between -1 and 1, into logits
DISTANCE_SCALE = 16.0  # an error of a quarter of the range costs 1


def _histogram_target(positions: Tensor, bins: int, smoothing: float) -> Tensor:
    """R x bins: the distribution to learn for labels at these positions, which run from 0 to 1."""
    if not smoothing:
        return F.one_hot((positions * bins).long().clamp(0, bins - 1), bins).float()
    centres = (torch.arange(bins, device=positions.device) + 0.5) / bins
    return (-0.5 * ((centres - positions[:, None]) / smoothing) ** 2).softmax(-1)


def option_loss(kind: str, output: Mapping[str, Tensor], present: Tensor, chosen: Tensor) -> Tensor:
    """Each record's negative log-likelihood, taking all of them to be of this type, which is one that has options."""
    utilities, abstain = output["utilities"], output["abstain"]
    if kind == "multilabel":
        signed_logits = multilabel_logits(utilities, abstain) * torch.where(chosen, 1.0, -1.0)
        return -(F.logsigmoid(signed_logits) * present).sum(-1)
    if kind == "ranking":
        log_probs = ranking_log_probs(utilities, present)
    elif kind == "ordinal":
        log_probs = ordinal_log_probs(output["thresholds"], output["ordinal_score"], present)
    else:
        log_probs = choice_log_probs(utilities, abstain, present)
        chosen = torch.cat([chosen, ~chosen.any(-1, keepdim=True)], -1)
    return -log_probs.masked_fill(~chosen, IMPOSSIBLE).logsumexp(-1)  # any of the right entries will do


def negative_log_likelihood(
    output: Mapping[str, Tensor],
    decision_type: Tensor,
    present: Tensor,
    option_labels: Tensor,
    value_labels: Tensor,
    value_smoothing: float = 0.0,
) -> Tensor:
    """I x R: the loss of every record at every step. The labels are as in `MimirModel.forward`."""
    chosen = option_labels & present
    losses = {
        name: option_loss(name, output, present, chosen) for name in ("categorical", "multilabel", "ranking", "ordinal")
    }
    target = _histogram_target(value_labels.nan_to_num(), output["histogram_logits"].shape[-1], value_smoothing)
    losses |= {
        "binary": losses["categorical"],
        "continuous": -(output["histogram_logits"].log_softmax(-1) * target).sum(-1),
    }
    # Every record has been scored as every type. Now each takes the loss of its own.
    by_type = torch.stack([losses[name] for name in DECISION_TYPES], dim=-1)
    return by_type.take_along_dim(decision_type[None, :, None], dim=-1)[..., 0]


def checked_labels(
    decision_type: Tensor, present: Tensor, option_labels: Tensor | None, value_labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Fills in a label tensor that no record needs, and refuses labels that give a record no right answer."""

    def of_type(*names: str) -> Tensor:
        return torch.isin(decision_type, decision_type.new_tensor([DECISION_TYPES.index(name) for name in names]))

    if option_labels is None and not of_type("continuous").all():
        raise ValueError("option_labels is needed for every record that is not continuous")
    option_labels = torch.zeros_like(present) if option_labels is None else option_labels.bool()
    if value_labels is None:
        value_labels = torch.full_like(decision_type, torch.nan, dtype=torch.float32)
    if option_labels.shape != present.shape or (option_labels & ~present).any():
        raise ValueError("option_labels must be R x K, and mark only options that are present")
    if (of_type("ranking", "ordinal") & ~option_labels.any(-1)).any():
        raise ValueError("option_labels must mark an option for every ranking and ordinal record")
    if value_labels.shape != decision_type.shape:
        raise ValueError("value_labels must have one entry a record")
    if (of_type("continuous") & ~((value_labels >= 0) & (value_labels <= 1))).any():
        raise ValueError("value_labels must be from 0 (low) to 1 (high) for every continuous record")
    return option_labels, value_labels.float()


def alignment_logits(encoded: Encoded, inputs: Inputs) -> Tensor:
    """R x K: the scaled cosine between the encoder's mean vector for a context and its vector for each option."""
    tokens, _, options = gather_records(encoded, inputs, 1)
    centre = masked_mean(*options).float()[:, None]  # removes the large direction that all vectors share
    context = F.normalize(masked_mean(*tokens).float()[:, None] - centre, dim=-1)
    cosines = (context * F.normalize(options.vectors.float() - centre, dim=-1)).sum(-1)
    return (COSINE_SCALE * cosines).masked_fill(~options.mask, torch.finfo(cosines.dtype).min)


def alignment_loss(encoded: Encoded, inputs: Inputs, option_labels: Tensor) -> Tensor:
    """For a choice among three or more options, draws the encoder's vector of a context towards its right option."""
    counted = option_labels & (inputs.decision_type == DECISION_TYPES.index("categorical"))[:, None]
    return -alignment_logits(encoded, inputs).log_softmax(-1)[counted].sum() / len(counted)


def distance_loss(histogram_logits: Tensor, decision_type: Tensor, value_labels: Tensor) -> Tensor:
    """For an estimate, the squared error of the number that it would answer, at every step."""
    bins = histogram_logits.shape[-1]
    answers = (histogram_logits.softmax(-1) * (torch.arange(bins, device=value_labels.device) + 0.5) / bins).sum(-1)
    errors = (answers - value_labels)[:, decision_type == DECISION_TYPES.index("continuous")]
    return DISTANCE_SCALE * errors.square().sum() / answers.numel()
