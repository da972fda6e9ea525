"""The byte model: its mixer, decoding at release size on random weights, and exact scoring on trained ones."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from byte_quality import ABLATION_MINUTES, MODELS, books, trained
from common import PRECISIONS, RUNS
from peak import bandwidth_probe
from timing import Contestant, Timing, apart, compared, race, time_calls
from transformers import Mamba2Config, Mamba2ForCausalLM, PreTrainedModel
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from triptych.byte_lm.corpus import BOS, byte_ids
from triptych.byte_lm.presets import SIZES, build
from triptych.byte_lm.reading import read_blocks
from triptych.byte_lm.sampling import generate_bytes
from triptych.byte_lm.scoring import load_model
from triptych.byte_lm.settings import Sampling
from triptych.byte_lm.stepping import LightStepper
from triptych.byte_mamba.configuration_byte_mamba import ByteMambaConfig
from triptych.byte_mamba.modeling_byte_mamba import Mamba2, product_of
from triptych.hub.checkpoints import SHARD_SIZE
from triptych.options import Placement

POOLS = (6, 6, 4)
CYCLE = math.prod(POOLS)  # bytes from one third-level close to the next
FLAT_SIZES: dict[str, Any] = {"hidden_size": 2560, "num_heads": 80, "n_groups": 1, "num_hidden_layers": 62}
CYCLES = 8
FLAT_BYTES = 4  # bytes in a timed call; a few are enough, since each costs the flat model the same
REPEATS = 3
SCORED_BYTES = 2048
STEPPED_BYTES = 512
MIXER_POSITIONS = 2048
MIXER_SIZES = (
    {"hidden_size": 192, "headdim": 64, "d_state": 32},
    {"hidden_size": 768, "headdim": 64},
    SIZES["release"],
)


def _time_mixer(config: ByteMambaConfig, ours: bool) -> Timing:
    torch.manual_seed(0)
    layer = Mamba2(config, config.hidden_size)
    layer.init_own_parameters()
    if not ours:
        sizes = {"num_heads": layer.heads, "head_dim": config.headdim, "state_size": config.d_state, "n_groups": 1}
        weights, layer = layer.state_dict(), Mamba2Mixer(Mamba2Config(hidden_size=config.hidden_size, **sizes), 0)
        layer.load_state_dict(weights)
    x = torch.randn(1, MIXER_POSITIONS, config.hidden_size, requires_grad=True)
    return time_calls(lambda _: (layer(x)[0] if ours else layer(x)).square().sum().backward(), range(1 + 2 * REPEATS))


def mixer() -> dict[str, Any]:
    sides = {"transformers float32": False, "ours float32": True}
    return {
        f"width {config.hidden_size}": compared(
            {name: apart(_time_mixer, config, ours) for name, ours in sides.items()}
        )
        for config in (ByteMambaConfig(**sizes) for sizes in MIXER_SIZES)
    }


def _release(dtype: torch.dtype) -> PreTrainedModel:
    return build("release", dtype=dtype, min_pool=POOLS, max_pool=POOLS).model


def weights_read_a_byte() -> float:
    """How many weights an average byte of the decode step reads: each layer's size, times how often it runs.

    The convolution is a table. With pools of fixed length, the close heads never run.
    """
    with torch.device("meta"):
        model = _release(torch.bfloat16)

    def size(*modules: torch.nn.Module) -> int:
        return sum(weight.numel() for module in modules for weight in module.parameters())

    share = model.decoder.up.weight.numel() / 5
    total, rate = size(model.context.feedforward, model.decoder.down, model.lm_head) + share, 1.0
    for level, pool, shares in zip(model.levels, POOLS, (2, 1, 1)):
        rate /= pool
        total += rate * (size(level.weight_head, level.pool_up, level.pool_down, level.blocks) + shares * share)
    return total


@torch.inference_mode()
def _time_flat(dtype: torch.dtype) -> Timing:
    """Greedy decoding, scaled up to CYCLE bytes."""
    model = Mamba2ForCausalLM._from_config(Mamba2Config(vocab_size=260, **FLAT_SIZES), dtype=dtype).eval()
    output = model(torch.tensor([[BOS]]), use_cache=True)

    def write(count: int) -> None:
        nonlocal output
        for _ in range(count):
            output = model(output.logits[:, -1:].argmax(-1), cache_params=output.cache_params, use_cache=True)

    timing, scale = time_calls(write, [FLAT_BYTES] * (1 + CYCLES)), CYCLE / FLAT_BYTES
    return timing | {
        "seconds": [scale * one for one in timing["seconds"]],
        "cold_seconds": scale * timing["cold_seconds"],
    }


def _time_writing(folder: Path, precision: str) -> Timing:
    """The bandwidth is measured after each call, since a shared machine's changes from second to second."""
    started = time.perf_counter()
    sampling = Sampling(max_bytes=0, temperature=0, ignore_eos=True)
    written = generate_bytes(load_model(folder, Placement("cpu", precision)), b"", sampling)
    next(written)
    first_byte_seconds = time.perf_counter() - started
    timing, probe, bandwidths = time_calls(lambda _: list(islice(written, CYCLE)), [0]), bandwidth_probe(), []
    for _ in range(CYCLES):
        timing["seconds"].append(time_calls(lambda _: list(islice(written, CYCLE)), [0])["cold_seconds"])
        bandwidths.append(probe())
    return timing | {"bandwidth": statistics.mean(bandwidths), "first_byte_seconds": first_byte_seconds}


def _save_release(folder: Path) -> None:
    checkpoint = build("release", min_pool=POOLS, max_pool=POOLS)
    checkpoint.model.save_pretrained(folder, max_shard_size=SHARD_SIZE)
    checkpoint.tokenizer.save_pretrained(folder)


def decoding() -> dict[str, Any]:
    """Greedy, on both sides. The flat model gets bfloat16 where the CPU has it. They do not fit in memory together."""
    peer, weights = "bfloat16" if "bfloat16" in PRECISIONS else "float32", weights_read_a_byte()
    timings = {f"flat {peer}": apart(_time_flat, getattr(torch, peer))}
    ours = {f"ours {precision}": precision for precision in PRECISIONS}
    with tempfile.TemporaryDirectory(dir=RUNS) as scratch, mock.patch.dict(os.environ, HF_ASSETS_CACHE=scratch):
        apart(_save_release, folder := Path(scratch, "model"))
        timings |= {name: apart(_time_writing, folder, precision) for name, precision in ours.items()}
    figures = compared(timings)
    for name, precision in ours.items():
        rate, bandwidth = CYCLE / figures[name]["seconds"], timings[name]["bandwidth"]
        figures[name] |= {
            "bytes_a_second": round(rate, 1),
            "bandwidth_gb_a_second": round(bandwidth / 1e9, 1),
            "share_of_limit": round(rate * weights * getattr(torch, precision).itemsize / bandwidth, 2),
            "first_byte_seconds": round(timings[name]["first_byte_seconds"], 1),
        }
    return figures | {"weights_read_a_byte": weights}


@torch.inference_mode()
def small_step(name: str, data: str) -> Callable[[list[int]], object]:
    """Both kinds of model get the decode step. The flat one's time does not depend on its weights, so they are new."""
    model = trained(name, ABLATION_MINUTES, Path(data))[0] if name == "nested" else MODELS[name]().eval()
    state = model(torch.tensor([[BOS]]), use_cache=True).cache.state
    decode = LightStepper(model, state)
    head = product_of(model.lm_head)
    return torch.inference_mode()(lambda text: [head(decode(byte)) for byte in byte_ids(bytes(text)).tolist()])


def small_forward(data: str) -> Callable[[list[int]], object]:
    model = trained("nested", ABLATION_MINUTES, Path(data))[0]
    return lambda text: list(read_blocks(model, (bytes([byte]) for byte in text)))


def small_decoding(data: Path) -> dict[str, Any]:
    """They read a real text, so that pools close as they usually do."""
    apart(_time_scoring, data, SCORED_BYTES)  # trains if need be
    names = ("flat-2", "flat-3", "nested")
    contestants = {name: Contestant("byte_speed", "small_step", (name, str(data))) for name in names}
    contestants["nested, through forward"] = Contestant("byte_speed", "small_forward", [str(data)])
    book = books(data)[1].read_bytes()[10_000:]
    return compared(race(contestants, [list(book[call * STEPPED_BYTES :][:STEPPED_BYTES]) for call in range(17)]))


def _time_scoring(data: Path, block: int) -> Timing:
    model = trained("nested", ABLATION_MINUTES, data)[0]
    book = books(data)[1].read_bytes()
    texts = [book[number * SCORED_BYTES :][:SCORED_BYTES] for number in range(1 + REPEATS)]
    return time_calls(
        lambda text: list(read_blocks(model, (text[at : at + block] for at in range(0, len(text), block)))), texts
    )


def scoring(data: Path) -> dict[str, Any]:
    apart(_time_scoring, data, SCORED_BYTES)  # trains if need be, which must not count towards peak memory
    blocks = {"byte by byte float32": 1, "whole float32": SCORED_BYTES}
    return compared({name: apart(_time_scoring, data, block) for name, block in blocks.items()})
