#include "device/host_device.h"

#include <cstring>

#include "device/copy.h"
#include "device/host_memory.h"

namespace tpload {
namespace {

class HostDevice final : public Device {
 public:
  explicit HostDevice(WorkerPool& pool) : pool_(pool) {}

  std::string name() const override { return "cpu"; }
  bool is_host() const override { return true; }

  std::vector<Allocation> allocate(const std::vector<TensorType>& tensors) override {
    std::vector<int64_t> sizes;
    sizes.reserve(tensors.size());
    for (const TensorType& type : tensors) sizes.push_back(checked_bytes(type.shape, type.dtype));
    std::vector<Allocation> allocations;
    allocations.reserve(tensors.size());
    for (Buffer& block : allocate_host_blocks(sizes)) {
      std::byte* data = block.get();
      allocations.push_back({data, std::move(block)});
    }
    return allocations;
  }

  Buffer device_buffer(int64_t bytes) override { return map_host_memory(bytes); }
  Buffer host_buffer(int64_t bytes) override { return map_host_memory(bytes); }
  void prepare(const std::vector<std::pair<DType, DType>>& /*copies*/) override {}

  PendingPtr upload(std::byte* device, const std::byte* host, int64_t bytes) override {
    std::memcpy(device, host, bytes);
    return nullptr;
  }

  PendingPtr download(std::byte* host, const std::byte* device, int64_t bytes) override {
    return upload(host, device, bytes);
  }

  PendingPtr place(std::vector<Copy> copies) override {
    // Small copies share a task.
    constexpr int64_t kTaskBytes = kMiB;
    std::vector<std::size_t> starts{0};
    int64_t bytes = 0;
    for (std::size_t i = 0; i < copies.size(); ++i) {
      bytes += copies[i].from.view.bytes();
      if (bytes < kTaskBytes && i + 1 < copies.size()) continue;
      starts.push_back(i + 1);
      bytes = 0;
    }
    const std::size_t tasks = starts.size() - 1;
    return pool_.run(tasks, [all = std::move(copies), starts](std::size_t task, int /*worker*/) {
      for (std::size_t i = starts[task]; i < starts[task + 1]; ++i) {
        const Copy& copy = all[i];
        if (!copy_elements(copy.from, copy.to) && copy.must_stay_finite != nullptr)
          throw overflow_error(*copy.must_stay_finite, copy.to.view.dtype);
      }
    });
  }

  PendingPtr zero(std::vector<Memory> regions) override {
    for (const Memory& region : regions) std::memset(region.data(), 0, region.view.bytes());
    return nullptr;
  }

  bool settle() noexcept override {
    pool_.cancel();
    return true;
  }

 private:
  WorkerPool& pool_;
};

}  // namespace

std::unique_ptr<Device> make_host_device(WorkerPool& pool) {
  return std::make_unique<HostDevice>(pool);
}

}  // namespace tpload
