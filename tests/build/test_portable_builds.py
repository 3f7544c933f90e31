"""The gemv and portable families build for every target, with the instructions that they are meant to use."""

import pytest

import cutjit
from cutjit.codegen.gpus import ARCHS

WAIT_FOR_PREVIOUS_GRID = "ACQBULK"


def targets(quick):
    return [pytest.param(arch, marks=() if arch == quick else pytest.mark.slow) for arch in ARCHS]


def has_overlap(arch):
    return arch not in ("sm_80", "sm_89")


@pytest.mark.parametrize("arch", targets(quick="sm_80"))
def test_gemv(arch):
    sass = cutjit.get_kernel(op="gemv", a="nvfp4", b="nvfp4", arch=arch, schedule="gemv_dp4a").sass
    assert "IDP.4A" in sass and ".128" in sass
    assert (WAIT_FOR_PREVIOUS_GRID in sass) == has_overlap(arch)
    assert "STL" not in sass and "ATOM" not in sass


@pytest.mark.parametrize("arch", targets(quick="sm_120a"))
def test_portable(arch):
    how = {"schedule": "mma_32", "tile": "16x64x512", "split_k": 1 + has_overlap(arch)}
    sass = cutjit.get_kernel(op="gemm", a="bfloat16", b="mxfp4", arch=arch, **how).sass
    assert "HMMA.16816.F32.BF16" in sass and ".128" in sass
    assert (WAIT_FOR_PREVIOUS_GRID in sass) == has_overlap(arch)
    assert "STL" not in sass and "ATOM" not in sass
