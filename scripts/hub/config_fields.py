"""`--config FILE` and `--set FIELD=VALUE`: fields of a model's config that replace its preset's."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields

from transformers import PreTrainedConfig

from triptych.errors import UserError, checking
from triptych.files.text import Json, read_json
from triptych.hub.checkpoints import require_finite
from triptych.hub.kinds import Checkpoint, ModelKind, ModelT
from triptych.options import ConfigOptions

# What a field takes, by the type of its default. Otherwise the word "no" would turn a switch on.
TAKES = {bool: (bool,), int: (int,), float: (int, float), list: (list,), dict: (dict,), str: (str,)}


def _value(text: str) -> Json:
    for spelling in (text, text.lower().replace("none", "null"), f"[{text}]"):  # 2, True, or 2,1,1
        with suppress(ValueError):
            return json.loads(spelling)
    return text


def chosen_fields(kind: ModelKind[ModelT], options: ConfigOptions) -> dict[str, Json]:
    """`--set` goes over `--config`. `encoder.hidden_size=64` gives `{"encoder": {"hidden_size": 64}}`."""
    config_class, chosen = kind.model_class.config_class, read_json(options.config) if options.config else {}
    fixed = {"format_version", *kind.learned_fields, *(field.name for field in fields(PreTrainedConfig))}
    stock = json.loads(config_class().to_json_string(use_diff=False))
    defaults = {field.name: stock.get(field.name) for field in fields(config_class) if field.name not in fixed}
    if not isinstance(chosen, dict) or chosen.pop("model_type", kind.model_type) != kind.model_type:
        raise UserError(f"{options.config} is not a JSON object of config fields for {kind.name}")
    if "transformers_version" in chosen:  # a saved config.json, which also describes its own folder and weights
        chosen = {name: value for name, value in chosen.items() if name in defaults}
    for path, is_pair, text in (setting.partition("=") for setting in options.set):
        name, _, inner = path.partition(".")
        if not is_pair or (inner and not isinstance(chosen.get(name) or {}, dict)):
            raise UserError(f"--set takes FIELD=VALUE, not {path!r}")
        value = text if isinstance(defaults.get(path), str) else _value(text)
        chosen[name] = (chosen.get(name) or {}) | {inner: value} if inner else value
    for name, value in chosen.items():
        if name not in defaults:
            raise UserError(f"{kind.name} has no field {name!r} to set. Its fields: {', '.join(sorted(defaults))}")
        if value is not None and type(value) not in TAKES.get(type(defaults[name]), (type(value),)):
            raise UserError(f"{name} takes a value like {json.dumps(defaults[name]):.40}, not {json.dumps(value)}")
    return chosen


def configured(
    kind: ModelKind[ModelT], options: ConfigOptions, make: Callable[..., Checkpoint[ModelT]]
) -> Checkpoint[ModelT]:
    """What `make(**fields)` builds or loads, once it has been seen to run."""
    if not (chosen := chosen_fields(kind, options)):
        return make()
    with checking("no model could be made with these config fields", Exception):  # a size can fail in any layer
        require_finite(kind, checkpoint := make(**chosen))
    for name, _, inner in (setting.partition("=")[0].partition(".") for setting in options.set):
        part = getattr(checkpoint.model.config, name)
        if inner and isinstance(part, PreTrainedConfig) and not hasattr(type(part)(), inner):
            raise UserError(f"{name} is a {part.model_type}, which has no field {inner!r}")
    return checkpoint
