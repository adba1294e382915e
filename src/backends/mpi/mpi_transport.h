#pragma once

#include <memory>
#include <utility>

#include "backends/mpi/channel.h"
#include "transport/transport.h"

namespace tpload {

/// Moves weights in host memory. It stays usable after `finish`, but not after `abandon`.
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  std::string name() const override { return "mpi"; }
  PendingPtr exchange(std::vector<Message> sends, std::vector<Message> receives) override;

  /// The connections belong to the Peers, and last until those are closed.
  void finish() override {}

  bool abandon() noexcept override { return Channel::close({channel_.get()}); }

 private:
  std::shared_ptr<Channel> channel_;
};

}  // namespace tpload
