#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

#include "misuse.h"

/// Work waits here until something polls for it, so that a missing wait gives wrong bytes.
struct CUstream_st {
  int device = 0;
  bool destroyed = false;
  bool awaits_nccl_launch = false;
  int polls = 0;
  std::int64_t queued = 0;
  std::deque<std::function<bool()>> work;  ///< A step that returns false is tried again later.

  void push(std::function<bool()> step);

  /// Whether the first `count` steps ever queued have run. It runs none beyond those.
  bool run_to(std::int64_t count);
};

namespace tpload::stand_in {

/// How many polls anything takes, at the least.
inline constexpr int kPollsBeforeProgress = 2;

/// Every entry point holds this.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_gpus();

int& current_device();

/// Launched on a device and not yet finished.
int& nccl_groups_in_flight(int device);

/// For what may wait until the whole GPU is idle.
template <class... Parts>
void require_no_nccl_group(int device, const Parts&... what) {
  if (nccl_groups_in_flight(device) > 0)
    misuse(what..., " while an NCCL group is in flight, which can deadlock");
}

/// The calls that would cost a real GPU's host thread microseconds each, or more.
struct Tally {
  std::int64_t allocations = 0;
  std::int64_t launches = 0;
  std::atomic<std::int64_t> selections_of_gpu_0 = 0;  ///< The first makes a context there.
};
Tally& tally();

cudaStream_t new_stream();

/// A live stream of the current device; null is the default stream.
CUstream_st& usable_stream(cudaStream_t stream);

}  // namespace tpload::stand_in
