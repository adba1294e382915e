#include "backends/cuda/cuda_device.h"

#include "backends/cuda/cuda_copier.h"
#include "backends/cuda/gpu_memory.h"
#include "core/errors.h"
#include "core/poll_until.h"

namespace tpload {
namespace {

constexpr double kCallerWorkSeconds = 300;

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, GpuAllocator& allocator, cudaStream_t caller_stream)
      : index_(index), allocator_(allocator), caller_stream_(caller_stream), streams_(index) {}

  std::string name() const override { return cat("cuda:", index_); }
  bool is_host() const override { return false; }

  std::vector<Allocation> allocate(const std::vector<TensorType>& tensors) override {
    allocator_.expect(index_, tensors);
    return allocate_or_explain(index_, allocator_, tensors, "this rank's tensors need",
                               "use more ranks, a narrower --dtype or a lower --staging");
  }

  Buffer device_buffer(int64_t bytes) override {
    const TensorType type{DType::uint8, {bytes}};
    auto blocks = allocate_or_explain(index_, allocator_, {&type, 1}, "staging needs",
                                      "lower --staging, or use more ranks");
    return {std::make_shared<std::any>(std::move(blocks.front().owner)), blocks.front().data};
  }

  Buffer host_buffer(int64_t bytes) override {
    if (bytes == 0) return {};
    PinnedBuffer buffer = start_pinning(index_, bytes);
    pinning_.push_back(std::move(buffer.pinned));
    return std::move(buffer.pages);
  }

  std::unique_ptr<Copier> copier(int64_t most_copies) override {
    return make_cuda_copier(*this, streams_, most_copies);
  }

  void prepare() override {
    // A block fresh from torch's allocator may still be in use by work on the current stream.
    follow(static_cast<cudaStream_t>(allocator_.current_stream(index_)));
    if (caller_stream_ != nullptr) follow(caller_stream_);
    load_copy_kernel(streams_);
    // Pinning, too, can wait on a blocked NCCL kernel.
    for (const std::shared_future<void>& pinned : std::exchange(pinning_, {})) pinned.get();
    // The other streams, NCCL's among them, follow the caller's only through this wait.
    Event loaded(index_, streams_.placing.get());
    if (!poll_until(kCallerWorkSeconds, [&] { return loaded.done(); })) {
      throw failure("earlier work on ", name(), " has not ended after ", kCallerWorkSeconds,
                    " s; let it finish before loading");
    }
  }

  PendingPtr download(std::span<const Passage> downloads) override {
    streams_.transfers.copy(downloads, cudaMemcpyDeviceToHost);
    return streams_.transfers.mark();
  }

  PendingPtr zero(std::vector<Memory> regions) override {
    if (regions.empty()) return nullptr;
    const DeviceGuard guard(index_);
    for (const Memory& region : regions) {
      if (region.view.bytes() == 0) continue;
      check_cuda(cudaMemsetAsync(region.data(), 0, region.view.bytes(), streams_.placing.get()),
                 "cudaMemsetAsync");
    }
    return streams_.placing.mark();
  }

  bool settle() noexcept override {
    return poll_until(kGiveUpSeconds,
                      [&] { return streams_.transfers.is_idle() && streams_.placing.is_idle(); });
  }

 private:
  void follow(cudaStream_t stream) const { streams_.placing.wait_for(Event(index_, stream)); }

  int index_;
  GpuAllocator& allocator_;
  cudaStream_t caller_stream_;
  GpuStreams streams_;
  std::vector<std::shared_future<void>> pinning_;
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int index, GpuAllocator& allocator,
                                         cudaStream_t caller_stream) {
  return std::make_unique<CudaDevice>(index, allocator, caller_stream);
}

}  // namespace tpload
