#pragma once

#include <memory>

#include "device/device.h"
#include "device/worker_pool.h"

namespace tpload {

/// Host memory, with copies and casts done by `pool`, which must outlive it.
std::unique_ptr<Device> make_host_device(WorkerPool& pool);

}  // namespace tpload
