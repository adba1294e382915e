#pragma once

#include <memory>

#include "core/worker_pool.h"
#include "device/device.h"

namespace tpload {

/// Host memory, with copies and casts done by `pool`, which must outlive it.
std::unique_ptr<Device> make_host_device(WorkerPool& pool);

}  // namespace tpload
