#pragma once

#include <string>

#include "core/view.h"

namespace tpload {

/// The tensor behind one slot of a plan.
struct Target {
  const std::string* name = nullptr;

  /// This rank's whole tensor. If the rank holds none, and only reads for others, just the dtype
  /// is set.
  Memory memory;

  /// Whether a cast that overflows fails the load.
  bool must_stay_finite = true;

  /// The part of the tensor that a box of this shape fills from `at` on.
  Memory part(const Dims& at, const Dims& shape) const { return memory.narrowed({at, shape}); }
};

}  // namespace tpload
