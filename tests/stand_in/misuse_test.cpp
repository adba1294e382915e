#include "misuse.h"

#include <nccl.h>

#include <functional>

#include "backends/cuda/handles.h"
#include "streams.h"
#include "test_rank.h"

namespace tpload::stand_in {
namespace {

void expect_misuse(const char* message, const std::function<void(TestRank&, TestRank&)>& act) {
  const auto run = [&] {
    TestPair pair;
    act(pair.a, pair.b);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(kMisuseStatus), message);
}

/// Leaves a send of `a` in flight.
void strand(TestRank& a, TestRank& b) {
  await(a.transport->exchange({{1, a.source.get(), 4}}, {}),
        b.transport->exchange({}, {{0, b.target.get(), 4}}));
  a.transport->exchange({{1, a.source.get(), 4}}, {});
  await_group_in_flight(1);
}

/// The sizes go from `a` to `b`.
void exchange_sizes(TestRank& a, TestRank& b, const std::vector<int64_t>& sent,
                    const std::vector<int64_t>& expected) {
  const auto messages = [](int peer, const Buffer& buffer, const std::vector<int64_t>& sizes) {
    std::vector<Message> list;
    list.reserve(sizes.size());
    for (const int64_t bytes : sizes) list.push_back({peer, buffer.get(), bytes});
    return list;
  };
  await(a.transport->exchange(messages(1, a.source, sent), {}),
        b.transport->exchange({}, messages(0, b.target, expected)));
}

/// Rank 0 of 2 on the device of `a`, with its start under way.
ncclComm_t start_communicator(ncclComm_t* other) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.maxCTAs = 1;
  ncclComm_t comm = nullptr;
  cudaSetDevice(1);
  ncclCommInitRankConfig(&comm, 2, id, 0, &config);
  ncclCommInitRankConfig(other, 2, id, 1, &config);
  return comm;
}

void send_one_group(ncclComm_t comm, const TestRank& a) {
  ncclGroupStart();
  ncclSend(a.source.get(), 4, ncclUint8, 1, comm, nullptr);
  ncclGroupEnd();
}

ncclComm_t ready_communicator() {
  ncclComm_t other = nullptr;
  ncclComm_t comm = start_communicator(&other);
  for (ncclResult_t state = ncclInProgress; state == ncclInProgress;) {
    ncclCommGetAsyncError(other, &state);
    ncclCommGetAsyncError(comm, &state);
  }
  return comm;
}

TEST(MisuseDeathTest, HostCodeCannotTouchDeviceMemory) {
  EXPECT_DEATH(*static_cast<volatile std::byte*>(TestRank(1).source.get()) = {}, "");
}

TEST(MisuseDeathTest, Addresses) {
  expect_misuse("overrun a device block", [](TestRank& a, TestRank&) {
    a.upload(a.target.get() + 1, a.host.get(), TestRank::kBytes);
  });
  expect_misuse("device memory was used after it was freed", [](TestRank& a, TestRank&) {
    std::byte* const stale = a.target.get();
    a.target.reset();
    a.upload(stale, a.host.get(), 4);
  });
  expect_misuse("not pinned memory", [](TestRank& a, TestRank&) {
    const std::array<std::byte, 4> pageable{};
    a.upload(a.target.get(), pageable.data(), 4);
  });
  expect_misuse("memory of cuda:2 was used on cuda:1",
                [](TestRank& a, TestRank& b) { a.upload(b.target.get(), a.host.get(), 4); });
}

TEST(MisuseDeathTest, MissingWaits) {
  expect_misuse("changed before its upload", [](TestRank& a, TestRank&) {
    const PendingPtr upload = a.upload(a.target.get(), a.host.get(), 4);
    *a.host = std::byte{1};
    await(upload);
  });
  expect_misuse("device memory was freed while queued work", [](TestRank& a, TestRank&) {
    a.upload(a.target.get(), a.host.get(), 4);
    a.target.reset();
  });
  expect_misuse("pinned memory was freed while queued work", [](TestRank& a, TestRank&) {
    a.upload(a.target.get(), a.host.get(), 4);
    a.host.reset();
  });
  expect_misuse("a fresh block was used without waiting", [](TestRank& a, TestRank&) {
    const Buffer fresh = a.device->device_buffer(4);
    await(a.upload(fresh.get(), a.host.get(), 4));
  });
}

TEST(MisuseDeathTest, WrongCurrentDevice) {
  expect_misuse(
      "stream of cuda:1 was used while the current device is 0",
      [](TestRank& a, TestRank&) { cudaMemsetAsync(a.target.get(), 0, 4, Stream(1).get()); });
}

TEST(MisuseDeathTest, MessagesThatDoNotMatch) {
  expect_misuse("unmatched", [](TestRank& a, TestRank& b) { exchange_sizes(a, b, {4, 4}, {4}); });
  expect_misuse("unequal size", [](TestRank& a, TestRank& b) { exchange_sizes(a, b, {4}, {8}); });
  expect_misuse("misordered", [](TestRank& a, TestRank& b) {
    exchange_sizes(a, b, {4, 8}, {8, 4});
  });
}

TEST(MisuseDeathTest, WhatCanWaitOnABlockedNcclKernel) {
  expect_misuse("freed while an NCCL group is in flight", [](TestRank& a, TestRank& b) {
    strand(a, b);
    a.host.reset();
  });
  expect_misuse("allocated while an NCCL group is in flight", [](TestRank& a, TestRank& b) {
    strand(a, b);
    a.device->device_buffer(4);
  });
  expect_misuse("pinned while an NCCL group is in flight", [](TestRank& a, TestRank& b) {
    strand(a, b);
    a.device->host_buffer(4);
  });
  expect_misuse("the kernel first ran while an NCCL group", [](TestRank&, TestRank&) {
    const auto unprepared = runtime().open(3, nullptr, nullptr);
    ++nccl_groups_in_flight(3);
    unprepared->prepare();
  });
}

TEST(MisuseDeathTest, LargeGroups) {
  expect_misuse("more than 100 messages", [](TestRank& a, TestRank&) {
    ncclComm_t comm = ready_communicator();
    ncclGroupStart();
    for (int i = 0; i <= 100; ++i) ncclSend(a.source.get(), 4, ncclUint8, 1, comm, nullptr);
  });
}

TEST(MisuseDeathTest, NcclsDefaultChannels) {
  expect_misuse("would take 2688 MiB", [](TestRank&, TestRank&) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    ncclCommInitRankConfig(&comm, 8, {}, 0, &config);
  });
}

TEST(MisuseDeathTest, NcclCallsMadeTooEarly) {
  expect_misuse("before the communicator was ready", [](TestRank& a, TestRank&) {
    ncclComm_t other = nullptr;
    send_one_group(start_communicator(&other), a);
  });
  expect_misuse("before the communicator was ready", [](TestRank& a, TestRank&) {
    ncclComm_t comm = ready_communicator();
    send_one_group(comm, a);
    send_one_group(comm, a);
  });
  expect_misuse("before NCCL had launched its group", [](TestRank& a, TestRank&) {
    send_one_group(ready_communicator(), a);
    const Event too_early(1, nullptr);
  });
  expect_misuse("before ncclCommFinalize had ended",
                [](TestRank&, TestRank&) { ncclCommDestroy(ready_communicator()); });
}

}  // namespace
}  // namespace tpload::stand_in
