"""What CUTLASS's blockwise mainloops have in common: fp8_1x128 times fp8_128x128, scaled in software."""

from __future__ import annotations

from collections.abc import Iterable

from cutjit.codegen.builder.blocks import Product
from cutjit.codegen.builder.family import BuilderFamily, gated_samples, product_of
from cutjit.codegen.config import KernelConfig
from cutjit.codegen.family import Legal, Shape, only

BLOCK = 128
_PAIR = {"a": "fp8_1x128", "b": "fp8_128x128"}


class BlockwiseFamily(BuilderFamily):
    def __init__(self) -> None:
        super().__init__()
        scales = only("row_major", because="float32 scales have no other layout")
        self.rules = {
            **self.rules,
            "a_scale_layout": scales,
            "b_scale_layout": scales,
            "tile_scheduler": only("persistent", because="blockwise kernels take whole tiles"),
            "swap_ab": lambda _: Legal((False,), "the scales of A and B differ in shape", stays_open=True),
            "epilogue_schedule": lambda _: Legal(("tma",), "blockwise kernels store by TMA", stays_open=True),
        }

    def serves(self, config: KernelConfig) -> bool:
        return config.operation.has_n and {"a": config.a, "b": config.b} == _PAIR

    def gated_tiles(self, product: Product, schedule: str) -> Legal:
        plain = self.mma_tiles(product, schedule)
        return Legal(
            [(m, 2 * n, k) for m, n, k in plain.values], f"{plain.rule}; with gating, its N is twice that"
        )

    def samples(self, arch: str) -> Iterable[KernelConfig]:
        gemm = KernelConfig(op="gemm", arch=arch, **_PAIR)
        grouped = [gemm.replace(op="grouped_gemm", grouping=way) for way in ("offsets", "list")]
        return [gemm, *grouped, *gated_samples(gemm)]

    def refusal(self, config: KernelConfig, shape: Shape) -> str | None:
        product = product_of(config)
        for name, extent, multiple in (("K", shape.k, 16), ("N", shape.n, 128 // product.out_bits)):
            if extent % multiple:
                return f"{name}={extent} is not a multiple of {multiple}"
        if config.gating == "halves" and shape.n % BLOCK:
            return f"N={shape.n} is not a multiple of {BLOCK}, so that up would start within a block"
        return super().refusal(config, shape)
