// load_into's work on tensors that lie on several devices. It runs on the stand-in, not on a GPU.

#include "backends/mpi/mpi_peers.h"
#include "core/poll_until.h"
#include "job/runtimes.h"
#include "operations/load/load.h"
#include "tiny_llama.h"

namespace tpload {
namespace {

/// Memory for one tensor, on the host for a `gpu` of -1.
class Room {
 public:
  Room(int gpu, int64_t count) : values_(count) {
    if (gpu < 0) return;
    device_ = find_gpu_support().runtime->open(gpu, nullptr, nullptr);
    allocation_ = device_->allocate({{DType::float32, {count}}}).front();
  }

  std::byte* data() {
    return device_ ? allocation_.data : reinterpret_cast<std::byte*>(values_.data());
  }

  std::vector<float> values() {
    if (!device_) return values_;
    const int64_t bytes = std::ssize(values_) * width(DType::float32);
    const Buffer pinned = device_->host_buffer(bytes);
    device_->prepare();
    const PendingPtr copy = device_->download(std::array{Passage{pinned.get(), data(), bytes}});
    EXPECT_TRUE(poll_until(30, [&] { return is_done(copy); }));
    std::memcpy(values_.data(), pinned.get(), bytes);
    return values_;
  }

 private:
  std::vector<float> values_;
  std::unique_ptr<Device> device_;
  Allocation allocation_;
};

using StandIn = TinyLlamaTest;

TEST_F(StandIn, FillsHostMemoryAndTwoGpusOfEachRank) {
  ASSERT_NE(find_gpu_support().runtime, nullptr);
  const std::array gpus{rank, -1, ranks + rank};
  std::map<std::string, Room> rooms;
  Recipient recipient;
  for (const auto& [name, weight] : all_weights()) {
    Dims shape;
    for (const int64_t extent : weight.shape) shape.push_back(extent);
    const int gpu = gpus.at(rooms.size() % gpus.size());
    Room& room = rooms.try_emplace(name, gpu, shape.product()).first->second;
    const Dims strides = View::dense(Box::whole(shape), DType::uint8).strides;
    recipient.slots.push_back(
        {name, DType::float32, shape, Slot::Storage{room.data(), strides, gpu}});
  }

  Report report;
  Job job(connect_mpi(MPI_COMM_WORLD, 30), 30, {});
  job.run([&] {
    report = fill_recipient(job, checkpoint, {.exchange = Exchange::always, .verify = true},
                            recipient, {})
                 .report;
  });
  EXPECT_EQ(report.transport, "nccl");
  EXPECT_EQ(report.ranks.at(rank).device, "cuda:" + std::to_string(rank));
  for (auto& [name, room] : rooms) EXPECT_EQ(room.values(), values(name)) << name;
}

}  // namespace
}  // namespace tpload
