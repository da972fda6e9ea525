"""The nested byte model's configuration. The defaults are the published sizes, which the `release` preset uses.

A list has one entry for each level, the fine level first.
"""

import math
from collections.abc import Sequence
from dataclasses import fields
from numbers import Real
from typing import Any, Self

from transformers import PreTrainedConfig

NEWEST_FORMAT = 2
# Our additions to the published design. A model is of format 2 only if it sets one of them.
FORMAT_2_DEFAULTS = {
    "ngram_lengths": [], "ngram_rows": 16_381, "ngram_size": 48, "light_context": False, "head_size": None,
    "light_decoder": False, "decoder_layers": 1, "byte_blocks": 0, "levels_used": 3, "level_sizes": None,
}  # fmt: skip
_LIGHT_DECODER_FIELDS = ("decoder_layers", "byte_blocks", "levels_used", "level_sizes")
LEVELS = 3
BYTE_OFFSET = 4  # byte b has the id b + 4, after PAD, BOS, EOS and UNK
BYTE_IDS = BYTE_OFFSET + 256
_POSITIVE_FIELDS = (
    "hidden_size", "d_state", "headdim", "d_conv", "expand", "ffn_expand", "decoder_expand", "context_conv_width",
    "position_period", "quota_window", "chunk_size", "vocab_size", "ngram_rows", "ngram_size", "levels_used",
)  # fmt: skip
_NUMBER_FIELDS = ("norm_eps", "close_threshold", "midpoint_weight", "quota_limit", "quota_length", "controller_gain")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


class ByteMambaConfig(PreTrainedConfig):
    model_type = "byte_mamba"
    # Trainer leaves these fields of the output out of its predictions.
    keys_to_ignore_at_inference = ["cache", "closes", "lm_loss"]

    vocab_size: int = BYTE_IDS
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | None = 2

    hidden_size: int = 2000  # D
    blocks: Sequence[int] = (6, 20, 30)
    d_state: int = 64  # N: the size of the mixer's state for each number of a head
    headdim: int = 100  # P: the numbers in each of the mixer's heads
    d_conv: int = 4  # how many items the mixer's convolution sees
    expand: int = 2  # the mixer's inner width, in multiples of D
    ffn_expand: int = 2  # the same for the feed-forward layers
    decoder_expand: int = 4  # and for the decoder
    context_conv_width: int = 4  # how many bytes a local context sees
    position_period: int = 8192  # positions count up to here, and then start again
    norm_eps: float = 1e-5

    min_pool: Sequence[int] = (1, 4, 2)  # a pool's least length, in the level's items
    max_pool: Sequence[int] = (96, 16, 16)
    close_threshold: float = 0.98  # the probability from which a pool closes
    midpoint_weight: float = 0.05  # how much lower that is for a fine pool of half the greatest length
    # Any `quota_window` fine pools in a row hold at most `quota_limit` that are shorter than `quota_length` bytes.
    quota_window: int = 6000
    quota_limit: int = 3000
    quota_length: int = 6
    controller_gain: float = 1.0  # the most that the controller adds to a close logit; 0 turns it off
    close_rates: Sequence[float] = (0.22, 0.25, 0.3)  # the share of items after which the close loss asks for a close

    # The next ten are our additions. At these values they are off.
    ngram_lengths: Sequence[int] = ()  # each gets a table of embeddings for the last so many bytes
    ngram_rows: int = 16_381  # of each table
    ngram_size: int = 48  # the numbers in a row
    light_context: bool = False  # leaves the position table and the feed-forward layer out of the local context
    head_size: int | None = None  # the inner width of the close and weight heads; None is the width of their items
    light_decoder: bool = False  # see light_decoder.py; it has no controller, and the next four need it
    decoder_layers: int = 1  # its feed-forward layers
    byte_blocks: int = 0  # its Mamba-2 blocks, which run at every byte
    levels_used: int = LEVELS  # the levels above these are left out
    level_sizes: Sequence[int] | None = None  # the width of each level's blocks; None is D for all

    chunk_size: int = 32  # how many positions the scan takes at once; this changes its speed, and not its result
    use_cache: bool = True
    format_version: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        for name in ("blocks", "min_pool", "max_pool", "close_rates"):
            value = getattr(self, name)
            if not isinstance(value, list | tuple) or len(value) != LEVELS:
                raise ValueError(f"{name} must list {LEVELS} values, one for each level, not {value!r}")
            setattr(self, name, list(value))
        for name in ("ngram_lengths", "level_sizes"):
            if isinstance(getattr(self, name), tuple):
                setattr(self, name, list(getattr(self, name)))
        super().__post_init__(**kwargs)
        self.check()
        if self.format_2_fields():
            self.format_version = 2
        model = "modeling_byte_mamba.ByteMambaForCausalLM"
        self.auto_map = {
            "AutoConfig": "configuration_byte_mamba.ByteMambaConfig",
            "AutoModel": model,
            "AutoModelForCausalLM": model,
        }

    @property
    def num_hidden_layers(self) -> int:
        return sum(self.blocks[: self.levels_used]) + self.byte_blocks

    @property
    def used_level_sizes(self) -> list[int]:
        return list(self.level_sizes or [self.hidden_size] * LEVELS)[: self.levels_used]

    @property
    def greatest_width(self) -> int:
        return max(self.hidden_size, *self.used_level_sizes)

    def format_2_fields(self) -> dict[str, object]:
        """Those of our additions that this model sets."""
        given = {name: getattr(self, name) for name in FORMAT_2_DEFAULTS}
        return {name: value for name, value in given.items() if value != FORMAT_2_DEFAULTS[name]}

    def to_diff_dict(self) -> dict[str, Any]:
        """What is saved. Additions that are off are left out, so such a model's config is as the first release's."""
        unset = FORMAT_2_DEFAULTS.keys() - self.format_2_fields().keys()
        return {name: value for name, value in super().to_diff_dict().items() if name not in unset}

    def _check_additions(self) -> None:
        def are_whole(values: object, least: int) -> bool:
            return isinstance(values, list) and all(isinstance(value, int) and value >= least for value in values)

        if not are_whole(self.ngram_lengths, 2):
            raise ValueError(f"ngram_lengths must list whole numbers from 2 up, not {self.ngram_lengths!r}")
        if self.level_sizes is not None and not (are_whole(self.level_sizes, 1) and len(self.level_sizes) == LEVELS):
            raise ValueError(f"level_sizes must list {LEVELS} positive integers, not {self.level_sizes!r}")
        if self.head_size is not None and not are_whole([self.head_size], 1):
            raise ValueError(f"head_size must be a positive integer, not {self.head_size!r}")
        if not are_whole([self.decoder_layers, self.byte_blocks], 0):
            raise ValueError("decoder_layers and byte_blocks must be whole numbers")
        if self.levels_used > LEVELS:
            raise ValueError(f"levels_used must be at most {LEVELS}, not {self.levels_used}")
        if self.light_decoder and self.controller_gain:
            raise ValueError("a model with light_decoder has no controller, so its controller_gain must be 0")
        if not self.light_decoder and (needy := sorted(self.format_2_fields().keys() & _LIGHT_DECODER_FIELDS)):
            raise ValueError(f"{needy[0]} needs light_decoder")

    def check(self) -> None:
        if self.format_version > NEWEST_FORMAT:
            raise ValueError(f"format_version {self.format_version} is newer than this code reads; upgrade it")
        for name in _POSITIVE_FIELDS:
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a positive integer, not {getattr(self, name)!r}")
        for name in _NUMBER_FIELDS:
            if not _is_number(getattr(self, name)):
                raise ValueError(f"{name} must be a finite number, not {getattr(self, name)!r}")
        for name in ("blocks", "min_pool", "max_pool"):
            if not all(isinstance(value, int) and value >= 0 for value in getattr(self, name)):
                raise ValueError(f"{name} must list whole numbers, not {getattr(self, name)!r}")
        self._check_additions()
        for width in self.used_level_sizes + [self.hidden_size] * self.byte_blocks:
            if self.expand * width % self.headdim:
                name = "hidden_size" if width == self.hidden_size else "each of level_sizes"
                raise ValueError(f"headdim ({self.headdim}) must divide expand * {name} ({self.expand * width})")
        if not all(1 <= least <= most for least, most in zip(self.min_pool, self.max_pool)):
            raise ValueError("each min_pool must be from 1 to its level's max_pool")
        if self.quota_length > self.max_pool[0]:
            raise ValueError("quota_length must not exceed the fine level's max_pool")
        if not all(_is_number(share) and 0 < share < 1 for share in (self.close_threshold, *self.close_rates)):
            raise ValueError("close_threshold and close_rates must lie between 0 and 1")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self | tuple[Self, dict[str, Any]]:
        # transformers would set `from_pretrained`'s overrides on the finished object, and so skip our checks.
        overrides = {
            name: kwargs.pop(name) for name in ({field.name for field in fields(cls)} - {"dtype"}) & kwargs.keys()
        }
        return super().from_dict(config_dict | overrides, **kwargs)


ByteMambaConfig.register_for_auto_class()
