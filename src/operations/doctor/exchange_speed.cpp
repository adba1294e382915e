#include <algorithm>

#include "core/errors.h"
#include "core/leak.h"
#include "core/poll_until.h"
#include "device/host_memory.h"
#include "job/gather.h"
#include "operations/doctor/checkup.h"
#include "pipeline/hardware/gpu_link.h"

namespace tpload {
namespace {

constexpr int kPairings = 3;
constexpr int64_t kMessageBytes = 16 * kMiB;

/// The slowest pair takes about this long over each measurement.
constexpr double kPairingSeconds = 0.1;
constexpr double kMostMessages = 256;

/// Buffers, and the way between them and the other ranks'.
struct Link {
  std::unique_ptr<Device> device;
  Buffer buffers;
  std::unique_ptr<Transport> nccl;
  Transport* transport = nullptr;
};

void open_link(Job& job, GpuRuntime* runtime, int gpu, Link& link) {
  if (runtime == nullptr) {
    link.buffers = map_host_memory(2 * kMessageBytes);
    link.transport = &job.host_transport();
    return;
  }
  link.device = runtime->open(gpu, nullptr, nullptr);
  link.buffers = link.device->device_buffer(2 * kMessageBytes);
  link.device->prepare();
  link.nccl = connect_gpus(job, *runtime, gpu).transport;
  link.transport = link.nccl.get();
}

Speed swap_messages(Job& job, const Link& link, int partner, int64_t count) {
  if (partner == job.rank()) return {};
  const std::string work = "exchanging with " + job.describe(partner);
  const double start = now();
  for (int64_t message = 0; message < count; ++message) {
    const PendingPtr pending =
        link.transport->exchange({{partner, link.buffers.get(), kMessageBytes}},
                                 {{partner, link.buffers.get() + kMessageBytes, kMessageBytes}});
    while (!poll_until(0.02, [&] { return is_done(pending); })) {
      const std::string_view setting_up = link.transport->own_work();
      job.poll(0, false, setting_up.empty() ? work : setting_up);
    }
  }
  const Speed speed{count * kMessageBytes, now() - start};
  job.poll(0, true, "");
  return speed;
}

Speed measure_pair(Job& job, const Link& link, int partner) {
  // The first message pays for the connection; the second tells how many to send.
  swap_messages(job, link, partner, 1);
  const double trial = swap_messages(job, link, partner, 1).seconds;
  const double slowest = std::ranges::max(gather_items(job, std::vector{trial}));
  const double count = std::clamp(kPairingSeconds / (slowest + 1e-9), 1.0, kMostMessages);
  const Speed speed = swap_messages(job, link, partner, static_cast<int64_t>(count));
  job.barrier();
  return speed;
}

Speed best_of_pairings(Job& job, const Link& link) {
  const int ranks = job.size();
  std::pair<bool, double> best_score;
  Speed best;
  for (int pairing = 0; pairing < std::min(kPairings, ranks); ++pairing) {
    // Two ranks are partners if their numbers add up to `sum`, modulo the job's size.
    const int sum = ranks - 1 + pairing * std::max(ranks / kPairings, 1);
    const int partner = (sum - job.rank()) % ranks;
    const Speed speed = measure_pair(job, link, partner);
    const std::pair score(job.host(partner) != job.host(job.rank()), speed.rate());
    if (score > best_score) std::tie(best_score, best) = std::tie(score, speed);
  }
  return best;
}

}  // namespace

Speed measure_exchange(Job& job, GpuRuntime* runtime, int gpu) {
  const auto link = std::make_shared<Link>();
  try {
    open_link(job, runtime, gpu, *link);
    const Speed speed = best_of_pairings(job, *link);
    link->transport->finish();
    return speed;
  } catch (...) {
    const Error verdict = job.fail(current_error());
    if (link->transport != nullptr && !link->transport->abandon()) leak(link);
    throw Error(verdict);
  }
}

}  // namespace tpload
