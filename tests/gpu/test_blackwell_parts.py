"""The parts of the Blackwell kernels that no Hopper config uses, grafted onto a Hopper kernel to be run."""

import ctypes
import dataclasses
import itertools
import re
import struct

import pytest
import torch

import cutjit
from cutjit import cache
from cutjit.runtime import abi
from cutjit.runtime.tensors import layouts

HOST = {"op": "gemm", "a": "bf16", "b": "bf16", "out_dtype": "fp32", "arch": "sm_90a"}
HOST |= {"tile": (128, 64, 64), "stages": 4}
BATCH, M, N, K = 2, 130, 72, 64
WEIGHTS = struct.Struct("@PPPf6q")
"""The header's `UpWeights`."""

RETILE = """
__global__ void retile(builder::ScaleTiles tiles, uint32_t const* from, int first, int rows, uint32_t* to) {
  builder::retile_scales(tiles, from, first, rows, to);
}

CUTJIT_EXPORT int64_t retile_group(int across, uint32_t* from, int first, int rows, int group, uint32_t* to) {
  builder::ScaleTiles const tiles{across};
  int64_t const word = tiles.first_word(first, group);
  if (to) retile<<<3, 64>>>(tiles, from, first, rows, to + word);
  return 4 * word;
}
"""

PAIR_OF = """
// All that `Weights` asks of a block-scaled mainloop.
struct Mainloop {
  using ElementB = uint8_t;
  using StrideB = cute::Stride<int64_t, cute::_1, int64_t>;
  struct Sm1xxBlkScaledConfig {
    static constexpr int SFVecSize = 32;
  };
};

template <cutjit::Gating Gating>
struct Gated {
  using Operands = cutjit::epilogue::Operands<>;
  static constexpr auto kGating = Gating;
};

template <cutjit::Gating Gating>
int64_t pair_of(cutjit::Call const& call, void* workspace, cutjit::UpWeights* pair) {
  using Weights = cutjit::builder::Weights<Mainloop, Gated<Gating>>;
  if (workspace && Weights::prepare(call, workspace, nullptr)) return -1;
  auto const multiplied = Weights::as_multiplied({call, {}}, workspace);
  pair[0] = {multiplied.arguments.b, multiplied.problem.b}, pair[1] = multiplied.up;
  return Weights::workspace_bytes(call.problem);
}

CUTJIT_EXPORT int64_t pair_of(bool is_interleaved, cutjit::Call const* call, void* workspace,
                              cutjit::UpWeights* pair) {
  return is_interleaved ? pair_of<cutjit::Gating::kInterleaved>(*call, workspace, pair)
                        : pair_of<cutjit::Gating::kHalves>(*call, workspace, pair);
}
"""


def grafted_recipe():
    kernel = cutjit.get_kernel(HOST)
    source = kernel.source.replace("epilogue::fusion::Sm90AccFetch", "builder::ScaledAccumulator<128, 64>")
    assert source != kernel.source
    return dataclasses.replace(kernel.recipe, source=source + RETILE + PAIR_OF)


def gated_recipe():
    kernel = cutjit.get_kernel(HOST, epilogue="gate - 2 * up")
    source = kernel.source.replace(
        "builder::GateFetch", "builder::ScaledAccumulator<128, 32, builder::GateFetch>"
    )
    up = "builder::ScaledAccumulator<128, 32, builder::UpFetch, builder::kScaleOfUp>"
    # The rules did not count the shared memory of these nodes.
    source = re.sub(r"static_assert\(Kernel::SharedStorageSize.*", "", source.replace("builder::UpFetch", up))
    return dataclasses.replace(kernel.recipe, source=source)


class Scaled:
    """Small integers, with global scales of these extents, or with a number."""

    def __init__(self, rows, extents, seed):
        generator = torch.Generator("cuda").manual_seed(seed)

        def integers(*extents):
            return torch.randint(1, 9, extents, generator=generator, device="cuda").float()

        self.data = integers(BATCH, rows, K).bfloat16()
        self.scale = (integers(*extents) if extents else torch.tensor(3.0, device="cuda")).expand(BATCH, rows)
        self.values = self.data.double() * self.scale[:, :, None]
        scale_strides = abi.Strides(4 * self.scale.stride(1), 4 * self.scale.stride(0))
        self.strides = abi.OperandStrides(abi.Strides(2 * K, 2 * K * rows), global_scale=scale_strides)
        self.arguments = (self.data.data_ptr(), 0, self.scale.data_ptr() if extents else 0, 3.0)


def product(library, a, b, up=b""):
    out = torch.zeros(BATCH, M, N, device="cuda")
    problem = abi.Problem(M, N, K, BATCH, a.strides, b.strides, d=abi.Strides(4 * N, 4 * N * M), sm_count=4)
    arguments = abi.Arguments(*a.arguments, *b.arguments, d=out.data_ptr())
    assert abi.bind(library).launch(problem.pack(), arguments.pack() + up, 1, 0, 0) is None
    return out.double()


@pytest.fixture(scope="module")
def library():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return cache.load(cache.obtain(grafted_recipe()))


@pytest.mark.parametrize(
    ("a_extents", "b_extents"),
    [(None, None), ((1, 1), (2, 72)), ((2, 130), (2, 1)), ((1, 130), None)],
    ids=str,
)
def test_global_scales_of_every_kind_reach_their_elements(library, a_extents, b_extents):
    a, b = Scaled(M, a_extents, seed=0), Scaled(N, b_extents, seed=1)
    assert torch.equal(product(library, a, b), a.values @ b.values.mT)


def test_gate_and_up_have_global_scales_of_their_own(library):
    a, gate, up = Scaled(M, (2, M), seed=0), Scaled(N, (2, 1), seed=1), Scaled(N, (1, N), seed=2)
    weights = WEIGHTS.pack(*up.arguments, *itertools.chain(*up.strides))
    found = product(cache.load(cache.obtain(gated_recipe())), a, gate, weights)
    assert torch.equal(found, a.values @ (gate.values - 2 * up.values).mT)


def test_each_group_gets_its_scales_in_tiles_of_its_own(library):
    ends, columns = [0, 1, 128, 257, 257, 511, 900], 12
    number, address = ctypes.c_int, ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, number, address, number, number, number, address)
    retile = signature(("retile_group", library))
    scales = torch.randint(1, 256, (ends[-1], columns), dtype=torch.uint8, device="cuda")
    stored = layouts.scales_to("128x4", scales)
    size_bytes = retile(columns // 4, None, ends[-1], 0, len(ends), None)
    workspace = torch.ones(size_bytes, dtype=torch.uint8, device="cuda")
    spans = list(itertools.pairwise([0, *ends]))
    starts = [
        retile(columns // 4, stored.data_ptr(), first, end - first, group, workspace.data_ptr())
        for group, (first, end) in enumerate(spans)
    ]
    for start, (first, end) in zip(starts, spans, strict=True):
        if end > first:
            expected = layouts.scales_to("128x4", scales[first:end]).flatten()
            assert torch.equal(workspace[start : start + len(expected)], expected), (first, end)


@pytest.mark.parametrize(
    ("is_interleaved", "n", "is_copied"), [(False, 256, False), (False, 200, True), (True, 200, True)]
)
@pytest.mark.parametrize("ends", [None, [3, 3, 7]])
def test_one_matrix_of_weights_becomes_a_pair_with_tiled_scales(library, is_interleaved, n, is_copied, ends):
    batch, columns, k = 3, 12, 12 * 32
    scales = torch.randint(1, 256, (batch, 2 * n, columns), dtype=torch.uint8, device="cuda")
    data = torch.randint(256, (batch, 2 * n, k), dtype=torch.uint8, device="cuda")
    stored, factors = layouts.scales_to("128x4", scales).flatten(1), torch.rand(batch, 2 * n, device="cuda")
    offsets = ends and torch.tensor(ends, dtype=torch.int32, device="cuda")
    strides = abi.OperandStrides(
        abi.Strides(k, data.stride(0)), abi.Strides(0, stored.stride(0)), abi.Strides(4, 8 * n)
    )
    pointers = {"b_data": data, "b_scales": stored, "b_global_pointer": factors} | (
        {"offsets": offsets} if ends else {}
    )
    arguments = abi.Arguments(**{name: tensor.data_ptr() for name, tensor in pointers.items()})
    call = abi.Problem(7, n, k, batch, b=strides).pack() + arguments.pack()
    pair = ctypes.create_string_buffer(2 * WEIGHTS.size)
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_bool, *[ctypes.c_void_p] * 3)
    pair_of = signature(("pair_of", library))
    size_bytes = pair_of(is_interleaved, call, None, pair)
    assert (size_bytes > 0) == is_copied
    workspace = torch.ones(size_bytes + 1, dtype=torch.uint8, device="cuda")
    assert pair_of(is_interleaved, call, workspace.data_ptr(), pair) == size_bytes

    def at(tensor, address, extents, steps):
        item = tensor.element_size()
        return tensor.as_strided(
            extents, [step // item for step in steps], (address - tensor.data_ptr()) // item
        )

    for part, found in enumerate(WEIGHTS.iter_unpack(pair)):
        rows = slice(part, None, 2) if is_interleaved else slice(part * n, part * n + n)
        own_data, own_scales, own_factors, _, row, step, _, scales_step, factor_row, factor_step = found
        assert torch.equal(at(data, own_data, (batch, n, k), (step, row, 1)), data[:, rows])
        assert torch.equal(at(factors, own_factors, (batch, n), (factor_step, factor_row)), factors[:, rows])
        expected = layouts.scales_to("128x4", scales[:, rows].contiguous()).flatten(1)
        tiled = at(workspace if is_copied else stored, own_scales, expected.shape, (scales_step, 1))
        with_rows = [0, 2] if ends else [0, 1, 2]
        assert torch.equal(tiled[with_rows], expected[with_rows])
