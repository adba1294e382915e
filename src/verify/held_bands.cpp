#include "verify/held_bands.h"

#include "core/errors.h"
#include "core/poll_until.h"
#include "load/band_stream.h"

namespace tpload {
namespace {

void download_band(Job& job, Device& device, const Memory& band, std::byte* buffer,
                   int64_t bytes_done) {
  const PendingPtr copy = device.download(buffer, band.data(), band.view.bytes());
  try {
    while (!poll_until(0.05, [&] { return is_done(copy); }))
      job.poll(bytes_done, false, "copying from its device");
  } catch (...) {
    const Error verdict = job.fail(current_error());
    device.settle();
    throw Error(verdict);
  }
}

}  // namespace

void for_each_held_band(Job& job, WorkerPool& pool, std::span<const HeldTensor> held,
                        int64_t staging, std::string_view own_work, const HeldVisitor& visit) {
  const int64_t step = std::min(staging, 8 * kMiB);
  std::atomic<int64_t> bytes_done = 0;
  std::vector<std::pair<std::size_t, Memory>> on_host;
  Buffer buffer;
  const Device* buffer_owner = nullptr;
  for (std::size_t i = 0; i < held.size(); ++i) {
    Device& device = *held[i].device;
    const View whole = View::dense(Box::whole(held[i].type.shape), held[i].type.dtype);
    for_each_window(whole, step, [&](const View& window) {
      const Memory band{held[i].allocation.data, window};
      if (device.is_host()) {
        on_host.emplace_back(i, band);
        return;
      }
      if (std::exchange(buffer_owner, &device) != &device) {
        buffer.reset();
        buffer = device.host_buffer(step);
      }
      download_band(job, device, band, buffer.get(), bytes_done);
      visit(i, {buffer.get(), View::dense(window.box, window.dtype)});
      job.poll(bytes_done += window.bytes(), true, own_work);
    });
  }
  const PendingPtr tasks = pool.run(on_host.size(), [&](std::size_t task, int /*worker*/) {
    visit(on_host[task].first, on_host[task].second);
    bytes_done += on_host[task].second.view.bytes();
  });
  await_tasks(job, pool, tasks, bytes_done, own_work);
}

int first_holder(const Placement& placement, std::size_t tensor, const Share& share) {
  return placement.mesh.seat(placement.tensors[tensor].stages.front(),
                             share.holders.front().tp_index);
}

}  // namespace tpload
