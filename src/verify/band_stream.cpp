#include "verify/band_stream.h"

#include "device/host_memory.h"

namespace tpload {
namespace {

constexpr int64_t kBandAlignment = 64;

/// Bounds the bookkeeping for a checkpoint of many small tensors.
constexpr std::size_t kMostBandsInBatch = 512;

}  // namespace

void await_tasks(Job& job, WorkerPool& pool, const PendingPtr& tasks,
                 const std::atomic<int64_t>& bytes_done, std::string_view own_work) {
  try {
    while (!is_done(tasks)) {
      job.poll(bytes_done, false, own_work);
      pool.wait(0.01);
    }
    job.poll(bytes_done, true, own_work);
  } catch (...) {
    pool.cancel();
    throw;
  }
}

BandStream::BandStream(Job& job, int64_t staging, Turns turns, std::string own_work)
    : job_(job),
      turns_(turns),
      own_work_(std::move(own_work)),
      batch_bytes_(std::min(staging / 4, 32 * kMiB)),
      band_bytes_(std::min(batch_bytes_ / kBandWorkers, 4 * kMiB)),
      filling_{map_host_memory(batch_bytes_)},
      working_{map_host_memory(batch_bytes_)} {}

void BandStream::add(const std::vector<Input>& inputs, const Box& box, const Work& work) {
  int64_t element_bytes = 0;
  for (const Input& input : inputs) element_bytes += width(input.dtype);
  for_each_window(View::dense(box, DType::uint8), band_bytes_ / element_bytes,
                  [&](const View& band) {
                    if (turns_ == Turns::alone || bands_seen_++ % job_.size() == job_.rank())
                      add_band(inputs, band.box, work);
                  });
}

void BandStream::add_band(const std::vector<Input>& inputs, const Box& band, const Work& work) {
  int64_t needed = 0;
  for (const Input& input : inputs)
    needed += round_up(band.elements() * width(input.dtype), kBandAlignment);
  if (filling_.used + needed > batch_bytes_ || filling_.tasks.size() == kMostBandsInBatch) flush();

  Task& task = filling_.tasks.emplace_back(Task{{}, work});
  for (const auto& [mover, tensor, dtype] : inputs) {
    const Memory memory{filling_.buffer.get(), View::dense(band, dtype, filling_.used)};
    filling_.used += round_up(memory.view.bytes(), kBandAlignment);
    task.bands.push_back(memory);
    filling_.reads[mover].push_back({tensor, memory});
  }
}

void BandStream::flush() {
  int64_t bytes_read = 0;
  for (auto& [mover, wanted] : filling_.reads) {
    mover->read(wanted);
    bytes_read = mover->bytes_read();
  }
  if (bytes_read > 0) bytes_read_ = bytes_read;
  await_tasks(job_, pool_, pending_, bytes_read_, own_work_);
  std::swap(filling_, working_);
  filling_ = {std::move(filling_.buffer)};
  pending_ = pool_.run(working_.tasks.size(), [this](std::size_t index, int /*worker*/) {
    const Task& task = working_.tasks[index];
    task.work(task.bands);
  });
}

void BandStream::finish() {
  flush();
  await_tasks(job_, pool_, pending_, bytes_read_, own_work_);
}

std::unique_ptr<Source> open_on_host(Job& job, const std::string& path, Options& options,
                                     const std::string& layout) {
  options.device = DeviceKind::cpu;
  options.gpu.reset();
  auto source = std::make_unique<Source>(job, path, options);
  if (layout.empty() || !source->checkpoint().model || source->checkpoint().layout == layout)
    return source;
  source.reset();
  options.layout = layout;
  return std::make_unique<Source>(job, path, options);
}

}  // namespace tpload
