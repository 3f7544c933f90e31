"""The public matrix operations."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

import torch
from torch.compiler import is_compiling

from cutjit.codegen.operations import OPERATIONS
from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.kernel import Kernel, KernelLike
from cutjit.runtime.launch import plans
from cutjit.runtime.launch.requests import Request, config_key
from cutjit.runtime.ops import operators, overwriting, programs, quantize_kernel
from cutjit.runtime.ops.group_lists import groups_of, run_grouped

Matrix = torch.Tensor | BlockScaled
Factor = float | torch.Tensor


Given = Factor | None
"""An operand of the epilogue, or a global scale. `None` is the same as left out."""

Operands = Mapping[str, Any] | None
"""Those that the epilogue names with an index."""

_SEQUENCES = frozenset((tuple, list))
_MAY_BE_PACKED = _SEQUENCES | {BlockScaled}
_RUNS: dict[str | None, Callable[..., Any]] = {
    op: run_grouped if each.groupings else plans.run
    for op, each in OPERATIONS.items()
    if each.multiplies and not each.is_layer
}


def _into_packed(request: Request, a: Any, b: Any, out: Any, named: Any) -> Any:
    """Checks a block-scaled `out`, or a list of them, and copies the results there."""
    is_list = type(a) in _SEQUENCES
    groups = groups_of(a, b, out, named) if is_list else [{"a": a, "b": b, "out": out, **named}]
    for values in groups:
        request = programs.request_for(request, values)
    computed = _operate(request, a, b, None, None, named)
    if is_list:
        return [overwriting.copy_into(own, result) for own, result in zip(out, computed, strict=True)]
    return overwriting.copy_into(out, computed)


def _operate(
    fields: tuple[Any, ...], a: Any, b: Any, out: Any, operands: Any, named: Any, name: Hashable = None
) -> Any:
    """`fields` are a `Request`'s, as a plain tuple is several times quicker to make.

    `name` stands for them among the plans, if the caller has one that is quicker to hash.
    """
    if operands is not None:
        named = programs.with_operands(named, operands)
    if type(b) in _SEQUENCES and type(a) not in _SEQUENCES:
        b, named = programs.with_pair(named, b)
    if type(out) in _MAY_BE_PACKED and programs.is_packed(out):
        return _into_packed(Request(*fields), a, b, out, named)
    if is_compiling():
        return operators.traced(Request(*fields), a, b, out, named)
    if name is None:
        name = fields if fields[4] is None else (config_key(fields[4]), fields[:4], fields[5:])
    return _RUNS[fields[0]](name, fields, a, b, out, named)


def call_kernel(kernel: Kernel, a: Any, b: Any, out: Any, named: dict[str, Any]) -> Any:
    """`Kernel.__call__`."""
    op = kernel.config.op
    if op in _RUNS:
        operands = named.pop("operands", None) if named else None
        return _operate((op, None, None, None, kernel), a, b, out, operands, named, kernel.config_json)
    if kernel.config.operation.is_step:
        raise OperandError(
            "This kernel is only a step of a call: of cutjit.moe, or of a product with fusion='separate' or "
            "decoding='separate'."
        )
    if b is not None:
        raise OperandError("A quantize kernel takes one tensor; pass global_scale= and out= by name.")
    return quantize_kernel.call(kernel, a, out=out, **named)


def gemm(
    a: Matrix,
    b: Matrix | tuple[Matrix, Matrix],
    *,
    out: Matrix | None = None,
    out_dtype: torch.dtype | str | None = None,
    epilogue: str | None = None,
    quantize_a: bool | str | None = None,
    a_format: str | None = None,
    config: KernelLike = None,
    operands: Operands = None,
    gating: str | None = None,
    out_scale_layout: str | None = None,
    scale_rounding: str | None = None,
    **keywords: Given,
) -> Any:
    """`epilogue(a @ b.T)` for `a` [M, K] or [L, M, K] and `b` [N, K] or [L, N, K], on the current stream.

    `bias=` with no epilogue means `acc + bias`. With `quantize_a`, a plain `a` is first quantised to the
    format that suits `b`; `a_format` names another, and implies `quantize_a`. A partial `config` fixes its
    fields and leaves the rest to selection, and a `Kernel` is used as it is.

    `operands` holds what the epilogue names with an index, its further outputs too. An epilogue of `gate`
    and `up` takes a pair as `b`, or one matrix of 2N rows and `gating`. With a block-scaled `out_dtype` the
    result is a `BlockScaled`, and for nvfp4 `out_global_scale` is required.

    Raises `OperandError` or `ConfigError`, with nothing launched, for a call that cannot be made.
    """
    fields = (
        "gemm",
        out_dtype,
        epilogue,
        quantize_a,
        config,
        gating,
        out_scale_layout,
        scale_rounding,
        a_format,
    )
    return _operate(fields, a, b, out, operands, keywords)


def gemv(
    a: Matrix,
    b: Matrix,
    *,
    out: Matrix | None = None,
    out_dtype: torch.dtype | str | None = None,
    epilogue: str | None = None,
    quantize_a: bool | str | None = None,
    a_format: str | None = None,
    config: KernelLike = None,
    operands: Operands = None,
    out_scale_layout: str | None = None,
    scale_rounding: str | None = None,
    **keywords: Given,
) -> Any:
    """The matrix `a`, [M, K] or [L, M, K], times the vector `b`, [K] or [L, K]. Gives [M] or [L, M].

    It is `gemm` with N = 1, except that `bias` is [M].
    """
    fields = (
        "gemv",
        out_dtype,
        epilogue,
        quantize_a,
        config,
        None,
        out_scale_layout,
        scale_rounding,
        a_format,
    )
    return _operate(fields, a, b, out, operands, keywords)


@overload
def grouped_gemm(
    a: Matrix,
    b: Matrix | tuple[Matrix, Matrix],
    *,
    offsets: torch.Tensor | None = None,
    out: Matrix | None = None,
    out_dtype: torch.dtype | str | None = None,
    epilogue: str | None = None,
    quantize_a: bool | str | None = None,
    a_format: str | None = None,
    config: KernelLike = None,
    operands: Operands = None,
    gating: str | None = None,
    out_scale_layout: str | None = None,
    scale_rounding: str | None = None,
    **keywords: Given,
) -> Any: ...


@overload
def grouped_gemm(
    a: Sequence[Matrix],
    b: Sequence[Matrix],
    *,
    out: Sequence[Matrix] | None = None,
    out_dtype: torch.dtype | str | None = None,
    epilogue: str | None = None,
    quantize_a: bool | str | None = None,
    a_format: str | None = None,
    config: KernelLike = None,
    operands: Operands = None,
    gating: None = None,
    out_scale_layout: str | None = None,
    scale_rounding: str | None = None,
    **keywords: Factor | Sequence[Factor] | None,
) -> list[Any]: ...


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: torch.dtype | str | None = None,
    epilogue: str | None = None,
    quantize_a: bool | str | None = None,
    a_format: str | None = None,
    config: KernelLike = None,
    operands: Operands = None,
    gating: str | None = None,
    out_scale_layout: str | None = None,
    scale_rounding: str | None = None,
    **keywords: Any,
) -> Any:
    """Many products in one launch; otherwise like `gemm`.

    With lists, each group has its own M, N, K and L, and `out` and the operands are lists too. With
    `offsets`, the int32 cumulative row counts of G groups on the GPU, `a` is [rows, K] and `b` is [G, N, K];
    `alpha`, `beta`, `bias` and `col_scale` may be per group, and rows past the last end are not written.

    `a_rows`, int32, gathers: row r of the result then has row `a_rows[r]` of `a`. `expert_ids` in place of
    `offsets` gives each row of the result its own group, with `a` repeated row by row to as many.
    """
    fields = (
        "grouped_gemm",
        out_dtype,
        epilogue,
        quantize_a,
        config,
        gating,
        out_scale_layout,
        scale_rounding,
        a_format,
    )
    return _operate(fields, a, b, out, operands, keywords)
