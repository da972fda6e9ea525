"""Our addition behind `set_precision`: inference in another number format. Each Triptych folder has this same file.

It swaps the larger linear layers for *fast layers*. One has the same parameters as the layer that it replaces, and
trains as that one does. For inference it keeps a *product*: a function from its input to its output, which holds a copy
of the weight in another format. A product is made on first use, and is not saved.

On x86 CPUs the products rest on *kernels*, which are private functions of torch. Any release may change those, so they
are checked before their first use, and give way to plain torch, with one warning, if they fail.
"""

import platform
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

Product = Callable[[Tensor], Tensor]
PRECISIONS = ("auto", "float32", "bfloat16", "int8")
SMALLEST_WEIGHT = 2**16  # a layer with fewer weights gains nothing from a lower format, so it stays exact
LEAST_WORK = 2**20  # with fewer multiplications than this, torch's own float32 product is as quick as any
FEW_ROWS = 8  # for fewer, rearranging a weight for oneDNN gains nothing


def cpu_feature(name: str) -> object:
    """A folder may meet a torch that is too old to tell, and then uses no feature."""
    return torch.cpu.get_capabilities().get(name) if hasattr(torch.cpu, "get_capabilities") else None


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16 itself. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(cpu_feature("avx512_bf16") or cpu_feature("amx_tile"))


def has_onednn() -> bool:
    """oneDNN is the library behind the kernels."""
    return torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def largest_level() -> int:
    """Of a weight in int8. An x86 CPU without VNNI adds pairs of products in 16 bits, which 127 could overflow."""
    return 127 if cpu_feature("avx512_vnni") or not has_onednn() else 63


def integer_kernel(levels: Tensor, scales: Tensor) -> Product:
    """Multiplies rows in uint8 with a weight's int8 levels, and each output with its scale."""
    onednn, zeros = torch.ops.onednn, torch.zeros(len(levels), dtype=torch.long)
    to_float32: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
    if not (cpu_feature("avx512_f") or cpu_feature("avx_vnni")):
        # With plain AVX2, oneDNN repacks a linear layer's weight at every call, but not a 1 x 1 convolution's. So the
        # rows become an image that is one pixel high.
        window = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation and groups
        taps = onednn.qconv_prepack(levels[..., None, None], scales, 1.0, 0, *window, [1, levels.shape[1], 1, 64])
        rest = (1.0, 0, taps, scales, zeros, None, *window, *to_float32)
        return lambda rows: onednn.qconv_pointwise(rows[None, None].permute(0, 3, 1, 2), *rest)[0, :, 0].T.contiguous()
    packed = cache(partial(onednn.qlinear_prepack, levels, None))
    reads_in_place = cpu_feature("avx512_vnni") and not cpu_feature("amx_tile")

    def multiply(rows: Tensor) -> Tensor:
        if reads_in_place and len(rows) < FEW_ROWS:
            return torch._int_mm(rows, levels.T).float().mul_(scales)
        return onednn.qlinear_pointwise(rows, 1.0, 0, packed(), scales, zeros, None, *to_float32)

    return multiply


def float32_kernel(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for contiguous tensors. MKL, which torch would use, takes a slow path on AMD's CPUs."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


@cache
def has_kernels() -> bool:
    """Tries products of small whole numbers, which every kernel has to get exactly right."""
    if not has_onednn():
        return False
    numbers = torch.arange(24 * 40, device="cpu").view(24, 40)
    rows, weight = (numbers * 37 % 256).float(), (numbers * 11 % 127 - 63).float()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            multiply = integer_kernel(weight.to(torch.int8), weight.new_ones(len(weight)))
            results = [multiply(rows.byte()), multiply(rows[:1].byte()), float32_kernel(rows, weight, None)]
            if all(torch.equal(result, rows[: len(result)] @ weight.T) for result in results):
                return True
        fault = "one gave a wrong result"
    except Exception as error:  # there is no telling how a later torch will refuse
        fault = str(error).partition("\n")[0]
    message = f"The quick kernels do not work in torch {torch.__version__} ({fault}). Slower ones give equal results."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return False


def round_weight(weight: Tensor, largest: int | None = None) -> tuple[Tensor, Tensor]:
    """The int8 levels, and for each output the size of one level. `largest` is by default what this CPU allows."""
    levels = weight.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    rows = max(1, 2**18 // weight.shape[1])  # so many stay in the CPU's cache through all the steps
    for part, level, scale in zip(weight.detach().split(rows), levels.split(rows), scales.split(rows)):
        scale.copy_(part.abs().amax(1).float().clamp_(min=1e-30) / (largest or largest_level()))
        level.copy_((part / scale[:, None]).round_())
    return levels, scales


def int8_product(levels: Tensor, scales: Tensor, bias: Tensor | None) -> Product:
    """Each token gets its own scale too, so no answer depends on the rest of its batch."""
    row_sums = levels.sum(1, dtype=torch.int32) * scales
    plain = None if has_kernels() else levels.float()
    multiply = integer_kernel(levels, scales) if plain is None else lambda rows: F.linear(rows.float(), plain) * scales

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).float().contiguous()
        # Each token's values become 256 levels, where a value is about `low + level * step`.
        low = rows.amin(1, keepdim=True).clamp_(max=0)
        step = (rows.amax(1, keepdim=True).clamp_(min=1e-30) - low) / 255
        # The cast rounds down, hence the 0.5. It goes by way of int16, since torch's cast straight to uint8 is slow.
        rounded = (rows * step.reciprocal()).add_(0.5 - low / step).to(torch.int16).to(torch.uint8)
        y = multiply(rounded).mul_(step).addcmul_(low, row_sums)
        return (y if bias is None else y.add_(bias)).to(x.dtype).view(*x.shape[:-1], -1)

    return product


def float32_product(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    is_worth_it = x.numel() * len(weight) >= LEAST_WORK and not torch.is_autocast_enabled("cpu")
    return float32_kernel(x.contiguous(), weight, bias) if is_worth_it else F.linear(x, weight, bias)


class FastLinear(nn.Linear):
    precision: str
    plain_class: type[nn.Linear]  # what the layer was before
    # Which state of the tensors the products were made from, the weight that keeps its address unique, and they.
    _made: tuple[tuple[int, ...], Tensor, dict[object, Product]] | None = None

    def _new_product(self, columns: slice, bias: Tensor | None) -> Product:
        weight = self.weight.detach()
        if self.precision == "int8":
            if not weight.is_cpu:
                raise ValueError(f"int8 needs a CPU, but the model is now on {weight.device}; call set_precision again")
            return int8_product(*round_weight(weight[:, columns]), bias)
        if self.precision == "float32" and weight.is_cpu and weight.dtype == torch.float32:
            return partial(float32_product, weight[:, columns].contiguous(), bias)
        # In bfloat16, autocast converts the input and the bias.
        narrow = weight[:, columns].bfloat16() if self.precision == "bfloat16" else weight[:, columns]
        return partial(F.linear, weight=narrow, bias=bias)

    def product(self, columns: slice = slice(None), with_bias: bool = True) -> Product:
        """The layer as a function, for the present mode. With `columns`, it takes only those of its inputs."""
        weight, bias, is_compiling = self.weight, self.bias if with_bias else None, torch.compiler.is_compiling()
        if not is_inferring(self):
            if self._made is not None:  # a fused optimiser changes weights without counting up their version
                self._made = None
        elif is_compiling and self.precision == "int8":
            # A compiled model has to round as it did before, and the compiler cannot follow the int8 kernels.
            return partial(self._outside_the_graph, columns, with_bias)
        # The compiler has its own kernels. And bfloat16 needs autocast, which is off if a layer is called by itself.
        elif not is_compiling and (self.precision != "bfloat16" or torch.is_autocast_enabled(weight.device.type)):
            stamp = (weight.data_ptr(), 0 if weight.is_inference() else weight._version, id(self.bias))
            if (made := self._made) is None or made[0] != stamp:
                made = self._made = (stamp, weight.detach(), {})
            if (key := (columns.start, columns.stop, with_bias)) not in made[2]:
                made[2][key] = self._new_product(columns, bias)
            return made[2][key]
        return partial(F.linear, weight=weight[:, columns], bias=bias)

    @torch.compiler.disable
    def _outside_the_graph(self, columns: slice, with_bias: bool, x: Tensor) -> Tensor:
        return self.product(columns, with_bias)(x)

    def forward(self, input: Tensor) -> Tensor:
        return self.product()(input) if input.numel() else super().forward(input)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._made = None
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_made": None}  # oneDNN's tensors can be neither copied nor pickled

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.precision}"


def is_inferring(module: nn.Module) -> bool:
    """Whether nothing is learning from the computation, or recording it."""
    return not (module.training or torch.is_grad_enabled() or torch.compiler.is_exporting() or torch.jit.is_tracing())


def large_layers(model: PreTrainedModel) -> list[nn.Linear]:
    """Those that a lower precision applies to. A layer that a quantising library has changed is left to it."""
    return [
        layer
        for name, layer in model.named_modules()
        if getattr(layer, "plain_class", type(layer)).forward is nn.Linear.forward
        and type(layer.weight) is nn.Parameter
        and layer.weight.numel() >= SMALLEST_WEIGHT
        and not name.startswith(model._exact_layers)
    ]


def set_precision(model: PreTrainedModel, precision: str) -> None:
    """Only a layer's class changes, as with torch's parametrizations. So its hooks stay, and every reference to it."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    on_cpu = model.device.type == "cpu"
    if precision == "auto":
        precision = "bfloat16" if has_bfloat16(model.device) else "float32"
        precision = "int8" if on_cpu and not cpu_feature("amx_tile") and has_kernels() else precision
    if precision == "int8" and not on_cpu:
        raise ValueError(f"int8 needs a CPU, but the model is on {model.device}")
    if precision == "float32":
        model.float()
    model._lower_precision = None if f"torch.{precision}" == str(model.dtype) else precision
    for layer in model.modules():
        if original := vars(layer).pop("plain_class", None):
            layer.__class__ = original
            del layer.precision, layer._made
    is_on_amd = on_cpu and str(cpu_feature("cpu_name")).startswith("AMD") and torch.backends.mkldnn.enabled
    if model._lower_precision or (precision == "float32" and is_on_amd and has_kernels()):
        for layer in large_layers(model):
            vars(layer).update(precision=precision, plain_class=type(layer), _made=None)
            layer.__class__ = FastLinear
        # glibc asks the system for new pages for each large tensor, which is slow, until one as large was freed.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
