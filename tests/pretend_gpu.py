"""A GPU for machines that have none. It calls itself `mps`, since Apple's is the strictest: it has no float64.

    pytest -p pretend_gpu -m gpu                        runs the tests that need a GPU
    python tests/pretend_gpu.py search "bees" FOLDER    runs one command

All arithmetic stays on the CPU. A tensor counts as being on the device if its storage is in `ON_DEVICE`, and every call
into torch is held to a real device's rules. It knows nothing of real kernels, of autocast, or of what a backward pass
does inside.
"""

import sys
import threading
from functools import cache
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("mps", 0)
ON_DEVICE = WeakSet()
PROPERTIES = {"device": DEVICE, "is_cpu": False, "is_mps": True}
# These copy between devices, or take only a shape or a type from their other tensor.
ACROSS_DEVICES = {
    "copy_", "_foreach_copy_", "__set__", "view_as", "expand_as", "reshape_as", "is_same_size",
    "_has_compatible_shallow_copy_type",
}  # fmt: skip
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def is_on_device(tensor):
    return tensor.layout == torch.strided and tensor.untyped_storage() in ON_DEVICE


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def placed(result):
    for tensor in tensors_in(result):
        if tensor.dtype == torch.float64:
            raise TypeError("the device has no float64")
        ON_DEVICE.add(tensor.untyped_storage())
    return result


def names_device(device):
    return torch.device(device).type == DEVICE.type


def transfer(name, tensor, *args, copy=False, **kwargs):
    """`to`, `cpu` and `type_as`."""
    if args and isinstance(args[0], Tensor):
        wanted, dtype = is_on_device(args[0]), args[0].dtype
    else:
        device, dtype, *_ = torch._C._nn._parse_to(*(["cpu"] if name == "cpu" else args), **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        wanted = is_on_device(tensor) if device is None else names_device(device)
    moved = tensor.to(dtype or tensor.dtype, copy=copy or wanted != is_on_device(tensor))
    return placed(moved) if wanted else moved


def require_one_device(name, args, kwargs):
    """A number in a tensor of no dimensions goes with any device, and so does an index on the CPU."""
    if name in INDEXING:
        target, index, values = args[0], tensors_in(args[1]), tensors_in(args[2:])
        if not is_on_device(target):
            mixed = any(is_on_device(part) and part.dim() for part in (index + values if index else []))
        else:  # a plain slice is assigned by a copy
            mixed = bool(index) and any(not is_on_device(part) and part.dim() for part in values)
    else:
        given = tensors_in(args, kwargs)
        is_written = name.endswith("_") and not name.endswith("__") and not name.startswith("_foreach")
        is_strict = name in ("cat", "stack") or (is_written and not is_on_device(given[0]))
        mixed = any(not is_on_device(tensor) and (is_strict or tensor.dim()) for tensor in given)
    if mixed:
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {DEVICE} and cpu")


class Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("to", "cpu", "type_as"):
            return transfer(name, *args, **kwargs)
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        uses_device = any(map(is_on_device, tensors_in(args, kwargs)))
        if name == "__get__" and uses_device and function.__self__.__name__ in PROPERTIES:
            return PROPERTIES[function.__self__.__name__]
        if name in ACROSS_DEVICES:
            return function(*args, **kwargs)

        # Where the result lies: where the call says, or else with the tensor that it is made from.
        if (device := kwargs.get("device")) is not None:
            if gives_device := names_device(device):
                kwargs["device"] = "cpu"
        elif name.startswith("new_") or name in INDEXING:
            gives_device = is_on_device(args[0])
        else:
            gives_device = uses_device
        if uses_device and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        if uses_device and not name.startswith("new_"):
            require_one_device(name, args, kwargs)
        if gives_device and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name}: expected a generator on {DEVICE}, but found one on cpu")
        result = function(*args, **kwargs)
        if name in ("as_tensor", "asarray") and gives_device != is_on_device(result):
            result = result.clone()  # it would share the memory of what it was given
        return placed(result) if gives_device else result


def install():
    """For the rest of this process, and in each thread that it starts."""
    # While they are imported, these two look at torch's own functions.
    import accelerate  # noqa: F401
    import transformers.modeling_utils

    torch.accelerator.current_accelerator = lambda check_available=False: torch.device(DEVICE.type)
    torch.accelerator.device_count = lambda: 1
    torch.accelerator.is_available = torch.backends.mps.is_built = lambda: True
    torch.backends.mps.is_available = cache(lambda: True)
    torch.backends.mps.is_macos_or_newer = lambda *_: True
    transformers.utils.is_torch_mps_available.cache_clear()
    torch.mps.get_rng_state = lambda *_: torch.get_rng_state()
    for name in ("empty_cache", "synchronize", "manual_seed", "set_rng_state"):
        for module in (torch.mps, torch.accelerator):
            setattr(module, name, lambda *_: None)

    def start(thread, plain_start=threading.Thread.start):
        def run(plain_run=thread.run):
            with Rules():
                plain_run()

        thread.run = run
        plain_start(thread)

    threading.Thread.start = start
    Rules().__enter__()


def pytest_sessionstart():
    install()


if __name__ == "__main__":
    from triptych.cli import main

    install()
    sys.exit(main(sys.argv[1:]))
