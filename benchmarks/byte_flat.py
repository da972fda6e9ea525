"""The nested model's baseline: the same blocks, run at every byte. It fits the same trainer and scorer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from triptych.byte_mamba.cache import ByteMambaCache, map_tensors, state_layout
from triptych.byte_mamba.configuration_byte_mamba import LEVELS, ByteMambaConfig
from triptych.byte_mamba.layers import QuietLinear
from triptych.byte_mamba.levels import Block
from triptych.byte_mamba.mixer import MixerState
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM, ByteMambaOutput


class FlatMamba(PreTrainedModel):
    """It has the blocks of the config's fine level, and keeps their state in that level's place in the cache."""

    config_class = ByteMambaConfig
    _init_weights = ByteMambaForCausalLM._init_weights

    def __init__(self, config: ByteMambaConfig) -> None:
        super().__init__(config)
        self.bytes = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks[0]))
        self.norm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.lm_head = QuietLinear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        shift_labels: Tensor | None = None,
        restart: Tensor | None = None,
        cache: ByteMambaCache | None = None,
        use_cache: bool = True,
    ) -> ByteMambaOutput:
        cache = cache or ByteMambaCache()
        before: tuple[MixerState | None, ...] = (
            cache.state.levels[0].mixers if cache.state else (None,) * len(self.blocks)
        )
        if cache.state and restart is not None:
            before = map_tensors(lambda kept: kept * ~restart.view(-1, *[1] * (kept.dim() - 1)), before)
        x, after = self.bytes(input_ids), []
        for block, state in zip(self.blocks, before):
            x, state = block(x, None, state)
            after.append(state)
        layout = state_layout(self.config)
        cache.state = layout._replace(levels=(layout.levels[0]._replace(mixers=tuple(after)), *layout.levels[1:]))
        logits = self.lm_head(self.norm(x)).float()
        loss = None if shift_labels is None else F.cross_entropy(logits.flatten(0, 1), shift_labels.flatten())
        closes = input_ids.new_zeros(*input_ids.shape, LEVELS, dtype=torch.bool)
        return ByteMambaOutput(loss=loss, logits=logits, cache=cache, closes=closes, lm_loss=loss)
