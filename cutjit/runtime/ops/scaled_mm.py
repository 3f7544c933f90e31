"""`scaled_mm`: the signature and conventions of `torch._scaled_mm`, on cutjit's kernels."""

from collections.abc import Callable

import torch

from cutjit.errors import OperandError
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.ops import operations
from cutjit.runtime.tensors import fp8_torch, layouts

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_OUT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_BLOCK_FORMATS = {
    (torch.float4_e2m1fn_x2, torch.float8_e4m3fn): "nvfp4",
    (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu): "mxfp4",
    (torch.float8_e4m3fn, torch.float8_e8m0fnu): "mxfp8",
}
_FP8_BLOCK_PAIRS = (("fp8_1x128", "fp8_128x128"), ("fp8_1x128", "fp8_1x128"), ("fp8_128x128", "fp8_1x128"))


def _check_matrices(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise OperandError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    input, mat2 = tensors["input"], tensors["mat2"]
    if input.ndim != 2 or mat2.ndim != 2 or input.shape[1] != mat2.shape[0]:
        raise OperandError(
            f"input has shape {list(input.shape)} and mat2 has {list(mat2.shape)}, but scaled_mm takes "
            "[M, K] and [K, N]. For weights stored as [N, K], pass their transpose."
        )


_gemm: Callable[..., torch.Tensor] = operations.gemm


def _out_dtype(out_dtype: torch.dtype | None, out: torch.Tensor | None, input: torch.Tensor) -> torch.dtype:
    dtype = out_dtype or (out if isinstance(out, torch.Tensor) else input).dtype
    if dtype not in _OUT_DTYPES:
        raise OperandError(
            f"scaled_mm does not write {dtype}, which is the input's dtype unless out_dtype is given. "
            "Pass out_dtype=torch.float16, torch.bfloat16 or torch.float32."
        )
    return dtype


def _in_blocks(
    input: torch.Tensor, weights: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> tuple[BlockScaled, BlockScaled]:
    """torch's pairs of 1x128 and 128x128 blocks. Its scales may be column-major, and are then copied."""
    shapes = {
        (a, b): (
            layouts.scale_shape(a, input.shape, "row_major"),
            layouts.scale_shape(b, weights.shape, "row_major")[::-1],
        )
        for a, b in _FP8_BLOCK_PAIRS
    }
    for (a_format, b_format), (a_shape, b_shape) in shapes.items():
        if scale_a.shape == a_shape and scale_b.shape == b_shape:
            if not input.dtype == weights.dtype == torch.float8_e4m3fn:
                raise OperandError("Scales for blocks need torch.float8_e4m3fn on both sides.")
            a = BlockScaled(input, fp8_torch.as_1x128(scale_a, a_format, input.shape), "fp8_1x128")
            return a, BlockScaled(weights, scale_b.t().contiguous(), b_format)
    blockwise = " or ".join(f"{list(a_shape)} and {list(b_shape)}" for a_shape, b_shape in shapes.values())
    raise OperandError(
        f"scale_a has shape {list(scale_a.shape)} and scale_b has {list(scale_b.shape)}, but fp8 scales "
        f"must be per tensor (one element each) or per row ([{len(input)}, 1] and [1, {len(weights)}]), or "
        f"for 1x128 and 128x128 blocks ({blockwise})."
    )


def scaled_mm(
    input: torch.Tensor,
    mat2: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`input` [M, K] times `mat2` [K, N], each with its scales, as `torch._scaled_mm` takes them.

    It takes NVFP4, MXFP4 and MXFP8 with scales in the 128x4 layout, and fp8 with float32 scales per tensor,
    per row, or for blocks of 1x128 and 128x128. `use_fast_accum` permits a coarser sum, which is never
    used. Raises `OperandError`, naming the case, for anything else.
    """
    _check_matrices({"input": input, "mat2": mat2, "scale_a": scale_a, "scale_b": scale_b})
    if scale_result is not None:
        raise OperandError("scale_result is for fp8 outputs, which scaled_mm does not write. Leave it out.")
    dtype, weights = _out_dtype(out_dtype, out, input), mat2.t()
    if isinstance(bias, torch.Tensor):
        bias = bias.reshape(-1)

    format = _BLOCK_FORMATS.get((input.dtype, scale_a.dtype))
    if format and (mat2.dtype, scale_b.dtype) == (input.dtype, scale_a.dtype):
        a = BlockScaled(input, scale_a, format, scale_layout="128x4")
        b = BlockScaled(weights, scale_b, format, scale_layout="128x4")
        return _gemm(a, b, out=out, out_dtype=dtype, bias=bias)
    if not (input.dtype in _FP8 and mat2.dtype in _FP8 and scale_a.dtype == scale_b.dtype == torch.float32):
        raise OperandError(
            f"scaled_mm does not take {input.dtype} x {mat2.dtype} with {scale_a.dtype} and {scale_b.dtype} "
            "scales. It takes NVFP4, MXFP4 or MXFP8 on both sides, or fp8 with float32 scales."
        )

    plus_bias = "" if bias is None else " + bias"
    if scale_a.numel() == 1 and scale_b.numel() == 1:
        alpha, beta, epilogue = scale_a.reshape(()), scale_b.reshape(()), "alpha * beta * acc" + plus_bias
        return _gemm(
            input, weights, out=out, out_dtype=dtype, epilogue=epilogue, bias=bias, alpha=alpha, beta=beta
        )
    m, n = input.shape[0], weights.shape[0]
    if scale_a.shape != (m, 1) or scale_b.shape != (1, n):
        return _gemm(*_in_blocks(input, weights, scale_a, scale_b), out=out, out_dtype=dtype, bias=bias)
    return _gemm(
        input,
        weights,
        out=out,
        out_dtype=dtype,
        epilogue="acc * row_scale * col_scale" + plus_bias,
        bias=bias,
        row_scale=scale_a[:, 0],
        col_scale=scale_b[0],
    )
