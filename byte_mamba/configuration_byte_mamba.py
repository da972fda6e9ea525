"""The nested byte model's configuration. The defaults are the published sizes, which the `release` preset uses.

A list has one entry for each level, the fine level first.
"""

import math
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedConfig

FORMAT_VERSION = 3  # version 1 lacks the fields of our additions, which are off by default; 2 has no classifiers
LEVELS = 3
BYTE_OFFSET = 4  # byte b has the id b + 4, after PAD, BOS, EOS and UNK
BYTE_IDS = BYTE_OFFSET + 256
_POSITIVE_FIELDS = (
    "hidden_size", "d_state", "headdim", "d_conv", "expand", "ffn_expand", "decoder_expand", "context_conv_width",
    "position_period", "quota_window", "chunk_size", "vocab_size", "ngram_rows", "ngram_size",
)  # fmt: skip
_LEAST = dict.fromkeys(_POSITIVE_FIELDS, 1) | {"head_size": 1, "decoder_layers": 0, "byte_blocks": 0, "levels_used": 0}
_LEAST_IN_LIST = {"blocks": 0, "min_pool": 1, "max_pool": 1, "level_sizes": 1, "ngram_lengths": 2}
_LIGHT_DECODER_FIELDS = ("byte_blocks", "decoder_layers", "level_sizes")
_NUMBER_FIELDS = ("norm_eps", "close_threshold", "midpoint_weight", "quota_limit", "quota_length", "controller_gain")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _are_whole(values: object, least: int) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, int) and value >= least for value in values)


def require_filled(name: object) -> None:
    """A clone has the code and the config, but git holds no weights and no tokenizer."""
    folder, added = Path(str(name)), ("*.safetensors", "*.bin", "tokenizer*")
    if name and folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in added):
        raise OSError(f"{folder} has no weights yet. In a clone, `python scripts/initialising.py byte-mamba` fills it")


class ByteMambaConfig(PreTrainedConfig):
    model_type = "byte_mamba"
    # Trainer leaves these fields of the output out of its predictions.
    keys_to_ignore_at_inference = ["cache", "closes", "lm_loss", "last_hidden_state"]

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
    light_decoder: bool = False  # see extra_light.py; it has no controller, and the next three need it
    decoder_layers: int = 1  # its feed-forward layers
    byte_blocks: int = 0  # its Mamba-2 blocks, which run at every byte
    level_sizes: Sequence[int] | None = None  # the width of each level's blocks; None is D for all
    levels_used: int = LEVELS  # the levels above these are left out. With 0, the model is flat, and needs byte_blocks

    chunk_size: int = 32  # how many positions the scan takes at once; this changes its speed, and not its result
    use_cache: bool = True
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        for name in (*_LEAST_IN_LIST, "close_rates"):
            if isinstance(getattr(self, name), tuple):
                setattr(self, name, list(getattr(self, name)))
        super().__post_init__(**kwargs)
        self.check()
        self.format_version = FORMAT_VERSION
        self.auto_map = {
            "AutoConfig": "configuration_byte_mamba.ByteMambaConfig",
            "AutoModel": "modeling_byte_mamba.ByteMambaModel",
            "AutoModelForCausalLM": "modeling_byte_mamba.ByteMambaForCausalLM",
            "AutoModelForSequenceClassification": "extra_heads.ByteMambaForSequenceClassification",
            "AutoModelForTokenClassification": "extra_heads.ByteMambaForTokenClassification",
        }

    @property
    def num_hidden_layers(self) -> int:
        return sum(self.blocks[: self.levels_used]) + self.byte_blocks

    @property
    def used_level_sizes(self) -> list[int]:
        return list(self.level_sizes or [self.hidden_size] * LEVELS)[: self.levels_used]

    @property
    def greatest_width(self) -> int:
        return max([self.hidden_size, *self.used_level_sizes])

    @cached_property
    def tokenizer_class(self) -> str:
        """AutoTokenizer asks only if no tokenizer_config.json names one. Left alone, it makes up an empty tokenizer."""
        require_filled(self.name_or_path)
        return "TokenizersBackend"

    def check(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"format_version {self.format_version} is newer than this code reads; upgrade it")
        for name, value in vars(self).items():
            if value is None and name in ("head_size", "level_sizes"):
                continue
            is_by_level = name in ("blocks", "min_pool", "max_pool", "level_sizes", "close_rates")
            if is_by_level and not (isinstance(value, list | tuple) and len(value) == LEVELS):
                raise ValueError(f"{name} must list {LEVELS} values, one for each level, not {value!r}")
            if name in _LEAST and not _are_whole([value], _LEAST[name]):
                raise ValueError(f"{name} must be a whole number from {_LEAST[name]} up, not {value!r}")
            if name in _LEAST_IN_LIST and not _are_whole(value, _LEAST_IN_LIST[name]):
                raise ValueError(f"{name} must list whole numbers from {_LEAST_IN_LIST[name]} up, not {value!r}")
            if name in _NUMBER_FIELDS and not _is_number(value):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
        if self.levels_used > LEVELS:
            raise ValueError(f"levels_used must be at most {LEVELS}, not {self.levels_used}")
        if not self.levels_used and not self.byte_blocks:
            raise ValueError("with no levels the model would remember nothing; it needs light_decoder and byte_blocks")
        if self.light_decoder and self.controller_gain:
            raise ValueError("a model with light_decoder has no controller, so its controller_gain must be 0")
        for name in _LIGHT_DECODER_FIELDS:
            if not self.light_decoder and getattr(self, name) != getattr(ByteMambaConfig, name):
                raise ValueError(f"{name} needs light_decoder")
        for width in self.used_level_sizes + [self.hidden_size] * self.byte_blocks:
            if self.expand * width % self.headdim:
                name = "hidden_size" if width == self.hidden_size else "each of level_sizes"
                raise ValueError(f"headdim ({self.headdim}) must divide expand * {name} ({self.expand * width})")
        if not all(least <= most for least, most in zip(self.min_pool, self.max_pool)):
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
