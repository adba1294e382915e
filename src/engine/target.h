#pragma once

#include <string>

#include "core/view.h"

namespace tpload {

/// The tensor behind one slot of a plan.
struct Target {
  std::size_t tensor = 0;  ///< The caller's own number for it.
  const std::string* name = nullptr;

  /// This rank's whole tensor. If the rank holds none, and only reads for others, just the dtype
  /// is set.
  Memory memory;

  /// Whether a cast that overflows fails the load.
  bool must_stay_finite = true;

  /// Whether each holder reads its own copy; if not, the job reads each element once.
  bool is_reread = false;

  /// The part of the tensor that a box of this shape fills from `at` on.
  Memory part(const Dims& at, const Dims& shape) const { return memory.narrowed({at, shape}); }
};

/// Follows what reaches a rank.
class Observer {
 public:
  virtual ~Observer() = default;

  /// Sees all that the rank reads, once and before any cast, in parts whose boxes are in the whole
  /// tensor's coordinates. If `is_placed`, what the rank holds of that part is by now in the
  /// target, on the host. Reader threads call it, several at a time.
  virtual void on_read(const Target& target, const Memory& read, bool is_placed) = 0;

  /// Learns of each box of a target on the host that another rank's message fills.
  virtual void on_receipt(const Target& target, const Box& box) = 0;
};

}  // namespace tpload
