"""The byte model: its mixer, decoding at release size on random weights, and exact scoring on trained ones."""

import math
from pathlib import Path
from typing import Any

import torch
from byte_quality import ABLATION_MINUTES, books, trained
from timing import Timing, apart, compared, time_calls
from transformers import Mamba2Config, Mamba2ForCausalLM, PreTrainedModel
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from triptych.byte_lm.corpus import BOS, byte_ids
from triptych.byte_lm.presets import SIZES, build
from triptych.byte_lm.reading import read_blocks
from triptych.byte_mamba.configuration_byte_mamba import ByteMambaConfig
from triptych.byte_mamba.mixer import Mamba2
from triptych.byte_mamba.stepping import LightStepper

POOLS = (6, 6, 4)
CYCLE = math.prod(POOLS)  # bytes from one third-level close to the next
FLAT_SIZES: dict[str, Any] = {"hidden_size": 2560, "num_heads": 80, "n_groups": 1, "num_hidden_layers": 62}
FLAT_BYTES = 12  # bytes in a timed call; a few are enough, since each costs the flat model the same
REPEATS = 3
SCORED_BYTES = 2048
PROBE_SHAPE = (2**17, 2**12)  # 2 GiB, far more than any cache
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
    """How many weights an average byte reads: each layer's size, times the share of bytes at which it runs."""
    with torch.device("meta"):
        model = _release(torch.bfloat16)

    def size(*modules: torch.nn.Module) -> int:
        return sum(weight.numel() for module in modules for weight in module.parameters())

    share = model.decoder.up.weight.numel() / 5
    total, rate = size(model.context.conv, model.context.feedforward, model.decoder.down, model.lm_head) + share, 1.0
    for level, pool, shares in zip(model.levels, POOLS, (2, 1, 1)):
        total += rate * size(level.close_head, level.weight_head)
        rate /= pool
        total += rate * (size(level.pool_up, level.pool_down, level.blocks) + shares * share)
    return total


def _bandwidth() -> float:
    """Bytes a second, by the fastest of three ways to read a matrix once."""
    matrix, vector = torch.ones(PROBE_SHAPE), torch.ones(PROBE_SHAPE[1])
    reads = (
        torch.sum,
        lambda x: x @ vector,
        lambda x: torch.ops.mkldnn._linear_pointwise(vector[None], x, None, "none", [], ""),
    )
    return matrix.nbytes / min(min(time_calls(read, [matrix] * 6)["seconds"]) for read in reads)


@torch.inference_mode()
def _decode(model: PreTrainedModel, bytes_a_call: int) -> Timing:
    """Times greedy decoding. The times are scaled to CYCLE bytes, so that calls of different lengths compare."""
    output = model(torch.tensor([[BOS]]), use_cache=True)

    def write(count: int) -> None:
        nonlocal output
        for _ in range(count):
            output = model(output.logits[:, -1:].argmax(-1), cache_params=output.cache_params, use_cache=True)

    timing, scale = time_calls(write, [bytes_a_call] * (1 + REPEATS)), CYCLE / bytes_a_call
    scaled = {"seconds": [scale * one for one in timing["seconds"]], "cold_seconds": scale * timing["cold_seconds"]}
    return timing | scaled | {"parameters": model.num_parameters()}


def _time_flat(dtype: torch.dtype) -> Timing:
    model = Mamba2ForCausalLM._from_config(Mamba2Config(vocab_size=260, **FLAT_SIZES), dtype=dtype)
    return _decode(model.eval(), FLAT_BYTES)


def _time_nested(precision: str) -> Timing:
    model = _release(torch.float32 if precision == "float32" else torch.bfloat16)
    return _decode(model.set_precision(precision), CYCLE)


def decoding(precisions: list[str]) -> dict[str, Any]:
    """Greedy, on both sides. The flat model gets bfloat16 where the CPU has it."""
    peer = "bfloat16" if "bfloat16" in precisions else "float32"
    timings = {f"flat {peer}": apart(_time_flat, getattr(torch, peer))}
    timings |= {f"ours {precision}": apart(_time_nested, precision) for precision in precisions}
    figures, bandwidth, weights = compared(timings), apart(_bandwidth), weights_read_a_byte()
    for name, timing in timings.items():
        figures[name] |= {"bytes_a_second": CYCLE / figures[name]["seconds"], "parameters": timing["parameters"]}
    for precision in precisions:
        limit = bandwidth / (weights * getattr(torch, precision).itemsize)
        figures[f"ours {precision}"]["share_of_limit"] = figures[f"ours {precision}"]["bytes_a_second"] / limit
    return figures | {"bandwidth_gb_a_second": bandwidth / 1e9, "weights_read_a_byte": weights}


@torch.inference_mode()
def _step(model: PreTrainedModel, text: bytes) -> Timing:
    """Both kinds of model get the quick decode step. They read a real text, so that pools close as they usually do."""
    cache = model(torch.tensor([[BOS]]), use_cache=True).cache
    levels = getattr(model, "levels", [])
    decode = LightStepper(model.context, levels, model.decoder, cache.state)
    return time_calls(
        lambda ids: [model.lm_head(decode(byte)) for byte in ids], [byte_ids(text).tolist()] * (1 + REPEATS)
    )


def _time_small(name: str, through_forward: bool, data: Path) -> Timing:
    model, text = trained(name, ABLATION_MINUTES, data)[0], books(data)[1].read_bytes()[10_000:][:SCORED_BYTES]
    if not through_forward:
        return _step(model, text)
    return time_calls(lambda _: list(read_blocks(model, (bytes([byte]) for byte in text))), range(1 + REPEATS))


def small_decoding(data: Path) -> dict[str, Any]:
    sides = {"flat": ("flat-2", False), "nested": ("nested", False), "nested, through forward": ("nested", True)}
    return compared({label: apart(_time_small, *side, data) for label, side in sides.items()})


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
