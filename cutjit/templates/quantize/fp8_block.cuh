// Rounds the runs that share a float32 scale to e4m3, with the bits of tensors/fp8_torch.py.
#pragma once

#include "quantize/encode.cuh"

namespace cutjit::quantize {

// The threads that take one block: a power of two of them, side by side in a thread block.
struct Team {
  static constexpr int kLeastThreads = 8, kMostThreads = 256;
  int threads;

  // Threads that each take `held` runs keep the most loads in flight. With few blocks, one each is quickest.
  static Team for_blocks(int64_t blocks, int64_t runs, int held, int64_t sm_count) {
    int64_t const wanted = blocks * runs > sm_count * 1024 ? ceil_div<int64_t>(runs, held) : runs;
    int threads = kLeastThreads;
    while (threads < kMostThreads && threads < wanted) threads *= 2;
    return {threads};
  }

  __host__ __device__ int count_in_block() const { return kMostThreads / threads; }
  __device__ __forceinline__ int member() const { return threadIdx.x & (threads - 1); }
  __device__ __forceinline__ uint32_t number() const {
    int const shift = __ffs(threads) - 1;
    return blockIdx.x * (kMostThreads >> shift) + (threadIdx.x >> shift);
  }

  // By all threads of the thread block, once. NaN if any member's is.
  __device__ __forceinline__ float largest(float own) const {
    __shared__ float of_warps[kMostThreads / 32];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance < threads) own = max_or_nan(own, __shfl_xor_sync(~0u, own, distance));
    }
    if (threads <= 32) return own;
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    for (int i = 0; i < threads / 32; ++i) own = max_or_nan(own, of_warps[(threadIdx.x - member()) / 32 + i]);
    return own;
  }
};

class Fp8Scale {
 public:
  __device__ __forceinline__ explicit Fp8Scale(float amax) {
    value_ = isfinite(amax) ? __fdiv_rn(amax, 448.0f) : __uint_as_float(0x7FC00000);
  }

  __device__ __forceinline__ float value() const { return value_; }

  template <class Source>
  __device__ __forceinline__ uint4 codes_of(StoredRun<Source> const& stored) const {
    Run run;
    stored.widen_to(run);
    float divisor = value_;
    if (!Quotients::takes(divisor)) {
      if (isnan(divisor)) return {};
      float const factor = divisor == 0.0f ? 0.0f : divisor < 1.0f ? 0x1p96f : 0x1p-64f;
      divisor = divisor == 0.0f ? 1.0f : __fmul_rn(divisor, factor);
#pragma unroll
      for (float& value : run) value = __fmul_rn(value, factor);
    }
    Quotients const quotients(divisor);
    return pack_e4m3(run, [=](float value) { return copysignf(quotients.of(value), value); });
  }

 private:
  float value_;
};

// Rounds a team's `runs` runs, and returns their scale. `load(i)` gives a StoredRun, and `store(i, codes)`
// takes its codes. Each member keeps its first Held runs in registers, and reads any others twice. By all
// threads of the thread block, once.
template <int Held, class Load, class Store>
__device__ __forceinline__ float round_block(Team team, int runs, Load load, Store store) {
  using Stored = decltype(load(0));
  int const first_unheld = team.member() + Held * team.threads;
  Stored held[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    int const run = team.member() + i * team.threads;
    held[i] = run < runs ? load(run) : Stored{};
  }
  float amax = 0.0f;
#pragma unroll 1
  for (int run = first_unheld; run < runs; run += team.threads) amax = max_or_nan(amax, load(run).amax());
#pragma unroll
  for (Stored const& stored : held) amax = max_or_nan(amax, stored.amax());

  Fp8Scale const scale(team.largest(amax));
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    int const run = team.member() + i * team.threads;
    if (run < runs) store(run, scale.codes_of(held[i]));
  }
#pragma unroll 1
  for (int run = first_unheld; run < runs; run += team.threads) store(run, scale.codes_of(load(run)));
  return scale.value();
}

}  // namespace cutjit::quantize
