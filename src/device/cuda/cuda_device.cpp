#include "device/cuda/cuda_device.h"

#include "core/errors.h"
#include "core/poll_until.h"
#include "device/cuda/gpu_copies.h"
#include "device/cuda/gpu_memory.h"
#include "device/cuda/handles.h"

namespace tpload {
namespace {

constexpr double kCallerWorkSeconds = 300;

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, cudaStream_t caller_stream)
      : index_(index), caller_stream_(caller_stream), transfers_(index), placing_(index) {}

  std::string name() const override { return cat("cuda:", index_); }
  bool is_host() const override { return false; }

  std::vector<Allocation> allocate(const std::vector<TensorType>& tensors) override {
    std::vector<Allocation> allocations = allocate_gpu_tensors(index_, tensors);
    follow_caller();
    return allocations;
  }

  Buffer device_buffer(int64_t bytes) override {
    Buffer buffer = allocate_gpu_staging(index_, bytes);
    follow_caller();
    return buffer;
  }

  Buffer host_buffer(int64_t bytes) override {
    if (bytes == 0) return {};
    PinnedBuffer buffer = start_pinning(index_, bytes);
    pinning_.push_back(std::move(buffer.pinned));
    return std::move(buffer.pages);
  }

  void prepare(const std::vector<std::pair<DType, DType>>& copies) override {
    const DeviceGuard guard(index_);
    if (!copies.empty() && !warm_up_scratch_) warm_up_scratch_ = device_buffer(kWarmUpScratchBytes);
    follow_caller();
    if (!copies.empty()) warm_up_gpu_copies(index_, placing_.get(), warm_up_scratch_.get(), copies);
    // Pinning, too, can wait on a blocked NCCL kernel.
    finish_pinning();
    // NCCL has a stream of its own, which follows the caller's only through this wait.
    Event warmed(index_, placing_.get());
    if (!poll_until(kCallerWorkSeconds, [&] { return warmed.done(); })) {
      throw failure("earlier work on ", name(), " has not ended after ", kCallerWorkSeconds,
                    " s; let it finish before loading");
    }
  }

  PendingPtr upload(std::byte* device, const std::byte* host, int64_t bytes) override {
    return transfer(device, host, bytes, cudaMemcpyHostToDevice);
  }

  PendingPtr download(std::byte* host, const std::byte* device, int64_t bytes) override {
    return transfer(host, device, bytes, cudaMemcpyDeviceToHost);
  }

  PendingPtr place(std::vector<Copy> copies) override {
    if (copies.empty()) return nullptr;
    const DeviceGuard guard(index_);
    queue_gpu_copies(index_, placing_.get(), std::move(copies));
    return placing_.mark();
  }

  PendingPtr zero(std::vector<Memory> regions) override {
    if (regions.empty()) return nullptr;
    const DeviceGuard guard(index_);
    for (const Memory& region : regions) {
      if (region.view.bytes() == 0) continue;
      check_cuda(cudaMemsetAsync(region.data(), 0, region.view.bytes(), placing_.get()),
                 "cudaMemsetAsync");
    }
    return placing_.mark();
  }

  bool settle() noexcept override {
    if (poll_until(kGiveUpSeconds, [&] { return transfers_.is_idle() && placing_.is_idle(); }))
      return true;
    // Torch would hand the scratch to another tensor, which the warm-up would then overwrite.
    static_cast<void>(new (std::nothrow) Buffer(warm_up_scratch_));
    return false;
  }

 private:
  /// A block fresh from torch's allocator may still be in use by work on the caller's stream.
  void follow_caller() {
    const auto follow = [&](cudaStream_t stream) {
      const Event event(index_, stream);
      transfers_.wait_for(event);
      placing_.wait_for(event);
    };
    const DeviceGuard guard(index_);
    follow(tensor_ops::current_stream(index_));
    if (caller_stream_ != nullptr) follow(caller_stream_);
  }

  void finish_pinning() {
    for (const std::shared_future<void>& pinned : std::exchange(pinning_, {})) pinned.get();
  }

  PendingPtr transfer(std::byte* to, const std::byte* from, int64_t bytes, cudaMemcpyKind kind) {
    if (bytes == 0) return nullptr;
    finish_pinning();
    const DeviceGuard guard(index_);
    check_cuda(cudaMemcpyAsync(to, from, bytes, kind, transfers_.get()), "cudaMemcpyAsync");
    return transfers_.mark();
  }

  int index_;
  cudaStream_t caller_stream_;
  Stream transfers_;
  Stream placing_;
  Buffer warm_up_scratch_;
  std::vector<std::shared_future<void>> pinning_;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int index, cudaStream_t caller_stream) {
  return std::make_unique<CudaDevice>(index, caller_stream);
}

}  // namespace tpload
