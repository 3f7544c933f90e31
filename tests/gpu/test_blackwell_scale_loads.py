"""The gated loads of sm100_blockwise's scales. They take only cp.async and barriers, so Hopper runs them."""

import ctypes
import dataclasses

import pytest
import torch

import cutjit
from cutjit import cache

STAGES, K_TILES, PAST_THE_END = 6, 2, 32

# One warp loads a tile's scales, and gives all stages of B's and what follows them in shared memory.
LOAD = """
using Gated = builder::BlockwiseInTurn<CollectiveMainloop>;
using Pipeline = Gated::MainloopSFPipeline;
constexpr int kGiven = cute::cosize_v<Gated::SmemLayoutScaleB> + PAST_THE_END;

struct Shared {
  Pipeline::SharedStorage barriers;
  Gated::TensorStorage tensors;
  float room[PAST_THE_END];
};

struct Job {
  float const* scales[2];
  int n, tile;
  float* out;
};

__global__ void load(Job const job) {
#ifdef __CUDA_ARCH__
  extern __shared__ __align__(1024) char smem[];
  auto& shared = *reinterpret_cast<Shared*>(smem);
  float* const staged = shared.tensors.smem_SFB.begin();
  for (int i = threadIdx.x; i < kGiven; i += 32) staged[i] = -1;
  Pipeline::Params roles;
  roles.role = Pipeline::ThreadCategory::Producer;
  roles.producer_arv_count = Gated::NumMainloopSFProducerThreadEvents, roles.consumer_arv_count = 1;
  Pipeline pipeline(shared.barriers, roles);
  __syncthreads();

  auto const shape = cute::make_shape(1, job.n, 128 * K_TILES, 1);
  auto const of_a = Scales::tile_atom_to_shape_SFA(shape);
  auto of_b = Scales::tile_atom_to_shape_SFB(shape);
  float const* scales[] = {job.scales[0], job.scales[1]};
  Gated::Params params{};
  for (int part = 0; part < 2; ++part) {
    auto& own = part ? params.up : params.gate;
#ifdef CUTJIT_REWRITES_TENSOR_MAPS
    own.ptr_SFA = own.ptr_SFB = scales + part;
    own.layout_SFA = const_cast<decltype(own.layout_SFA)>(&of_a), own.layout_SFB = &of_b;
#else
    own.ptr_SFA = own.ptr_SFB = scales[part];
    own.layout_SFA = of_a, own.layout_SFB = of_b;
#endif
  }
  Gated mainloop(params, ClusterShape{}, 0);
#ifdef CUTJIT_REWRITES_TENSOR_MAPS
  auto const inputs = mainloop.load_sf_init(shape, params, shared.tensors, 0);
#else
  auto const inputs = mainloop.load_sf_init(shape, params, shared.tensors);
#endif
  int const k_tiles = K_TILES;
  mainloop.load_sf(pipeline, cutlass::make_producer_start_state<Pipeline>(), inputs,
                   cute::make_coord(0, job.tile, cute::_, 0), cute::make_coord_iterator(k_tiles), k_tiles);
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  for (int i = threadIdx.x; i < kGiven; i += 32) job.out[i] = staged[i];
#endif
}

CUTJIT_EXPORT cutjit::Error load_scales(float const* gate, float const* up, int n, int tile, float* out) {
  return cutjit::launch<load>({dim3(1), 32, sizeof(Shared)}, Job{{gate, up}, n, tile, out}, nullptr);
}
"""


def grafted_recipe(op, gating):
    fields = {"a": "fp8_1x128", "b": "fp8_128x128", "arch": "sm_100a", "epilogue": "gate * up"}
    kernel = cutjit.get_kernel(fields, op=op, gating=gating, tile=(128, 256, 128), stages=STAGES)
    types, _ = kernel.source.split("struct Kernel :")
    constants = f"constexpr int K_TILES = {K_TILES}, PAST_THE_END = {PAST_THE_END};\n"
    return dataclasses.replace(kernel.recipe, source=types + constants + LOAD, arch="sm_90a")


WAYS = [("gemm", "interleaved"), ("grouped_gemm", "interleaved"), ("gemm", "pair")]


@pytest.mark.parametrize(("op", "gating"), WAYS)
def test_each_pass_fills_its_own_stages_and_no_others(op, gating):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    number, address = ctypes.c_int, ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_char_p, address, address, number, number, address)
    load = signature(("load_scales", cache.load(cache.obtain(grafted_recipe(op, gating)))))
    n, in_tile = 40 * 128, 2 if gating == "interleaved" else 1
    scales = torch.rand(2, 40 * in_tile, K_TILES, device="cuda")
    for tile in (0, 7, 39):
        found = torch.zeros(STAGES * in_tile + PAST_THE_END, device="cuda")
        assert load(scales[0].data_ptr(), scales[1].data_ptr(), n, tile, found.data_ptr()) is None
        expected = scales[:, tile * in_tile : (tile + 1) * in_tile].mT.flatten()
        assert torch.equal(found[: len(expected)], expected)
        assert (found[len(expected) :] == -1).all()
