"""Classifiers, which are our addition: the network with a linear layer, `score`, in place of its `lm_head`.

Both load from a language model's folder. The close heads learn from the next byte's uncertainty, which a classifier
does not have, so they stay as they were trained.
"""

from typing import TYPE_CHECKING

from torch import Tensor
from transformers.loss.loss_utils import ForSequenceClassificationLoss, ForTokenClassification

from .configuration_byte_mamba import ByteMambaConfig
from .modeling_byte_mamba import ByteMambaPreTrainedModel, Packing, QuietLinear, Reading, valid_items, wide

if TYPE_CHECKING:  # an entry file names every other file, as modeling_byte_mamba.py explains
    from .extra_light import LightDecoder  # noqa: F401
    from .extra_lines import LineReader  # noqa: F401
    from .extra_precision import FastLinear  # noqa: F401
    from .generation_byte_mamba import ByteMambaCache  # noqa: F401


class ByteMambaClassifier(ByteMambaPreTrainedModel):
    _keys_to_ignore_on_load_unexpected = [r"^lm_head\."]
    _new_tensors = _exact_layers = ("score",)

    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__(config)
        del self.lm_head
        self.score = QuietLinear(config.hidden_size, config.num_labels)
        self.post_init()


class ByteMambaForSequenceClassification(ByteMambaClassifier):
    """It reads the mean of the decoder's outputs. The last one alone would say little more than which byte is next."""

    def _predict(self, reading: Reading, packing: Packing, labels: Tensor | None, _: bool) -> dict[str, Tensor]:
        is_real = valid_items(packing.counts, reading.hidden.shape[1])[..., None]
        mean = (wide(reading.hidden) * is_real).sum(1) / packing.counts.clamp(min=1)[:, None]
        logits = wide(self.score(mean.to(reading.hidden.dtype)))
        if labels is None:
            return {"logits": logits}
        return {"logits": logits, "loss": ForSequenceClassificationLoss(labels, logits, self.config)}


class ByteMambaForTokenClassification(ByteMambaClassifier):
    """A byte's label can depend only on the bytes up to it, so put a word's label on its last byte."""

    def _predict(self, reading: Reading, packing: Packing, labels: Tensor | None, _: bool) -> dict[str, Tensor]:
        logits = packing.unpack(wide(self.score(reading.hidden)))
        if labels is None:
            return {"logits": logits}
        return {"logits": logits, "loss": ForTokenClassification(logits, labels, self.config)}


ByteMambaForSequenceClassification.register_for_auto_class("AutoModelForSequenceClassification")
ByteMambaForTokenClassification.register_for_auto_class("AutoModelForTokenClassification")
