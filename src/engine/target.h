#pragma once

#include <functional>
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

/// Sees all that a rank reads, once and before any cast, in parts whose boxes are in the whole
/// tensor's coordinates. Reader threads call it, several at a time.
using ReadObserver = std::function<void(const Target& target, int file, const Memory& read)>;

}  // namespace tpload
