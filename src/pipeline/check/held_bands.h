#pragma once

#include "core/worker_pool.h"
#include "device/device.h"
#include "job/job.h"
#include "placement/placement.h"

namespace tpload {

/// One of this rank's tensors, in memory.
struct HeldTensor {
  std::size_t index = 0;  ///< Into the placement's tensors.
  Memory memory;
  std::any owner;  ///< Empty for a caller's.
  int gpu = -1;
  Device* device = nullptr;
};

/// Gets a band of a tensor, in host memory, with its strides and in its own coordinates.
using HeldVisitor = std::function<void(std::size_t held, const Memory& band)>;

/// Visits all of a rank's tensors on `pool`'s threads: those on the host in place, and the others
/// in buffers within `staging`, some of which are being filled meanwhile.
void for_each_held_band(Job& job, WorkerPool& pool, std::span<const HeldTensor> held,
                        int64_t staging, std::string_view own_work, const HeldVisitor& visit);

/// The lowest rank of the mesh that holds a share. It answers for the share where one rank must.
int first_holder(const Placement& placement, std::size_t tensor, const Share& share);

}  // namespace tpload
