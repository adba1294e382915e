#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <future>
#include <string_view>

#include "device/device.h"

// Owners of the CUDA runtime's resources. Each selects its own device for every call.

namespace tpload {

/// Throws unless `code` is cudaSuccess.
void check_cuda(cudaError_t code, std::string_view call);

/// Makes a GPU the thread's current one for a while. It puts the old context back through the
/// driver: cudaSetDevice would make one on GPU 0, at hundreds of MiB for every rank.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  CUcontext previous_ = nullptr;
};

/// Done once all that was queued on a stream before it has run.
class Event final : public Pending {
 public:
  Event(int device, cudaStream_t stream);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() override;

  cudaEvent_t get() const { return event_; }
  bool done() override;

 private:
  explicit Event(int device);

  int device_;
  cudaEvent_t event_ = nullptr;
  bool done_ = false;
};

/// A stream that does not synchronise with the default one.
class Stream {
 public:
  explicit Stream(int device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  cudaStream_t get() const { return stream_; }
  PendingPtr mark() const { return std::make_unique<Event>(device_, stream_); }

  void copy(std::span<const Passage> passages, cudaMemcpyKind kind) const;

  /// Later work on this stream waits for the event; the host does not.
  void wait_for(const Event& event) const;

  /// Whether nothing more will run: the work is done, or an error has ended it.
  bool is_idle() const noexcept;

 private:
  int device_;
  cudaStream_t stream_ = nullptr;
};

/// Null if the GPU's memory has run out. Freeing it waits for the whole GPU.
Buffer cuda_malloc(int device, int64_t bytes);

/// Page-aligned host memory, which the host may use at once.
struct PinnedBuffer {
  Buffer pages;
  std::shared_future<void> pinned;  ///< From then on, a GPU can copy from and to it asynchronously.
};

/// A thread does the pinning.
PinnedBuffer start_pinning(int device, int64_t bytes);

}  // namespace tpload
