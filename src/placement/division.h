#pragma once

#include "checkpoint/checkpoint.h"
#include "placement/slicing.h"

namespace tpload {

struct Division {
  bool expert_parallel = false;
  bool uneven = false;
};

/// How `tp` ranks divide each tensor; those that divide alike share one Slicing. Refuses a size
/// that cannot work, and lists those that do.
std::vector<std::shared_ptr<const Slicing>> divide_tensors(const Checkpoint& checkpoint, int tp,
                                                           Division division);

/// The tensor-parallel sizes that work, as far as any model has heads to split.
std::vector<int> workable_tp_sizes(const Checkpoint& checkpoint, Division division);

}  // namespace tpload
