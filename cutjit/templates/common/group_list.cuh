// Takes the problems of a call to the GPU: in the kernel's parameters if they fit, else in the workspace.
#pragma once

#include <cstdlib>

#include "common/epilogue.cuh"
#include "common/launch.cuh"

namespace cutjit {

enum class Grouping { kNone, kOffsets, kList, kIds };

// Part of a `__grid_constant__` kernel parameter. An `Entry` is what the kernel needs to know of one call.
template <Grouping Kind, class Entry>
struct GroupList {
  static constexpr int kInline = Kind == Grouping::kList ? 8 : 1;

  Entry const* all;  // Used only when the entries do not fit in `first`.
  int count;
  Entry first[kInline];

  __device__ __forceinline__ Entry const& operator[](int group) const {
    if constexpr (Kind != Grouping::kList) return first[0];
    return is_inline() ? first[group] : all[group];
  }

  // If so, the entries may be read before the wait for the previous grid.
  __device__ __forceinline__ bool is_inline() const { return Kind != Grouping::kList || count <= kInline; }

  static size_t workspace_bytes(int count) { return count <= kInline ? 0 : count * sizeof(Entry); }

  // Calls `Error write(int group, Entry&)` for each group in turn.
  template <class Write>
  Error fill(int calls, void* workspace, void* stream, Write write) {
    count = calls;
    all = static_cast<Entry const*>(workspace);
    Entry* const table =
        count <= kInline ? first
                         : static_cast<Entry*>(std::aligned_alloc(alignof(Entry), workspace_bytes(count)));
    if (!table) return "out of host memory for the list of groups";
    Error error = nullptr;
    for (int i = 0; i < count && !error; ++i) error = write(i, table[i]);
    if (table == first) return error;
    if (!error) return upload(table, workspace, static_cast<cudaStream_t>(stream));
    std::free(table);
    return error;
  }

 private:
  // Takes over `table`. A copy from pageable memory has read its source when it returns, unless it is being
  // captured: then it reads it at every replay, so the graph has to own it.
  Error upload(Entry* table, void* workspace, cudaStream_t stream) const {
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
