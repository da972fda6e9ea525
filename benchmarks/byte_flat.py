"""The nested model's baseline: the same blocks, run at every byte. It fits the same trainer and scorer."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from triptych.byte_mamba.configuration_byte_mamba import LEVELS, ByteMambaConfig
from triptych.byte_mamba.extra_light import LightDecoder
from triptych.byte_mamba.generation_byte_mamba import ByteMambaCache, map_tensors
from triptych.byte_mamba.modeling_byte_mamba import (
    ByteMambaForCausalLM,
    ByteMambaOutput,
    LocalContext,
    QuietLinear,
    Readouts,
    State,
)


class FlatMamba(PreTrainedModel):
    """A model with the light decoder, less its levels: the local context with its n-grams, then the `byte_blocks`."""

    config_class = ByteMambaConfig
    _init_weights = ByteMambaForCausalLM._init_weights

    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__(config)
        self.context, self.decoder = LocalContext(config), LightDecoder(config)
        del self.decoder.readers[:]
        self.lm_head = QuietLinear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def _first_state(self, batch: int) -> State:
        like, ngrams = self.lm_head.weight, self.context.ngrams
        embeddings = like.new_zeros(1, self.config.context_conv_width - 1, self.config.hidden_size)
        ids = None if ngrams is None else like.new_zeros(1, ngrams.history, dtype=torch.long)
        unused = like.new_zeros(1)
        one_row = State(unused.long(), embeddings, (), unused, unused, None, ids, self.decoder.first_mixers(like))
        return map_tensors(lambda tensor: tensor.expand(batch, *tensor.shape[1:]), one_row)

    def forward(
        self,
        input_ids: Tensor,
        shift_labels: Tensor | None = None,
        restart: Tensor | None = None,
        cache: ByteMambaCache | None = None,
        use_cache: bool = True,
    ) -> ByteMambaOutput:
        cache, (batch, length) = cache or ByteMambaCache(), input_ids.shape
        state, counts = cache.state or self._first_state(batch), input_ids.new_full((batch,), length)
        if restart is not None:  # the first state is all zeros
            state = map_tensors(lambda kept: kept * ~restart.view(-1, *[1] * (kept.dim() - 1)), state)
        closes = input_ids.new_zeros(batch, length, LEVELS, dtype=torch.bool)
        context, state = self.context(input_ids, counts, state)
        hidden, mixers = self.decoder(
            context, Readouts(context, [], [], [closes[..., 0]], True), counts, state.byte_mixers
        )
        cache.state = state._replace(byte_mixers=mixers)
        logits = self.lm_head(hidden).float()
        loss = None if shift_labels is None else F.cross_entropy(logits.flatten(0, 1), shift_labels.flatten())
        return ByteMambaOutput(loss=loss, logits=logits, cache=cache, closes=closes, lm_loss=loss)
