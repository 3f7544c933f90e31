"""A call's results as tracing needs to know them: from its request, and from sizes that may be symbolic."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cutjit.codegen.formats import BLOCK_FORMATS, HALF_DTYPES
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.launch import copies
from cutjit.runtime.launch.checks import Values
from cutjit.runtime.launch.matrices import DTYPE_NAMES, DTYPES
from cutjit.runtime.launch.requests import requested_config
from cutjit.runtime.ops import flattening
from cutjit.runtime.tensors import layouts


class Results(NamedTuple):
    out_dtype: str | None
    scale_layout: str | None
    has_n: bool
    halves_b: bool
    further_outputs: tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def _read(request: str) -> tuple[Any, ...]:
    config = requested_config(flattening.read_request(request))
    written = tuple(operand.key for operand in config.operands if operand.result)
    halves_b = config.gating not in (None, "pair")
    return config.out_dtype, config.out_scale_layout, config.operation.has_n, halves_b, written


def _fields(request: str) -> tuple[Any, ...]:
    return _read(request)


# What `torch.compiler.assume_constant_result` does, after it has taken seconds to import the compiler.
vars(_fields)["_dynamo_marked_constant"] = True


def of(request: str) -> Results:
    return Results(*_fields(request))


def _matrix_shape(operand: torch.Tensor | BlockScaled) -> tuple[int, ...]:
    """Tracing goes on past an operand with too few dimensions, so that the call's own check names it."""
    return (1,) * (2 - operand.ndim) + tuple(operand.shape)


def shape(results: Results, values: Values) -> tuple[int, ...]:
    """The shape that the checks give for operands that pass them."""
    *a_batch, m, _ = _matrix_shape(values["a"])
    b_shape = _matrix_shape(values["b"])
    n = b_shape[-2] // 2 if results.halves_b else b_shape[-2]
    for name in ("a_rows", "expert_ids"):
        if isinstance(values.get(name), torch.Tensor):
            return values[name].numel(), n
    if values.get("offsets") is not None:
        return m, n
    has_vectors = not results.has_n and len(b_shape) == 2 and b_shape[0] != 1
    b_batch = b_shape[:-1] if has_vectors else b_shape[:-2]
    batch = a_batch if a_batch and (a_batch[0] != 1 or not b_batch) else b_batch
    return (*batch, m, n) if results.has_n else (*batch, m)


def empty(results: Results, values: Values) -> list[torch.Tensor]:
    """Room for `out`: a tensor, or data and scales."""
    a, extents, format = values["a"], shape(results, values), results.out_dtype
    if format in BLOCK_FORMATS:
        return layouts.empty_parts(format, extents, results.scale_layout or "row_major", a.device)
    own = DTYPE_NAMES.get(a.dtype) if isinstance(a, torch.Tensor) else None
    dtype = DTYPES[format or (own if own in HALF_DTYPES else "bfloat16")]
    return [torch.empty(extents, dtype=dtype, device=a.device)]


def parts(result: torch.Tensor | BlockScaled) -> list[torch.Tensor]:
    return [result.data, result.scales] if isinstance(result, BlockScaled) else [result]


def joined(results: Results, groups: Sequence[Values], tensors: list[torch.Tensor]) -> list[Any]:
    """Each group's result, from the `parts` of all."""
    if results.out_dtype not in BLOCK_FORMATS:
        return tensors
    return [
        BlockScaled(
            data,
            scales,
            results.out_dtype,
            scale_layout=results.scale_layout or "row_major",
            global_scale=copies.own_scale(
                values.get("out_global_scale", 1), shape(results, values), values.get("offsets")
            ),
        )
        for values, data, scales in zip(groups, tensors[::2], tensors[1::2], strict=True)
    ]
