"""The operands of probes, in any format and layout. They are made by torch alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cutjit.codegen.config import KernelConfig
from cutjit.codegen.formats import BLOCK_FORMATS, has_global_scale
from cutjit.codegen.operands import Operand
from cutjit.runtime.block_scaled import BlockScaled
from cutjit.runtime.tensors import quantize_torch, relayout
from cutjit.runtime.tensors.global_scales import GlobalScale

Matrix = torch.Tensor | BlockScaled

# Neither a power of two nor 1, so that a kernel that forgets a global scale, or rounds with it, is caught.
GLOBAL_SCALE = 0.8125


def values_of(matrix: Matrix) -> torch.Tensor:
    return matrix.dequantize(torch.float64) if isinstance(matrix, BlockScaled) else matrix.double()


def encoded(
    x: torch.Tensor,
    format: str,
    global_scale: GlobalScale = 1.0,
    *,
    rounding: str | None = None,
    layout: str | None = None,
    scale_layout: str | None = None,
) -> Matrix:
    """`x` in any format and layout, by torch alone, so that no kernel is trusted to check another."""
    if format not in BLOCK_FORMATS:
        x = x.to(getattr(torch, format))
        return x.mT.contiguous().mT if layout == "column_major" else x
    global_scale = global_scale if has_global_scale(format) else 1.0
    data, scales = quantize_torch.encode(x, format, global_scale, rounding or "even")
    return relaid(BlockScaled(data, scales, format, global_scale=global_scale), layout, scale_layout)


def relaid(matrix: BlockScaled, layout: str | None = None, scale_layout: str | None = None) -> BlockScaled:
    """`with_layout` by torch alone. A layout left out is row-major."""
    parts = relayout.with_torch(
        matrix.parts, matrix.format, layout or "row_major", scale_layout or "row_major"
    )
    return matrix.with_parts(parts)


def cloned(matrix: Any) -> Any:
    if isinstance(matrix, list | tuple):
        return type(matrix)(map(cloned, matrix))
    if isinstance(matrix, torch.Tensor):
        return matrix.clone()
    return matrix.with_parts(matrix.parts._replace(data=matrix.data.clone(), scales=matrix.scales.clone()))


def stored_bytes(matrix: Matrix | Sequence[Matrix]) -> int:
    if isinstance(matrix, Sequence):
        return sum(map(stored_bytes, matrix))
    return matrix.nbytes if isinstance(matrix, torch.Tensor) else matrix.data.nbytes + matrix.scales.nbytes


@dataclass(frozen=True)
class RandomOperands:
    """Seeded random operands for one config."""

    config: KernelConfig
    generator: torch.Generator
    has_global_scales: bool

    def normal(self, *extents: int) -> torch.Tensor:
        return torch.randn(extents, generator=self.generator, device=self.generator.device)

    def factors(self, *extents: int) -> torch.Tensor:
        return torch.rand(extents, generator=self.generator, device=self.generator.device) + 0.5

    @property
    def global_scale(self) -> float:
        return GLOBAL_SCALE if self.has_global_scales else 1.0

    def operand(self, operand: Operand, *extents: int) -> torch.Tensor:
        """One of the epilogue's. Scalars and vectors are near 1, since it may divide by them."""
        return (
            self.normal(*extents).to(getattr(torch, operand.dtype))
            if operand.dtype
            else self.factors(*extents)
        )

    def routing(self, group_rows: Sequence[int]) -> dict[str, torch.Tensor]:
        """The keywords that give the groups these rows in turn."""
        counts = torch.tensor(group_rows, device=self.generator.device)
        if self.config.grouping == "ids":
            return {"expert_ids": torch.repeat_interleave(counts)}
        keywords = {"offsets": counts.cumsum(0).int()}
        if self.config.a_layout == "indexed":
            keywords["a_rows"] = self.normal(sum(group_rows)).argsort().int()
        return keywords

    def matrix(self, side: str, *extents: int) -> Matrix:
        """Operand a or b. Its block scales differ, and its products with the other are about 1."""
        *leading, k = extents
        magnitudes = (self.factors(*leading, -(-k // 32)) ** 2).repeat_interleave(32, dim=-1)[..., :k]
        x = self.normal(*extents) * magnitudes * max(k, 1) ** -0.25
        is_per_row = side == "b" and self.has_global_scales
        return encoded(
            x,
            getattr(self.config, side),
            self.factors(*leading) if is_per_row else self.global_scale,
            layout=getattr(self.config, f"{side}_layout"),
            scale_layout=getattr(self.config, f"{side}_scale_layout"),
        )
