"""What ptxas makes of the Hopper FP4 kernel. A small change can make it serialise the wgmmas in silence."""

import re

import pytest

import cutjit
from cutjit import cache


@pytest.mark.parametrize(
    ("fields", "warpgroups"),
    [
        ({"op": "gemm", "schedule": "decode", "tile": (128, 256, 128), "split_k": 4}, [2, 1, 1]),
        ({"op": "grouped_gemm", "schedule": "decode_prepass", "tile": (128, 128, 128)}, [2, 1]),
    ],
)
def test_wgmmas_overlap_and_the_registers_add_up(fields, warpgroups):
    kernel = cutjit.get_kernel(fields, a="nvfp4", b="nvfp4", arch="sm_90a")
    assert "Potential Performance Loss" not in cache.obtain(kernel.recipe).log
    for instruction in ("UTMALDG", "HGMMA.64x128x16.F32", "WARPGROUP.DEPBAR.LE gsb0, 0x1"):
        assert instruction in kernel.sass

    # Roles that ask for more registers than the block started with would wait for ever.
    counts = sorted(map(int, re.findall(r"setmaxnreg\S+ (\d+);", kernel.ptx)), reverse=True)
    taken = sum(count * groups for count, groups in zip(counts, warpgroups, strict=True))
    assert taken <= kernel.resources.registers * sum(warpgroups)
