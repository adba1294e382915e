#pragma once

#include "device/cuda/handles.h"
#include "device/device.h"

namespace tpload {

/// Free on the card, or cached and unused in torch's allocator.
int64_t free_gpu_bytes(int index);

/// One GPU. The elements of a strided copy or a cast must be aligned to their width.
class CudaDevice final : public Device {
 public:
  /// Work is ordered after torch's current stream, and after `caller_stream` unless that is null.
  CudaDevice(int index, cudaStream_t caller_stream);

  std::string name() const override;
  bool is_host() const override { return false; }
  std::vector<Allocation> allocate(const std::vector<TensorType>& tensors) override;
  Buffer device_buffer(int64_t bytes) override;
  Buffer host_buffer(int64_t bytes) override { return pinned_buffer(index_, bytes); }
  void prepare(const std::vector<std::pair<DType, DType>>& copies) override;
  PendingPtr upload(std::byte* device, const std::byte* host, int64_t bytes) override;
  PendingPtr download(std::byte* host, const std::byte* device, int64_t bytes) override;
  PendingPtr place(std::vector<Copy> copies) override;
  PendingPtr zero(std::vector<Memory> regions) override;
  bool settle() noexcept override;

 private:
  void follow_caller();
  PendingPtr transfer(std::byte* to, const std::byte* from, int64_t bytes, cudaMemcpyKind kind);
  void queue_copy(Memory from, Memory to);

  int index_;
  cudaStream_t caller_stream_;
  Stream transfers_;
  Stream placing_;
  Buffer warm_up_scratch_;
};

}  // namespace tpload
