#include <nccl.h>

#include <numeric>
#include <thread>

#include "core/byte_size.h"
#include "memory.h"
#include "streams.h"
#include "test_rank.h"

namespace tpload::stand_in {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::Ge;
using testing::HasSubstr;
using testing::Le;
using testing::ThrowsMessage;

TEST(CudaDevice, CastsTransposesAndZeroes) {
  const TestRank rank(1);
  const Box box = Box::whole({2, 3});
  rank.write<double>(rank.source.get(), {1, 2, 3, 4, 5, 6});
  rank.write<float>(rank.target.get(), std::vector<float>(8, 9));
  const Memory from{rank.source.get(), View::dense(box, DType::float64)};
  const Memory transposed{rank.target.get(), {box, 0, {4, 8}, DType::float32}};
  const Memory padding{rank.target.get(), View::dense(Box::whole({1}), DType::float32, 24)};
  await(rank.device->place({{from, transposed}}), rank.device->zero({padding}));
  EXPECT_THAT(rank.read<float>(rank.target.get(), 8), ElementsAre(1, 4, 2, 5, 3, 6, 0, 9));
  EXPECT_EQ(current_device(), 0);
}

TEST(CudaDevice, CopiesPackedDtypesBitForBit) {
  const TestRank rank(1);
  const Box box = Box::whole({2});
  const DType dtype = DType::float4_e2m1fn_x2;
  rank.write<std::uint8_t>(rank.source.get(), {0xFF, 0x7E});
  const Memory from{rank.source.get(), View::dense(box, dtype)};
  await(rank.device->place({{from, {rank.target.get(), View::dense(box, dtype)}},
                            {from, {rank.target.get(), {box, 2, {2}, dtype}}}}));
  EXPECT_THAT(rank.read<std::uint8_t>(rank.target.get(), 5),
              ElementsAre(0xFF, 0x7E, 0xFF, static_cast<int>(kPoison), 0x7E));
}

TEST(CudaDevice, RefusesAMisalignedCast) {
  const TestRank rank(1);
  const Memory from{rank.source.get(), View::dense(Box::whole({2}), DType::float32, 2)};
  const Memory to{rank.target.get(), View::dense(Box::whole({2}), DType::float16)};
  EXPECT_THAT(
      [&] {
        rank.device->place({{from, to}});
      },
      ThrowsMessage<Error>(HasSubstr("misaligned")));
}

TEST(CudaDevice, FreesEachTensorOnItsOwn) {
  const int64_t before = runtime().free_bytes(1);
  auto tensors =
      runtime()
          .open(1, nullptr)
          ->allocate({{DType::float32, {kMiB}}, {DType::int8, {2 * kMiB}}, {DType::int8, {0, 3}}});
  EXPECT_EQ(runtime().free_bytes(1), before - 6 * kMiB);
  tensors.front() = {};
  EXPECT_EQ(runtime().free_bytes(1), before - 2 * kMiB);
}

/// 2,000 tensors of 20 KB, which are enough to share slabs.
std::vector<TensorType> many_small_tensors() { return {2000, {DType::float32, {5001}}}; }

TEST(CudaDevice, ManySmallTensorsTakeFewAllocationsAndLittleSpareRoom) {
  const auto device = runtime().open(1, nullptr);
  const int64_t free_before = runtime().free_bytes(1);
  const Tally before = tally();
  auto tensors = device->allocate(many_small_tensors());
  EXPECT_LE(tally().allocations - before.allocations, 21);
  EXPECT_EQ(free_before - runtime().free_bytes(1), 2000 * round_up(20004, 512));

  std::ranges::sort(tensors, {}, &Allocation::data);
  for (std::size_t i = 1; i < tensors.size(); ++i)
    ASSERT_GE(tensors[i].data - tensors[i - 1].data, 20004);
  tensors.resize(1);
  EXPECT_THAT(free_before - runtime().free_bytes(1), AllOf(Ge(20004), Le(3 * kMiB)));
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
  const Tally before = tally();
  await(rank.device->place(copies));
  EXPECT_EQ(tally().stream_steps - before.stream_steps, 2);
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
  await(rank.device->upload(rank.target.get(), host.get(), 1));
  EXPECT_THAT(rank.read<std::uint8_t>(rank.target.get(), 1), ElementsAre(7));
}

TEST(CudaDevice, OutOfMemoryGivesTheSizeAndARemedy) {
  const auto device = runtime().open(1, nullptr);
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
  const PendingPtr download = rank.device->download(rank.host.get(), rank.source.get(), 4);
  EXPECT_FALSE(download->done());
  EXPECT_EQ(*rank.host, kPoison);
  EXPECT_TRUE(rank.device->settle());
  EXPECT_EQ(*rank.host, std::byte{7});
}

TEST(CudaDevice, WorkFollowsTheCallersStream) {
  cudaStream_t callers = new_stream();
  bool released = false;
  callers->push([&] { return released; });
  const auto device = runtime().open(0, callers);
  const Buffer buffer = device->device_buffer(4);
  const PendingPtr zeroing =
      device->zero({{buffer.get(), View::dense(Box::whole({4}), DType::uint8)}});
  EXPECT_FALSE(poll_until(0.01, [&] { return zeroing->done(); }));
  released = true;
  await(zeroing);
}

TEST(GpuRuntime, TellsGpusApartAndRefusesAMissingOne) {
  EXPECT_NE(runtime().describe(0).uuid, runtime().describe(1).uuid);
  EXPECT_THAT([] { runtime().open(99, nullptr); }, ThrowsMessage<Error>(HasSubstr("no cuda:99")));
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

TEST(NcclTransport, PreparedKernelsMayRunBesideAnExchange) {
  const TestPair pair;
  const TestRank& a = pair.a;
  const std::vector<std::pair<DType, DType>> dtypes{{DType::float16, DType::float32},
                                                    {DType::bfloat16, DType::bfloat16}};
  a.device->prepare(dtypes);
  const auto send = a.transport->exchange({{1, a.source.get(), 4}}, {});
  await_group_in_flight(1);
  const Box box = Box::whole({2});
  const auto copy = [&](DType from, DType to, int64_t first, int64_t step) {
    return Copy{{a.source.get(), View::dense(box, from)},
                {a.target.get(), {box, first * width(to), {step * width(to)}, to}}};
  };
  for (const auto& [from, to] : dtypes) {
    std::vector<Copy> batch;
    for (int64_t first = 0; first < 32; ++first) {
      await(a.device->place({copy(from, to, first, 1)}),
            a.device->place({copy(from, to, first, 2)}));
      batch.push_back(copy(from, to, 2 * first, 1));
    }
    await(a.device->place(batch));
  }
  EXPECT_FALSE(send->done());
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
