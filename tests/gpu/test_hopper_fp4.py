"""Every part of the Hopper FP4 kernel, through configs that between them use each kind of each part."""

import pytest
import torch

import cutjit
from cutjit.codegen.family import Shape
from cutjit.runtime import selftest
from cutjit.runtime.probes import make_probe

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)

EVERY_OPERAND = "gelu(alpha * acc * row_scale + bias) * col_scale + beta * c"
EVERY_FUNCTION = (
    "relu(acc) + gelu_tanh(acc) * silu(bias) - sigmoid(c) / (2 + abs(tanh(acc)))"
    " + min(acc, c) + max(-acc, bias) + clamp(acc, -0.5, 1)"
)
PREPASS = "schedule=decode_prepass"
DENSE = [
    f"{PREPASS} a=nvfp4 b=nvfp4 tile=128x128x128 split_k=2 out_dtype=float16",
    "a=nvfp4 b=nvfp4 tile=128x256x128 split_k=4 out_dtype=float16",
    "a=nvfp4 b=nvfp4 tile=64x128x128 out_dtype=float32 stages=2",
    "a=nvfp4 b=nvfp4 tile=96x64x128 split_k=3 a_scale_layout=128x4 b_scale_layout=128x4",
    "a=nvfp4 b=nvfp4 tile=16x256x128 stages=4 a_scale_layout=aiter b_scale_layout=aiter",
    "a=mxfp4 b=mxfp4 tile=8x128x128 split_k=8",
    "a=mxfp4 b=mxfp4 tile=192x128x128 a_scale_layout=aiter b_scale_layout=128x4",
    "a=float16 b=nvfp4 tile=192x64x128 split_k=2",
    "a=bfloat16 b=mxfp4 tile=16x128x128",
    "a=bfloat16 b=nvfp4 tile=128x256x128 b_layout=prepared",
    "a=float16 b=nvfp4 tile=32x64x128 b_layout=prepared b_scale_layout=row_major split_k=2",
    "a=bfloat16 b=mxfp4 tile=8x128x128 b_layout=prepared stages=4",
    "a=bfloat16 b=mxfp4 tile=8x64x128 quantize_a=fused b_layout=aiter b_scale_layout=aiter split_k=2",
    "a=float16 b=mxfp4 tile=64x128x128 quantize_a=fused scale_rounding=ceil",
    "a=bfloat16 b=mxfp4 tile=16x64x128 quantize_a=fused scale_rounding=floor",
    "a=bfloat16 b=nvfp4 tile=32x128x128 quantize_a=fused",
    "a=float16 b=nvfp4 tile=8x64x128 quantize_a=fused",
    f"{PREPASS} a=mxfp4 b=mxfp4 tile=128x256x128 a_scale_layout=128x4",
    f"{PREPASS} a=bfloat16 b=nvfp4 tile=256x128x128",
    f"{PREPASS} a=bfloat16 b=mxfp4 tile=64x128x128 quantize_a=fused",
]
GROUPED = [
    "grouping=offsets a=nvfp4 b=nvfp4 tile=128x256x128 a_scale_layout=128x4 b_scale_layout=128x4",
    "grouping=offsets a=mxfp4 b=mxfp4 tile=32x128x128 split_k=2",
    "grouping=offsets a=bfloat16 b=mxfp4 tile=16x128x128 b_layout=prepared",
    "grouping=list a=nvfp4 b=nvfp4 tile=128x256x128",
    "grouping=list a=bfloat16 b=nvfp4 tile=64x128x128 b_layout=prepared split_k=2",
    f"{PREPASS} grouping=offsets a=bfloat16 b=nvfp4 tile=96x256x128 quantize_a=fused",
    f"{PREPASS} grouping=list a=nvfp4 b=nvfp4 tile=96x256x128 out_dtype=float16",
]


def kernel_of(op, fields, **more):
    named = dict(field.split("=") for field in fields.split())
    return cutjit.get_kernel({"schedule": "decode", **named}, op=op, arch="sm_90a", **more)


def storable(config, m, n, k, **counts):
    """The least shape from this one up that the config's formats and layouts can hold."""
    k_multiple = {"aiter": 64, "prepared": 32}.get(config.b_layout, 16 if config.b == "nvfp4" else 32)
    return Shape(m, n + -n % (16 if config.b_layout == "aiter" else 1), k + -k % k_multiple, **counts)


@pytest.mark.parametrize("fields", DENSE)
def test_dense(fields):
    config = kernel_of("gemm", fields).config
    for m, n, k, batch in [
        (128, 512, 2048, 1),  # All by TMA.
        (1, 1, 1, 1),  # Fewer K tiles than the cluster has blocks.
        (129, 464, 2880, 2),  # Row-major scales that TMA cannot address.
        (37, 131, 1040, 3),  # An odd number of blocks.
        (2400, 4400, 256, 1),  # Many tiles for each block, in more than one band.
    ]:
        selftest.check(config, storable(config, m, n, k, batch=batch))


@pytest.mark.parametrize("fields", GROUPED)
def test_grouped(fields):
    kernel = kernel_of("grouped_gemm", fields)
    for rows, n, k in [([80, 176, 1, 129], 512, 1024), ([0, 5, 0, 300, 17] * 15 + [0], 130, 416)]:
        shape = storable(kernel.config, sum(rows), n, k, groups=len(rows))
        assert make_probe(kernel.config, shape, group_rows=rows).fault_of(kernel) is None


@pytest.mark.parametrize(("epilogue", "split_k"), [(EVERY_OPERAND, 1), (EVERY_FUNCTION, 2)])
def test_epilogues(epilogue, split_k):
    kernel = kernel_of("gemm", "a=nvfp4 b=nvfp4 tile=64x256x128", epilogue=epilogue, split_k=split_k)
    for shape in (Shape(70, 300, 512, batch=2), Shape(3, 33, 64)):
        for has_global_scales in (True, False):
            probe = make_probe(kernel.config, shape, has_global_scales=has_global_scales)
            assert probe.fault_of(kernel) is None


@pytest.mark.parametrize("fields", DENSE[:2])
def test_repeats_are_bit_identical(fields):
    kernel = kernel_of("gemm", fields)
    probe = make_probe(kernel.config, Shape(128, 4096, 4096), has_global_scales=False)
    assert probe.fault_of(kernel) is None
    for _ in range(50):
        assert torch.equal(kernel(*probe.operands), probe.out)


@pytest.mark.parametrize("stages", [2, 7])
def test_slow_reads_of_a_stage_are_not_overtaken_by_its_next_fill(stages):
    """aiter's layout and the widest N give the most bank conflicts; weights in L2 give the quickest fills."""
    fields = "a=bfloat16 b=mxfp4 tile=8x256x128 quantize_a=fused b_layout=aiter b_scale_layout=aiter"
    kernel = kernel_of("gemm", fields, split_k=2, stages=stages)
    probe = make_probe(kernel.config, Shape(384, 512, 2432, batch=2))
    for _ in range(100):
        assert probe.fault_of(kernel) is None
