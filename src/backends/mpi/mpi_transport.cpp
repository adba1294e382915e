#include "backends/mpi/mpi_transport.h"

#include "core/clock.h"

namespace tpload {
namespace {

constexpr int kWeightsTag = 0;

// One call to MPI may move a single fragment, and does not say whether it did. A call that took
// time was copying, so this goes on until several in a row return at once.
bool drive_until_idle(Channel& channel, const Batch& batch) {
  constexpr double kIdleCallSeconds = 2e-6;
  constexpr int kMostIdleCalls = 16;
  constexpr double kMostSeconds = 1e-3;
  const double start = now();
  double last = start;
  int idle_calls = 0;
  while (batch.unfinished > 0 && idle_calls < kMostIdleCalls && last - start < kMostSeconds) {
    channel.progress();
    const double before = std::exchange(last, now());
    idle_calls = last - before < kIdleCallSeconds ? idle_calls + 1 : 0;
  }
  return batch.unfinished == 0;
}

}  // namespace

PendingPtr MpiTransport::exchange(std::vector<Message> sends, std::vector<Message> receives) {
  auto batch = std::make_shared<Batch>();
  for (const Message& message : receives) channel_->receive(message, kWeightsTag, batch);
  for (const Message& message : sends) channel_->send(message, kWeightsTag, batch);
  return pending_until([channel = channel_, batch] { return drive_until_idle(*channel, *batch); });
}

}  // namespace tpload
