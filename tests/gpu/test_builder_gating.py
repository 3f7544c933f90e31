"""Gated products in hopper_dense against float64, and sm_120a's two passes run on Hopper's mainloop."""

import re

import pytest
import reference
import torch
from programs import EVERYTHING, Case, random_program
from reference import random_tensor

import cutjit
from cutjit.codegen.render import TEMPLATES

ON_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(
    ON_GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)

ROWS, COLUMNS, DEPTH = (301, 592, 1184) if ON_GPU else (21, 48, 64)
SWIGLU = "silu(gate) * up"
PROGRAM = EVERYTHING.replace("acc", "silu(gate + gate_bias[n]) * up")
WIDE = {"schedule": "cooperative", "tile": (128, 256, 64), "cluster": (2, 1, 1)}
DEEP = {"schedule": "pingpong", "tile": (64, 96, 128), "cluster": (1, 2, 1)}
SPLIT = {"schedule": "cooperative", "tile": (128, 64, 64), "split_k": 3}
TALL = {"schedule": "pingpong", "tile": (128, 128, 64), "cluster": (2, 2, 1)}
STREAM_K = {"schedule": "cooperative", "tile": (256, 128, 64), "tile_scheduler": "stream_k"}
GROUP_ENDS = [0, 5, 5, ROWS - 12, ROWS - 3]


def tokens(*shape, k=DEPTH):
    return random_tensor("bfloat16", *shape, k) * DEPTH**-0.5


def weights(gating, *shape, k=DEPTH, dtype="bfloat16"):
    """A pair's two matrices have different strides."""
    if gating == "pair":
        return random_tensor(dtype, *shape, k), random_tensor(dtype, *shape, k + 16)[..., :k]
    return random_tensor(dtype, *shape[:-1], 2 * shape[-1], k)


def cases(text, gating, **keywords):
    """Ragged edges, batches, shared weights, no K, and more tiles than SMs."""
    sizes = [((), (), ROWS, COLUMNS, DEPTH), ((2,), (2,), 9, COLUMNS + 3, DEPTH), ((), (), 1, 1, DEPTH)]
    sizes += [((3,), (), ROWS, 40, 64), ((2,), (2,), ROWS, COLUMNS, 0), ((), (), 7 * ROWS, 5 * COLUMNS, 200)]
    for of_a, of_b, m, n, k in sizes:
        yield Case(text, tokens(*of_a, m, k=k), weights(gating, *of_b, n, k=k), gating=gating, **keywords)


def grouped_case(text, gating, k=DEPTH):
    b = weights(gating, len(GROUP_ENDS), COLUMNS, k=k)
    return Case(text, tokens(ROWS, k=k), b, op="grouped_gemm", gating=gating, ends=GROUP_ENDS)


@pytest.mark.parametrize(
    ("gating", "text", "dtype", "config"),
    [
        ("pair", SWIGLU, torch.bfloat16, WIDE),
        ("halves", PROGRAM, torch.bfloat16, DEEP),
        ("interleaved", random_program(1, is_gated=True), torch.float32, SPLIT),
        ("halves", "gelu(gate + bias) * up + c", torch.bfloat16, STREAM_K),
    ],
    ids=["wide", "deep", "split", "stream-k"],
)
def test_a_dense_product_gates(gating, text, dtype, config):
    for case in cases(text, gating, matrix_dtype=dtype):
        case.check_twice(config=config)


@pytest.mark.parametrize(("gating", "config"), [("pair", TALL), ("interleaved", WIDE)])
def test_dense_groups_gate(gating, config):
    for k in (DEPTH, 0):
        grouped_case(PROGRAM, gating, k).check_twice(config=config)


@pytest.mark.parametrize("gating", ["halves", "interleaved"])
def test_column_major_weights(gating):
    """TMA reads their halves in place. Their interleaved rows take another way."""
    config = {**WIDE, "b_layout": "column_major"} if gating == "halves" else None
    case = Case(SWIGLU, tokens(ROWS), weights(gating, COLUMNS).mT.contiguous().mT, gating=gating)
    case.check(case.call(config=config))


def test_fp8_operands_gate():
    """Small integers, whose sums fp8's tensor cores give exactly."""
    a, b = (
        (random_tensor("float32", rows, DEPTH) * 1.5).round().to(torch.float8_e4m3fn)
        for rows in (ROWS, 2 * COLUMNS)
    )
    case = Case("silu(gate / 64) * up", a, b, gating="halves")
    case.check(case.call(config={"schedule": "cooperative", "tile": (128, 192, 128), "cluster": (2, 1, 1)}))


def test_the_default_writes_no_sums_to_memory():
    case = Case(SWIGLU, tokens(4 * ROWS), weights("pair", 4 * COLUMNS))
    out = case.call()
    case.check(out)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        case.call(out=out)
        assert torch.cuda.max_memory_allocated() - before < out.nbytes


def in_turn(**fields):
    """The kernel with the mainloop that sm_120a gates with."""
    kernel = cutjit.get_kernel(a="bf16", b="bf16", arch="sm_90a", epilogue=PROGRAM, **fields)
    source, count = re.subn(
        r"SideBySide<CollectiveMainloop, \w+>", "Sm120InTurn<CollectiveMainloop>", kernel.source
    )
    assert count == 1
    name = "gated/sm120.cuh"
    source = source.replace("hopper_dense/side_by_side.cuh", name)
    return kernel.with_source(source, {name: (TEMPLATES / name).read_text()})


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("config", [SPLIT, {**WIDE, "stages": 3}], ids=["split", "wide"])
def test_two_passes_gate(config):
    kernel = in_turn(op="gemm", gating="pair", **config)
    for case in cases(PROGRAM, "pair"):
        case.check(kernel(case.a, case.b, operands=case.operands))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_two_passes_gate_groups():
    kernel = in_turn(op="grouped_gemm", grouping="offsets", gating="halves", **WIDE)
    case = grouped_case(PROGRAM, "halves")
    offsets = torch.tensor(case.ends, dtype=torch.int32, device=reference.DEVICE)
    case.check(kernel(case.a, case.b, offsets=offsets, operands=case.operands))
