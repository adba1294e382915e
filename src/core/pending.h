#pragma once

#include <memory>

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

inline bool is_done(const PendingPtr& pending) { return !pending || pending->done(); }

}  // namespace tpload
