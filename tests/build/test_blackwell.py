"""What can be known of the Blackwell kernels without a Blackwell: their machine code and their host code."""

import ctypes
import itertools
import re

import pytest
import torch
from config_sample import sample_of

import cutjit
from cutjit import cache
from cutjit.codegen.builder.family import BuilderFamily
from cutjit.codegen.family import Shape, all_families
from cutjit.codegen.formats import BYTE_SCALED_FORMATS, ELEMENT_BITS, FORMATS
from cutjit.runtime import abi
from cutjit.runtime.tensors import layouts

NVFP4 = cutjit.get_kernel(
    {"op": "gemm", "a": "nvfp4", "b": "nvfp4", "arch": "sm_100a", "tile": "128x128x256"},
    schedule="KernelTmaWarpSpecialized1SmNvf4Sm100",
    epilogue_schedule="TmaWarpSpecialized1SmNvf4",
)
# Its schedule tag is ours, as CUTLASS has none.
GROUPED_MXFP8 = cutjit.get_kernel(op="grouped_gemm", a="mxfp8", b="mxfp8", arch="sm_120a", grouping="list")
GROUPED_NVFP4 = cutjit.get_kernel(NVFP4.config, op="grouped_gemm", grouping="offsets")
BLACKWELL = [f for f in all_families() if isinstance(f, BuilderFamily) and "sm_90a" not in f.archs]
SLOW = [GROUPED_MXFP8, GROUPED_NVFP4, *itertools.chain(*map(sample_of, BLACKWELL))]


def for_each(kernels):
    slow = [pytest.param(kernel, marks=pytest.mark.slow) for kernel in kernels]
    return pytest.mark.parametrize("built", [NVFP4, *slow], indirect=True, ids=lambda k: k.family.name)


each_kernel = for_each(SLOW)
each_block_scaled_kernel = for_each(kernel for kernel in SLOW if kernel.config.a in BYTE_SCALED_FORMATS)


def mma_pattern(config):
    """SASS names an MMA by its operands' width: H for 16 bits, Q for 8 and O for 4."""
    letter = {16: "H", 8: "Q", 4: "O"}[ELEMENT_BITS[config.a]]
    if config.arch in ("sm_120a", "sm_121a"):
        return rf"{letter}MMA\.SF" if config.a in BYTE_SCALED_FORMATS else rf"{letter}MMA\.16832"
    pair = r"\.2CTA" if config.schedule == "2sm" else r"(?!\.2CTA)"
    # A block-scaled MMA names tensor memory for its scales, after its descriptor.
    scales = r".*idesc\[\w+\], tmem\[" if config.a in BYTE_SCALED_FORMATS else ""
    return f"UTC{letter}MMA{pair}{scales}"


class Built:
    def __init__(self, kernel):
        self.kernel, self.library = kernel, cache.load(cache.obtain(kernel.recipe))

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
    return Built(request.param)


@each_kernel
def test_the_machine_code_feeds_the_tensor_cores_by_tma(built):
    sass = built.kernel.sass
    assert re.search(mma_pattern(built.kernel.config), sass)
    assert "UTMALDG" in sass
    assert ("UTMASTG" in sass) == (built.kernel.config.epilogue_schedule != "direct")


@each_kernel
def test_a_kernel_that_starts_early_waits_for_its_predecessor(built):
    config = built.kernel.config
    starts_early = config.op == "gemm" and config.tile_scheduler == "persistent"
    assert ("griddepcontrol.wait" in built.kernel.ptx) == starts_early


@each_kernel
def test_the_rules_reckon_shared_memory_closely(built):
    used_bytes = ctypes.c_int.in_dll(built.library, "cutjit_dynamic_smem_bytes").value
    config = built.kernel.config
    assert 0 <= built.kernel.family.block_of(config).smem_bytes(config.stages) - used_bytes <= 3072


@each_block_scaled_kernel
def test_we_refuse_exactly_the_shapes_that_cutlass_does(built):
    kernel, verdicts = built.kernel, set()
    for extents in itertools.product((1, 127, 129, 256), (1, 4, 8, 12, 464, 1857), (16, 32, 40, 48, 2880)):
        shape = Shape(*extents)
        refusal = kernel.family.refusal(kernel.config, shape)
        assert built.can_implement(shape) == (refusal is None), (shape, refusal)
        verdicts.add(refusal is None)
    assert verdicts == {True, False}


@each_block_scaled_kernel
def test_cutlass_finds_each_scale_where_we_put_it(built):
    block = FORMATS[built.kernel.config.b].block
    shape = Shape(8, 136, 10 * block, batch=2)
    scales = torch.randint(256, (2, 136, 10), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    stored = layouts.scales_to("128x4", scales).flatten()
    places = itertools.product(*map(range, scales.shape))
    offsets = [built.scale_offset(shape, row, (column + 1) * block - 1, at) for at, row, column in places]
    assert torch.equal(stored[offsets], scales.flatten())


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
def test_blockwise_kernels_take_the_shapes_that_we_do_and_follow_the_strides_of_scales(arch):
    built = Built(kernel := cutjit.get_kernel(op="gemm", a="fp8_1x128", b="fp8_128x128", arch=arch))
    for extents in itertools.product((1, 129), (4, 8, 128, 464), (16, 40, 128, 2880)):
        assert built.can_implement(Shape(*extents)) == (
            kernel.family.refusal(kernel.config, Shape(*extents)) is None
        )

    strides = abi.OperandStrides(scales=abi.Strides(row=4 * 7, batch=4 * 50))
    problem = abi.Problem(8, 384, 512, 2, b=strides).pack()
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_int] * 3)
    assert signature(("cutjit_scale_offset", built.library))(problem, 300, 400, 1) == 2 * 7 + 3 + 50


@each_block_scaled_kernel
def test_only_split_and_grouped_products_need_a_workspace(built):
    config, shape = built.kernel.config, Shape(128, 1024, 8192)
    workspace_bytes = abi.bind(built.library).workspace_bytes(packed(shape), 1)
    if config.tile_scheduler == "stream_k":
        assert workspace_bytes > shape.m * shape.n * 4, "room for fp32 partial sums, and their barriers"
    else:
        assert (workspace_bytes > 0) == (config.op == "grouped_gemm")


@pytest.mark.slow
def test_the_answer_that_pingpong_writes_by_hand_is_released_before_its_barrier_completes():
    ptx = cutjit.get_kernel(op="gemm", a="nvfp4", b="nvfp4", arch="sm_120a", schedule="pingpong").ptx
    steps = re.findall(r"st\.shared\.v4\.b32|fence\.release\.sync_restrict|mbarrier\.complete_tx", ptx)
    commit = steps.index("mbarrier.complete_tx")
    assert steps[commit - 2 : commit] == ["st.shared.v4.b32", "fence.release.sync_restrict"]
