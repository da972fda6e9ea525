"""Keeps a large model's int8 weights on disk, so that only its first run has to round them.

Later runs map that file into memory. They then never read the larger layers' own weights, which saves memory too.
"""

import hashlib
import json
import logging
from pathlib import Path

from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.byte_mamba.precision import FastLayer
from triptych.byte_mamba.products import Rounded, largest_level, round_weight
from triptych.errors import UserError
from triptych.files.writing import replacing_file
from triptych.hub.repository import weight_files

CACHE_VERSION = 1
FEWEST_WEIGHTS = 2**28  # fewer are rounded in about half a second

logger = logging.getLogger(__name__)


def _source(folder: Path) -> dict[str, str]:
    """Tells whether the weights' files are as they were, without reading them. Any write changes a file's ctime."""
    files = [
        (path.name, (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in weight_files(folder)
    ]
    return {"version": str(CACHE_VERSION), "largest_level": str(largest_level()), "files": json.dumps(files)}


def _read(path: Path, source: dict[str, str], names: list[str]) -> dict[str, Rounded] | None:
    """None if the file is missing, damaged, or made from other weights."""
    try:
        with safe_open(path, "pt") as file:
            if file.metadata() != source:
                return None
            return {name: Rounded(*(file.get_tensor(f"{name}.{part}") for part in Rounded._fields)) for name in names}
    except (OSError, SafetensorError):
        return None


def _write(path: Path, source: dict[str, str], weights: dict[str, Rounded], mode: int) -> None:
    tensors = {f"{name}.{part}": tensor for name, own in weights.items() for part, tensor in own._asdict().items()}
    try:
        with replacing_file(path) as draft:
            save_file(tensors, draft, source)
        path.chmod(mode)
    except (OSError, SafetensorError, UserError) as error:  # such as a full disk, or another process that is writing
        logger.warning("The int8 weights could not be kept for later runs: %s", error)
    else:
        logger.info("Kept the int8 weights for later runs in %s (%.1f GB).", path, path.stat().st_size / 1e9)


def use_cached_int8(model: ByteMambaForCausalLM, folder: Path) -> None:
    """`model` was loaded from `folder`, and is set to int8. Each folder has one file, which new weights replace."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, FastLayer)}
    if sum(layer.weight.numel() for layer in layers.values()) < FEWEST_WEIGHTS:
        return
    place = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:24]
    path, source = Path(constants.HF_ASSETS_CACHE, "triptych", "int8", f"{place}.safetensors"), _source(folder)
    if (weights := _read(path, source, list(layers))) is None:
        weights = {name: round_weight(layer.weight.flatten(1)) for name, layer in layers.items()}
        # The file is as good as the weights, so others may read it only if they may read those.
        _write(path, source, weights, weight_files(folder)[0].stat().st_mode & 0o044 | 0o600)
    for name, layer in layers.items():
        layer.copies().rounded = weights[name]
