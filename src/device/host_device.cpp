#include "device/host_device.h"

#include <cstring>

#include "core/lists.h"
#include "device/copy.h"
#include "device/host_memory.h"

namespace tpload {
namespace {

void copy_passages(std::span<const Passage> passages) {
  for (const auto& [to, from, bytes] : passages) std::memcpy(to, from, bytes);
}

class HostCopier final : public Copier {
 public:
  explicit HostCopier(WorkerPool& pool) : pool_(pool) {}

  PendingPtr run(std::span<const Passage> uploads, std::vector<Copy> copies) override {
    copy_passages(uploads);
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

 private:
  WorkerPool& pool_;
};

class HostDevice final : public Device {
 public:
  explicit HostDevice(WorkerPool& pool) : pool_(pool) {}

  std::string name() const override { return "cpu"; }
  bool is_host() const override { return true; }

  std::vector<Allocation> allocate(const std::vector<TensorType>& tensors) override {
    const auto bytes_of = [](const TensorType& type) {
      return checked_bytes(type.shape, type.dtype);
    };
    return transformed(allocate_host_blocks(transformed(tensors, bytes_of)),
                       [](const Buffer& block) {
                         return Allocation{block.get(), block};
                       });
  }

  Buffer device_buffer(int64_t bytes) override { return map_host_memory(bytes); }
  Buffer host_buffer(int64_t bytes) override { return map_host_memory(bytes); }
  void prepare() override {}

  std::unique_ptr<Copier> copier(int64_t /*most_copies*/) override {
    return std::make_unique<HostCopier>(pool_);
  }

  PendingPtr download(std::span<const Passage> downloads) override {
    copy_passages(downloads);
    return nullptr;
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
