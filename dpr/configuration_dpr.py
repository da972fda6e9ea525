"""DPR's configuration: the towers, the pooling, the loss, and how text is prepared.

A tower is an encoder that turns a text into one vector. A model has one for questions and one for passages, or a
single one that does both.
"""

from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.activations import ACT2CLS

from .processing_dpr import DPRError, Side

FORMAT_VERSION = 2
SIMILARITIES = ("dot", "cosine", "euclidean", "manhattan")
CHOICES = {
    "pooler_type": ("cls", "mean", "ffn_pooler"),
    "title_format": ("space", "separator"),
    "similarity": SIMILARITIES,
    "pooler_activation": tuple(ACT2CLS),
}
UNSET_BY_ZERO = ("projection_dim", "max_question_length", "max_passage_length")
TOWER_FIELDS = ("encoder", "ctx_encoder")


def custom_pipelines() -> dict[str, dict[str, object]]:
    return {"feature-extraction": {"impl": "pipeline_dpr.VectorPipeline", "pt": ["AutoModel"]}}


def _tower_config(given: PreTrainedConfig | dict[str, Any], field: str) -> PreTrainedConfig:
    if not isinstance(given, dict):
        return given
    settings = dict(given)
    model_type = settings.pop("model_type", None)
    if model_type not in CONFIG_MAPPING:
        raise DPRError(f"{field} needs the model_type of an encoder built into transformers, not {model_type!r}")
    return CONFIG_MAPPING[model_type](**settings)


def require_filled(name: object) -> None:
    """A clone has the code and the config, but git holds no weights and no tokenizer."""
    folder, added = Path(str(name)), ("*.safetensors", "*.bin", "tokenizer*")
    if name and folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in added):
        raise OSError(f"{folder} has no weights yet. In a clone, `python scripts/initialising.py dpr` fills it")


class DPRConfig(PreTrainedConfig):
    model_type = "dpr_dual"  # transformers has a `dpr` of its own
    sub_configs = {"encoder": AutoConfig, "ctx_encoder": AutoConfig}

    # Either tower may be given as a dict with a `model_type`, which __post_init__ turns into that encoder's config.
    encoder: PreTrainedConfig | dict[str, Any] | None = None  # BERT-base if unset
    ctx_encoder: PreTrainedConfig | dict[str, Any] | None = None  # the passage tower's, if it differs from `encoder`
    use_biencoder: bool = True  # two towers; if false, one tower encodes both questions and passages
    pooler_type: str = "cls"  # how the tokens' states become one vector
    pooler_activation: str = "tanh"  # used by "ffn_pooler" only
    projection_dim: int | None = None  # a linear map after pooling, as in transformers' DPR
    normalize: bool = False  # scale each vector to length 1
    truncate_dim: int | None = None  # then keep only this many of its first numbers, as Matryoshka models allow
    # How two vectors are scored. Under "cosine" they are scaled to length 1 after truncation, so that their dot product
    # is the cosine. Under "euclidean" and "manhattan" the score is minus their distance.
    similarity: str = "dot"
    # `triptych dpr adapt` adds a table with a vector for each token. A text's sum of those follows its pooled vector.
    token_vector_size: int | None = None
    token_vector_weight: float = 1.0  # how much the cosine of two such sums counts, beside the pooled vectors' score
    mutual_information: bool = False  # the loss also asks each positive passage to pick its question
    softmax_temperature: float = 1.0  # divides the scores, in the loss only

    question_prefix: str = ""
    passage_prefix: str = ""
    max_question_length: int | None = None  # in tokens; if unset, as many as the tower has positions for
    max_passage_length: int | None = None
    title_format: str = "space"  # or "separator": [CLS] title [SEP] text [SEP], with all token types zero
    lower_case: bool = False
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self.encoder = _tower_config(self.encoder or {"model_type": "bert"}, "encoder")
        if self.ctx_encoder is not None:
            self.ctx_encoder = _tower_config(self.ctx_encoder, "ctx_encoder")
        super().__post_init__(**kwargs)
        self.check()
        self.format_version = FORMAT_VERSION  # format 1 only lacks some fields, and their defaults are what it meant
        self.custom_pipelines = custom_pipelines()
        self.auto_map = {"AutoConfig": "configuration_dpr.DPRConfig", "AutoModel": "modeling_dpr.DPRModel"}

    def tower_config(self, side: Side) -> PreTrainedConfig:
        return (self.ctx_encoder if side == "passage" else None) or self.encoder

    def prefix_for(self, side: Side) -> str:
        return self.question_prefix if side == "question" else self.passage_prefix

    def max_length_for(self, side: Side) -> int | None:
        return self.max_question_length if side == "question" else self.max_passage_length

    @property
    def embedding_size(self) -> int:
        whole = self.projection_dim or self.tower_config("question").hidden_size
        return min(whole, self.truncate_dim or whole) + (self.token_vector_size or 0)

    @property
    def metric(self) -> str:
        """What scores the finished vectors: "dot", "euclidean" or "manhattan"."""
        return "dot" if self.similarity == "cosine" else self.similarity

    @cached_property
    def tokenizer_class(self) -> str:
        """AutoTokenizer asks only if no tokenizer_config.json names one. Left alone, it makes up an empty tokenizer."""
        require_filled(self.name_or_path)
        return "TokenizersBackend"

    def check(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise DPRError(f"format_version {self.format_version} is newer than this code reads; upgrade it")
        for name, allowed in CHOICES.items():
            if (value := getattr(self, name)) not in allowed:
                raise DPRError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        for name in ("truncate_dim", "token_vector_size", *UNSET_BY_ZERO):
            size = (getattr(self, name) or None) if name in UNSET_BY_ZERO else getattr(self, name)
            if size is not None and not (isinstance(size, int) and size > 0):
                raise DPRError(f"{name} must be a whole number above 0, not {size!r}")
        for name in ("softmax_temperature", "token_vector_weight"):
            if not (isinstance(value := getattr(self, name), int | float) and value > 0):
                raise DPRError(f"{name} must be above 0, not {value}")
        if self.ctx_encoder is not None and not self.use_biencoder:
            raise DPRError("ctx_encoder describes a second tower, but use_biencoder is false")
        widths_differ = self.tower_config("question").hidden_size != self.tower_config("passage").hidden_size
        if widths_differ and not self.projection_dim:
            raise DPRError("encoder and ctx_encoder differ in hidden_size, so they need a projection_dim")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        # transformers would set `from_pretrained`'s overrides on the finished config. That skips our checks and cannot
        # change a tower's type, so we merge them in before the config is built.
        overrides = {
            name: kwargs.pop(name) for name in ({field.name for field in fields(cls)} - {"dtype"}) & kwargs.keys()
        }
        for name in TOWER_FIELDS:
            if isinstance(overrides.get(name), dict) and "model_type" not in overrides[name]:
                overrides[name] = (config_dict.get(name) or config_dict["encoder"]) | overrides[name]
        return super().from_dict(config_dict | overrides, **kwargs)


DPRConfig.register_for_auto_class()
