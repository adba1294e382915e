#pragma once

#include <future>
#include <memory>
#include <string>

#include "device/gpu_allocator.h"

namespace tpload {

class Transport;

struct GpuInfo {
  std::string model;
  std::string uuid;
  std::string pci_bus_id;  ///< As under /sys/bus/pci/devices.
};

/// The door into libtpload_cuda.so, which is opened only where a driver reports a GPU.
class GpuRuntime {
 public:
  virtual ~GpuRuntime() = default;

  virtual std::string cuda_version() const = 0;
  virtual std::string nccl_version() const = 0;

  virtual int device_count() = 0;
  virtual GpuInfo describe(int index) = 0;

  /// Makes the GPU's context on a thread, which the future's last copy joins. Without this call,
  /// the first that needs the context waits for all of it.
  virtual std::shared_future<void> wake(int index) = 0;

  // A null `allocator` stands for plain cudaMalloc.

  /// What new tensors can take: free on the card, or idle in the allocator's cache.
  virtual int64_t free_bytes(int index, GpuAllocator* allocator) = 0;

  /// Leaves the thread's current device as it was. Work is ordered after the allocator's current
  /// stream, and after `caller_stream`, a `cudaStream_t`, unless that is null.
  virtual std::unique_ptr<Device> open(int index, GpuAllocator* allocator, void* caller_stream) = 0;

  /// One rank makes the id, and all pass it to `connect`.
  virtual std::string new_nccl_id() = 0;

  /// Returns at once: NCCL starts beside the first reads, and exchanges queue until it is ready.
  virtual std::unique_ptr<Transport> connect(int index, const std::string& id, int rank,
                                             int size) = 0;

  /// On the caller's `ncclComm_t`, which must have this rank, size and device. It is never
  /// destroyed or aborted.
  virtual std::unique_ptr<Transport> borrow(int index, void* communicator, int rank, int size) = 0;
};

}  // namespace tpload

extern "C" tpload::GpuRuntime* tpload_gpu_runtime();
