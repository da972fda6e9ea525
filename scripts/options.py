"""Settings that are both a Python dataclass and a set of command-line flags, so each default is written once.

Nothing here imports torch: `triptych --help` has to answer at once.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from triptych.errors import UserError

PRESETS = ("tiny", "small", "release")
BYTE_PRESETS = ("tiny", "small", "three-level", "base", "release")
PRECISIONS = ("auto", "float32", "bfloat16", "int8")
EXPORT_PRECISIONS = ("float32", "int8")
DOWNLOAD_BARS = "triptych.downloads"  # the name of our group among the Hub's progress bars
TORCH = "torch"
BACKENDS = (TORCH, "onnx", "openvino")
MOST_SERVED_OPTIONS = 4096  # of one question from a server's client, unless a saved task has more


class Placement(NamedTuple):
    """Where a model computes, in which number format, and with which library. None leaves the choice open."""

    device: str | None = None
    precision: str | None = None
    backend: str | None = None


OPEN_PLACEMENT = Placement()


def option(
    default: Any, description: str, *, above: float | None = None, below: float | None = None, **flag: Any
) -> Any:
    """A field of a settings dataclass, with the help text and limits of its flag.

    `above` and `below` are exclusive bounds, and `above=-1` means zero or more. `flag` goes to `add_argument`.
    """
    return field(default=default, metadata={"help": description, "bounds": (above, below), "flag": flag})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of every settings dataclass. It checks each field against the limits given to `option`."""

    def __post_init__(self) -> None:
        for item in fields(self):
            value, flag = getattr(self, item.name), flag_of(item.name)
            (above, below), choices = item.metadata["bounds"], item.metadata["flag"].get("choices")
            if value is None:
                continue
            if isinstance(value, str) and isinstance(item.default, tuple):
                object.__setattr__(self, item.name, (value,))  # one name, where several may be given
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{flag} must be a finite number")
            if above is not None and (value <= above or value < 0):
                bound = "zero or more" if above < 0 else f"above {above}"
                raise UserError(f"{flag} must be {bound}, not {value}")
            if below is not None and value >= below:
                raise UserError(f"{flag} must be below {below}, not {value}")
            if choices and value not in choices:
                raise UserError(f"{flag} must be one of {', '.join(map(repr, choices))}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    """Reading files."""

    encoding: str = option("utf-8", "the encoding of files that have no byte-order mark")
    delimiter: str | None = option(None, "a table's separator, or 'tab'; found from its header if left out")
    columns: tuple[str, ...] = option((), "the column names of a table that has no header", metavar="NAME")
    decimal: str | None = option(
        None, "the decimal mark, where a table leaves it open", choices=(".", ","), metavar="MARK"
    )
    date_order: str | None = option(None, "settles dates such as 04/03/2026", choices=("dmy", "mdy", "ymd"))
    first_year: int | None = option(
        None, "two-digit years fall in the hundred years from this one", type=int, above=0, below=9900, metavar="YEAR"
    )
    sheet: str | None = option(None, "the sheet to read, where a workbook has several", metavar="NAME")
    quotes: str | None = option(
        None,
        "whether a table's quotes wrap cells, as in CSV, or are text; found from the table if left out",
        choices=("csv", "text"),
    )


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """Any training run."""

    epochs: float | None = option(None, "passes over the data", type=float, above=0)
    max_steps: int | None = option(None, "optimiser steps, in place of --epochs", type=int, above=0)
    max_minutes: float | None = option(None, "end by this time, with the schedule fitted to it", type=float, above=0)
    batch_size: int | None = option(None, "examples a step and process", type=int, above=0)
    learning_rate: float | None = option(None, "the peak learning rate", type=float, above=0)
    seed: int = option(0, "seeds new weights, splits and the order of the data", above=-1, below=2**32)
    device: str | None = option(None, "cpu, cuda or mps; the accelerator if left out and there is one")
    mixed_precision: bool = option(True, "compute in bfloat16 where the hardware has it")
    gradient_checkpointing: bool = option(False, "recompute activations, to save memory")
    checkpoint_minutes: float = option(3.0, "how often to save the state that a rerun resumes from", above=0)
    report_to: tuple[str, ...] = option((), "also log to Trainer's integrations, such as tensorboard", metavar="NAME")
    overwrite: bool = option(False, "replace what the output holds, and an unfinished run with other data or settings")


@dataclass(frozen=True, kw_only=True)
class ConfigOptions(Options):
    """The model's config."""

    config: str | None = option(None, "a JSON file of fields that replace the preset's", metavar="FILE")
    set: tuple[str, ...] = option((), "a field, as in hidden_size=256; repeat it", metavar="FIELD=VALUE", nargs=1)


CONFIG_DEFAULTS = ConfigOptions()
FILE_DEFAULTS = FileOptions()
RUN_DEFAULTS = RunOptions()
