#include <utility>

#include "backends/mpi/channel.h"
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

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  std::string name() const override { return "mpi"; }

  PendingPtr exchange(std::vector<Message> sends, std::vector<Message> receives) override {
    auto batch = std::make_shared<Batch>();
    for (const Message& message : receives) channel_->receive(message, kWeightsTag, batch);
    for (const Message& message : sends) channel_->send(message, kWeightsTag, batch);
    return pending_until(
        [channel = channel_, batch] { return drive_until_idle(*channel, *batch); });
  }

  /// The connections belong to the Peers, and last until those are closed.
  void finish() override {}

  bool abandon() noexcept override { return Channel::close({channel_.get()}); }

 private:
  std::shared_ptr<Channel> channel_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(std::shared_ptr<Channel> channel) {
  return std::make_unique<MpiTransport>(std::move(channel));
}

}  // namespace tpload
