"""Saved tasks, and how a request is matched to one.

A *task* is a decision that the model was trained or calibrated on, saved by name in `config.tasks`. It lets a request
leave its decision out, and it holds the calibration that applies to its requests.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import torch
from torch import nn
from transformers import PreTrainedModel

DecisionFields = dict[str, Any]  # a decision as JSON; processing_requests.FIELDS lists its keys
OPTION_FIELDS = ("options", "levels", "candidates")
ROUNDING_CONDITIONS = frozenset({"precision", "backend", "arithmetic"})  # those that are not stored with the model


class Conditions(TypedDict):
    """Everything but the request that changes a model's scores. A calibration holds only while these stay the same."""

    weights: str  # their digest
    precision: str
    backend: str
    arithmetic: str  # how the hardware rounds in that precision
    question_cap: int
    chunk_tokens: int
    crossing_tokens: int
    crossing_options: int | None
    use_typed_values: bool
    serving_step: int | None
    # Set where a calibration has class cutoffs. Code that knows none sees a changed condition, and so decides nothing.
    class_cutoffs: NotRequired[bool]


class Usual(TypedDict):
    """How many of a calibration's rows had each outcome. Later rows are compared with that."""

    rows: int
    deferred: int
    out_of_scope: int
    answers: dict[str, int]


class ClassFigures(TypedDict):
    """What became of one class's rows in a calibration."""

    option: str | bool | None
    rows: int
    decided_rightly: int
    decided_wrongly: int
    deferred: int
    kept: float  # at least this share of its future rows is decided rightly or deferred
    proven: bool  # with 95% confidence; otherwise that is an estimate


class Calibration(TypedDict):
    version: int
    fitted_on: Conditions
    temperature: float  # divides the logits
    bias: float  # is added to the logits of a multi_choice
    threshold: float | None  # an answer with this confidence or more is decided; with None, all are deferred
    cutoff: float  # an option with this probability or more is in the prediction set
    risk: float  # the bound on the error rate among decided answers
    coverage: float  # how often a prediction set or interval holds the label
    tolerance: float | None  # how far off an estimate may be and count as right
    wrong_means: str  # in words
    temperature_rows: int  # how many rows fitted the temperature
    threshold_rows: int  # how many other rows tested the threshold
    decided_rows: int  # how many of those reached it
    decided_wrong_rows: int  # and how many of those were wrong
    # One for each probability of the distribution. A row is deferred if one reaches its cutoff, but is not answered.
    class_cutoffs: NotRequired[list[float]]
    classes: NotRequired[list[ClassFigures]]
    doubted_rows: NotRequired[int]  # how many test rows reached the threshold, and were deferred by those
    usual: NotRequired[Usual]
    advice: NotRequired[str]  # what would pass, if no threshold did
    withdrawn: NotRequired[str]  # why a stored threshold is not used; see configuration_mimir.py


class Spelling(TypedDict):
    """How a table's numbers and dates were read in training, so that later files are read alike."""

    date_rules: int  # from 2 on, a time with a zone is converted to UTC
    first_year: int | None  # the earliest year that two digits can mean, if the user named one
    scales_percent: bool  # whether 5% is 0.05
    columns: dict[str, str]  # a column's decimal mark or order of dates, if training settled it


class TableLayout(TypedDict):
    """What each column of a task's table is used for."""

    text: list[str]  # the columns that become passages
    fields: dict[str, str]  # the columns that become fields, each with its kind: text, number or datetime
    label: str
    label_separators: str  # the characters between several labels in one cell
    wording: NotRequired[str]  # the column with each row's question or claim
    spelling: Spelling


class Task(TypedDict):
    decision: DecisionFields  # the fields that all of the task's requests share
    varying: list[str]  # the names of the fields that each request supplies itself
    columns: NotRequired[TableLayout]  # only for a task that was learned from a table
    # Goes before the question. The network knows a task by its question, so this sets apart two that have the same.
    tag: NotRequired[str]
    group: NotRequired[str]  # the column or key that marked related rows in training
    calibration: NotRequired[Calibration]


Tasks = dict[str, Task]


def changed_conditions(fitted_on: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """Each backend rounds in its own way. In float32 they agree, so there the backend is no change."""
    changed = [name for name, value in fitted_on.items() if now.get(name) != value and name != "class_cutoffs"]
    return [] if changed == ["backend"] and now["precision"] == "float32" else changed


def same_field(one: object, other: object) -> bool:
    """Compares a field of two decisions. Options must be in the same order, and a list equals a map onto itself."""

    def ordered(value: object) -> object:
        if isinstance(value, Mapping):
            return list(value.items())
        return [(item, item) for item in value] if isinstance(value, list | tuple) else value

    return ordered(one) == ordered(other)


def fits_task(decision: object, task: Task) -> bool:
    """Whether the decision has all the fields that the task fixes. The network never sees a unit, so that is free."""
    return isinstance(decision, Mapping) and all(
        same_field(decision.get(name), value) for name, value in task["decision"].items() if name != "unit"
    )


def matching_task(decision: object, tasks: Tasks, name: str | None) -> str | None:
    """The task whose calibration applies to a request that brings its own decision, if there is one."""
    if name is not None:
        return name if name in tasks and fits_task(decision, tasks[name]) else None
    # A task whose question or options differ by row would fit unrelated requests too, so it applies only when named.
    # A verify task always asks the same thing, whether the context supports the claim, so it needs no name.
    matches = [key for key, task in tasks.items() if set(task["varying"]) <= {"claim"} and fits_task(decision, task)]
    return matches[0] if len(matches) == 1 else None


def fixed_options(task: Task) -> dict[str, str]:
    """Each option's text by its id. Empty if the type lists no options, or if each request brings its own."""
    given = next((task["decision"][name] for name in OPTION_FIELDS if name in task["decision"]), ())
    return dict(given) if isinstance(given, Mapping) else {text: text for text in given}


def needed_columns(layout: TableLayout) -> list[str]:
    """The columns that a row must have to be answered."""
    return [*layout["text"], *layout["fields"], *([layout["wording"]] if "wording" in layout else [])]


# ---- Conditions ----
# Tells whether a model is still the one that a cache, a calibration or an index was made with.


def weights_digest(model: nn.Module) -> str:
    """Reads every tensor, so it takes about a second a gigabyte."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def weights_stamp(model: nn.Module) -> tuple[object, ...]:
    """A cheap stand-in for the digest within one process. It changes when a tensor is replaced, moved or written to.

    torch counts the writes to a tensor, but misses those of fused optimisers and those through `.data`. So the stamp
    also holds the first value of each tensor.
    """
    tensors = [*model.parameters(), *model.buffers()]
    places = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]
    firsts = torch.cat([tensor.detach().as_strided((1,), (1,)).to(tensors[0].device) for tensor in tensors])
    # PEFT switches adapters on and off without touching a tensor.
    adapted = model.modules() if hasattr(model, "peft_config") else ()
    adapters = [(part.disable_adapters, str(part.active_adapters)) for part in adapted if hasattr(part, "base_layer")]
    return model.precision, places, firsts.nan_to_num().tolist(), adapters


def backend_of(model: PreTrainedModel) -> str:
    """The library that computes the encoder. It is torch, unless a command has given the model a `runtime`."""
    return getattr(model.runtime, "backend", "torch")


def arithmetic_of(model: PreTrainedModel) -> str:
    """Names all that decides how the model rounds, here and now, such as `int8 on torch, weights to 63`.

    Where two names are equal, results differ only by the order of sums. So float32 has one name everywhere.
    """
    from .extra_precision import cpu_feature, has_bfloat16, largest_level

    device, precision, backend = model.device, model.precision, backend_of(model)
    name = precision if precision == "float32" else f"{precision} on {backend}"
    if precision == "int8":
        name += f", weights to {largest_level()}"
    # Autocast narrows other operators on each kind of device, and OpenVINO narrows only where the CPU can.
    if precision == "bfloat16" or (precision == "int8" and backend == "openvino"):
        name += f", {device.type} {'with' if has_bfloat16(device) else 'without'} bfloat16"
    if torch.is_autocast_enabled(device.type):
        name += f", autocast to {torch.get_autocast_dtype(device.type)}"
    # `torch.set_float32_matmul_precision` allows a narrower format, which only some hardware then uses.
    allowed = (torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul.fp32_precision
    is_used = {"bf16": has_bfloat16(device), "tf32": device.type == "cuda" or cpu_feature("amx_fp16")}
    return f"{name}, float32 products in {allowed}" if is_used.get(allowed) else name
