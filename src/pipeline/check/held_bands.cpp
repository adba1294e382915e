#include "pipeline/check/held_bands.h"

#include "core/errors.h"
#include "core/leak.h"
#include "pipeline/move/band_stream.h"

namespace tpload {
namespace {

struct HeldBand {
  std::size_t held = 0;
  Memory memory;
};

/// Brings bands from one GPU in batches, so that copying some overlaps visiting the others.
class BandDownloader {
 public:
  static constexpr int kBatches = 4;

  static int64_t batch_bytes(int64_t staging) {
    return round_down(std::min(staging / kBatches, 16 * kMiB), kAlignment);
  }

  BandDownloader(Device& device, WorkerPool& pool, std::span<const HeldBand> bands, int64_t staging,
                 const HeldVisitor& visit)
      : device_(device),
        pool_(pool),
        left_(bands),
        capacity_(batch_bytes(staging)),
        visit_(visit) {}

  void run(Job& job, std::atomic<int64_t>& bytes_done, std::string_view own_work) {
    constexpr double kPollSeconds = 100e-6;
    pinned_ = device_.host_buffer(kBatches * capacity_);
    device_.prepare();
    try {
      while (!left_.empty() || std::ranges::any_of(batches_, &Batch::is_busy)) {
        bool advanced = false;
        for (int i = 0; i < kBatches; ++i)
          advanced |= advance(batches_[i], pinned_.get() + i * capacity_, bytes_done);
        job.poll(bytes_done, advanced, own_work);
        if (!advanced) pool_.wait(kPollSeconds);
      }
    } catch (...) {
      const Error verdict = job.fail(current_error());
      pool_.cancel();
      if (!device_.settle()) leak(pinned_);
      throw Error(verdict);
    }
  }

 private:
  static constexpr int64_t kAlignment = 64;

  struct Batch {
    std::vector<HeldBand> bands;
    bool has_arrived = false;
    PendingPtr pending;

    bool is_busy() const { return !bands.empty(); }
  };

  bool advance(Batch& batch, std::byte* buffer, std::atomic<int64_t>& bytes_done) {
    if (!batch.is_busy()) return start_download(batch, buffer);
    if (!is_done(batch.pending)) return false;
    if (std::exchange(batch.has_arrived, true)) {
      batch = {};
      return true;
    }
    batch.pending = pool_.run(batch.bands.size(), [&](std::size_t index, int /*worker*/) {
      visit_(batch.bands[index].held, batch.bands[index].memory);
      bytes_done += batch.bands[index].memory.view.bytes();
    });
    return true;
  }

  bool start_download(Batch& batch, std::byte* buffer) {
    if (left_.empty()) return false;
    std::vector<Passage> downloads;
    for (int64_t used = 0; !left_.empty(); left_ = left_.subspan(1)) {
      const auto& [held, memory] = left_.front();
      View arrived = memory.view;
      arrived.offset = used;
      if (used + arrived.span() > capacity_) break;
      downloads.push_back({buffer + used, memory.data(), arrived.span()});
      batch.bands.push_back({held, {buffer, arrived}});
      used += round_up(arrived.span(), kAlignment);
    }
    batch.pending = device_.download(downloads);
    return true;
  }

  Device& device_;
  WorkerPool& pool_;
  std::span<const HeldBand> left_;
  int64_t capacity_;
  const HeldVisitor& visit_;
  Buffer pinned_;
  std::array<Batch, kBatches> batches_;
};

}  // namespace

void for_each_held_band(Job& job, WorkerPool& pool, std::span<const HeldTensor> held,
                        int64_t staging, std::string_view own_work, const HeldVisitor& visit) {
  std::vector<HeldBand> on_host;
  std::map<Device*, std::vector<HeldBand>> on_gpus;
  for (std::size_t i = 0; i < held.size(); ++i) {
    Device* device = held[i].device;
    std::vector<HeldBand>& bands = device->is_host() ? on_host : on_gpus[device];
    const int64_t step = device->is_host() ? std::min(staging, 8 * kMiB)
                                           : BandDownloader::batch_bytes(staging) / kBandWorkers;
    for_each_window(held[i].memory.view, step, [&](const View& band) {
      bands.push_back({i, {held[i].memory.base, band}});
    });
  }
  std::atomic<int64_t> bytes_done = 0;
  for (const auto& [device, bands] : on_gpus)
    BandDownloader(*device, pool, bands, staging, visit).run(job, bytes_done, own_work);
  const PendingPtr tasks = pool.run(on_host.size(), [&](std::size_t task, int /*worker*/) {
    visit(on_host[task].held, on_host[task].memory);
    bytes_done += on_host[task].memory.view.bytes();
  });
  await_tasks(job, pool, tasks, bytes_done, own_work);
}

int first_holder(const Placement& placement, std::size_t tensor, const Share& share) {
  return placement.mesh.seat(placement.tensors[tensor].stages.front(),
                             share.holders.front().tp_index);
}

}  // namespace tpload
