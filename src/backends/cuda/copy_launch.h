#pragma once

#include <cuda_runtime_api.h>

#include "backends/cuda/copy_kernel.h"

namespace tpload {

/// Queues the kernel on the current GPU. It is all that nvcc compiles, and all that the tests'
/// stand-in replaces.
cudaError_t launch_copies(const CopyTable& table, cudaStream_t stream);

}  // namespace tpload
