"""What ptxas makes of the Hopper fp8 kernel, whose largest tiles have few registers to spare."""

import re

import pytest
from build.test_hopper_fp4_machine_code import loads_in_flight_at_arrivals

import cutjit
from cutjit import cache


@pytest.mark.parametrize(
    ("fields", "warpgroups"),
    [
        ({"a": "fp8_1x128", "b": "fp8_128x128", "tile": (256, 128, 128)}, [2, 1]),
        ({"a": "bfloat16", "a_format": "fp8_rowwise", "b": "nvfp4", "tile": (128, 192, 128)}, [3, 1]),
    ],
)
def test_wgmmas_overlap_registers_add_up_and_stages_are_read_before_their_release(fields, warpgroups):
    kernel = cutjit.get_kernel(fields, op="gemm", arch="sm_90a")
    assert "Potential Performance Loss" not in cache.obtain(kernel.recipe).log
    assert "QGMMA.64x96x32.F32.E4M3.E4M3" in kernel.sass
    assert loads_in_flight_at_arrivals(kernel.sass) == []

    counts = sorted(map(int, re.findall(r"setmaxnreg\S+ (\d+);", kernel.ptx)), reverse=True)
    taken = sum(count * groups for count, groups in zip(counts, warpgroups, strict=True))
    assert taken <= kernel.resources.registers * sum(warpgroups)
