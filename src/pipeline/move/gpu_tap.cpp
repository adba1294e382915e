#include "pipeline/move/gpu_tap.h"

#include <cstring>

#include "core/errors.h"
#include "core/leak.h"
#include "core/worker_pool.h"

namespace tpload {
namespace {

constexpr int64_t kTapBytes = 256 * kKiB;

}  // namespace

GpuTap::GpuTap(std::unique_ptr<Device> device)
    : device_(std::move(device)), pinned_(device_->host_buffer(kTapBytes)) {
  device_->prepare();
}

GpuTap::~GpuTap() {
  // A download that is still queued may write to it.
  if (!device_->settle()) leak(pinned_);
}

void GpuTap::read(std::span<const std::byte> from, std::byte* to) {
  const std::lock_guard lock(mutex_);
  while (!from.empty()) {
    const Passage passage{pinned_.get(), from.data(),
                          std::min<int64_t>(std::ssize(from), kTapBytes)};
    for (const PendingPtr download = device_->download({&passage, 1}); !is_done(download);) {
      if (WorkerPool::is_task_cancelled()) throw failure("was cancelled");
      std::this_thread::yield();
    }
    std::memcpy(to, passage.to, passage.bytes);
    from = from.subspan(passage.bytes);
    to += passage.bytes;
  }
}

}  // namespace tpload
