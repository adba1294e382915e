#pragma once

#include <gmock/gmock.h>

#include <array>
#include <cstring>
#include <vector>

#include "core/errors.h"
#include "core/poll_until.h"
#include "job/gpu_runtime.h"
#include "streams.h"
#include "transport/transport.h"

namespace tpload::stand_in {

inline GpuRuntime& runtime() { return *tpload_gpu_runtime(); }

/// Polls all the work in turn, as the ranks of a job would.
template <class... Work>
void await(const Work&... work) {
  const auto all_done = [&] { return (int{is_done(work)} + ...) == sizeof...(work); };
  if (!poll_until(10, all_done)) throw failure("the work never ended");
}

/// NCCL's thread launches a group some time after it is submitted.
inline void await_group_in_flight(int device) {
  const auto launched = [&] {
    const auto lock = lock_gpus();
    return nccl_groups_in_flight(device) > 0;
  };
  if (!poll_until(10, launched)) throw failure("no group was launched");
}

/// One GPU with some staging. The tests drive several of these from one process.
struct TestRank {
  static constexpr int64_t kBytes = kMiB;
  static constexpr int64_t kMostCopies = 2000;

  explicit TestRank(int index)
      : device(runtime().open(index, nullptr, nullptr)),
        host(device->host_buffer(kBytes)),
        source(device->device_buffer(kBytes)),
        target(device->device_buffer(kBytes)),
        copier(device->copier(kMostCopies)) {
    device->prepare();
  }

  PendingPtr upload(std::byte* to, const std::byte* from, int64_t bytes) const {
    return copier->run(std::array{Passage{to, from, bytes}}, {});
  }

  PendingPtr download(const std::byte* from, int64_t bytes) const {
    return device->download(std::array{Passage{host.get(), from, bytes}});
  }

  PendingPtr place(std::vector<Copy> copies) const { return copier->run({}, std::move(copies)); }

  template <class T>
  void write(std::byte* address, const std::vector<T>& values) const {
    std::memcpy(host.get(), values.data(), values.size() * sizeof(T));
    await(upload(address, host.get(), values.size() * sizeof(T)));
  }

  template <class T>
  std::vector<T> read(const std::byte* address, int64_t count) const {
    await(download(address, count * sizeof(T)));
    std::vector<T> values(count);
    std::memcpy(values.data(), host.get(), count * sizeof(T));
    return values;
  }

  std::unique_ptr<Device> device;
  Buffer host;
  Buffer source;
  Buffer target;
  std::unique_ptr<Copier> copier;
  std::unique_ptr<Transport> transport;
};

struct TestPair {
  TestPair() {
    const std::string id = runtime().new_nccl_id();
    a.transport = runtime().connect(1, id, 0, 2);
    b.transport = runtime().connect(2, id, 1, 2);
  }

  TestRank a{1};
  TestRank b{2};
};

}  // namespace tpload::stand_in
