"""The cache, and what transformers' `generate` needs to know about a model whose cache is a recurrent state."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import ALL_CACHE_NAMES, GenerateOutput
from transformers.utils import ModelOutput

if TYPE_CHECKING:
    from .modeling_byte_mamba import State

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # its names in different versions of transformers
GENERATE_CACHE_KEYWORD = ALL_CACHE_NAMES[0]  # the one that the installed version uses
Tree = TypeVar("Tree")


def map_tensors(function: Callable[..., Tensor], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to each tensor of some nested tuples, together with the same tensor of each of `others`."""
    if isinstance(tree, Tensor):
        return cast(Tree, function(tree, *others))
    if not isinstance(tree, tuple):
        return tree
    branches = [map_tensors(function, *group) for group in zip(tree, *cast(tuple[tuple, ...], others))]
    return cast(Tree, type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches))


class ByteMambaCache:
    """Holds the state from one call of `forward` to the next, and each call updates it in place.

    The tensors in it are replaced and never written to, so `copy.copy` gives an independent cache.

    Assisted decoding has to take back the drafted bytes that it rejects, and a recurrence cannot run backwards. So
    while the cache records, it keeps an earlier state, the *anchor*, and the input since then. `crop` returns to the
    anchor, and has the model read again the input that still stands.
    """

    is_compileable = False

    def __init__(self, state: "State | None" = None) -> None:
        self.state = state
        self.length = 0  # the columns of input seen so far, with padding
        self.is_recording = False
        self._anchor: State | None = None
        self._since_anchor: tuple[tuple[Tensor, Tensor], ...] = ()  # embeddings, B x T x D, and their B x T mask
        self._read: Callable[..., State] | None = None

    @property
    def is_croppable(self) -> bool:
        return self.is_recording

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        held = (self.state, self._anchor, self._since_anchor)
        self.state, self._anchor, self._since_anchor = map_tensors(function, held)

    def reorder_cache(self, rows: Tensor) -> None:
        self._map(lambda tensor: tensor[rows.to(tensor.device)])

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def detach(self) -> None:
        """Call this to keep the cache past an optimiser step. It drops autograd's graph and the decoder's memo."""
        if self.state is not None:
            self.state = map_tensors(Tensor.detach, self.state._replace(memo=None))

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None) -> None:
        """Makes `crop` possible. transformers says how far back it may go, but one anchor serves for any distance."""
        if not self.is_recording:
            self.is_recording, self._anchor = True, self.state

    def stop_recording(self) -> None:
        self.is_recording, self._anchor, self._since_anchor, self._read = False, None, (), None

    def record(self, embeddings: Tensor, mask: Tensor, read: Callable[..., "State"]) -> None:
        """`read` gives the state that follows from an earlier one, some embeddings and their mask."""
        self._since_anchor, self._read = (*self._since_anchor, (embeddings, mask)), read

    def crop(self, columns: int) -> None:
        """As in transformers, `-n` takes back the last n columns, and `n` above 0 keeps the first n.

        What stays is then final: a later call can take back only what is read after this one.
        """
        removed = max(0, self.length - int(columns)) if columns > 0 else -int(columns)
        recorded = sum(mask.shape[1] for _, mask in self._since_anchor)
        if removed > recorded:
            raise ValueError(
                f"the byte model's cache cannot take back {removed} bytes. It can take back only those read since "
                f"activate_past_recording() or the last crop(), and there are {recorded}"
            )
        if removed and self._read:
            kept, joined = recorded - removed, (torch.cat(parts, dim=1) for parts in zip(*self._since_anchor))
            self.state = self._read(self._anchor, *(part[:, :kept] for part in joined)) if kept else self._anchor
            self.length -= removed
        self._anchor, self._since_anchor = self.state if self.is_recording else None, ()


def as_byte_cache(cache: object) -> ByteMambaCache | None:
    """Refuses another model's cache. It goes by the class's name, because each loaded copy of this file has its own."""
    if cache is not None and all(kind.__name__ != ByteMambaCache.__name__ for kind in type(cache).__mro__):
        raise ValueError(
            f"the byte model cannot use a {type(cache).__name__}, since it has a recurrent state and no keys and "
            "values; pass the cache that it returned, or none"
        )
    return cast(ByteMambaCache | None, cache)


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
        if cache is not None and cache.state is not None and is_first_iteration:
            if attention_mask is not None and not attention_mask[:, -inputs.shape[1] :].any(1).all():
                raise ValueError("to continue from a cache, each row needs at least one new byte that is not padding")
            if (repeats := len(inputs) // len(cache.state.position)) > 1:  # for beams, or for several samples
                cache.batch_repeat_interleave(repeats)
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
