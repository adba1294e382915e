#pragma once

#include "device/device.h"

// Memory from torch's allocator. Work on torch's current stream may still be using a fresh block.

namespace tpload {

/// Free on the card, or cached and unused in torch's allocator.
int64_t free_gpu_bytes(int device);

/// With few calls of cudaMalloc, however many tensors there are.
std::vector<Allocation> allocate_gpu_tensors(int device, const std::vector<TensorType>& tensors);

/// Unlike cudaFree, freeing it never waits for the GPU.
Buffer allocate_gpu_staging(int device, int64_t bytes);

}  // namespace tpload
