#include "pipeline/move/band_stream.h"

#include "core/errors.h"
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
    // The others hear of it first, since a task may be stuck in a write.
    const Error verdict = job.fail(current_error());
    pool.cancel();
    throw Error(verdict);
  }
}

BandStream::BandStream(Mover& mover, Turns turns, std::string own_work)
    : job_(mover.job()),
      turns_(turns),
      own_work_(std::move(own_work)),
      batch_bytes_(std::min(mover.settings().staging / 4, 32 * kMiB)),
      band_bytes_(std::min(batch_bytes_ / kBandWorkers, 4 * kMiB)),
      filling_{map_host_memory(batch_bytes_)},
      working_{map_host_memory(batch_bytes_)} {}

void BandStream::add(const std::vector<Input>& inputs, const Box& box, const Work& work) {
  int64_t element_bytes = 0;
  for (const Input& input : inputs) element_bytes += width(input.dtype);
  for_each_own_band(box, element_bytes, [&](const Box& band) {
    const std::span<const Memory> bands = add_task(inputs, band, work);
    for (std::size_t i = 0; i < inputs.size(); ++i)
      filling_.reads[inputs[i].mover].push_back({inputs[i].tensor, bands[i]});
  });
}

void BandStream::add_slice(const Input& input, const Slicing& slicing, int tp_index,
                           const Work& work) {
  for_each_own_band(Box::whole(slicing.shapes[tp_index]), width(input.dtype), [&](const Box& box) {
    const Memory band = add_task({&input, 1}, box, work).front();
    if (slicing.padding[tp_index]) std::fill_n(band.data(), band.view.bytes(), std::byte{0});
    for_each_share_in(slicing, tp_index, band, [&](const Share&, const Memory& part) {
      filling_.reads[input.mover].push_back({input.tensor, part});
    });
  });
}

void BandStream::for_each_own_band(const Box& box, int64_t element_bytes,
                                   const std::function<void(const Box&)>& visit) {
  for_each_window(View::dense(box, DType::uint8), band_bytes_ / element_bytes,
                  [&](const View& band) {
                    if (turns_ == Turns::alone || bands_seen_++ % job_.size() == job_.rank())
                      visit(band.box);
                  });
}

std::span<const Memory> BandStream::add_task(std::span<const Input> inputs, const Box& band,
                                             const Work& work) {
  const auto room_for = [&](const Input& input) {
    return round_up(band.elements() * width(input.dtype), kBandAlignment);
  };
  int64_t needed = 0;
  for (const Input& input : inputs) needed += room_for(input);
  if (filling_.used + needed > batch_bytes_ || filling_.tasks.size() == kMostBandsInBatch) flush();

  Task& task = filling_.tasks.emplace_back(Task{{}, work});
  for (const Input& input : inputs) {
    task.bands.push_back({filling_.buffer.get(), View::dense(band, input.dtype, filling_.used)});
    filling_.used += room_for(input);
  }
  return task.bands;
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

}  // namespace tpload
