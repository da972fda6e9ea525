"""DPR's configuration: the towers, the pooling, the loss, and how text is prepared for them."""

from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

FORMAT_VERSION = 1
POOLER_TYPES = ("cls", "mean", "ffn_pooler")
TITLE_FORMATS = ("space", "separator")
TOWER_FIELDS = ("encoder", "ctx_encoder")


def _tower_config(given: Any, field: str) -> Any:
    if not isinstance(given, dict):
        return given
    settings = dict(given)
    model_type = settings.pop("model_type", None)
    if model_type not in CONFIG_MAPPING:
        raise ValueError(f"{field} needs the model_type of an encoder built into transformers, not {model_type!r}")
    return CONFIG_MAPPING[model_type](**settings)


class DPRConfig(PreTrainedConfig):
    model_type = "dpr_dual"  # transformers has a `dpr` of its own
    sub_configs = {"encoder": AutoConfig, "ctx_encoder": AutoConfig}

    encoder: Any = None  # BERT-base if unset
    ctx_encoder: Any = None  # the passage tower's own config, where it differs
    use_biencoder: bool = True
    pooler_type: str = "cls"
    pooler_activation: str = "tanh"
    projection_dim: int | None = None  # a linear map after pooling, as in transformers' DPR
    normalize: bool = False
    mutual_information: bool = False
    softmax_temperature: float = 1.0

    question_prefix: str = ""
    passage_prefix: str = ""
    max_question_length: int | None = None  # in tokens; unset, the tower's own limit
    max_passage_length: int | None = None
    title_format: str = "space"  # or "separator": [CLS] title [SEP] text [SEP], with all token types zero
    lower_case: bool = False
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self.encoder = _tower_config(self.encoder or {"model_type": "bert"}, "encoder")
        self.ctx_encoder = _tower_config(self.ctx_encoder, "ctx_encoder")
        super().__post_init__(**kwargs)
        self.check()
        self.auto_map = {"AutoConfig": "configuration_dpr.DPRConfig", "AutoModel": "modeling_dpr.DPRModel"}

    @property
    def embedding_size(self) -> int:
        return self.projection_dim or self.encoder.hidden_size

    def check(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"format_version {self.format_version} is newer than this code reads; upgrade it")
        for name, allowed in (("pooler_type", POOLER_TYPES), ("title_format", TITLE_FORMATS)):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}")
        if not self.softmax_temperature > 0:
            raise ValueError(f"softmax_temperature must be above 0, not {self.softmax_temperature}")
        if self.ctx_encoder is not None and not self.use_biencoder:
            raise ValueError("ctx_encoder describes a second tower, but use_biencoder is false")
        if (
            self.ctx_encoder is not None
            and (self.projection_dim or self.ctx_encoder.hidden_size) != self.embedding_size
        ):
            raise ValueError("encoder and ctx_encoder differ in hidden_size, so they need a projection_dim")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # transformers sets overrides on the finished object, which skips the checks and can't change a tower's type.
        overrides = {
            name: kwargs.pop(name) for name in ({field.name for field in fields(cls)} - {"dtype"}) & kwargs.keys()
        }
        for name in TOWER_FIELDS:
            if isinstance(overrides.get(name), dict) and "model_type" not in overrides[name]:
                overrides[name] = (config_dict.get(name) or config_dict["encoder"]) | overrides[name]
        return super().from_dict(config_dict | overrides, **kwargs)


DPRConfig.register_for_auto_class()
