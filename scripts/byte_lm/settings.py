"""The settings of the byte model's commands."""

from dataclasses import dataclass

from triptych.errors import UserError
from triptych.options import BYTE_PRESETS, Options, option

RANKINGS = ("bits_per_byte", "bits", "span")


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    """Training a byte model."""

    preset: str | None = option(None, "a new model's sizes; small if left out", choices=BYTE_PRESETS)
    window: int = option(256, "how many bytes each row of the batch reads in a step", above=1)
    optimizer: str = option("muon", "for the weight matrices; all else uses adamw", choices=("muon", "adamw"))
    fsdp: bool = option(False, "under torchrun, shard weights, gradients and optimiser state across the GPUs")


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(Options):
    """Reading a data set, such as JSON Lines or Parquet."""

    text_column: str | None = option(None, "the column that holds each row's document (default: text)", metavar="NAME")
    raw: bool = option(False, "read the file's own bytes, and not the texts of its rows")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.raw and self.text_column is not None:
            raise UserError("--raw reads no column, so it does not go with --text-column")


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    """Sampling."""

    max_bytes: int = option(256, "how many bytes to write; with 0, until the model ends the text", above=-1)
    temperature: float = option(0.8, "higher is more random; 0 always takes the likeliest byte", above=-1)
    top_k: int | None = option(None, "draw only from this many of the likeliest bytes", type=int, above=0)
    top_p: float | None = option(
        None, "draw only from the likeliest bytes whose probabilities add up to this", type=float, above=0
    )
    repetition_penalty: float = option(1.0, "above 1, a byte is less likely if it is among the last 64", above=0)
    ignore_eos: bool = option(False, "never let the model end the text")
    seed: int | None = option(None, "makes the draw repeatable", type=int, above=-1, below=2**32)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p is not None and self.top_p > 1:
            raise UserError(f"--top-p must be at most 1, not {self.top_p}")


@dataclass(frozen=True, kw_only=True)
class LineScoring(Options):
    """Scoring line by line."""

    top: int | None = option(None, "give only this many lines, the oddest first", type=int, above=0, metavar="N")
    rank_by: str = option(
        "bits_per_byte", "what makes a line odd; span is the bits of its most surprising part", choices=RANKINGS
    )
    in_context: bool = option(False, "read each line after those before it, and not alone")
    digits_alike: bool = option(False, "count all ten digits as one, so that a new date or id is no surprise")
    adapt: bool = option(False, "keep learning from what has been scored, also without --lines; nothing is saved")


CORPUS_DEFAULTS = CorpusOptions()
RECIPE_DEFAULTS = Recipe()
SAMPLING_DEFAULTS = Sampling()
LINE_DEFAULTS = LineScoring()
