#pragma once

#include <cuda_runtime_api.h>

#include "device/gpu_allocator.h"

namespace tpload {

/// As `GpuRuntime::open` describes it. The allocator outlives it.
std::unique_ptr<Device> make_cuda_device(int index, GpuAllocator& allocator,
                                         cudaStream_t caller_stream);

}  // namespace tpload
