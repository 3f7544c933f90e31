"""`quantize` and `prepare`: their checks, and the choice between a kernel, torch and a traced operator."""

import functools
import json
from typing import Any

import torch

from cutjit.codegen import spelling
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.formats import (
    BLOCK_FORMATS,
    DATA_LAYOUTS,
    FLOAT_SCALED_FORMATS,
    FP4_FORMATS,
    has_scale_rounding,
)
from cutjit.errors import ConfigError, OperandError
from cutjit.runtime import devices
from cutjit.runtime.block_scaled import BlockScaled, read_format, read_name, read_scale_layout
from cutjit.runtime.kernel import Kernel, get_kernel, marked_kernel
from cutjit.runtime.launch import plans
from cutjit.runtime.ops import overwriting
from cutjit.runtime.schedule.sequencing import converter
from cutjit.runtime.tensors import fp8_torch, global_scales, layouts, quantize_torch, relayout
from cutjit.runtime.tensors.global_scales import FP32_LEAST, GlobalScale

SOURCE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _check_source(x: Any, format: str) -> None:
    if not isinstance(x, torch.Tensor):
        raise OperandError(f"Only a tensor can be quantised, not {type(x).__name__}.")
    if x.layout != torch.strided:
        raise OperandError(f"A {x.layout} tensor cannot be quantised; call .to_dense() first.")
    if not torch.compiler.is_compiling() and x.is_neg():
        raise OperandError("A negated view's sign is not in its memory; call .resolve_neg() first.")
    if x.dtype not in SOURCE_DTYPES:
        raise OperandError(
            f"A {x.dtype} tensor cannot be quantised; cast it to bfloat16, float16 or float32."
        )
    if not 1 <= x.ndim <= 3:
        raise OperandError(f"x has shape {list(x.shape)}; reshape it to [K], [rows, K] or [L, rows, K].")
    block = BLOCK_FORMATS[format].k_multiple
    if x.shape[-1] % block:
        raise OperandError(
            f"K={x.shape[-1]} is not a multiple of {format}'s block, {block}; pad x with zeros."
        )


def _read_rounding(value: Any, format: str) -> str | None:
    if has_scale_rounding(format):
        name = "even" if value is None else value
        return read_name("scale_rounding", name, quantize_torch.MX_ROUNDINGS, spelling.scale_rounding)
    if value is not None and spelling.scale_rounding("scale_rounding", value) != "even":
        raise ConfigError(
            f"scale_rounding={value} is for the MX formats; {format} has only one rule, so leave it out."
        )
    return None


def _check_divisors(factors: torch.Tensor, x: torch.Tensor) -> None:
    """Zero will do for a row of zeros, which is what its largest magnitude gives."""
    if (factors < 0).any():
        raise OperandError(f"global_scale holds {float(factors.min())}, but must be positive.")
    if not factors.all() and x.numel() and x[(factors == 0).expand(x.shape[:-1]).to(x.device)].any():
        raise OperandError("global_scale is zero for values that are not. Leave it out to compute one.")


def _read_factor(value: Any, x: torch.Tensor, format: str) -> GlobalScale | None:
    """The global scale to quantise with, or `None` if it is to be computed."""
    if not BLOCK_FORMATS[format].has_global_scale:
        global_scales.refuse(format, value)
        return 1.0
    if value is None:
        return None
    factor = global_scales.shaped(global_scales.read(value, x.device), x.shape[:-1])
    if not isinstance(factor, torch.Tensor):
        if factor < FP32_LEAST:
            raise OperandError(
                f"global_scale={factor} must be positive in float32; leave it out to compute one."
            )
    elif global_scales.is_on_host(value):
        _check_divisors(value.detach().float().reshape(factor.shape), x)
    return factor


@functools.cache
def _quantizer(dtype: torch.dtype, format: str, layout: str, rounding: str | None, device: int) -> Kernel:
    config = KernelConfig(op="quantize", a=dtype, out_dtype=format, out_scale_layout=layout)
    return get_kernel(config, scale_rounding=rounding, arch=devices.gpu_of(device).arch)


@functools.cache
def _converter(format: str, source: tuple[str, str], target: tuple[str, str], device: int) -> Kernel:
    return Kernel(converter(format, source, target, devices.gpu_of(device).arch))


def convert_with(kernel: Kernel, x: BlockScaled) -> BlockScaled:
    """`x` in the kernel's layouts. It shares its global scale, and data that keeps its layout."""
    values = {"a": x}
    plans.rewriting(kernel, x)([values])
    return values["out"]


def convert(x: BlockScaled, data_layout: str, scale_layout: str) -> BlockScaled:
    source, target = (x.data_layout, x.scale_layout), (data_layout, scale_layout)
    return convert_with(_converter(x.format, source, target, x.device.index), x)


def _eagerly(
    x: torch.Tensor,
    format: str,
    layout: str,
    rounding: str | None,
    factor: GlobalScale | None,
    kernel: Kernel | None = None,
    out: BlockScaled | None = None,
) -> BlockScaled:
    """Into `out`, which a kernel can write. Without one, the result shares a given global scale."""
    if x.is_cuda and x.numel():
        kernel = kernel or _quantizer(x.dtype, format, layout, rounding, x.get_device())
        run = plans.rewriting(kernel, x, factor, out)
        if out is not None:
            overwriting.begin(out, factor)
        values: dict[str, Any] = {"a": x, "a_global_scale": factor, "out": out}
        run([values])
        result: BlockScaled = values["out"]
        return result
    factor = quantize_torch.global_scale_of(x.detach()) if factor is None else factor
    data, scales = quantize_torch.encode(x.detach(), format, factor, rounding)
    result = BlockScaled(
        data, layouts.scales_to(layout, scales), format, scale_layout=layout, global_scale=factor
    )
    return result if out is None else overwriting.copy_into(out, result)


@functools.lru_cache(maxsize=256)
def _traced_kernel(config_json: str) -> Kernel | None:
    return marked_kernel(json.loads(config_json)) if config_json else None


@torch.library.custom_op("cutjit::quantize", mutates_args=())
def _operator(
    x: torch.Tensor,
    format: str,
    layout: str,
    rounding: str | None,
    factors: torch.Tensor | None,
    factor: float | None,
    kernel: str = "",
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the data, the scales, and the global scale if neither kind is given, else an empty tensor."""
    given = factor if factors is None else factors
    result = _eagerly(x, format, layout, rounding, given, _traced_kernel(kernel))
    computed = result.global_scale if given is None else x.new_empty(0, dtype=torch.float32)
    assert isinstance(computed, torch.Tensor)
    return result.data, result.scales, computed


@_operator.register_fake
def _(
    x: torch.Tensor,
    format: str,
    layout: str,
    rounding: str | None,
    factors: torch.Tensor | None,
    factor: float | None,
    kernel: str = "",
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    data, scales = layouts.empty_parts(format, x.shape, layout, x.device)
    return data, scales, x.new_empty(() if factors is None and factor is None else 0, dtype=torch.float32)


def _traced(
    x: torch.Tensor, format: str, layout: str, rounding: str | None, factor: GlobalScale | None, kernel: str
) -> BlockScaled:
    given = (factor, None) if isinstance(factor, torch.Tensor) else (None, factor)
    data, scales, computed = _operator(x.detach(), format, layout, rounding, *given, kernel)
    return BlockScaled(
        data, scales, format, scale_layout=layout, global_scale=computed if factor is None else factor
    )


def quantize_with(
    kernel: Kernel | None, x: Any, format: str, layout: str, rounding: str | None, global_scale: Any, out: Any
) -> BlockScaled:
    """`quantize` for canonical names, through `kernel` if there is one."""
    _check_source(x, format)
    layouts.check_scale_layout(layout, format)
    factor = _read_factor(global_scale, x, format)
    if out is not None:
        overwriting.check(out, x, format, layout, "row_major", factor)
    elif isinstance(factor, torch.Tensor):
        factor = factor.clone()
    if torch.compiler.is_compiling():
        result = _traced(x, format, layout, rounding, factor, kernel.config_json if kernel else "")
    elif out is None or overwriting.suits_a_kernel(out, x):
        return _eagerly(x, format, layout, rounding, factor, kernel, out)
    else:
        result = _eagerly(x, format, layout, rounding, factor, kernel)
    return result if out is None else overwriting.copy_into(out, result)


def _pinned_rules(
    kernel: Any, x: Any, format: str, layout: str | None, rounding: str | None
) -> tuple[str | None, str | None]:
    """The kernel's scale layout and rounding. Raises `ConfigError` if the call asks for something else."""
    if not isinstance(kernel, Kernel):
        raise ConfigError(f"quantize's config is a Kernel, from get_kernel, not {spelling.quoted(kernel)}.")
    _check_source(x, format)
    asked = {
        "op": "quantize",
        "a": str(x.dtype).removeprefix("torch."),
        "out_dtype": format,
        "out_scale_layout": layout and read_scale_layout(layout),
        "scale_rounding": rounding and _read_rounding(rounding, format),
    }
    for name, value in asked.items():
        if value not in (None, fixed := getattr(kernel.config, name)):
            raise ConfigError(f"The call has {name}={value}, but its kernel has {name}={fixed}.")
    return kernel.config.out_scale_layout, kernel.config.scale_rounding


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    scale_layout: str | None = None,
    global_scale: GlobalScale | None = None,
    scale_rounding: str | None = None,
    out: BlockScaled | None = None,
    config: Kernel | None = None,
) -> BlockScaled:
    """Quantises `x`, of shape [K], [rows, K] or [L, rows, K], in blocks along K.

    The CPU and the GPU give the same bits. A block that holds NaN or infinity gets a NaN scale, and no
    other block is affected. The result carries no gradient.

    `scale_layout` defaults to that of `out`, else `row_major`. NVFP4's `global_scale` is a number or a
    tensor (a scalar, one per row, one per group, or both); left out, it is computed from the largest finite
    magnitude, without a host synchronisation. `scale_rounding` is for the MX formats. `out` is overwritten
    and returned, its global scale included. `config` is a `Kernel` to use on a GPU, whose fields stand in
    for the keywords that are left out.

    Raises `OperandError` for an unsuitable tensor, and `ConfigError` for an unknown name.
    """
    format = read_format(format)
    if config is not None:
        scale_layout, scale_rounding = _pinned_rules(config, x, format, scale_layout, scale_rounding)
    if scale_layout is None:
        scale_layout = out.scale_layout if isinstance(out, BlockScaled) else "row_major"
    rounding = _read_rounding(scale_rounding, format)
    return quantize_with(config, x, format, read_scale_layout(scale_layout), rounding, global_scale, out)


def as_multiplied(weights: BlockScaled, a_format: str | None) -> BlockScaled:
    """The weights that a product with an A of this format multiplies by: FP4 beside fp8 is rounded to fp8."""
    if a_format not in FLOAT_SCALED_FORMATS or weights.format not in FP4_FORMATS:
        return weights
    format, factor = weights.format, weights.global_scale
    data, scales, *_ = relayout.with_torch(weights.parts, format, "row_major", "row_major")
    values = quantize_torch.decode(data, scales, format, 1.0, torch.float64)
    codes, units = fp8_torch.from_fp4(values, quantize_torch.scale_values(scales, format, torch.float64))
    return BlockScaled(
        codes, units * (factor if isinstance(factor, float) else factor[..., None]), "fp8_1x128"
    )


def prepared_layouts(format: str, k: int, a_format: str | None = None) -> tuple[str, str]:
    """The data layout and the scale layout that `prepare` gives."""
    can_shuffle = format in FP4_FORMATS and k % DATA_LAYOUTS["prepared"].columns == 0
    scale_layout = "row_major" if BLOCK_FORMATS[format].has_float_scales else "128x4"
    return "prepared" if can_shuffle and not a_format else "row_major", scale_layout


def prepare(weights: BlockScaled, *, a_format: str | None = None) -> BlockScaled:
    """A copy of the weights, in the layouts that run fastest. Nothing is lost.

    `a_format` is the format of the activations, or the one that they are rounded to, unless they stay 16-bit.
    """
    if not isinstance(weights, BlockScaled):
        raise OperandError(f"prepare takes a BlockScaled, not {type(weights).__name__}; quantize it first.")
    if a_format is not None:
        a_format = read_name("a_format", a_format, BLOCK_FORMATS, spelling.block_format)
    data_layout, scale_layout = prepared_layouts(weights.format, weights.shape[-1], a_format)
    return weights.with_layout(scale_layout=scale_layout, data_layout=data_layout)
