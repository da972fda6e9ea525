"""What the machine can multiply quickly. Each Triptych folder has this same file."""

import platform
from functools import cache

import torch

# Older releases of torch have no list of a CPU's features, but answer some questions through private functions.
_OLDER_QUESTIONS = {
    "avx512_vnni": "_is_vnni_supported",
    "avx512_bf16": "_is_avx512_bf16_supported",
    "amx_tile": "_is_amx_tile_supported",
}


@cache
def cpu_features() -> dict[str, object]:
    """The CPU's name and instruction sets. A feature that torch cannot tell about counts as absent."""
    if hasattr(torch.cpu, "get_capabilities"):
        return dict(torch.cpu.get_capabilities())
    return {feature: getattr(torch.cpu, question, bool)() for feature, question in _OLDER_QUESTIONS.items()}


def cpu_has(feature: str) -> bool:
    return bool(cpu_features().get(feature))


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16 itself. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (cpu_has("avx512_bf16") or cpu_has("amx_tile"))


def has_onednn(device: torch.device) -> bool:
    """oneDNN is the library behind the quick int8 products, on x86 CPUs."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def mkl_is_slow(device: torch.device) -> bool:
    """MKL, which torch uses for float32, takes a slow path on AMD's CPUs."""
    is_amd = str(cpu_features().get("cpu_name")).startswith("AMD")
    return is_amd and has_onednn(device) and bool(torch.backends.mkldnn.enabled)


def largest_level() -> int:
    """Of a weight in int8. An x86 CPU without VNNI adds pairs of products in 16 bits, which 127 could overflow."""
    return 127 if cpu_has("avx512_vnni") or not has_onednn(torch.device("cpu")) else 63


def reuse_freed_memory() -> None:
    """Allocates and frees one large tensor, after which glibc reuses freed memory for tensors up to that size.

    Until then it asks the system for new pages for each large tensor, which is slow. No allocator setting is made.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
