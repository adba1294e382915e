#pragma once

#include <cuda_runtime_api.h>

#include "device/device.h"

namespace tpload {

/// Its work is ordered after torch's current stream, and after `caller_stream` unless that is null.
std::unique_ptr<Device> make_cuda_device(int index, cudaStream_t caller_stream);

}  // namespace tpload
