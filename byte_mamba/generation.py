"""What transformers' `generate` needs to know about a model whose cache is a recurrent state."""

from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import ALL_CACHE_NAMES, GenerateOutput
from transformers.utils import ModelOutput

from .cache import ByteMambaCache, as_byte_cache

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # its names in different versions of transformers
GENERATE_CACHE_KEYWORD = ALL_CACHE_NAMES[0]  # the one that the installed version uses


class ByteGenerationMixin(GenerationMixin):
    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def generate(self, *args: Any, **kwargs: Any) -> GenerateOutput | Tensor:
        """As in transformers. The cache may be given under any of its three names."""
        if kwargs.get("cache_implementation") == "paged":
            raise ValueError("a paged cache holds attention's keys and values, and the byte model has no attention")
        for name in CACHE_KEYWORDS:
            if (cache := as_byte_cache(kwargs.pop(name, None))) is not None:
                kwargs[GENERATE_CACHE_KEYWORD] = cache
        output = super().generate(*args, **kwargs)
        # An assistant's cache is cropped after this call. Any other would now record for nothing, and grow.
        if not getattr(kwargs.get("generation_config"), "is_assistant", False):
            for cache in (kwargs.get(GENERATE_CACHE_KEYWORD), getattr(output, GENERATE_CACHE_KEYWORD, None)):
                if cache is not None:
                    cache.stop_recording()
        return output

    def _check_assisted(self, generation_config: GenerationConfig, model_kwargs: dict[str, Any]) -> None:
        """Refuses what transformers' assisted decoding would get wrong, or fail on without saying why."""
        cache = model_kwargs.get(GENERATE_CACHE_KEYWORD)
        # To put a learned prompt in front of the input, PEFT replaces this method with one of its own model's.
        has_learned_prompt = getattr(self.prepare_inputs_for_generation, "__self__", self) is not self
        conflicts = {
            "a cache that has read part of the prompt": cache is not None and cache.length > 0,
            "inputs_embeds": model_kwargs.get("inputs_embeds") is not None,
            "prompt tuning": has_learned_prompt,
            "assistant_early_exit": generation_config.assistant_early_exit is not None,
        }
        for conflict, is_there in conflicts.items():
            if is_there:
                raise ValueError(f"the byte model cannot combine assisted or prompt-lookup decoding with {conflict}")

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super()._prepare_cache_for_generation(generation_config, model_kwargs, generation_mode, *args, **kwargs)
        generation_config.prefill_chunk_size = None  # `forward` reads a long prompt in pieces by itself
        is_assisted = generation_mode == GenerationMode.ASSISTED_GENERATION
        if is_assisted:
            self._check_assisted(generation_config, model_kwargs)
        # In the other modes `forward` makes the cache. PEFT relies on that to tell the first step from the later ones.
        if (is_assisted or generation_config.is_assistant) and generation_config.use_cache:
            cache = model_kwargs[GENERATE_CACHE_KEYWORD] = model_kwargs.get(GENERATE_CACHE_KEYWORD) or ByteMambaCache()
            cache.activate_past_recording()

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        is_first_iteration: bool | None = False,
        use_cache: bool = True,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """`next_sequence_length` is how many columns at the end of the input the cache has not seen."""
        cache: ByteMambaCache | None = kwargs.get(GENERATE_CACHE_KEYWORD) if use_cache else None
        name, inputs = "input_ids", input_ids
        if inputs_embeds is not None and is_first_iteration:
            name, inputs = "inputs_embeds", inputs_embeds
        if cache is not None and next_sequence_length is not None:
            if next_sequence_length < 1:
                raise ValueError("to continue from a cache, pass the ids that it has seen and at least one more")
            inputs = inputs[:, -next_sequence_length:]
        if cache is not None and cache.rows and is_first_iteration:
            if attention_mask is not None and not attention_mask[:, -inputs.shape[1] :].any(1).all():
                raise ValueError("to continue from a cache, each row needs at least one new byte that is not padding")
            if len(inputs) > cache.rows:  # `generate` has repeated each row, for beams or for several samples
                cache.batch_repeat_interleave(len(inputs) // cache.rows)
        return {
            name: inputs,
            GENERATE_CACHE_KEYWORD: cache,
            "attention_mask": attention_mask,
            "use_cache": use_cache,
            "output_hidden_states": output_hidden_states,
            "output_attentions": output_attentions,
        }

    def _update_model_kwargs_for_generation(
        self, outputs: ModelOutput, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        model_kwargs = super()._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kwargs)
        if outputs.cache is not None:  # transformers 5.17 looks for it in the output under other names only
            model_kwargs[GENERATE_CACHE_KEYWORD] = outputs.cache
        return model_kwargs
