#pragma once

#include "device/gpu_allocator.h"

namespace tpload {

/// For the command, which has no torch: all the tensors of a call share one cudaMalloc.
GpuAllocator& plain_allocator();

/// Free on the card, or idle in the allocator's cache.
int64_t free_gpu_bytes(int device, GpuAllocator& allocator);

/// If the memory runs out, it throws an error in these words.
std::vector<Allocation> allocate_or_explain(int device, GpuAllocator& allocator,
                                            std::span<const TensorType> tensors,
                                            std::string_view need, std::string_view remedy);

}  // namespace tpload
