"""The settings of the byte model's commands."""

from dataclasses import dataclass

from triptych.options import PRESETS, Options, option


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    """Training a byte model."""

    preset: str | None = option(None, "a new model's sizes; small if left out", choices=PRESETS)
    window: int = option(256, "bytes a row and step; the state is carried from one window to the next", above=1)
    optimizer: str = option("muon", "muon orthogonalises the matrices' updates", choices=("muon", "adamw"))
    fsdp: bool = option(False, "under torchrun, shard weights, gradients and optimiser state across the GPUs")


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    """Sampling."""

    max_bytes: int = option(256, "how many to generate; 0 goes on until EOS", above=-1)
    temperature: float = option(0.8, "0 takes the likeliest byte", above=-1)
    top_k: int | None = option(None, "draw from this many likeliest bytes", type=int, above=0)
    top_p: float | None = option(None, "draw from the likeliest bytes that make up this much", type=float, above=0)
    repetition_penalty: float = option(1.0, "above 1, makes the latest 64 bytes less likely", above=0)
    ignore_eos: bool = option(False, "never end at EOS")
    seed: int | None = option(None, "makes the draw repeatable", type=int, above=-1, below=2**32)


RECIPE_DEFAULTS = Recipe()
SAMPLING_DEFAULTS = Sampling()
