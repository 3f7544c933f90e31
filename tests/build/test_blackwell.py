"""What can be known of the Blackwell kernels without a Blackwell: their machine code and their host code."""

import ctypes
import itertools
import re

import pytest
import torch

import cutjit
from cutjit import cache
from cutjit.codegen.family import Shape
from cutjit.codegen.formats import BLOCK_FORMATS
from cutjit.codegen.gpus import SMEM_CAPACITY_BYTES
from cutjit.runtime import abi, layouts


def case(arch, element, instruction, *, is_slow=True, **fields):
    config = {"op": "gemm", "a": element, "b": element, "arch": arch, **fields}
    name = "-".join((arch, element, *map(str, fields.values())))
    return pytest.param((config, instruction), id=name, marks=[pytest.mark.slow] * is_slow)


BLOCK_SCALED = [
    case("sm_100a", "nvfp4", r"UTCOMMA\.4X", is_slow=False),
    case("sm_100a", "mxfp8", r"UTCQMMA\.2CTA", schedule="2sm", out_dtype="float32", split_k=2),
    case("sm_103a", "mxfp4", "UTCOMMA", op="grouped_gemm"),
    case("sm_120a", "nvfp4", r"OMMA\.SF"),
    case("sm_120a", "mxfp8", r"QMMA\.SF", op="grouped_gemm", grouping="list"),
]
DENSE = [case("sm_100a", "bfloat16", "UTCHMMA")]


class Built:
    def __init__(self, config, instruction):
        self.kernel, self.instruction = cutjit.get_kernel(config), instruction
        self.library = cache.load(cache.obtain(self.kernel.recipe))

    def can_implement(self, shape):
        function = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)(("cutjit_can_implement", self.library))
        return function(packed(shape))

    def scale_offset(self, shape, row, k, batch):
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_int] * 3)
        return signature(("cutjit_scale_offset", self.library))(packed(shape), row, k, batch)


def packed(shape):
    return abi.Problem(shape.m, shape.n, shape.k, shape.batch, sm_count=148).pack()


@pytest.fixture
def built(request):
    return Built(*request.param)


@pytest.mark.parametrize("built", BLOCK_SCALED + DENSE, indirect=True)
def test_the_machine_code_feeds_the_tensor_cores_by_tma(built):
    sass = built.kernel.sass
    assert re.search(built.instruction, sass)
    assert "UTMALDG" in sass and "UTMASTG" in sass


@pytest.mark.parametrize("built", BLOCK_SCALED + DENSE, indirect=True)
def test_the_default_stages_fill_shared_memory(built):
    used_bytes = ctypes.c_int.in_dll(built.library, "cutjit_dynamic_smem_bytes").value
    config = built.kernel.config
    stage_bytes = built.kernel.family.block_of(config).stage_bytes
    assert 0 <= SMEM_CAPACITY_BYTES[config.arch] - used_bytes < stage_bytes


@pytest.mark.parametrize("built", BLOCK_SCALED, indirect=True)
def test_we_refuse_exactly_the_shapes_that_cutlass_does(built):
    kernel, verdicts = built.kernel, set()
    for extents in itertools.product((1, 127, 129, 256), (1, 4, 8, 12, 464, 1857), (16, 32, 40, 48, 2880)):
        shape = Shape(*extents)
        refusal = kernel.family.refusal(kernel.config, shape)
        assert built.can_implement(shape) == (refusal is None), (shape, refusal)
        verdicts.add(refusal is None)
    assert verdicts == {True, False}


@pytest.mark.parametrize("built", BLOCK_SCALED, indirect=True)
def test_cutlass_finds_each_scale_where_we_put_it(built):
    block = BLOCK_FORMATS[built.kernel.config.b].block
    shape = Shape(8, 136, 10 * block, batch=2)
    scales = torch.randint(256, (2, 136, 10), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    stored = layouts.scales_to("128x4", scales).flatten()
    places = itertools.product(*map(range, scales.shape))
    offsets = [built.scale_offset(shape, row, (column + 1) * block - 1, at) for at, row, column in places]
    assert torch.equal(stored[offsets], scales.flatten())


@pytest.mark.parametrize("built", BLOCK_SCALED, indirect=True)
def test_only_split_and_grouped_products_need_a_workspace(built):
    config, shape = built.kernel.config, Shape(128, 1024, 4096)
    workspace_bytes = abi.bind(built.library).workspace_bytes(packed(shape), 1)
    if config.split_k > 1:
        assert workspace_bytes > shape.m * shape.n * 4, "room for fp32 partial sums, and their barriers"
    else:
        assert (workspace_bytes > 0) == (config.op == "grouped_gemm")
