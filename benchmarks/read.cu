// Reads a buffer and does nothing with it: the least that any kernel must do with its weights.
#include <cuda_runtime.h>

#include <cstdint>

namespace {

constexpr int kLoadsInFlight = 4;

__device__ uint32_t load_folded(uint4 const* address) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v.x ^ v.y ^ v.z ^ v.w;
}

// With `checksum`, XORs all the words into it, which shows that each was read exactly once.
__global__ void read_kernel(uint4 const* data, int64_t count, uint32_t* checksum) {
#if __CUDA_ARCH__ >= 900
  // Like a real kernel, this one may start early but touches no memory until its predecessor is done.
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  int64_t const chunk = blockDim.x * kLoadsInFlight;
  uint32_t folded = 0;
  for (int64_t first = blockIdx.x * chunk + threadIdx.x; first < count; first += gridDim.x * chunk) {
    uint32_t words[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      int64_t const index = first + i * blockDim.x;
      words[i] = index < count ? load_folded(data + index) : 0;
    }
    for (uint32_t word : words) folded ^= word;
  }
  if (checksum) atomicXor(checksum, folded);
}

}  // namespace

// Launches at most `most_blocks` blocks; `count` is in units of 16 bytes. Returns a cudaError_t.
extern "C" __attribute__((visibility("default"))) int read_bytes(uint4 const* data, int64_t count,
                                                                 uint32_t* checksum, int most_blocks,
                                                                 int threads, int pdl, cudaStream_t stream) {
  int64_t const chunks = (count + threads * kLoadsInFlight - 1) / (threads * kLoadsInFlight);
  cudaLaunchAttribute early_start{cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = chunks < most_blocks ? chunks : most_blocks;
  config.blockDim = threads;
  config.stream = stream;
  config.attrs = &early_start;
  config.numAttrs = pdl;
  return cudaLaunchKernelEx(&config, read_kernel, data, count, checksum);
}
