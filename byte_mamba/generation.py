"""What transformers' `generate` needs to know about a recurrent cache."""

from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.utils import ModelOutput

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # each is the name in some version of transformers
GENERATE_CACHE_KEYWORD = ALL_CACHE_NAMES[0]


class ByteGenerationMixin(GenerationMixin):
    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        for name in CACHE_KEYWORDS:
            if (cache := kwargs.pop(name, None)) is not None:
                kwargs[GENERATE_CACHE_KEYWORD] = cache
        return super().generate(*args, **kwargs)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        attention_mask: Tensor | None = None,
        use_cache: bool = True,
        **kwargs: Any,
    ) -> dict[str, Any]:
        cache = kwargs.get(GENERATE_CACHE_KEYWORD) if use_cache else None
        if cache is not None and next_sequence_length is not None:
            if next_sequence_length < 1:
                raise ValueError("to continue from a cache, pass the ids that it has seen and at least one more")
            input_ids = input_ids[:, -next_sequence_length:]
        if cache is not None and cache.state is not None and len(input_ids) > len(cache.state.position):
            cache.batch_repeat_interleave(len(input_ids) // len(cache.state.position))  # beams or several samples
        return {"input_ids": input_ids, "attention_mask": attention_mask, "cache": cache, "use_cache": use_cache}

    def _update_model_kwargs_for_generation(
        self, outputs: ModelOutput, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        model_kwargs = super()._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kwargs)
        if outputs.cache is not None:
            model_kwargs[GENERATE_CACHE_KEYWORD] = outputs.cache
        return model_kwargs
