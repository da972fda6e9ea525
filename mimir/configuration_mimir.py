"""MIMIR's configuration: ModernBERT's fields, the head's sizes, the text layout and the saved tasks."""

import json
from copy import deepcopy
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import ModernBertConfig

FORMAT_VERSION = 4
DECISION_TYPES = ("binary", "categorical", "multilabel", "ranking", "ordinal", "continuous")
LAYOUT_FIELDS = ("question_cap", "chunk_tokens", "crossing_tokens")
DERIVED_FIELDS = ("heads", "encoder_width", "injection_layer")
UNLISTED_PIPELINES = {"zero-shot-classification": {"impl": "pipeline_mimir.ZeroShotPipeline", "pt": ["AutoModel"]}}
_POSITIVE_FIELDS = (
    "width", "head_size", "feedforward_hidden", "latents", "slots", "iterations", "value_bins", "histogram_bins",
    "question_cap", "chunk_tokens",
)  # fmt: skip


class CustomPipelines(dict[str, dict[str, object]]):
    """Lists `decide` alone, but also answers to `zero-shot-classification`.

    `pipeline(model=...)` with no task works only if a model lists exactly one pipeline of its own.
    """

    def __contains__(self, task: object) -> bool:
        return super().__contains__(task) or task in UNLISTED_PIPELINES

    def __missing__(self, task: str) -> dict[str, object]:
        return dict(UNLISTED_PIPELINES[task])


def require_filled(name: object) -> None:
    """A clone has the code and the config, but git holds no weights and no tokenizer."""
    folder, added = Path(str(name)), ("*.safetensors", "*.bin", "tokenizer*")
    if name and folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in added):
        raise OSError(f"{folder} has no weights yet. In a clone, `python scripts/initialising.py mimir` fills it")


class MimirConfig(ModernBertConfig):
    """The defaults are the sizes of the published MIMIR-1. It does not publish its text layout, so that is ours."""

    model_type = "mimir"
    # Trainer joins batches along the first axis, where these outputs have their steps. It gets `logits` instead.
    keys_to_ignore_at_inference = [
        "utilities", "thresholds", "abstain", "ordinal_score", "histogram_logits", "evidence", "workspace",
        "hidden_states", "match_vector", "scope_margin",
    ]  # fmt: skip

    hidden_size: int = 1024
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    intermediate_size: int = 2624
    trained_layers: int = 14  # the top encoder layers that training tunes; typed values enter just below them

    width: int = 512  # of the decision head
    head_size: int = 64  # of each attention head in it
    feedforward_hidden: int = 1408
    latents: int = 32  # rows that summarise the context
    slots: int = 4  # rows of the workspace, which the reasoning steps update
    iterations: int = 4  # reasoning steps
    serving_step: int | None = None  # the step that answers, counted from 0; by default 1, or 0 if there is only one
    value_bins: int = 64  # bins that describe a number or date in the context
    histogram_bins: int = 64  # bins of an estimate's range

    question_cap: int = 96  # a question is cut to this many tokens
    chunk_tokens: int = 512  # the length of the encoder rows that a context is cut into
    # A request is "crossed" when the encoder reads each option together with the context, and not only with the
    # question. That is done if all of the request's rows then come to at most this many tokens.
    crossing_tokens: int = 2048
    crossing_options: int | None = None  # and only if it has at most this many options; None is no limit
    use_typed_values: bool = True
    max_options: int = 4096
    max_levels: int = 1024
    max_context_tokens: int = 262_144

    tasks: dict[str, Any] | None = None  # JSON here; pipeline_tasks.py describes each entry
    # None without the match path. With it, the rows of its three tables ("tasks", "options" and "columns"), and the
    # token id of a "line_feed".
    # A table model also has the rows of its "trees" and "nodes".
    match: dict[str, int] | None = None
    centred_estimates: bool = False  # whether the match path keeps an estimate's mean in place near its range's ends
    # None without a reader. With one: its "name" and "licence", its "network" as fields of a T5Config, the
    # "output_scale" of its decoder, its tokenizer's "unknown_id" and "tokenizer_bytes", and the "blends" of
    # extra_open_questions.py, by the row of each learned task that uses it. From format 4 it has a "judge": None, or a
    # name, licence, network and tokenizer of its own, with the index of the output for "entailment".
    reader: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        stored = {name: kwargs.pop(name) for name in DERIVED_FIELDS if name in kwargs}
        super().__post_init__(**kwargs)
        if self.serving_step is None:
            self.serving_step = min(1, self.iterations - 1)
        self.check()
        self.format_version, self.tasks = FORMAT_VERSION, self.tasks and upgraded_tasks(self.tasks)
        for name, value in stored.items():
            if value != getattr(self, name):
                raise ValueError(f"{name} is stored as {value}, but the other fields make it {getattr(self, name)}")
        self.auto_map = {
            "AutoConfig": "configuration_mimir.MimirConfig",
            "AutoModel": "modeling_mimir.MimirModel",
            "AutoProcessor": "processing_mimir.MimirProcessor",
        }
        self.custom_pipelines = CustomPipelines(decide={"impl": "pipeline_mimir.DecisionPipeline", "pt": ["AutoModel"]})

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def encoder_width(self) -> int:
        return self.hidden_size

    @property
    def injection_layer(self) -> int:
        return self.num_hidden_layers - self.trained_layers

    @cached_property
    def tokenizer_class(self) -> str:
        """AutoTokenizer asks only if no tokenizer_config.json names one. Left alone, it makes up an empty tokenizer."""
        require_filled(self.name_or_path)
        return "TokenizersBackend"

    def check(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"format_version {self.format_version} is newer than this code reads; upgrade it")
        for name in _POSITIVE_FIELDS:
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a positive integer, not {getattr(self, name)!r}")
        if self.crossing_options is not None and not (
            isinstance(self.crossing_options, int) and self.crossing_options >= 0
        ):
            raise ValueError(f"crossing_options must be a whole number or None, not {self.crossing_options!r}")
        if not 1 <= self.trained_layers <= self.num_hidden_layers:
            raise ValueError(f"trained_layers must be from 1 to {self.num_hidden_layers}, not {self.trained_layers}")
        if self.width % self.head_size:
            raise ValueError(f"head_size ({self.head_size}) must divide width ({self.width})")
        if self.serving_step not in range(self.iterations):
            raise ValueError(f"serving_step must be from 0 to {self.iterations - 1}, not {self.serving_step}")
        sizes = {"tasks", "options", "columns", "line_feed"}
        if self.match is not None and self.match.keys() not in (sizes, sizes | {"trees", "nodes"}):
            raise ValueError(f"match must hold tasks, options, columns and line_feed, not {self.match!r}")
        if self.reader and not self.match:
            raise ValueError("a reader needs the match path, but match is not set")
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have num_hidden_layers ({self.num_hidden_layers}) entries")

    def to_json_string(self, use_diff: bool = True) -> str:
        # transformers sorts every key, but the order of a task's levels, options and columns is part of the task.
        stored = json.loads(super().to_json_string(use_diff))
        stored["custom_pipelines"] = self.custom_pipelines | UNLISTED_PIPELINES
        return json.dumps(stored | ({"tasks": self.tasks} if self.tasks else {}), indent=2) + "\n"

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], **kwargs: Any
    ) -> "MimirConfig | tuple[MimirConfig, dict[str, object]]":
        # transformers sets overrides on the finished object, which skips the checks and leaves layer_types stale.
        names = {field.name for field in fields(cls)} - {"dtype"} | {"global_attn_every_n_layers", *DERIVED_FIELDS}
        overrides = {name: kwargs.pop(name) for name in names & kwargs.keys()}
        changed = {name for name, value in overrides.items() if config_dict.get(name) != value}
        # A stored value that follows from an overridden one is dropped, so that it is worked out again.
        stale = set(DERIVED_FIELDS) if changed else set()
        if changed & {"num_hidden_layers", "global_attn_every_n_layers"}:
            stale.add("layer_types")
        if "iterations" in changed and (config_dict.get("serving_step") or 0) >= overrides["iterations"]:
            stale.add("serving_step")
        kept = {name: value for name, value in config_dict.items() if name not in stale}
        return super().from_dict(kept | overrides, **kwargs)


MimirConfig.register_for_auto_class()


# ---- Earlier releases ----
# Brings the tasks in an earlier release's config.json into today's shape. No other code knows the earlier shapes.

RELATED_ROWS = "it counted related rows as independent"
UNKNOWN_ROUNDING = "it did not record how its CPU rounded"


def _upgrade_columns(layout: dict[str, Any]) -> None:
    """A model must read cells as it did in training. Up to 0.2.0, `5%` was 5. 0.1.0 stored no rules for dates."""
    dates = layout.pop("dates", {"version": 1, "first_year": None})
    spelling = {
        "date_rules": dates["version"],
        "first_year": dates["first_year"],
        "scales_percent": False,
        "columns": {},
    }
    layout.setdefault("spelling", spelling)


def _upgrade_calibration(fitted: dict[str, Any]) -> None:
    """Where the bound may be false, the threshold is taken away. The temperature and the prediction sets stay."""
    conditions = fitted["fitted_on"]
    if "arithmetic" in conditions or "withdrawn" in fitted:
        return
    conditions.setdefault("backend", "torch")
    conditions.setdefault("crossing_options", None)
    if not fitted.pop("independent_rows", False):  # 0.2.0 set this, and 0.1.0 did not
        fitted.update(threshold=None, withdrawn=RELATED_ROWS)
    elif conditions["precision"] != "float32":
        fitted.update(threshold=None, withdrawn=UNKNOWN_ROUNDING)
    else:
        conditions["arithmetic"] = "float32"


def upgraded_tasks(stored: dict[str, Any]) -> dict[str, Any]:
    """Today's tasks pass through unchanged. One config may hold both kinds, since `calibrate` edits it in place."""
    tasks = deepcopy(stored)
    for task in tasks.values():
        if "columns" in task:
            _upgrade_columns(task["columns"])
        if task.get("calibration"):
            _upgrade_calibration(task["calibration"])
    return tasks
