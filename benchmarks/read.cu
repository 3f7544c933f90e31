// Reads a buffer and does nothing with it: the least that any kernel must do with its weights.
#include <cuda_runtime.h>

#include <cstdint>

namespace {

// On an H100, from 1 to 132 MB, one pass of such blocks came within 2% of the best of nine grids, persistent
// ones included.
constexpr int kThreads = 256;
constexpr int kLoadsPerThread = 4;
constexpr int64_t kLoadsPerBlock = kThreads * kLoadsPerThread;

constexpr uint32_t kUnlikely = 0x9E3779B9;
__device__ uint32_t volatile sink;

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
  uint32_t words[kLoadsPerThread];
#pragma unroll
  for (int i = 0; i < kLoadsPerThread; ++i) {
    int64_t const index = blockIdx.x * kLoadsPerBlock + i * kThreads + threadIdx.x;
    words[i] = index < count ? load_folded(data + index) : 0;
  }
  uint32_t folded = 0;
  for (uint32_t word : words) folded ^= word;
  if (checksum) atomicXor(checksum, folded);
  if (folded == kUnlikely) sink = folded;  // So that no thread ends before its loads have arrived.
}

}  // namespace

// `count` is in units of 16 bytes. Returns a cudaError_t.
extern "C" __attribute__((visibility("default"))) int read_bytes(uint4 const* data, int64_t count,
                                                                 uint32_t* checksum, bool pdl,
                                                                 cudaStream_t stream) {
  cudaLaunchAttribute early_start{cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = (count + kLoadsPerBlock - 1) / kLoadsPerBlock;
  config.blockDim = kThreads;
  config.stream = stream;
  config.attrs = &early_start;
  config.numAttrs = pdl;
  return cudaLaunchKernelEx(&config, read_kernel, data, count, checksum);
}
