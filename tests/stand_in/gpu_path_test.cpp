#include <nccl.h>

#include <numeric>
#include <random>
#include <thread>

#include "backends/cuda/gpu_memory.h"
#include "backends/cuda/nccl/groups.h"
#include "core/byte_size.h"
#include "device/copy.h"
#include "memory.h"
#include "streams.h"
#include "test_rank.h"

namespace tpload::stand_in {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(CudaDevice, CastsTransposesAndZeroes) {
  const TestRank rank(1);
  const Box box = Box::whole({2, 3});
  rank.write<double>(rank.source.get(), {1, 2, 3, 4, 5, 6});
  rank.write<float>(rank.target.get(), std::vector<float>(8, 9));
  const Memory from{rank.source.get(), View::dense(box, DType::float64)};
  const Memory transposed{rank.target.get(), {box, 0, {4, 8}, DType::float32}};
  const Memory padding{rank.target.get(), View::dense(Box::whole({1}), DType::float32, 24)};
  await(rank.place({{from, transposed}}), rank.device->zero({padding}));
  EXPECT_THAT(rank.read<float>(rank.target.get(), 8), ElementsAre(1, 4, 2, 5, 3, 6, 0, 9));
  EXPECT_EQ(current_device(), 0);
}

TEST(CudaDevice, CopiesPackedDtypesBitForBit) {
  const TestRank rank(1);
  const Box box = Box::whole({2});
  const DType dtype = DType::float4_e2m1fn_x2;
  rank.write<std::uint8_t>(rank.source.get(), {0xFF, 0x7E});
  const Memory from{rank.source.get(), View::dense(box, dtype)};
  await(rank.place({{from, {rank.target.get(), View::dense(box, dtype)}},
                    {from, {rank.target.get(), {box, 2, {2}, dtype}}}}));
  EXPECT_THAT(rank.read<std::uint8_t>(rank.target.get(), 5),
              ElementsAre(0xFF, 0x7E, 0xFF, static_cast<int>(kPoison), 0x7E));
}

TEST(CudaDevice, RefusesAMisalignedCast) {
  const TestRank rank(1);
  const Memory from{rank.source.get(), View::dense(Box::whole({2}), DType::float32, 2)};
  const Memory to{rank.target.get(), View::dense(Box::whole({2}), DType::float16)};
  EXPECT_THAT([&] { rank.place({{from, to}}); }, ThrowsMessage<Error>(HasSubstr("misaligned")));
}

/// Elements whose bits are seeded noise, in every layout that the kernel treats differently.
TEST(CudaDevice, TheKernelGivesTheHostsBitsInAnyLayout) {
  constexpr std::array kCastable{DType::float16, DType::bfloat16, DType::float32, DType::float64};
  const TestRank rank(1);
  std::mt19937 random(0);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  std::vector<std::byte> source(TestRank::kBytes / 4);
  std::ranges::generate(source, [&] { return static_cast<std::byte>(random()); });
  rank.write(rank.source.get(), source);
  const auto draw_view = [&](const Box& box, DType dtype) {
    const bool aligned = below(2) == 0;
    View view{box, (aligned ? 16 : width(dtype)) * below(9), {0, 0, 0}, dtype};
    int64_t stride = width(dtype) * (below(5) == 0 ? 2 : 1);
    for (const int axis : below(4) == 0 ? std::array{1, 2, 0} : std::array{2, 1, 0}) {
      view.strides[axis] = stride;
      stride = round_up(stride * box.shape[axis], aligned ? 16 : 1) + (below(2) == 0 ? 0 : 16);
    }
    return view;
  };
  for (int trial = 0; trial < 400 && !HasFailure(); ++trial) {
    const Box box = Box::whole({1 + below(3), 1 + below(9), 1 + below(300)});
    const DType from = trial % 20 < 16 ? kCastable.at(trial % 20 / 4) : DType::uint8;
    const View stored = draw_view(box, from);
    const View placed = draw_view(box, from == DType::uint8 ? from : kCastable.at(trial % 4));
    std::vector<std::byte> expected(placed.byte_range().end + 64, kPoison);
    rank.write(rank.target.get(), expected);
    copy_elements({source.data(), stored}, {expected.data(), placed});
    await(rank.place({{{rank.source.get(), stored}, {rank.target.get(), placed}}}));
    EXPECT_TRUE(rank.read<std::byte>(rank.target.get(), std::ssize(expected)) == expected) << trial;
  }
}

TEST(CudaDevice, TheKernelNamesTheTensorThatOverflows) {
  const TestRank rank(1);
  std::vector<float> values(5000, 65519.99F);
  values.back() = 65520;
  rank.write(rank.source.get(), values);
  const std::array<std::string, 2> names{"fits", "too.large"};
  const auto cast = [&](int64_t count, int64_t at, const std::string* name) {
    const Box box = Box::whole({count});
    return Copy{{rank.source.get(), View::dense(box, DType::float32)},
                {rank.target.get(), View::dense(box, DType::float16, at)},
                name};
  };
  EXPECT_THAT(
      [&] {
        await(rank.place({cast(4999, 0, &names[0]), cast(5000, 16000, &names[1])}));
      },
      ThrowsMessage<Error>(HasSubstr("'too.large' holds a value too large for float16")));
  await(rank.place({cast(5000, 16000, nullptr), cast(4999, 0, &names[0])}));
  EXPECT_THAT(rank.read<std::uint16_t>(rank.target.get() + 16000 + 9996, 2),
              ElementsAre(0x7bff, 0x7c00));
}

TEST(CudaDevice, TheCommandsTensorsTakeOneAllocationAndLittleSpareRoom) {
  const auto device = runtime().open(1, nullptr, nullptr);
  const int64_t free_before = runtime().free_bytes(1, nullptr);
  const int64_t allocations_before = tally().allocations;
  auto tensors = device->allocate({2000, {DType::float32, {5001}}});
  EXPECT_EQ(tally().allocations - allocations_before, 1);
  EXPECT_EQ(free_before - runtime().free_bytes(1, nullptr), 2000 * round_up(20004, 512));
  for (std::size_t i = 1; i < tensors.size(); ++i)
    ASSERT_GE(tensors[i].data - tensors[i - 1].data, 20004);
  tensors.clear();
  EXPECT_EQ(runtime().free_bytes(1, nullptr), free_before);
}

/// Notes the bytes of each call.
struct NotingAllocator final : GpuAllocator {
  std::optional<std::vector<Allocation>> allocate(int gpu,
                                                  std::span<const TensorType> tensors) override {
    int64_t& bytes = calls.emplace_back();
    for (const auto& [dtype, shape] : tensors) bytes += checked_bytes(shape, dtype);
    return plain_allocator().allocate(gpu, tensors);
  }
  Cache cache(int /*gpu*/) override { return held; }
  void* current_stream(int /*gpu*/) override { return stream; }

  Cache held;
  cudaStream_t stream = nullptr;
  std::vector<int64_t> calls;
};

TEST(CudaDevice, ACachingAllocatorGetsOneLargeBlockFirstIfItWillCutItUp) {
  const auto calls_with = [](GpuAllocator::Cache cache) {
    NotingAllocator allocator;
    allocator.held = cache;
    runtime()
        .open(1, &allocator, nullptr)
        ->allocate({{DType::float32, {kMiB}}, {DType::int8, {2 * kMiB}}, {DType::int8, {kMiB}}});
    return allocator.calls;
  };
  EXPECT_THAT(calls_with({0, true}), ElementsAre(6 * kMiB, 7 * kMiB));
  EXPECT_THAT(calls_with({2 * kMiB, true}), ElementsAre(4 * kMiB, 7 * kMiB));
  EXPECT_THAT(calls_with({6 * kMiB, true}), ElementsAre(7 * kMiB));
  EXPECT_THAT(calls_with({0, false}), ElementsAre(7 * kMiB));
}

TEST(CudaDevice, MakesNoContextOnAnotherGpu) {
  const int64_t before = tally().selections_of_gpu_0;
  {
    const TestRank rank(1);
    rank.write<int>(rank.source.get(), {7});
  }
  EXPECT_EQ(tally().selections_of_gpu_0, before);
  EXPECT_EQ(current_device(), 0);
}

TEST(CudaDevice, ManySmallCopiesShareALaunch) {
  constexpr int64_t kCount = 1000;
  const TestRank rank(1);
  std::vector<double> values(kCount);
  std::iota(values.begin(), values.end(), 0);
  rank.write(rank.source.get(), values);
  const Box one = Box::whole({1});
  std::vector<Copy> copies;
  for (int64_t i = 0; i < kCount; ++i) {
    const Memory from{rank.source.get(), View::dense(one, DType::float64, 8 * i)};
    copies.push_back({from, {rank.target.get(), from.view}});
    copies.push_back(
        {from, {rank.target.get() + 8 * kCount, View::dense(one, DType::float32, 4 * i)}});
  }
  const int64_t before = tally().launches;
  await(rank.place(copies));
  EXPECT_EQ(tally().launches - before, 1);
  EXPECT_EQ(rank.read<double>(rank.target.get(), kCount), values);
  EXPECT_THAT(rank.read<float>(rank.target.get() + 8 * kCount, kCount), ElementsAreArray(values));
}

TEST(CudaDevice, AHostBufferCanBeFilledWhileItIsPinned) {
  const TestRank rank(1);
  Buffer host;
  {
    const auto holds_up_the_pinning = lock_gpus();
    host = rank.device->host_buffer(4 * kMiB);
    *host = std::byte{7};
  }
  rank.device->prepare();
  await(rank.upload(rank.target.get(), host.get(), 1));
  EXPECT_THAT(rank.read<std::uint8_t>(rank.target.get(), 1), ElementsAre(7));
}

TEST(CudaDevice, OutOfMemoryGivesTheSizeAndARemedy) {
  const auto device = runtime().open(1, nullptr, nullptr);
  EXPECT_THAT(
      [&] {
        device->allocate({{DType::float16, {50 * kGiB}}});
      },
      ThrowsMessage<Error>(AllOf(HasSubstr("cuda:1"), HasSubstr(format_byte_size(100 * kGiB)),
                                 HasSubstr("more ranks"))));
  EXPECT_THAT([&] { device->device_buffer(100 * kGiB); },
              ThrowsMessage<Error>(HasSubstr("--staging")));
}

TEST(CudaDevice, WorkIsDeferredUntilItIsAwaited) {
  const TestRank rank(1);
  rank.write<int>(rank.source.get(), {7});
  const PendingPtr download = rank.download(rank.source.get(), 4);
  EXPECT_FALSE(download->done());
  EXPECT_EQ(*rank.host, kPoison);
  EXPECT_TRUE(rank.device->settle());
  EXPECT_EQ(*rank.host, std::byte{7});
}

TEST(CudaDevice, WorkFollowsTheCallersStreamAndTheAllocators) {
  std::vector<int> ended;
  NotingAllocator allocator;
  const std::array streams{new_stream(), allocator.stream = new_stream()};
  for (int i = 0; i < 2; ++i) {
    streams.at(i)->push([&ended, i, polls = 0]() mutable {
      if (++polls == 100) ended.push_back(i);
      return polls == 100;
    });
  }
  runtime().open(0, &allocator, streams[0])->prepare();
  EXPECT_THAT(ended, testing::UnorderedElementsAre(0, 1));
}

TEST(GpuRuntime, TellsGpusApartAndRefusesAMissingOne) {
  EXPECT_NE(runtime().describe(0).uuid, runtime().describe(1).uuid);
  EXPECT_THAT([] { runtime().open(99, nullptr, nullptr); },
              ThrowsMessage<Error>(HasSubstr("no cuda:99")));
}

TEST(GpuRuntime, WakingAGpuLeavesTheCurrentOneAlone) {
  runtime().wake(1).get();
  EXPECT_EQ(current_device(), 0);
}

TEST(NcclTransport, ExchangesQueuedBeforeItIsReadyArriveInOrder) {
  TestPair pair;
  auto& [a, b] = pair;
  std::vector<int> values(TestRank::kBytes / sizeof(int));
  std::iota(values.begin(), values.end(), 0);
  a.write(a.source.get(), values);
  b.write<int>(b.source.get(), {-1});
  const int64_t rest = TestRank::kBytes - 4;
  const auto a_first = a.transport->exchange({{1, a.source.get(), 4}}, {{1, a.target.get(), 4}});
  const auto a_last = a.transport->exchange({{1, a.source.get() + 4, rest}}, {});
  const auto b_first = b.transport->exchange({{0, b.source.get(), 4}}, {{0, b.target.get(), 4}});
  const auto b_last = b.transport->exchange({}, {{0, b.target.get() + 4, rest}});
  await(a_last, b_last);
  await(a_first, b_first);
  EXPECT_EQ(b.read<int>(b.target.get(), std::ssize(values)), values);
  EXPECT_THAT(a.read<int>(a.target.get(), 1), ElementsAre(-1));

  const std::jthread other([&] { pair.b.transport->finish(); });
  a.transport->finish();
}

TEST(NcclTransport, ThePreparedKernelMayRunBesideAnExchange) {
  const TestPair pair;
  const TestRank& a = pair.a;
  const auto send = a.transport->exchange({{1, a.source.get(), 4}}, {});
  await_group_in_flight(1);
  const Box box = Box::whole({2});
  await(a.place({{{a.source.get(), View::dense(box, DType::float16)},
                  {a.target.get(), View::dense(box, DType::float32)}}}));
  EXPECT_FALSE(send->done());
}

TEST(NcclTransport, AnExchangeOfManyMessagesArrivesInOrder) {
  const TestPair pair;
  const auto& [a, b] = pair;
  std::vector<int> values(500);
  std::iota(values.begin(), values.end(), 0);
  a.write(a.source.get(), values);
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    sends.push_back({1, a.source.get() + 4 * i, 4});
    receives.push_back({0, b.target.get() + 4 * i, 4});
  }
  await(a.transport->exchange(sends, {}), b.transport->exchange({}, receives));
  EXPECT_EQ(b.read<int>(b.target.get(), std::ssize(values)), values);
}

/// A message's size is its name. A group ends only once each peer has reached the other half of
/// each of its messages.
TEST(NcclGroups, AreSmallAndNeverWaitForEachOther) {
  std::mt19937 random(0);
  for (const int size : {2, 3, 8, 49, 50, 130}) {
    std::vector<MessageGroup> exchanges(size);
    int64_t names = 0;
    for (int i = 0; i < 150 * size; ++i) {
      const int from = i % 3 == 0 ? 0 : static_cast<int>(random() % size);
      const int to = static_cast<int>((from + 1 + random() % (size - 1)) % size);
      exchanges[from].sends.push_back({to, nullptr, ++names});
      exchanges[to].receives.push_back({from, nullptr, names});
    }
    std::vector<std::deque<MessageGroup>> queues;
    for (int rank = 0; rank < size; ++rank) {
      const std::vector<MessageGroup> groups = cut_into_groups(exchanges[rank], rank, size);
      for (const auto& [sends, receives] : groups) EXPECT_LE(sends.size() + receives.size(), 100U);
      queues.emplace_back(groups.begin(), groups.end());
    }
    int64_t arrived = 0;
    for (int64_t before = -1; std::exchange(before, arrived) != arrived;) {
      for (int rank = 0; rank < size; ++rank) {
        if (queues[rank].empty()) continue;
        std::erase_if(queues[rank].front().sends, [&](const Message& send) {
          if (queues[send.peer].empty()) return false;
          std::vector<Message>& receives = queues[send.peer].front().receives;
          const auto first = std::ranges::find(receives, rank, &Message::peer);
          if (first == receives.end() || first->bytes != send.bytes) return false;
          receives.erase(first);
          return ++arrived > 0;
        });
      }
      for (auto& queue : queues) {
        if (!queue.empty() && queue.front().sends.empty() && queue.front().receives.empty())
          queue.pop_front();
      }
    }
    EXPECT_EQ(arrived, names) << size << " ranks";
  }
}

TEST(NcclTransport, ItsBuffersStaySmallInAJobOfAnySize) {
  for (const int size : {2, 3, 4, 5, 6, 8, 16, 256}) {
    // The stand-in ends the process otherwise.
    const auto transport = runtime().connect(1, runtime().new_nccl_id(), 0, size);
    EXPECT_THAT(std::string(transport->own_work()), HasSubstr("starting NCCL"));
    EXPECT_TRUE(transport->abandon());
  }
}

TEST(NcclTransport, AShutdownDoesNotWaitForAPeerThatStandsStill) {
  const TestPair pair;
  const auto& [a, b] = pair;
  await(a.transport->exchange({{1, a.source.get(), 4}}, {}),
        b.transport->exchange({}, {{0, b.target.get(), 4}}));
  EXPECT_EQ(a.transport->own_work(), "");
  a.transport->finish();
  EXPECT_TRUE(a.transport->abandon());
}

TEST(NcclTransport, ALostPeerIsAnErrorAndAbandonFreesTheBuffers) {
  const TestPair pair;
  const auto& [a, b] = pair;
  await(a.transport->exchange({{1, a.source.get(), 4}}, {}),
        b.transport->exchange({}, {{0, b.target.get(), 4}}));
  const auto stranded = a.transport->exchange({}, {{1, a.target.get(), 4}});
  EXPECT_TRUE(b.transport->abandon());
  EXPECT_THAT([&] { await(stranded); }, ThrowsMessage<Error>(AllOf(HasSubstr("NCCL_DEBUG=WARN"),
                                                                   HasSubstr("--gpu-bind=none"))));
  EXPECT_TRUE(pair.a.transport->abandon());
  EXPECT_THAT(a.read<std::byte>(a.target.get(), 4), Each(kPoison));
}

/// Rank 0's communicator is the caller's, and blocks, as NCCL's do by default.
class BorrowedCommunicator : public testing::Test {
 protected:
  BorrowedCommunicator() {
    ncclUniqueId id{};
    ncclGetUniqueId(&id);
    b.transport = runtime().connect(1, {id.internal, sizeof id.internal}, 1, 2);
    ncclCommInitRank(&comm, 2, id, 0);
  }

  TestRank a{0};
  TestRank b{1};
  ncclComm_t comm = nullptr;
};

TEST_F(BorrowedCommunicator, IsCheckedAndLeftToItsOwner) {
  EXPECT_THAT([&] { runtime().borrow(0, comm, 1, 2); },
              ThrowsMessage<Error>(HasSubstr("is rank 0 of 2 on cuda:0")));
  for (const int value : {1, 2}) {
    a.transport = runtime().borrow(0, comm, 0, 2);
    a.write<int>(a.source.get(), {value});
    await(a.transport->exchange({{1, a.source.get(), 4}}, {}),
          b.transport->exchange({}, {{0, b.target.get(), 4}}));
    a.transport->finish();
    EXPECT_THAT(b.read<int>(b.target.get(), 1), ElementsAre(value));
  }
  ncclCommAbort(comm);
}

TEST_F(BorrowedCommunicator, BlocksNoCallerWhenAPeerNeverComes) {
  a.transport = runtime().borrow(0, comm, 0, 2);
  const auto stranded = a.transport->exchange({{1, a.source.get(), 4}}, {});
  await_group_in_flight(0);
  EXPECT_FALSE(stranded->done());
  EXPECT_FALSE(a.transport->abandon());

  ncclCommAbort(comm);
  EXPECT_TRUE(poll_until(10, [&] { return a.transport->abandon(); }));
}

}  // namespace
}  // namespace tpload::stand_in
