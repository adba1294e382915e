#pragma once

#include <memory>
#include <utility>

namespace tpload {

/// Work under way elsewhere: on threads, a device or the network. It is polled, never waited for,
/// so that the caller can watch a deadline and the other ranks meanwhile.
class Pending {
 public:
  virtual ~Pending() = default;

  /// Throws if the work failed.
  virtual bool done() = 0;
};

/// Null stands for work that is already done.
using PendingPtr = std::unique_ptr<Pending>;

/// The work of which `has_ended` tells, as `done` would.
template <class Poll>
PendingPtr pending_until(Poll has_ended) {
  struct Polled final : Pending {
    explicit Polled(Poll function) : poll(std::move(function)) {}
    bool done() override { return poll(); }
    Poll poll;
  };
  return std::make_unique<Polled>(std::move(has_ended));
}

inline bool is_done(const PendingPtr& pending) { return !pending || pending->done(); }

}  // namespace tpload
