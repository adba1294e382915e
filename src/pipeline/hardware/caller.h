#pragma once

#include <optional>

namespace tpload {

class GpuAllocator;
class NcclKeeper;

/// What the process that calls a library brings to a load. The command brings nothing.
struct Caller {
  GpuAllocator* allocator = nullptr;

  /// The GPU that this thread has been put on, if any.
  std::optional<int> current_gpu;

  /// If set, the communicator outlasts the call.
  NcclKeeper* nccl_keeper = nullptr;
};

}  // namespace tpload
