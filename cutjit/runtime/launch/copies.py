"""The steps that torch runs. What they make does not outlive the call, and packed operands stay packed."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.formats import BLOCK_FORMATS
from cutjit.runtime.block_scaled import BlockScaled, unchecked
from cutjit.runtime.launch.checks import Checked
from cutjit.runtime.schedule import steps
from cutjit.runtime.schedule.calls import AMPLE_ALIGNMENT_BYTES
from cutjit.runtime.tensors import global_scales, layouts, relayout
from cutjit.runtime.tensors.global_scales import GlobalScale

_IDENTITIES = {"sum": 0.0, "amax": -math.inf}


def aligned_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor whose last dimension is dense, and padded so that the other strides are aligned."""
    step, columns = AMPLE_ALIGNMENT_BYTES // dtype.itemsize, shape[-1]
    padded = torch.empty(*shape[:-1], -(-columns // step) * step, dtype=dtype, device=device)
    return padded[..., :columns] if columns % step else padded


def _aligned_copy(tensor: torch.Tensor) -> torch.Tensor:
    return aligned_empty(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def _with_copy(matrix: BlockScaled, part: str) -> BlockScaled:
    data, scales, factor = matrix.checked()
    if part == "data":
        data = _aligned_copy(data)
    elif part == "scales":
        plain_shape = layouts.scale_shape(matrix.format, matrix.shape, "row_major")
        plain = layouts.scales_from(matrix.scale_layout, scales, plain_shape)
        scales = layouts.scales_to(matrix.scale_layout, plain)
    elif isinstance(factor, torch.Tensor):
        factor = factor.contiguous()
    return unchecked((data, scales, factor), matrix.format, matrix.data_layout, matrix.scale_layout)


def as_matrices(vectors: Any) -> Any:
    """[L, K], in no tiled layout, seen as [L, 1, K]."""
    if isinstance(vectors, torch.Tensor):
        return vectors.unsqueeze(1)
    data, scales, factor = vectors.checked()
    if isinstance(factor, torch.Tensor) and factor.ndim:
        factor = factor.unsqueeze(1)
    return vectors.with_tensors(data.unsqueeze(1), scales.unsqueeze(1), factor)


def _relaid(matrix: BlockScaled, data_layout: str, scale_layout: str) -> BlockScaled:
    return matrix.with_parts(relayout.with_torch(matrix.parts, matrix.format, data_layout, scale_layout))


def _by_row(factor: torch.Tensor, rows: int, offsets: torch.Tensor) -> torch.Tensor:
    by_group = global_scales.shaped(factor, (len(offsets), rows))
    assert isinstance(by_group, torch.Tensor)
    row = torch.arange(rows, device=offsets.device, dtype=offsets.dtype)
    group = torch.searchsorted(offsets.contiguous(), row, right=True).clamp_(max=len(offsets) - 1)
    return by_group.expand(len(offsets), rows)[group, row]


def own_scale(factor: Any, shape: Sequence[int], offsets: torch.Tensor | None) -> GlobalScale:
    """A call's `out_global_scale` as its result holds it."""
    if not isinstance(factor, torch.Tensor):
        return float(factor)
    if offsets is not None and factor.numel() > 1:
        return _by_row(factor, shape[0], offsets)
    return global_scales.shaped(factor.clone(), tuple(shape[:-1]))


def finish_empty(stored: KernelConfig, groups: Sequence[Checked], values: Sequence[dict[str, Any]]) -> None:
    """What is left of a call whose results have no element."""
    format, layout = str(stored.out_dtype), str(stored.out_scale_layout)
    for group, own in zip(groups, values, strict=True):
        for operand in group.further_outputs:
            own[operand.key].fill_(_IDENTITIES.get(str(operand.result), 0))
        if format in BLOCK_FORMATS:
            data, scales = (
                part.zero_() for part in layouts.empty_parts(format, group.out_shape, layout, group.device)
            )
            factor = own_scale(own.get("out_global_scale", 1), group.out_shape, own.get("offsets"))
            own["out"] = unchecked((data, scales, factor), format, "row_major", layout)


def run(step: steps.Step, values: dict[str, Any]) -> Any:
    """The step's result."""
    source = values.get(step.source)
    match step:
        case steps.OwnScale():
            return own_scale(source, values["out.float32"].shape, values.get("offsets"))
        case _ if not isinstance(source, torch.Tensor | BlockScaled) or source.ndim == 0:
            return source  # Only another group of a list needs the copy.
        case steps.CopyBack():
            return values[step.target].copy_(source)
        case steps.Gather() if isinstance(source, torch.Tensor):
            rows = source.index_select(0, values["a_rows"].clamp(0, len(source) - 1))
            return (
                _aligned_copy(rows) if rows.stride(0) * rows.element_size() % AMPLE_ALIGNMENT_BYTES else rows
            )
        case steps.Copy(layout="column_major"):
            return _aligned_copy(torch.atleast_2d(source).mT).mT  # type: ignore[no-untyped-call]
        case steps.Copy() if isinstance(source, torch.Tensor):
            return _aligned_copy(source)
        case steps.CopyPart() if isinstance(source, BlockScaled):
            return _with_copy(source, step.part)
        case steps.SplitVectors() if isinstance(source, BlockScaled):
            return _with_copy(
                _relaid(as_matrices(_relaid(source, "row_major", "row_major")), *step.layouts), "data"
            )
        case steps.MaskRows() if isinstance(source, torch.Tensor):
            is_grouped = torch.arange(len(source), device=source.device) < values["offsets"][-1]
            return torch.where(is_grouped.unsqueeze(1), source, 0).contiguous()
        case steps.SpreadScale() if isinstance(source, torch.Tensor):
            return _by_row(source, len(values.get("a_rows", values["a"])), values["offsets"])
    raise AssertionError(f"{step!r} cannot take {source!r}")
