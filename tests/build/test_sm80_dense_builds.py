"""The sm80_dense and decode families build with the instructions that they are meant to use."""

import pytest

import cutjit
from benchmarks import stock_sm80
from cutjit.codegen.gpus import GPUS
from cutjit.deploy import cells
from cutjit.runtime.builds import build_all


@pytest.mark.parametrize(
    ("a", "b", "arch", "instruction"),
    [
        ("bfloat16", "bfloat16", "sm_80", "HMMA.16816.F32.BF16"),
        pytest.param("bfloat16", "fp8_128x128", "sm_86", "HMMA.16816.F32.BF16", marks=pytest.mark.slow),
        pytest.param("fp8_1x128", "fp8_128x128", "sm_80", "HMMA.16816.F32 ", marks=pytest.mark.slow),
        pytest.param("e4m3", "e5m2", "sm_89", "QMMA.16832.F32.E4M3.E5M2", marks=pytest.mark.slow),
        pytest.param(
            "fp8_rowwise", "fp8_rowwise", "sm_120a", "QMMA.16832.F32.E4M3.E4M3", marks=pytest.mark.slow
        ),
        pytest.param("float16", "fp8_rowwise", "sm_100a", "HMMA.16816.F32 ", marks=pytest.mark.slow),
    ],
)
def test_the_mainloop(a, b, arch, instruction):
    sass = cutjit.get_kernel(op="gemm", a=a, b=b, arch=arch, schedule="multistage").sass
    assert instruction in sass and "LDGSTS.E.BYPASS" in sass and "STG.E.128" in sass
    assert "STL" not in sass and "ATOM" not in sass


def test_a_decoder_writes_16_bytes_at_a_time():
    sass = cutjit.get_kernel(op="decode", a="mxfp8", a_scale_layout="128x4", arch="sm_80").sass
    assert "STG.E.128" in sass and "STL" not in sass


def assert_builds(kernels):
    assert not [f"{kernel}: {each.error}" for kernel, each in build_all(kernels).items() if each.error]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["A100", "RTX-3090", "L4", "H100-SXM", "B200", "RTX-5090"])
def test_every_cell_builds(model):
    assert_builds([kernel for each in cells.schedules(GPUS[model]) for kernel in each.builds])


@pytest.mark.slow
def test_the_stock_kernel_of_the_benchmark_builds():
    assert_builds(list(stock_sm80.contenders("sm_80").values())[:2])
