"""MIMIR's configuration: ModernBERT's fields, the head's sizes, the text layout and the saved tasks."""

import json
from dataclasses import fields
from typing import Any

from transformers import ModernBertConfig

FORMAT_VERSION = 1
DECISION_TYPES = ("binary", "categorical", "multilabel", "ranking", "ordinal", "continuous")
LAYOUT_FIELDS = ("question_cap", "chunk_tokens", "crossing_tokens")
DERIVED_FIELDS = ("heads", "encoder_width", "injection_layer")
_POSITIVE_FIELDS = (
    "width", "head_size", "feedforward_hidden", "latents", "slots", "iterations", "value_bins", "histogram_bins",
    "question_cap", "chunk_tokens",
)  # fmt: skip


class MimirConfig(ModernBertConfig):
    """The defaults are the release's sizes. The release's text layout is not published; ours is a choice."""

    model_type = "mimir"

    hidden_size: int = 1024
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    intermediate_size: int = 2624
    trained_layers: int = 14

    width: int = 512
    head_size: int = 64
    feedforward_hidden: int = 1408
    latents: int = 32
    slots: int = 4
    iterations: int = 4
    serving_step: int | None = None  # unset: the release's step 1, or the only step
    value_bins: int = 64
    histogram_bins: int = 64

    question_cap: int = 96
    chunk_tokens: int = 512
    crossing_tokens: int = 2048
    use_typed_values: bool = True
    max_options: int = 4096
    max_levels: int = 1024
    max_context_tokens: int = 262_144

    tasks: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        stored = {name: kwargs.pop(name) for name in DERIVED_FIELDS if name in kwargs}
        super().__post_init__(**kwargs)
        if self.serving_step is None:
            self.serving_step = min(1, self.iterations - 1)
        self.check()
        for name, value in stored.items():
            if value != getattr(self, name):
                raise ValueError(f"{name} is stored as {value}, but the other fields make it {getattr(self, name)}")
        self.auto_map = {
            "AutoConfig": "configuration_mimir.MimirConfig",
            "AutoModel": "modeling_mimir.MimirModel",
            "AutoProcessor": "processing_mimir.MimirProcessor",
        }
        self.custom_pipelines = {"decide": {"impl": "pipeline_mimir.DecisionPipeline", "pt": ["AutoModel"]}}

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def encoder_width(self) -> int:
        return self.hidden_size

    @property
    def injection_layer(self) -> int:
        return self.num_hidden_layers - self.trained_layers

    def check(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"format_version {self.format_version} is newer than this code reads; upgrade it")
        for name in _POSITIVE_FIELDS:
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a positive integer, not {getattr(self, name)!r}")
        if not 1 <= self.trained_layers <= self.num_hidden_layers:
            raise ValueError(f"trained_layers must be from 1 to {self.num_hidden_layers}, not {self.trained_layers}")
        if self.width % self.head_size:
            raise ValueError(f"head_size ({self.head_size}) must divide width ({self.width})")
        if self.serving_step not in range(self.iterations):
            raise ValueError(f"serving_step must be from 0 to {self.iterations - 1}, not {self.serving_step}")
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have num_hidden_layers ({self.num_hidden_layers}) entries")

    def to_json_string(self, use_diff: bool = True) -> str:
        # transformers sorts every key, but the order of a task's levels, options and columns is part of the task.
        stored = json.loads(super().to_json_string(use_diff))
        return json.dumps(stored | ({"tasks": self.tasks} if self.tasks else {}), indent=2) + "\n"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # transformers sets overrides on the finished object, which skips the checks and leaves layer_types stale.
        names = {field.name for field in fields(cls)} - {"dtype"} | {"global_attn_every_n_layers", *DERIVED_FIELDS}
        overrides = {name: kwargs.pop(name) for name in names & kwargs.keys()}
        changed = {name for name, value in overrides.items() if config_dict.get(name) != value}
        stale = set(DERIVED_FIELDS) if changed else set()
        if changed & {"num_hidden_layers", "global_attn_every_n_layers"}:
            stale.add("layer_types")
        if "iterations" in changed and (config_dict.get("serving_step") or 0) >= overrides["iterations"]:
            stale.add("serving_step")
        kept = {name: value for name, value in config_dict.items() if name not in stale}
        return super().from_dict(kept | overrides, **kwargs)


MimirConfig.register_for_auto_class()
