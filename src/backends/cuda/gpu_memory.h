#pragma once

#include "device/gpu_allocator.h"

namespace tpload {

/// For the command, which has no torch: all the tensors of a call share one cudaMalloc.
GpuAllocator& plain_allocator();

/// Free on the card, or idle in the allocator's cache.
int64_t free_gpu_bytes(int device, GpuAllocator& allocator);

// These throw if the memory runs out.

std::vector<Allocation> allocate_gpu_tensors(int device, GpuAllocator& allocator,
                                             std::span<const TensorType> tensors);
Buffer allocate_gpu_staging(int device, GpuAllocator& allocator, int64_t bytes);

}  // namespace tpload
