// Takes the problems of a call to the GPU: in the kernel's parameters if they fit, else in the workspace.
#pragma once

#include <cstdlib>

#include "common/launch.cuh"

namespace cutjit {

enum class Grouping { kNone, kOffsets, kList };

struct Call {
  Problem problem;
  Arguments arguments;
};

// Part of a `__grid_constant__` kernel parameter.
template <Grouping Kind>
struct GroupList {
  static constexpr int kInline = Kind == Grouping::kList ? 8 : 1;

  Call first[kInline];
  Call const* all;  // Used only when the calls do not fit in `first`.
  int count;

  __device__ __forceinline__ Call const& operator[](int group) const {
    if constexpr (Kind != Grouping::kList) return first[0];
    return count <= kInline ? first[group] : all[group];
  }

  static size_t workspace_bytes(int count) { return count <= kInline ? 0 : count * sizeof(Call); }

  Error assign(Problem const* problems, Arguments const* arguments, int calls, void* workspace,
               void* stream) {
    count = calls;
    all = static_cast<Call const*>(workspace);
    Call* const table = count <= kInline ? first : static_cast<Call*>(std::malloc(workspace_bytes(count)));
    if (!table) return "out of host memory for the list of groups";
    for (int i = 0; i < count; ++i) table[i] = {problems[i], arguments[i]};
    return table == first ? nullptr : upload(table, workspace, static_cast<cudaStream_t>(stream));
  }

 private:
  // Takes over `table`. A copy from pageable memory has read its source when it returns, unless it is being
  // captured: then it reads it at every replay, so the graph has to own it.
  Error upload(Call* table, void* workspace, cudaStream_t stream) const {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaGraph_t graph = nullptr;
    cudaError_t status = cudaStreamGetCaptureInfo(stream, &capture, nullptr, &graph);
    if (status == cudaSuccess) {
      status = cudaMemcpyAsync(workspace, table, workspace_bytes(count), cudaMemcpyHostToDevice, stream);
    }
    if (status != cudaSuccess || capture != cudaStreamCaptureStatusActive) {
      std::free(table);
      return to_error(status);
    }
    cudaUserObject_t owner;
    status = cudaUserObjectCreate(&owner, table, std::free, 1, cudaUserObjectNoDestructorSync);
    if (status == cudaSuccess) status = cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove);
    return to_error(status);
  }
};

}  // namespace cutjit
