"""Every part of the Hopper fp8 kernel, through configs that between them use each kind of each part."""

import itertools

import expert_layers
import pytest
import reference
import torch
from programs import random_program
from reference import HOPPER_FP8_ULP, assert_product, random_operand, random_tensor

import cutjit
from cutjit.codegen.family import Shape
from cutjit.deploy import selftest
from cutjit.deploy.probes import make_probe

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)

BLOCKS = "a=fp8_1x128 b=fp8_128x128"
ROUNDED = "a=bfloat16 a_format=fp8_rowwise"
STREAM_K = "tile_scheduler=stream_k"
DENSE = [
    f"{BLOCKS} tile=256x128x128 out_dtype=float32",
    f"{BLOCKS} tile=128x192x128 {STREAM_K}",
    f"{BLOCKS} tile=8x64x128 split_k=3",
    "a=fp8_rowwise b=fp8_rowwise tile=128x128x128 split_k=2 out_dtype=float32",
    "a=fp8_rowwise b=fp8_1x128 tile=32x128x128 stages=2",
    "a=float16 b=fp8_128x128 quantize_a=fused tile=64x64x128",
    f"a=float32 b=fp8_rowwise quantize_a=fused tile=16x128x128 {STREAM_K}",
    f"{ROUNDED} b=mxfp4 tile=256x128x128 b_scale_layout=128x4 out_dtype=float32",
    f"{ROUNDED} b=nvfp4 tile=16x128x128 split_k=2 out_dtype=float32",
    f"a=fp8_rowwise b=nvfp4 tile=192x128x128 b_scale_layout=128x4 {STREAM_K}",
    "a=fp8_1x128 b=mxfp4 tile=96x192x128 b_layout=aiter b_scale_layout=aiter",
    "a=float32 a_format=fp8_1x128 b=mxfp4 tile=64x128x128",
]
GROUPED = [
    f"grouping=offsets {BLOCKS} tile=128x192x128",
    f"grouping=offsets a=bfloat16 b=fp8_128x128 quantize_a=fused a_layout=indexed tile=32x192x128 {STREAM_K}",
    f"grouping=offsets {ROUNDED} b=mxfp4 a_layout=indexed tile=256x128x128",
    f"grouping=list {BLOCKS} tile=64x128x128 split_k=2",
    f"grouping=list {ROUNDED} b=nvfp4 tile=128x128x128",
]
SHAPES = [
    (128, 256, 1024, 1),
    (1, 1, 1, 1),  # Fewer K tiles than a cluster has blocks.
    (150, 131, 400, 2),  # Every edge is ragged, and TMA cannot address FP4's row-major scales.
    (215, 70, 203, 1),  # fp8 rows that have to be copied.
    (9, 300, 0, 2),
]
LARGE_SHAPES = [(2400, 4400, 1024, 1), (70, 100, 32768, 1), (190, 700, 2880, 3)]
PROGRAM = (
    "h = acc * s[m] + r[m, n]; stream[m, n] = h; squares[m] = sum(h * h); top[n] = amax(h); out = h + bias"
)


def kernel_of(op, fields, **more):
    named = dict(field.split("=") for field in fields.split())
    return cutjit.get_kernel(named, op=op, arch="sm_90a", schedule="promote", **more)


def storable(config, m, n, k, **counts):
    k_multiple = 64 if config.b_layout == "aiter" else reference.BLOCKS.get(config.b, 1)
    return Shape(m, n + -n % (16 if config.b_layout == "aiter" else 1), k + -k % k_multiple, **counts)


@pytest.mark.parametrize("shapes", [SHAPES, LARGE_SHAPES], ids=["small", "large"])
@pytest.mark.parametrize("fields", DENSE)
def test_dense(fields, shapes):
    config = kernel_of("gemm", fields).config
    for m, n, k, batch in shapes:
        selftest.check(config, storable(config, m, n, k, batch=batch))


@pytest.mark.parametrize("fields", [DENSE[0], DENSE[1], DENSE[7]])
def test_every_height_of_tiles(fields):
    """With a wave to each row of tiles, they are as tall as they can be. K has eight K tiles, or five."""
    config = kernel_of("gemm", fields).config
    for m, k in itertools.product((64, 70, 128, 130, 170, 200, 250), (1024, 640)):
        selftest.check(config, Shape(m, 132 * 128, k))


@pytest.mark.parametrize("fields", GROUPED)
def test_grouped(fields):
    kernel = kernel_of("grouped_gemm", fields)
    for rows, n, k in [([80, 176, 1, 250], 256, 384), ([0, 5, 0, 40, 17] * 2 + [0], 130, 208)]:
        shape = storable(kernel.config, sum(rows), n, k, groups=len(rows))
        assert make_probe(kernel.config, shape, group_rows=rows).fault_of(kernel) is None


@pytest.mark.parametrize(
    ("fields", "epilogue"),
    [
        (f"{BLOCKS} tile=128x128x128", PROGRAM),
        (f"{BLOCKS} tile=64x192x128 gating=halves", "silu(gate) * up"),
        (f"{BLOCKS} tile=16x64x128 gating=pair split_k=2", "silu(gate) * up"),
        (f"{BLOCKS} tile=32x128x128 gating=interleaved", "silu(gate) * up"),
        (f"{ROUNDED} b=nvfp4 tile=128x128x128 gating=pair", "gelu(gate) * up + bias"),
        (f"{BLOCKS} tile=64x192x128 {STREAM_K}", random_program(0)),
        (f"{ROUNDED} b=nvfp4 tile=16x128x128 split_k=2", random_program(2)),
        (f"{BLOCKS} tile=128x128x128 gating=halves", random_program(3, is_gated=True)),
    ],
)
def test_epilogues(fields, epilogue):
    selftest.check(kernel_of("gemm", fields, epilogue=epilogue).config, Shape(70, 203, 272))


@pytest.mark.parametrize("fields", [DENSE[7], DENSE[8]])
def test_every_code_under_every_scale_is_rounded_as_defined(fields):
    """Tokens with a single 448 pick out one weight each, which no sum rounds."""
    kernel, k = kernel_of("gemm", fields), 256
    format, generator = kernel.config.b, torch.Generator().manual_seed(0)
    columns = k // reference.BLOCKS[format]
    largest = torch.arange(256)[:, None] % 127 if format == "nvfp4" else torch.arange(256)[:, None] % 220
    drops = torch.randint(127 if format == "nvfp4" else 24, (256, columns), generator=generator)
    scales = (largest - drops * (torch.arange(columns) % 4 != 1)).clamp(min=0).byte()
    codes = torch.randint(16, (256, k), generator=generator, dtype=torch.uint8)
    layout = kernel.config.b_scale_layout
    expected = reference.beside_fp8(reference.encode(codes, scales, format, scale_layout=layout))
    scales[7, 0] = reference.NAN_SCALE[format]
    w = reference.encode(codes, scales, format, scale_layout=layout).to(reference.DEVICE)

    found = kernel(448 * torch.eye(k, dtype=torch.bfloat16, device=reference.DEVICE), w).cpu().T

    expected[7] = torch.nan
    torch.testing.assert_close(found, (448 * expected).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fields", [DENSE[0], DENSE[3]])
def test_a_long_k_loses_nothing(fields):
    """Terms of one sign, which tensor cores that truncate would come to drop altogether."""
    kernel, k = kernel_of("gemm", fields), 65536
    a, b = (
        cutjit.quantize(random_tensor("float32", 64, k).abs(), format)
        for format in (kernel.config.a, kernel.config.b)
    )

    torch.testing.assert_close(
        kernel(a, b).double(), reference.decode(a) @ reference.decode(b).T, rtol=1e-3, atol=0
    )


def test_one_scale_for_all_and_strided_scales():
    a, b = random_operand("fp8_rowwise", 2, 40, 256), random_operand("fp8_rowwise", 2, 140, 256)
    a = cutjit.BlockScaled(a.data, a.scales[0, 0], "fp8_rowwise")

    assert_product(kernel_of("gemm", DENSE[3])(a, b[:, ::2]), a, b[:, ::2], sum_ulp=4 * HOPPER_FP8_ULP)


@pytest.mark.parametrize(
    ("format", "rounding"), [("fp8_128x128", {"quantize_a": True}), ("nvfp4", {"a_format": "fp8_rowwise"})]
)
def test_expert_layers(format, rounding):
    """The clamp fixes each block's largest activation, and so frees its scale of small errors."""
    layer = expert_layers.with_biases(expert_layers.random_layer(20, 4, 2, 256, 128, format))

    expert_layers.check(layer, activation="clamp(gate * up, -0.5, 0.5)", **rounding)
