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
        (
            {
                "op": "gemm",
                "schedule": "decode_prepass",
                "tile": (128, 192, 128),
                "tile_scheduler": "stream_k",
            },
            [3, 1],
        ),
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


@pytest.mark.parametrize(
    "fields",
    [
        {"op": "gemm", "schedule": "decode_prepass", "quantize_a": "fused"},
        {"op": "grouped_gemm", "schedule": "decode", "b_layout": "prepared", "a_layout": "indexed"},
    ],
)
def test_the_tallest_tile_has_registers_for_all_its_widths(fields):
    kernel = cutjit.get_kernel(fields, a="bfloat16", b="mxfp4", tile=(256, 128, 128), arch="sm_90a")
    assert "Potential Performance Loss" not in cache.obtain(kernel.recipe).log
    assert "HGMMA.64x160x16" in kernel.sass and "HGMMA.64x256x16" in kernel.sass


def loads_in_flight_at_arrivals(sass):
    """Each shared-memory load whose result is still unused at a barrier's arrival before the next branch."""
    found, in_flight = [], {}
    for opcode, operands in re.findall(r"\*/\s+(?:@\S+ )?(\S+)([^;]*);", sass):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if opcode.startswith("SYNCS.ARRIVE"):
            found += in_flight.values()
        if opcode.startswith(("SYNCS.ARRIVE", "MEMBAR", "BRA", "EXIT")):
            in_flight = {}
        # A load of up to four registers is complete once any of them has been used.
        width = 4 if opcode.endswith((".128", ".4")) else 2 if opcode.endswith(".64") else 1
        if opcode.startswith("LDS") and "RZ," not in operands:
            in_flight[range(registers[0], registers[0] + width)] = opcode + operands
        else:
            in_flight = {span: load for span, load in in_flight.items() if not set(span) & set(registers)}
    return found


@pytest.mark.parametrize(
    "fields",
    [
        {"a": "nvfp4", "b": "nvfp4", "tile": (128, 256, 128), "split_k": 4},
        {"a": "bfloat16", "b": "mxfp4", "tile": (8, 256, 128), "quantize_a": "fused", "b_layout": "aiter"},
    ],
)
def test_no_stage_is_released_with_loads_from_it_in_flight(fields):
    """An arrival does not wait for earlier loads, and TMA's next write to the stage can overtake them."""
    sass = cutjit.get_kernel(fields, op="gemm", arch="sm_90a", schedule="decode").sass
    assert "LDS.128" in sass and "SYNCS.ARRIVE" in sass
    assert loads_in_flight_at_arrivals(sass) == []
