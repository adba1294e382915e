#pragma once

#include <cuda_runtime_api.h>

#include "device/device.h"

// Copies and casts within one GPU's memory. That GPU is the thread's current one.

namespace tpload {

/// They run in any order. The elements of a strided copy or a cast are aligned to their width.
void queue_gpu_copies(int device, cudaStream_t stream, std::vector<Copy> copies);

inline constexpr int64_t kWarmUpScratchBytes = 128 * kKiB;

/// Runs once, on `scratch`, each kernel that `queue_gpu_copies` may pick for these dtypes.
void warm_up_gpu_copies(int device, cudaStream_t stream, std::byte* scratch,
                        const std::vector<std::pair<DType, DType>>& dtypes);

}  // namespace tpload
