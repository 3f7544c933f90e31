"""Seeded random programs build as visitor trees for Blackwell, whose static assertions check the layouts."""

import re

import pytest
from programs import random_program

import cutjit
from cutjit import cache

DENSE = {"op": "gemm", "a": "bfloat16", "b": "bfloat16", "arch": "sm_100a"}
SCALED = DENSE | {"a": "nvfp4", "b": "nvfp4"}
BLOCKWISE = DENSE | {"a": "fp8_1x128", "b": "fp8_128x128"}
GROUPED = {"op": "grouped_gemm", "grouping": "offsets"}
CONFIGS = [
    DENSE | {"schedule": "2sm", "tile": (128, 128, 64)},
    SCALED | {"arch": "sm_120a", "schedule": "cooperative"},
    SCALED | GROUPED | {"schedule": "1sm", "tile": (128, 256, 256)},
    DENSE | {"schedule": "1sm", "tile": (64, 64, 64), "swap_ab": True},
    SCALED | {"arch": "sm_120a", "schedule": "pingpong", "swap_ab": True},
    BLOCKWISE | {"schedule": "2sm"},
    BLOCKWISE | GROUPED | {"arch": "sm_120a", "out_dtype": "e4m3"},
    DENSE | {"schedule": "1sm", "tile": (64, 128, 64), "out_dtype": "e4m3"},
    DENSE | GROUPED | {"gating": "halves", "schedule": "2sm", "tile": (256, 256, 64)},
    SCALED | {"gating": "pair", "schedule": "2sm", "tile": (256, 256, 256), "out_dtype": "float32"},
    SCALED | GROUPED | {"gating": "interleaved", "a": "mxfp4", "b": "mxfp4", "tile": (128, 128, 256)},
    SCALED | {"gating": "halves", "arch": "sm_120a", "tile_scheduler": "stream_k"},
    SCALED | GROUPED | {"gating": "pair", "arch": "sm_120a", "a": "mxfp8", "b": "mxfp8"},
    BLOCKWISE | {"gating": "interleaved", "schedule": "1sm", "tile": (64, 256, 128)},
    BLOCKWISE | GROUPED | {"gating": "pair", "schedule": "2sm"},
    BLOCKWISE | {"gating": "interleaved", "arch": "sm_120a"},
    DENSE | {"schedule": "2sm", "tile": (128, 192, 64), "out_dtype": "e4m3"},
    SCALED | {"arch": "sm_120a", "schedule": "pingpong", "swap_ab": True, "out_dtype": "e4m3"},
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(CONFIGS)))
def test_a_random_program_builds_for_blackwell(seed):
    kernel = cutjit.get_kernel(
        CONFIGS[seed], epilogue=random_program(seed, "gating" in CONFIGS[seed]), fusion="fused"
    )
    assert "builder::Program<" in kernel.source
    assert cache.load(cache.obtain(kernel.recipe)).cutjit_launch


@pytest.mark.slow
def test_both_sums_of_two_gated_tiles_and_their_scales_share_tensor_memory():
    """It has 512 columns. A tile's gate and up take 128 each, and the second tile starts 32 early."""
    kernel = cutjit.get_kernel(SCALED, epilogue="silu(gate) * up", schedule="2sm", tile=(256, 256, 256))

    def columns(instruction):
        found = re.findall(rf"{instruction}[^;]*tmem\[UR\d+(?:\+(0x\w+))?\]", kernel.sass)
        return [int(offset or "0", 16) for offset in found]

    assert columns(r"LDTM\.x32") == [128, 0] * 4
    assert columns("UTCCP") == [*range(480, 512, 4)] * 2
